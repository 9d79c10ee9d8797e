"""The nearest nodes to a named one."""

import io
import json
import sys

import numpy as np
import pytest

from riemtorch import embed
from riemtorch.cli import main
from riemtorch.embed import Embedding, InputError
from riemtorch.embed.spaces import SPACES
from tests.support.embeddings import AWKWARD, exact_distance, product, product_distances, tree


@pytest.mark.parametrize("space", SPACES)
def test_neighbors_are_the_nearest_by_exact_distance(space):
    model = tree(space, 3)
    exact = sorted((exact_distance(model.points[0], model.points[i], space), f"n{i}") for i in range(1, 40))
    found = embed.neighbors(model, "n0", k=100)
    assert [name for name, _ in found] == [name for _, name in exact]
    assert [distance for _, distance in found] == pytest.approx([distance for distance, _ in exact], rel=1e-9)
    assert embed.neighbors(model, "n0") == found[:10]


def test_neighbors_in_a_product_use_the_scales():
    exact = product_distances()[7]
    assert embed.neighbors(product()[0], "n7", 39) == [
        (f"n{i}", pytest.approx(exact[i])) for i in exact.argsort()[1:]
    ]


def test_a_twin_is_a_neighbor_and_the_node_itself_is_not():
    assert embed.neighbors(Embedding(["a", "b"], np.zeros((2, 1)), "euclidean"), "b") == [("a", 0.0)]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("dog", "dog.n.01"),
        ("DOG.N.01", "dog.n.01"),
        ("dgo", "dog.n.01"),
        ("mamal", "mammal.n.01"),
        ("sao paulo", "São Paulo"),
        ("item_4711x", "item_4711"),
    ],
)
def test_an_unknown_name_suggests_the_one_meant(typed, meant):
    names = [*(f"item_{i}" for i in range(9000)), "dogma.n.01", "dog.n.01", "mammal.n.01", "São Paulo", ""]
    with pytest.raises(InputError, match=f"did you mean '{meant}'"):
        embed.neighbors(tree(names=names), typed)


@pytest.mark.parametrize(
    "arguments",
    ["NA -k 20", "model.npz NA -k 20", "model.npz -k 20 NA", "-k 20 --model model.npz NA"],
)
def test_neighbors_command_escapes_control_characters_except_in_json(folder, capsys, arguments):
    assert main(["neighbors", *arguments.split(), "--json"]) == 0
    out, err = capsys.readouterr()
    assert {one["name"] for one in json.loads(out)["neighbors"]} == {*AWKWARD, "dog.n.01"} - {"NA"}
    assert "\x1b" not in err and r"a\x1b[2Jb" in err and len(err.splitlines()) == len(AWKWARD)


def test_a_name_outside_the_terminals_encoding_is_escaped(folder, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["neighbors", "NA"]) == 0
    assert rb"\u72ac" in sys.stdout.buffer.getvalue()
