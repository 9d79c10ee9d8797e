"""The loss against its formula, and training against known reconstructions."""

import sys

import numba
import numpy as np
import pytest
import torch

from riemtorch import embed
from riemtorch.embed.fitting.rank.autograd import AutogradLoss
from riemtorch.embed.fitting.rank.coordinates import COORDINATES
from riemtorch.embed.fitting.rank.fused import FusedLoss
from riemtorch.embed.fitting.rank.recipe import Stage
from riemtorch.embed.fitting.rank.sampling import SLACK
from riemtorch.embed.graphs.forest import spanning_forest
from riemtorch.kernels.cpu import approximate
from tests.support.catalogue import assert_close
from tests.support.hierarchies import MANIFOLDS, brute_force_score, random_edges

STAGE = Stage(sharpness=1.5, urgency=2.0, softening=2.0)
SEPARATIONS = {
    "lorentz": lambda distance: 2 * distance.cosh() - 2,
    "poincare": lambda distance: 2 * distance.cosh() - 2,
    "euclidean": torch.square,
    "sphere": lambda distance: 2 - 2 * distance.cos(),
}
LOSSES = [("lorentz", True), *((space, False) for space in MANIFOLDS)]


def make_loss(space, fused, dim=3, radius=1.0, **options):
    rng, coordinates = np.random.default_rng(0), COORDINATES[space]
    forest = spanning_forest(embed.Graph([(*edge, rng.uniform(1, 3)) for edge in random_edges(60)]))
    loss = FusedLoss(forest, rng, **options) if fused else AutogradLoss(coordinates, forest, rng, **options)
    points = coordinates.start(torch.from_numpy(radius * rng.standard_normal((len(forest.sizes), dim))))
    return loss, points, np.flatnonzero(loss.target_counts)


@pytest.mark.parametrize("dim", [3, 19])
@pytest.mark.parametrize(("space", "fused"), LOSSES)
def test_the_gradient_is_that_of_the_formula(space, fused, dim):
    loss, parameters, nodes = make_loss(space, fused, dim, least_slope=0.0)
    manifold, targets, leaves = MANIFOLDS[space], loss.forest.targets, parameters.clone().requires_grad_()
    if space == "lorentz":
        points = 2 * leaves[:, :1] * leaves - torch.eye(dim + 1)[0]
    else:
        points = COORDINATES[space].points(leaves)
    cost, nearest = 0, []
    for node, row in zip(nodes, loss.negatives(nodes, 7), strict=True):
        negatives, wanted = row[row != node], targets[[node]]
        assert len(set(negatives) - set(wanted.indices)) == len(negatives)
        to_wanted, to_negatives = (
            (SEPARATIONS[space](manifold.dist(points[node], points[rows])) + STAGE.softening).log()
            for rows in (wanted.indices, negatives)
        )
        own, crowd = (-STAGE.sharpness * to_wanted).exp(), (-STAGE.sharpness * to_negatives).exp().sum()
        hurry = 1 + STAGE.urgency * (to_wanted - to_negatives.min() - SLACK).clamp_min(0).detach()
        weights = torch.from_numpy(wanted.data / targets.data.mean())
        cost = cost - (weights * hurry * (own / (own + crowd)).log()).sum() / STAGE.sharpness
        nearest.append(negatives[to_negatives.argmin()])
    cost.backward()
    gradient = loss.evaluate(parameters, nodes, STAGE, 7)[1].to_dense()
    found, expected = (manifold.egrad2rgrad(parameters, g) for g in (gradient, leaves.grad))
    assert_close(found, expected, 1e-5)  # the kernel's exp and log hold 1e-7
    assert loss.remembered[nodes, 0].tolist() == nearest


@pytest.mark.parametrize("fused", [True, False])
def test_dropping_small_slopes_has_no_bias(fused):
    def gradients(**options):
        loss, points, nodes = make_loss("lorentz", fused, **options)
        remembered = loss.remembered.copy()
        for seed in range(400):
            loss.remembered[:] = remembered
            yield loss.evaluate(points, nodes, STAGE, seed)[1].to_dense()

    errors = torch.stack([a - b for a, b in zip(gradients(), gradients(least_slope=0.0), strict=True)])
    assert errors.std(0).min() > 1e-4
    assert (errors.mean(0).abs() < 4.5 * errors.std(0) / 400**0.5).all()


def test_approximate_exp_and_log():
    exp, log = numba.njit(lambda x: approximate.exp(x)), numba.njit(lambda x: approximate.log(x))
    powers = np.r_[np.linspace(-300, 300, 2001), np.linspace(-1, 1, 200)]
    np.testing.assert_allclose([exp(x) for x in powers], np.exp(powers), rtol=1e-7)
    np.testing.assert_allclose([log(x) for x in np.exp(powers)], powers, rtol=1e-7, atol=1e-15)


@pytest.mark.parametrize(
    ("dim", "second_parents", "options"),
    [
        (2, 999, {}),
        (3, 999, {}),
        (5, 9, {}),
        (10, 9, {}),
        (5, 9, {"manifold": "poincare"}),
        (10, 9, {"optimizer": "psgd"}),
        *(
            pytest.param(10, 9, {"optimizer": name}, marks=pytest.mark.slow)
            for name in embed.OPTIMIZERS
            if name not in ("adam", "psgd")
        ),
    ],
    ids=str,
)
def test_a_forest_is_reconstructed(dim, second_parents, options):
    graph = embed.Graph(random_edges(120, second_parents=second_parents))
    training = embed.Training(graph, dim, epochs=100, **options)
    start, model = training.embedding(), training.run()
    assert MANIFOLDS[model.manifold].check_point_on_manifold(torch.from_numpy(model.points))
    assert brute_force_score(model, graph.targets)[1] > max(0.95, brute_force_score(start, graph.targets)[1])


