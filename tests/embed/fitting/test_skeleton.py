"""Hierarchies in few dimensions, of which only the skeleton is trained."""

import shutil

import numpy as np
import pytest

from riemtorch import embed
from riemtorch.embed.fitting.rank.arcs import arcs_of
from riemtorch.embed.fitting.rank.skeleton import skeleton_of
from riemtorch.embed.graphs.forest import spanning_forest
from tests.support.hierarchies import brute_force_score, random_edges
from tests.support.paths import FIXTURES


def test_a_stand_in_has_the_ancestors_and_the_weights_of_its_twigs():
    rng = np.random.default_rng(0)
    graph = embed.Graph([(*edge, rng.uniform(1, 3)) for edge in random_edges(300, second_parents=30)])
    skeleton = skeleton_of(spanning_forest(graph))
    kept, weights = skeleton.widths == 0, graph.targets.toarray()
    assert len(skeleton.masses) < len(graph) / 2
    assert kept[graph.parent_counts() > 1].all()
    for row, found in enumerate(skeleton.forest.targets.toarray()):
        members = weights[skeleton.rows == row]
        assert len(members) == skeleton.masses[row]
        assert ((members[:, kept] > 0) == (members[0, kept] > 0)).all()
        assert not members[:, ~kept & (skeleton.rows != row)].any()
        expected = np.zeros_like(found)
        expected[skeleton.rows[kept]] = members[:, kept].sum(0)
        np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize(("dim", "space"), [(2, "lorentz"), (2, "poincare"), (5, "lorentz")])
@pytest.mark.parametrize(
    "edges",
    [
        [(i, 0) for i in range(1, 300)],
        [(i + 1, i) for i in range(5)],
        [(i, i - i % 30 + (i % 30 - 1) // 3) for i in range(150) if i % 30],
    ],
    ids=["star", "chain", "five trees"],
)
def test_twigs_are_placed_exactly(edges, dim, space, monkeypatch):
    monkeypatch.setattr("riemtorch.embed.fitting.rank.recipe._SMALL", 0)
    graph = embed.Graph(edges)
    model = embed.train(graph, dim, manifold=space, epochs=10)
    assert brute_force_score(model, graph.targets) == (1, 1)


def test_the_two_parents_of_a_node_start_side_by_side():
    pairs = np.random.default_rng(0).permutation(24).reshape(-1, 2)
    graph = embed.Graph(
        [(f"p{p}", "root") for p in pairs.ravel()]
        + [(f"c{pair[0]}", f"p{p}") for pair in pairs for p in pair]
    )
    skeleton = skeleton_of(spanning_forest(graph))
    angles = arcs_of(skeleton, np.random.default_rng(0))[0]
    rows = skeleton.rows[[graph.names.index(f"p{p}") for p in pairs.ravel()]]
    apart = np.abs(np.diff(angles[rows].argsort().argsort().reshape(-1, 2)))
    assert np.minimum(apart, 24 - apart).mean() < 2  # 6.3 in a random order


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_resumes_to_the_model_of_the_run_that_wrote_it(version, tmp_path):
    """Each was saved 10 epochs before the end, with default options. Format 1 holds every node."""
    edges = [(f"n{i}", f"n{(i - 1) // 3}") for i in range(1, 24)] + [("n20", "n3")]
    path = shutil.copy(FIXTURES / f"embedding_checkpoint_v{version}.pt", tmp_path)
    expected = embed.Embedding.load(FIXTURES / f"embedding_checkpoint_v{version}_result.npz")
    for _ in range(2):  # the second time from the checkpoint that the first one left
        model = embed.train(edges, 2, checkpoint=path, checkpoint_every=0, resume=True)
        assert model.names == expected.names
        np.testing.assert_allclose(model.points, expected.points, rtol=1e-6)
