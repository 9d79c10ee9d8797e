"""Closures, held-out edges, limits and scores."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.csgraph import shortest_path
from sklearn.metrics import average_precision_score, roc_auc_score

from riemtorch import embed
from riemtorch.embed import limits
from riemtorch.embed.graphs.paths import path_lengths
from riemtorch.embed.spaces import factors_of
from tests.support.hierarchies import MANIFOLDS, brute_force_score, random_edges


def reachable(matrix):
    steps = shortest_path(matrix.astype(float), unweighted=True)
    return np.isfinite(steps) & (steps > 0)


def random_model(graph, space, **options):
    points = MANIFOLDS[space].random(len(graph), 4, dtype=torch.float64, **options).numpy()
    return embed.Embedding(graph.names, points, space)


@given(st.integers(3, 80), st.integers(0, 99), st.integers(1, 9))
def test_closure_matches_scipy(count, seed, second_parents):
    edges = random_edges(count, seed, second_parents)
    graph = embed.Hierarchy([*edges, edges[0], ("n002", "n002")])
    expected = reachable(embed.Graph(edges, closure=False).targets)
    assert (graph.ancestors.toarray() == expected).all()
    assert graph.ancestors.nnz == expected.sum()


def test_a_pair_has_the_weakest_weight_on_its_strongest_path():
    rng = np.random.default_rng(0)
    edges = [(*edge, rng.uniform(1, 9)) for edge in random_edges(40, second_parents=2)]
    direct = embed.Graph(edges, closure=False).targets.toarray()
    strongest = direct
    for k in range(len(direct)):  # Floyd-Warshall
        strongest = np.maximum(strongest, np.minimum(strongest[:, [k]], strongest[[k]]))
    assert np.array_equal(embed.Graph(edges).targets.toarray(), np.where(direct > 0, direct, strongest))


def test_a_cycle_is_named_and_only_a_closure_minds_it():
    edges = [("a", "b"), ("b", "c"), ("c", "a"), ("d", "a")]
    with pytest.raises(embed.InputError, match=r"'a' -> 'b' -> 'c' -> 'a'.*--undirected"):
        embed.Graph(edges)
    assert embed.Graph(edges, closure=False).targets.nnz == 4
    assert embed.Graph(edges, undirected=True).targets.nnz == 8


def test_a_chain_whose_closure_cannot_fit_is_refused():
    with pytest.raises(embed.InputError, match=r"at least 4,999,950,000 edges.*--no-closure"):
        embed.Graph(sparse.eye(100_000, k=-1))


def test_a_shallow_graph_whose_closure_cannot_fit_is_refused():
    side = np.arange(1, 50_001)
    hourglass = sparse.coo_array((np.ones(100_000), (np.r_[side, 0 * side], np.r_[0 * side, side + 50_000])))
    hourglass.resize(100_001, 100_001)
    with pytest.raises(embed.InputError, match="closure has an estimated"):
        embed.Graph(hourglass)


def test_the_limit_on_the_closure_is_exact(monkeypatch):
    monkeypatch.setattr(limits, "MOST_CLOSURE_EDGES", 5)
    assert embed.Graph([("leaf", str(i)) for i in range(5)]).targets.nnz == 5
    with pytest.raises(embed.InputError, match="closure"):
        embed.Graph([("leaf", str(i)) for i in range(6)])


def test_training_that_cannot_fit_is_refused(monkeypatch):
    graph = embed.Graph(random_edges(100))
    monkeypatch.setattr(limits, "_memory", lambda: 10**7)
    with pytest.raises(embed.InputError, match="smaller --dim"):
        embed.Training(graph, 4000)


KINDS = pytest.mark.parametrize("kind", [{}, {"closure": False}, {"undirected": True}], ids=str)


@KINDS
def test_held_out_edges_leave_no_trace(kind):
    rng = np.random.default_rng(0)
    edges = {edge: rng.uniform(1, 2) for edge in random_edges(200, second_parents=2)}
    whole = embed.Graph([(*edge, weight) for edge, weight in edges.items()], **kind)
    graph = whole.hold_out(0.1)
    held = {frozenset(whole.names[row] for row in pair) for pair in graph.held_out}
    rest = embed.Graph(
        [(*edge, weight) for edge, weight in edges.items() if frozenset(edge) not in held], **kind
    )
    assert len(held) == round(0.1 * whole.edge_count) == whole.edge_count - rest.edge_count
    assert not rest.targets.multiply(graph.matrix_of(graph.held_out)).nnz
    assert np.array_equal(embed.train(graph, 4, epochs=3).points, embed.train(rest, 4, epochs=3).points)


def test_holding_out_from_the_closure_removes_those_pairs_alone():
    whole = embed.Graph(random_edges(200, second_parents=2))
    graph = whole.hold_out(0.1, source="closure")
    held, kept = graph.matrix_of(graph.held_out).toarray(), graph.targets.toarray()
    assert np.array_equal(kept, whole.targets.toarray() & ~held)
    assert graph.targets.nnz == kept.sum() == whole.targets.nnz - round(0.1 * whole.edge_count)
    assert not (reachable(kept) & held).any()


@pytest.mark.parametrize(
    ("share", "message"), [(0, "between"), (float("nan"), "between"), (0.5, "only 0 of 9")]
)
def test_a_share_that_cannot_be_held_out(share, message):
    with pytest.raises(embed.InputError, match=message):
        embed.Graph([(str(i), "root") for i in range(9)]).hold_out(share)


@pytest.mark.parametrize(
    ("space", "options"),
    [*((space, {}) for space in MANIFOLDS), ("lorentz", {"std": 0.0}), ("lorentz", {"std": 12.0})],
)
def test_scores_match_the_definition(space, options):
    whole = embed.Graph(random_edges(300))
    graph, model = whole.hold_out(0.2), random_model(whole, space, **options)
    assert embed.score(whole, model)[:2] == pytest.approx(brute_force_score(model, whole.targets))
    expected = brute_force_score(model, graph.matrix_of(graph.held_out), whole.targets)
    assert embed.score_held_out(graph, model)[:2] == pytest.approx(expected)


def test_a_score_matches_nodes_by_name():
    graph = embed.Graph(random_edges(50))
    model = random_model(graph, "lorentz")
    assert embed.score(graph, embed.Embedding(model.names[::-1], model.points[::-1])) == pytest.approx(
        embed.score(graph, model)
    )
    with pytest.raises(embed.InputError, match="lacks 1 of"):
        embed.score(graph, embed.Embedding(model.names[1:], model.points[1:]))


PRODUCT = "lorentz:2,sphere:3,euclidean:1,poincare:2"


def product_model(graph, manifold=PRODUCT, scaled=True):
    """A random model, and all its distances by the library's manifolds."""
    factors = factors_of(manifold, 3)
    scales = np.linspace(0.4, 2, len(factors)) if scaled else None
    parts = [MANIFOLDS[one.kind].random(len(graph), one.width, dtype=torch.float64) for one in factors]
    each = np.stack(
        [MANIFOLDS[one.kind].dist(x[:, None], x[None]) for one, x in zip(factors, parts, strict=True)], -1
    )
    model = embed.Embedding(graph.names, torch.cat(parts, 1).numpy(), manifold, scales=scales)
    return model, np.linalg.norm(each * (scales if scaled else 1), axis=-1)


