import itertools
import json

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.stats import mannwhitneyu

from riemtorch import cli, embed
from riemtorch.embed.fitting.links.fit import LinksFitter
from riemtorch.embed.fitting.links.walks import RandomWalk
from tests.support.hierarchies import write_edges


def matrix(count, pairs, weights=None):
    weights = np.ones(len(pairs)) if weights is None else weights
    return sparse.csr_array((weights, np.transpose(pairs)), shape=(count, count))


def graph_of(count, pairs, weights=None):
    return embed.Graph(matrix(count, pairs, weights), undirected=True)


def fit(graph, dim=None, **options):
    return embed.train(graph, dim, objective="links", **options)


def distances(model):
    """Between all nodes, by the textbook's formulas."""
    total, column = 0, 0
    for factor, scale in zip(model.manifold.split(","), model.scales, strict=True):
        kind, _, dim = factor.partition(":")
        width = int(dim) + (kind in ("lorentz", "sphere")) if dim else model.points.shape[1]
        x, column = model.points[:, column : column + width], column + width
        gaps, room = np.linalg.norm(x[:, None] - x, axis=2), 1 - (x**2).sum(1)
        if kind == "lorentz":
            gaps = np.arccosh((2 * np.outer(x[:, 0], x[:, 0]) - x @ x.T).clip(1))
        elif kind == "poincare":
            gaps = np.arccosh(1 + 2 * gaps**2 / np.outer(room, room))
        elif kind == "sphere":
            gaps = 2 * np.arcsin((gaps / 2).clip(max=1))
        total += (scale * gaps) ** 2
    return np.sqrt(total)


