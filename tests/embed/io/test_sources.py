"""Edges that are given in memory: pairs, triples and sparse matrices."""

import numpy as np
import pytest
from scipy import sparse

from riemtorch.embed import InputError, as_edge_list
from tests.support.edge_files import EDGES, named


def test_weights():
    triples = [("a", "r", 2), ("b", "r", 3), ("a", "r", 2), ("c", "r", 0), ("d", "d", 9)]
    edges = as_edge_list(triples)
    assert edges.names == ["a", "b", "c", "d", "r"]
    assert named(edges) == {("a", "r"): 2, ("b", "r"): 3}
    assert named(as_edge_list(triples, duplicates="sum")) == {("a", "r"): 4, ("b", "r"): 3}
    both_ways = [*triples, ("r", "a", 5)]
    assert named(as_edge_list(both_ways, undirected=True, duplicates="max")) == {("a", "r"): 5, ("b", "r"): 3}
    assert named(as_edge_list(both_ways, undirected=True, duplicates="min")) == {("a", "r"): 2, ("b", "r"): 3}
    assert named(as_edge_list([("a", "r", 2), ("b", "r", 2)])) == {("a", "r"): 2, ("b", "r"): 2}
    with pytest.raises(InputError, match="edge 6 repeats edge 3"):
        as_edge_list(both_ways, undirected=True)
    assert as_edge_list([("a", "a", 1)]).pairs.shape == (0, 2)


def test_sources_in_memory():
    expected = {("10", "2"): None, ("3", "2"): None}
    for pairs in [
        iter([(10, 2), [3, 2]]),
        np.array([[10, 2], [3, 2]]),
        np.array([[10, 2, 1.0], [3, 2, 1.0]]),
    ]:
        edges = as_edge_list(pairs)
        assert named(edges) == expected
    assert as_edge_list(edges) is edges
    assert as_edge_list(edges, undirected=True).pairs.tolist() == [[0, 1], [1, 2]]


@pytest.mark.parametrize("form", [sparse.coo_array, sparse.csc_matrix, sparse.lil_array, sparse.dok_array])
def test_a_matrix_keeps_the_order_of_its_rows(form):
    matrix = form(sparse.coo_array(([1, 1, 3, 0, 7], ([0, 0, 2, 3, 1], [1, 1, 1, 1, 1])), shape=(4, 4)))
    edges = as_edge_list(matrix, names=["z", "root", "a", "alone"])
    assert edges.names == ["z", "root", "a", "alone"]
    assert named(edges) == {("z", "root"): 2, ("a", "root"): 3}
    assert named(as_edge_list(matrix + matrix.T, undirected=True)) == {("0", "1"): 2, ("1", "2"): 3}


@pytest.mark.parametrize(
    ("edges", "options", "message"),
    [
        ([], {}, "no edges"),
        (5, {}, "cannot take edges"),
        (["ab"], {}, "edge 1: expected"),
        ([("a", "b"), ("c", "b", 1)], {}, "edge 2"),
        ([("a", None)], {}, "lacks a name"),
        ([("a", "b", "heavy")], {}, "not a number"),
        (EDGES, {"header": True}, "not a path"),
        (EDGES, {"names": ["a"]}, "sparse matrix"),
        ("no such file", {}, "cannot read"),
        (sparse.coo_array((2, 3)), {}, "square"),
        (sparse.coo_array((10**9, 10**9)), {}, "limit"),
        (sparse.coo_array([[0, -1], [0, 0]]), {}, r"entry \[0, 1\]"),
        (sparse.coo_array((2, 2)), {"names": ["a", "a"]}, "a different name"),
    ],
)
def test_bad_sources(edges, options, message):
    with pytest.raises(InputError, match=message):
        as_edge_list(edges, **options)