def scattered_edges(count=60):
    """Edges with lengths, in two components, and a node that has none."""
    rng = np.random.default_rng(0)
    pairs = {tuple(sorted(edge)) for edge in random_edges(count, second_parents=2)} | {("x", "y"), ("z", "z")}
    return [(*pair, rng.uniform(0.5, 3)) for pair in sorted(pairs)]


def paths_by_floyd_warshall(graph, edges, lengths):
    matrix, held = np.zeros((len(graph),) * 2), graph.matrix_of(graph.held_out).toarray()
    for first, second, length in edges:
        matrix[graph.names.index(first), graph.names.index(second)] = length if lengths else 1
    return shortest_path(matrix * ~held, "FW", directed=False)


@pytest.mark.parametrize("kind", [{}, {"undirected": True}, {"undirected": True, "lengths": True}], ids=str)
def test_paths_follow_the_training_edges(kind):
    edges = scattered_edges()
    graph = embed.Graph(edges, **kind).hold_out(0.1)
    expected = paths_by_floyd_warshall(graph, edges, "lengths" in kind)
    assert path_lengths(graph, np.arange(len(graph))[::-1]) == pytest.approx(expected[::-1])
    assert (graph.targets.dtype == bool) == (graph.lengths is not None) == ("lengths" in kind)
    with pytest.raises(embed.InputError, match="rows"):
        path_lengths(graph, [len(graph)])


