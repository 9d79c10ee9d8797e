"""Distortion against spaces that hold a graph exactly, and the choice of a space."""

import json

import numpy as np
import pytest
import torch
from scipy.sparse import csgraph
from scipy.spatial.distance import pdist

from riemtorch import cli, embed
from riemtorch.embed.fitting.distortion import landmarks
from riemtorch.embed.fitting.distortion.loss import evaluate
from riemtorch.embed.fitting.product import from_origin
from riemtorch.embed.spaces import factors_of, parts_of
from tests.support.catalogue import assert_close
from tests.support.hierarchies import MANIFOLDS, random_edges, write_edges


def distances(model):
    factors = factors_of(model.manifold, model.settings["dim"])
    parts = map(torch.from_numpy, parts_of(model.points, factors))
    squares = [
        (scale * MANIFOLDS[factor.kind].dist(x[:, None], x)) ** 2
        for factor, scale, x in zip(factors, model.scales, parts, strict=True)
    ]
    return sum(squares).sqrt().numpy()


def errors(graph, model):
    paths = csgraph.shortest_path(graph.matrix_of(graph.pairs, graph.lengths).astype(float))
    joined = np.isfinite(paths) & (paths > 0)
    return np.abs(distances(model)[joined] / paths[joined] - 1)


def cycle(count, prefix="n"):
    return [(f"{prefix}{i:03}", f"{prefix}{(i + 1) % count:03}") for i in range(count)]


def fit(graph, dim=None, **options):
    return embed.train(graph, dim, objective="distortion", **{"epochs": 200} | options)


def test_the_gradient_is_that_of_the_formula():
    factors, generator = factors_of("lorentz:3,sphere:2,euclidean:2"), torch.Generator().manual_seed(0)
    nodes, partners = (
        [from_origin(f, torch.randn(count, f.dim, generator=generator).double()) for f in factors]
        for count in (7, 5)
    )
    paths = 1 + 3 * torch.rand(7, 5, generator=generator)
    log_scales = torch.tensor([0.2, -0.4, 0.1]).double().requires_grad_()
    scales = log_scales.detach().exp().tolist()
    terms = evaluate(factors, scales, nodes, partners, paths)

    leaves = [x.clone().requires_grad_() for x in nodes]
    parts = [MANIFOLDS[f.kind].dist(x[:, None], y) for f, x, y in zip(factors, leaves, partners, strict=True)]
    ratios = (torch.stack(parts, -1) * log_scales.exp()).norm(dim=-1) / paths
    torch.nn.functional.smooth_l1_loss(ratios, torch.ones_like(ratios), reduction="sum", beta=0.01).backward()
    assert terms.errors == pytest.approx((ratios - 1).abs().sum().item(), rel=1e-5)
    assert_close(terms.log_scales, log_scales.grad, 1e-4)
    for factor, scale, x, leaf, gradient in zip(factors, scales, nodes, leaves, terms.points, strict=True):
        tangent = MANIFOLDS[factor.kind].egrad2rgrad
        assert_close(tangent(x, scale * gradient), tangent(x, leaf.grad), 1e-4)


def test_a_cycle_becomes_a_great_circle():
    graph = embed.Graph(cycle(40), undirected=True)
    model = fit(graph, 2, manifold="sphere", epochs=400)
    assert errors(graph, model).mean() < 0.005
    assert model.scales[0] == pytest.approx(40 / (2 * np.pi), rel=0.02)


@pytest.mark.parametrize("unit", [1e-30, 1.0, 1e30])
def test_lengths_in_a_plane_are_recovered_in_any_unit(unit):
    lengths = unit * pdist(np.random.default_rng(0).random((25, 2)))
    edges = [(f"n{a}", f"n{b}", w) for a, b, w in zip(*np.triu_indices(25, 1), lengths, strict=True)]
    graph = embed.Graph(edges, undirected=True, lengths=True)
    model = fit(graph, 2, manifold="euclidean")
    assert errors(graph, model).mean() < 0.002
    assert np.array_equal(model.lengths, graph.lengths)


@pytest.mark.parametrize("space", ["lorentz", "poincare"])
def test_a_star_learns_the_curvature_that_no_flat_space_has(space):
    # In a flat space with radius r, leaves are on average at most r·√(2n/(n - 1)) apart.
    graph = embed.Graph([(f"leaf{i}", "hub") for i in range(4)], undirected=True)
    assert errors(graph, fit(graph, 3, manifold=space, epochs=600)).max() < 0.03
    assert errors(graph, fit(graph, 3, manifold="euclidean")).max() > 0.1