@pytest.mark.parametrize("space", MANIFOLDS)
def test_a_ring_keeps_its_neighbors_in_every_space(space, device):
    graph = embed.Graph([(i, (i + 1) % 30) for i in range(30)], undirected=True)
    model = embed.train(graph, 3, manifold=space, epochs=100, device=device)
    assert brute_force_score(model, graph.targets) == (1, 1)


def test_a_heavy_edge_wins_where_not_all_can_be_kept():
    for heavy in ("b", "c", "d"):
        edges = [("a", b, 50 if b == heavy else 1) for b in "bcd"] + [(b, b + "2", 1) for b in "bcd"]
        model = embed.train(embed.Graph(edges, undirected=True), 1, manifold="euclidean", epochs=200)
        assert embed.neighbors(model, "a", k=1)[0][0] == heavy


def test_the_seed_decides_the_result_whatever_the_order_or_the_threads():
    edges, threads = random_edges(900), torch.get_num_threads()
    points = embed.train(edges, 4, epochs=5).points
    torch.set_num_threads(3)
    try:
        assert np.array_equal(points, embed.train(edges[::-1], 4, epochs=5).points)
    finally:
        torch.set_num_threads(threads)
    assert not np.array_equal(points, embed.train(edges, 4, epochs=5, seed=1).points)


@pytest.mark.parametrize("space", ["lorentz", "poincare"])
def test_long_steps_stay_within_float64(space):
    graph = embed.Graph([(i, (i - 1) // 3) for i in range(1, 40)])
    points = torch.from_numpy(embed.train(graph, 2, manifold=space, epochs=300, lr=1.0).points)
    assert 20 < MANIFOLDS[space].dist0(points).max() < 34


@pytest.mark.parametrize(
    "options",
    [
        {"manifold": "sphere"},
        {"manifold": "lorentz:2,sphere:2"},
        {"manifold": "lorentz:2,sphere:2", "objective": "distortion"},
        {"manifold": "auto", "objective": "distortion"},
        *({"optimizer": name} for name in embed.OPTIMIZERS),
    ],
    ids=str,
)
def test_a_run_resumes_exactly(tmp_path, monkeypatch, options):
    graph, path = random_edges(80), tmp_path / "checkpoint"
    whole = embed.train(graph, 4, epochs=6, **options)
    run_epoch, seen = embed.Training._run_epoch, []

    def interrupted(training):
        seen.append(training.epoch)
        if len(seen) == 4:
            raise KeyboardInterrupt
        return run_epoch(training)

    monkeypatch.setattr(embed.Training, "_run_epoch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        embed.train(graph, 4, epochs=6, checkpoint=path, checkpoint_every=0, **options)
    monkeypatch.delattr("riemtorch.embed.fitting.training._trial")  # the checkpoint names the space
    resumed = embed.train(graph, 4, epochs=6, checkpoint=path, resume=True, **options)
    assert seen == [0, 1, 2, 3, 3, 4, 5]
    assert np.array_equal(resumed.points, whole.points) and np.array_equal(resumed.scales, whole.scales)


def test_a_checkpoint_of_another_run_is_refused_and_kept(tmp_path):
    path, edges = tmp_path / "checkpoint", random_edges(30)
    embed.train(edges, 4, epochs=2, checkpoint=path, checkpoint_every=0)
    stored = path.read_bytes()
    for other, seed, message in [(edges, 1, "seed 0, not 1"), (random_edges(30, 1), 0, "other edges")]:
        with pytest.raises(embed.InputError, match=message):
            embed.train(other, 4, epochs=2, seed=seed, checkpoint=path, resume=True)
    assert path.read_bytes() == stored
    path.write_bytes(stored[:-99])
    with pytest.raises(embed.InputError, match="damaged"):
        embed.train(edges, 4, epochs=2, checkpoint=path, resume=True)


class NarrowIntegers:
    """NumPy 1 on Windows, whose default integer has 32 bits."""

    def __getattr__(self, name):
        if name not in ("arange", "array", "asarray", "full", "cumsum", "append", "concatenate"):
            return getattr(np, name)

        def narrowed(*args, **options):
            result = getattr(np, name)(*args, **options)
            asked = any(
                a is np.int64 or getattr(a, "dtype", None) == np.int64
                for given in (*args, *options.values())
                for a in (given if isinstance(given, list | tuple) else [given])
            )
            return result.astype(np.int32) if result.dtype == np.int64 and not asked else result

        return narrowed


@pytest.mark.parametrize("space", ["lorentz", "euclidean"])
def test_training_and_scoring_do_not_depend_on_numpys_default_integer(space, monkeypatch):
    def run():
        graph = embed.Graph(random_edges(100)).hold_out(0.05)
        model = embed.train(graph, 4, manifold=space, epochs=3)
        return model.points.tolist(), embed.score(graph, model)

    expected = run()  # which also compiles the kernels, with NumPy itself
    for name, module in list(sys.modules.items()):
        if name.startswith("riemtorch.embed") and hasattr(module, "np"):
            monkeypatch.setattr(module, "np", NarrowIntegers())
    assert run() == expected