@pytest.mark.parametrize(
    ("edges", "options", "message"),
    [
        ([("a", "b")], {}, "no weights"),
        ([("a", "b", 2), ("b", "c", 0)], {}, "length 0"),
        (embed.as_edge_list([("b", "a", 0), ("c", "b", 2)]), {}, "length 0"),
        ([("a", "b", np.inf)], {}, "finite"),
        ([("a", "b", 2), ("b", "a", 3)], {}, "--duplicates"),
        ([("a", "b", 2)], {"undirected": False}, "--undirected"),
    ],
)
def test_lengths_that_make_no_sense_are_refused(edges, options, message):
    with pytest.raises(embed.InputError, match=message):
        embed.Graph(edges, **{"undirected": True, "lengths": True} | options)


@pytest.mark.parametrize("manifold", ["lorentz", "sphere:2,sphere:2", "lorentz:2,lorentz:2", PRODUCT])
def test_ranks_in_a_product_match_the_definition(manifold):
    graph = embed.Graph(random_edges(400), undirected=True)
    model, distances = product_model(graph, manifold)
    # Near neighbors make most tiles out of reach, and random ones none.
    nearest = [
        (graph.names[a], graph.names[b]) for a, row in enumerate(distances) for b in row.argsort()[2:4]
    ]
    for one in graph, embed.Graph(nearest, undirected=True):
        ranks, precisions = [], []
        for node, marks in enumerate(one.targets.toarray()):
            others, row = np.arange(len(one)) != node, distances[node]
            ranks += [1 + np.sum(row[others & ~marks] <= limit) for limit in row[marks]]
            precisions.append(average_precision_score(marks[others], -row[others]))
        assert embed.score(one, model) == pytest.approx((np.mean(ranks), np.mean(precisions), 400))


@pytest.mark.parametrize("lengths", [False, True])
@pytest.mark.parametrize(("manifold", "scaled"), [(PRODUCT, True), (PRODUCT, False), ("lorentz", False)])
def test_distortion_matches_the_definition(monkeypatch, lengths, manifold, scaled):
    monkeypatch.setattr(sys.modules[embed.distortion.__module__], "_PAIRS_A_BLOCK", 1000)
    edges = scattered_edges()
    graph = embed.Graph(edges, undirected=True, lengths=lengths)
    model, distances = product_model(graph, manifold, scaled)
    paths = paths_by_floyd_warshall(graph, edges, lengths)
    connected = np.isfinite(paths) & (paths > 0)
    ratios = distances[connected] / paths[connected]
    expected = min(np.abs(scale * ratios - 1).mean() for scale in ([1] if scaled else 1 / ratios))
    reordered = replace(model, names=model.names[::-1], points=model.points[::-1])
    assert embed.distortion(graph, reordered) == pytest.approx(expected, abs=1e-6)
    recorded = replace(model, edges=graph.pairs, lengths=graph.lengths)
    assert embed.distortion(edges, recorded) == pytest.approx(expected, abs=1e-6)


