"""The examples in the docstrings run, and print what they say."""

import doctest
import importlib

import pytest
import torch

import riemtorch as rt
from tests.support.paths import ROOT

MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "riemtorch").rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("name", MODULES)
def test_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # An example sees only the two imports that every page of the manual starts with.
    failed, tried = doctest.testmod(
        importlib.import_module(name),
        globs={"torch": torch, "rt": rt},
        optionflags=doctest.NORMALIZE_WHITESPACE,
    )
    assert tried and not failed
