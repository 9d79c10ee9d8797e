import pytest

from tests.support.embeddings import AWKWARD, tree


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tree(names=[*AWKWARD, "dog.n.01"], radius=24).save("model.npz")
    return tmp_path