def test_link_auc_takes_no_ancestor_for_an_unrelated_node():
    whole = embed.Graph(random_edges(60, second_parents=2))
    graph, (model, distances) = whole.hold_out(0.1), product_model(whole)
    absent = distances[np.triu((whole.targets + whole.targets.T).toarray() == 0, 1)]
    reordered = replace(model, names=model.names[::-1], points=model.points[::-1])
    assert embed.link_auc(graph, reordered) == pytest.approx(
        np.mean(distances[*graph.held_out.T][:, None] < absent)
    )


def test_distortion_of_a_perfect_and_of_a_collapsed_model():
    graph = embed.Graph(sparse.eye(3000, k=1), undirected=True)
    line = embed.Embedding(graph.names, 0.3 * np.arange(3000.0)[:, None], "euclidean")
    assert embed.distortion(graph, line, 20) < 1e-12
    assert embed.distortion(graph, replace(line, scales=np.ones(1)), 20) == pytest.approx(0.7)
    assert embed.distortion(graph, replace(line, points=0 * line.points), 20) == 1


@pytest.mark.parametrize(("count", "error"), [(60, 1e-12), (1010, 2e-3)])  # 3 standard errors of the sample
def test_link_auc_matches_scikit_learn(count, error):
    whole = embed.Graph(scattered_edges(count), undirected=True)
    graph, (model, distances) = whole.hold_out(0.1), product_model(whole)
    scored = np.triu(graph.targets.toarray() == 0, 1)
    expected = roc_auc_score(graph.matrix_of(graph.held_out).toarray()[scored], -distances[scored])
    assert embed.link_auc(graph, model) == pytest.approx(expected, abs=error)
    names = np.array(graph.names)
    assert embed.link_auc(whole, model, names[graph.held_out][:, ::-1]) == embed.link_auc(graph, model)
    assert embed.link_auc(graph, embed.Embedding(graph.names, np.zeros((len(graph), 1)), "euclidean")) == 0.5
    with pytest.raises(embed.InputError, match="was trained on"):
        embed.link_auc(graph, replace(model, edges=whole.pairs))
    with pytest.raises(embed.InputError, match="no held-out"):
        embed.link_auc(whole, model)


@pytest.mark.parametrize(
    ("fields", "version"),
    [({}, 1), ({"manifold": "euclidean:1,euclidean:1"}, 2), ({"scales": [2.0]}, 2), ({"lengths": [3.0]}, 2)],
)
def test_a_model_is_saved_in_the_oldest_format_that_holds_it(tmp_path, fields, version):
    model = replace(embed.Embedding(["a", "b"], np.eye(2), "euclidean", np.array([[0, 1]])), **fields)
    model.save(tmp_path / "m.npz")
    with np.load(tmp_path / "m.npz") as stored:
        assert stored["format_version"] == version
    np.testing.assert_equal(vars(embed.Embedding.load(tmp_path / "m.npz")), vars(model))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"manifold": "lorentz:2,sphere:2"}, "points of shape"),
        ({"manifold": "lorentz,sphere"}, "each factor's dimension"),
        ({"manifold": "sphere:2,sphere:3,euclidean:1,poincare:2"}, "off the sphere"),
        ({"scales": np.ones(3)}, "scales"),
        ({"scales": np.array([1, 1, np.nan, 1])}, "scales"),
        ({"lengths": np.ones(1)}, "lengths"),
        ({"edges": np.array([[0, 1]]), "lengths": np.zeros(1)}, "lengths"),
    ],
)
def test_a_product_whose_parts_do_not_fit_is_refused(fields, message):
    graph = embed.Graph(random_edges(9))
    with pytest.raises(embed.InputError, match=message):
        embed.score(graph, replace(product_model(graph)[0], **fields))