class Drawn:
    """A graph drawn from known chances of edges, less a fifth of its edges."""

    def __init__(self, chances):
        rng, self.chances = np.random.default_rng(0), chances
        edges = rng.random(chances.shape) < chances
        self.absent, pairs = np.argwhere(np.triu(~edges, 1)), np.argwhere(np.triu(edges, 1))
        self.missing, self.kept = np.split(rng.permutation(pairs), [len(pairs) // 5])
        self.graph = graph_of(len(chances), self.kept)

    def auc(self, scores):
        present, absent = scores[tuple(self.missing.T)], scores[tuple(self.absent.T)]
        return mannwhitneyu(present, absent).statistic / len(present) / len(absent)

    def common_neighbors(self):
        edges = self.graph.targets.astype(float)
        return (edges @ edges).toarray()


@pytest.fixture(scope="module")
def hyperbolic():
    """Nodes on a circle, where the popular ones reach farther (Krioukov et al. 2010)."""
    rng = np.random.default_rng(1)
    reach, angles = (1 - rng.random(300)) ** -0.6, rng.random(300)
    gaps = 0.5 - abs(0.5 - abs(angles[:, None] - angles))
    return Drawn(1 / (1 + (300 * gaps / (0.6 * np.outer(reach, reach))) ** 3))


@pytest.fixture(scope="module")
def communities():
    """Within a community all edges are equally likely, so to learn single ones is to overfit."""
    groups = np.arange(300) % 6
    return Drawn(np.where(groups[:, None] == groups, 0.2, 0.004))


def test_it_predicts_almost_as_well_as_the_true_chances(hyperbolic):
    auc = hyperbolic.auc(-distances(fit(hyperbolic.graph, 8, epochs=200)))
    assert auc > hyperbolic.auc(hyperbolic.chances) - 0.04
    assert auc > hyperbolic.auc(hyperbolic.common_neighbors()) + 0.04


@pytest.mark.parametrize(
    "options",
    [{"manifold": name} for name in ("poincare", "euclidean", "sphere", "lorentz:4,sphere:2,euclidean:2")]
    + [{"optimizer": name} for name in embed.OPTIMIZERS],
    ids=str,
)
def test_every_space_and_optimizer_learns_links(hyperbolic, options):
    start, end = (hyperbolic.auc(-distances(fit(hyperbolic.graph, 8, epochs=n, **options))) for n in (0, 60))
    assert end > max(start + 0.005, hyperbolic.auc(hyperbolic.common_neighbors()))


def test_stopping_early_beats_training_to_the_end(communities, monkeypatch):
    training = embed.Training(communities.graph, 16, objective="links")
    stopped = communities.auc(-distances(training.run()))
    assert training.epoch < training.settings["epochs"] / 2
    assert stopped > communities.auc(communities.chances) - 0.02
    monkeypatch.setattr("riemtorch.embed.fitting.links.fit._SET_ASIDE", 0)
    assert stopped > communities.auc(-distances(fit(communities.graph, 16))) + 0.005


def test_the_edges_that_were_set_aside_are_given_back():
    """Disjoint pairs: no other edge says anything about one that was set aside."""
    pairs = np.arange(400).reshape(-1, 2)
    lengths = distances(fit(graph_of(400, pairs), 8, epochs=20))
    np.fill_diagonal(lengths, np.inf)
    assert np.array_equal(lengths.argmin(1), np.arange(400) ^ 1)


def test_isolated_nodes_lie_nearest_to_hubs_and_do_not_look_linked(hyperbolic):
    graph = graph_of(320, hyperbolic.kept)
    lengths, degrees = distances(fit(graph, 8, epochs=100)), np.diff(graph.targets.indptr)
    assert lengths[300:, np.argsort(degrees)[-10:]].mean() < lengths[300:, degrees == 1].mean()
    apart = lengths[300:, 300:][~np.eye(20, dtype=bool)]
    assert np.median(apart) > np.quantile(lengths[tuple(hyperbolic.missing.T)], 0.75)


@pytest.mark.parametrize("unit", [1, 1e-200, 4e307])
def test_a_step_follows_the_weights_or_jumps(unit):
    walk = RandomWalk(graph_of(5, [(1, 2), (1, 3), (2, 3)], unit * np.array([1.0, 4, 2])))
    follows = np.array(
        [[0] * 5, [0, 0, 1 / 5, 4 / 5, 0], [0, 1 / 3, 0, 2 / 3, 0], [0, 2 / 3, 1 / 3, 0, 0], [0] * 5]
    )
    degrees = np.array([0, 2, 2, 2, 0])
    jumps = (0.1 / (degrees + 0.1))[:, None]
    ends = walk.step(np.repeat(np.arange(5)[:, None], 40_000, 1), np.random.default_rng(0))
    found = [np.bincount(row, minlength=5) / len(row) for row in ends]
    np.testing.assert_allclose(found, (1 - jumps) * follows + jumps * (degrees + 1) / 11, atol=0.01)


def test_heavy_edges_end_shorter():
    pairs, heavy = np.array([(i, (i + 1) % 20) for i in range(20)]), np.arange(20) % 2 == 0
    lengths = distances(fit(graph_of(20, pairs, np.where(heavy, 20.0, 1)), 4, epochs=80))[tuple(pairs.T)]
    assert lengths[heavy].max() < lengths[~heavy].min()


@pytest.mark.parametrize("manifold", ["lorentz", "euclidean:1,sphere:1,poincare:1"])
@pytest.mark.parametrize(
    ("count", "pairs"),
    [
        (2, [(0, 1)]),
        (3, [(0, 1), (1, 2)]),
        (5, [(0, 1), (2, 3)]),
        (25, list(itertools.combinations(range(25), 2))),
    ],
    ids=["edge", "path", "disconnected", "complete"],
)
def test_small_graphs(count, pairs, manifold):
    graph = graph_of(count, pairs)
    lengths, edges = distances(fit(graph, 3, manifold=manifold, epochs=60)), graph.targets.toarray()
    assert lengths[edges].max() < lengths[np.triu(~edges, 1)].min(initial=np.inf)


def test_auto_prefers_hyperbolic_space_for_a_graph_drawn_from_it(hyperbolic):
    training = embed.Training(hyperbolic.graph, 3, objective="links", manifold="auto")
    assert training.settings["manifold"] == "lorentz"
    assert training.tried["lorentz"] < training.tried["sphere"] < 0.5


def test_an_earlier_model_keeps_its_layout_and_takes_new_nodes(communities):
    old = fit(communities.graph, 8, epochs=40)
    added = [(300, node) for node in range(0, 60, 6)]
    new = distances(fit(graph_of(301, np.vstack([communities.kept, added])), init=old, epochs=40))
    assert np.corrcoef(new[:300, :300].ravel(), distances(old).ravel())[0, 1] > 0.99
    assert (np.argsort(new[300, :300])[:20] % 6 == 0).all()


@pytest.mark.parametrize("stop", [4, 10, 13], ids=["in the probe", "at its end", "after it"])
def test_a_run_resumes_exactly(hyperbolic, tmp_path, monkeypatch, stop):
    options = {"manifold": "lorentz:3,sphere:2", "epochs": 20, "checkpoint": tmp_path / "checkpoint"}
    whole, run_epoch, seen = fit(hyperbolic.graph, **options), LinksFitter.run_epoch, []

    def interrupted(self, epoch, rng):
        seen.append(epoch)
        if len(seen) == stop + 1:
            raise KeyboardInterrupt
        return run_epoch(self, epoch, rng)

    monkeypatch.setattr(LinksFitter, "run_epoch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit(hyperbolic.graph, checkpoint_every=0, **options)
    resumed = fit(hyperbolic.graph, resume=True, **options)
    assert seen[stop : stop + 2] == [stop, stop]
    assert np.array_equal(resumed.points, whole.points)
    assert np.array_equal(resumed.scales, whole.scales)


@pytest.mark.slow
@pytest.mark.parametrize("manifold", ["lorentz", "lorentz:5,sphere:5"])
def test_the_number_of_threads_changes_nothing(manifold, monkeypatch):
    monkeypatch.setattr("riemtorch.embed.fitting.links.fit._SET_ASIDE", 0)
    pairs = np.random.default_rng(0).integers(40_001, size=(60_000, 2))
    graph, threads, models = graph_of(40_001, np.unique(np.sort(pairs), axis=0)), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            models.append(fit(graph, manifold=manifold, epochs=4))
    finally:
        torch.set_num_threads(threads)
    assert np.array_equal(models[0].points, models[1].points)
    assert np.array_equal(models[0].scales, models[1].scales)


def run_command(tmp_path, capsys, pairs, *options):
    command = ["embed", write_edges(tmp_path / "edges.tsv", pairs), "--out", str(tmp_path / "model.npz")]
    assert cli.main([*command, "--objective", "links", "--json", *options]) == 0
    printed = capsys.readouterr()
    return json.loads(printed.out, parse_constant=pytest.fail), printed.err


def test_the_command_says_how_it_stopped(communities, tmp_path, capsys):
    result, said = run_command(tmp_path, capsys, communities.kept, "--epochs", "20")
    facts, model = result["early_stopping"], embed.Embedding.load(tmp_path / "model.npz")
    rows = np.argsort(np.array(model.names, int))
    assert facts["auc"] == pytest.approx(communities.auc(-distances(model)[rows][:, rows]), abs=0.05)
    assert facts["edges"] == len(communities.kept) // 10
    assert facts["best_epoch"] <= facts["stopped_after"] <= 10
    assert f"AUC {facts['auc']:.4f}" in said and f"stopped after epoch {facts['stopped_after']}" in said
    assert said.count("MAP") == 1 and "start" not in result

    result, said = run_command(tmp_path, capsys, communities.kept[:150], "--epochs", "4")
    assert result["early_stopping"] is None and "no edges were set aside" in said


def test_a_space_that_diverges_leaves_valid_json(communities, tmp_path, capsys):
    options = ["--manifold", "auto", "--dim", "3", "--epochs", "5", "--lr", "1000"]
    result, _ = run_command(tmp_path, capsys, communities.kept, *options)
    assert result["tried"]["lorentz"] is None and result["settings"]["manifold"] != "lorentz"