def test_a_few_landmarks_place_every_node(monkeypatch):
    monkeypatch.setattr(landmarks, "landmark_count", lambda nodes: 20)
    graph = embed.Graph(cycle(200)[:-1], undirected=True)
    assert errors(graph, fit(graph, 1, manifold="euclidean")).mean() < 0.01


def test_components_keep_their_shapes_and_stay_apart(monkeypatch):
    monkeypatch.setattr(landmarks, "landmark_count", lambda nodes: 10)
    edges = [edge for part in range(60) for edge in cycle(4, f"p{part:02}_")[:-1]]
    graph = embed.Graph([*edges, ("alone", "alone")], undirected=True)
    model = fit(graph, 4, manifold="euclidean")
    assert errors(graph, model).mean() < 0.01
    parts = csgraph.connected_components(graph.targets)[1]
    assert np.median(distances(model)[parts[:, None] != parts]) > np.mean([1, 1, 1, 2, 2, 3])


@pytest.mark.parametrize("space", ["lorentz", "sphere", "euclidean:1,lorentz:2", "auto"])
def test_one_edge(space):
    graph = embed.Graph([("a", "b")], undirected=True)
    assert errors(graph, fit(graph, 3, manifold=space)).max() < 0.01


@pytest.mark.parametrize("optimizer", embed.OPTIMIZERS)
def test_every_optimizer_rounds_a_cycle(optimizer):
    graph = embed.Graph(cycle(12), undirected=True)
    epochs = 500 if optimizer in ("sgd", "shampoo", "soap") else 200
    assert errors(graph, fit(graph, 2, manifold="sphere", optimizer=optimizer, epochs=epochs)).mean() < 0.03


@pytest.mark.parametrize(
    ("edges", "kind"),
    [(cycle(30), "sphere"), (random_edges(40, second_parents=99), "lorentz")],
    ids=["cycle", "tree"],
)
def test_the_command_chooses_the_space_that_fits(tmp_path, capsys, edges, kind):
    path, out = write_edges(tmp_path / "edges.tsv", edges), str(tmp_path / "model.npz")
    flags = ["--objective", "distortion", "--manifold", "auto", "--dim", "3", "--epochs", "150", "--out", out]
    assert cli.main(["embed", path, *flags, "--json"]) == 0
    printed, model = capsys.readouterr(), embed.Embedding.load(out)
    tried = json.loads(printed.out)["tried"]
    assert model.manifold == kind == min(tried, key=tried.get) and f"chose {kind}" in printed.err
    measured = errors(embed.Graph(edges, undirected=True), model).mean()
    assert json.loads(printed.out)["distortion"] == pytest.approx(measured)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"manifold": "lorentz:2,sphere:2", "dim": 5}, "has 4 dimensions, but dim is 5"),
        ({"manifold": "lorentz,sphere"}, "each factor's dimension"),
        ({"manifold": "lorentz:0"}, "each factor's dimension"),
        ({"manifold": "lorentz:4000,sphere:4000"}, "at most 4,096"),
        ({"objective": "distortion"}, "needs an undirected graph"),
        ({"objective": "stress"}, "objective must be one of"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(embed.InputError, match=message):
        embed.train(embed.Graph(random_edges(9)), **options)


def test_short_edges_do_not_drown_the_long_ones():
    """Hyperbolic space holds any tree nearly exactly (Sarkar 2011), however its lengths are spread."""
    lengths = np.random.default_rng(0).lognormal(0, 2.5, 126)
    graph = embed.Graph([(i + 1, i // 2, x) for i, x in enumerate(lengths)], undirected=True, lengths=True)
    assert errors(graph, fit(graph, epochs=500)).mean() < 0.05


def test_the_command_says_when_it_leaves_weights_unused(tmp_path, capsys):
    edges = write_edges(tmp_path / "edges.tsv", [(*edge, 2.5) for edge in cycle(5)])
    command = ["embed", edges, "--out", str(tmp_path / "m.npz"), "--objective", "distortion", "--epochs", "0"]
    for flags in ([], ["--lengths"]):
        assert cli.main(command + flags) == 0
        assert ("counts as length 1" in capsys.readouterr().out) == (not flags)
