import gzip

import numpy as np
import pytest
import torch
from catalogue import assert_close, sparse_rows
from scipy.sparse.csgraph import shortest_path

import riemtorch as rt
from riemtorch import cli, embed
from riemtorch.embed import hierarchy as hierarchy_module
from riemtorch.embed.objective import sample_terms

EDGES = [("dog", "animal"), ("São Paulo", "city"), ("007", "NA")]
TEXT = "".join(f"{child}\t{parent}\n" for child, parent in EDGES)


def random_edges(count, seed=0):
    """A forest of two trees in which some nodes have a second parent."""
    rng = np.random.default_rng(seed)
    edges = [(i, rng.integers(i)) for i in range(2, count)] + [
        (i, rng.integers(i)) for i in range(9, count, 9)
    ]
    return [(f"n{child:03}", f"n{parent:03}") for child, parent in edges]


def brute_force_score(hierarchy, points):
    points = torch.from_numpy(points)
    distances = rt.Lorentz().dist(points[:, None], points).numpy()
    related = hierarchy.ancestors.toarray()
    ranks, precisions = [], []
    for node in hierarchy.with_ancestors():
        others = [d for i, d in enumerate(distances[node]) if i != node and not related[node, i]]
        wanted = sorted(distances[node, related[node]])
        own = [1 + np.count_nonzero(np.array(others) <= distance) for distance in wanted]
        ranks += own
        precisions.append(np.mean([(i + 1) / (i + rank) for i, rank in enumerate(own)]))
    return np.mean(ranks), np.mean(precisions)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        gzip.compress(TEXT.encode()),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        f"# a comment\n\nChild\tParent\n{TEXT}\t\n".encode(),
        "".join(f'"{parent}"\t{child} \n' for child, parent in [("child", "parent"), *EDGES]).encode(),
    ],
)
def test_forms_of_one_file(tmp_path, data):
    (tmp_path / "edges").write_bytes(data)
    assert embed.read_edges(tmp_path / "edges") == EDGES


def test_closure_matches_scipy():
    edges = random_edges(60)
    hierarchy = embed.Hierarchy([*edges, edges[0], ("n005", "n005")])
    direct = np.zeros((len(hierarchy),) * 2)
    for child, parent in edges:
        direct[hierarchy.names.index(child), hierarchy.names.index(parent)] = 1
    steps = shortest_path(direct)
    assert (hierarchy.ancestors.toarray() == (np.isfinite(steps) & (steps > 0))).all()
    assert hierarchy.ancestors.nnz == hierarchy.ancestors.toarray().sum()


def test_a_closure_past_the_limit_is_refused(monkeypatch):
    with pytest.raises(embed.InputError, match="closure"):
        embed.Hierarchy((str(i + 1), str(i)) for i in range(30_000))
    monkeypatch.setattr(hierarchy_module, "MOST_CLOSURE_EDGES", 5)
    with pytest.raises(embed.InputError, match="closure"):
        embed.Hierarchy(("leaf", str(i)) for i in range(6))


def test_loss_and_gradient_match_autograd():
    manifold = rt.Lorentz()
    points = manifold.random(8, 4, dtype=torch.float64).detach().requires_grad_()
    ancestors, negatives = np.array([1, 2], np.int32), np.array([3, 5, 6])
    rows, values = np.empty(6, np.int64), np.empty((6, 4))
    loss, used, _ = sample_terms(points.detach().numpy(), 0, ancestors, negatives, 1.5, rows, values, 0)
    weights = torch.exp(-1.5 * manifold.dist(points[0], points))
    expected = -(weights[1:3] / (weights[1:3] + weights[negatives].sum())).log().sum()
    expected.backward()
    gradient = sparse_rows(rows[:used], torch.from_numpy(values[:used]), points.shape).to_dense()
    assert loss == pytest.approx(expected.item())
    assert_close(manifold.egrad2rgrad(points, gradient), manifold.egrad2rgrad(points, points.grad))


@pytest.mark.parametrize("std", [0.0, 1.0, 12.0], ids=["all-tied", "near", "far"])
def test_score_matches_brute_force(std):
    hierarchy = embed.Hierarchy(random_edges(50))
    points = rt.Lorentz().random(len(hierarchy), 4, std=std, dtype=torch.float64).numpy()
    result = embed.score(hierarchy, embed.Embedding(hierarchy.names, points))
    assert result[:2] == pytest.approx(brute_force_score(hierarchy, points))


@pytest.mark.parametrize("dim", [3, 10])
def test_a_forest_is_reconstructed_and_the_seed_decides_the_result(dim):
    edges = random_edges(120)
    hierarchy = embed.Hierarchy(edges)
    points = embed.train(hierarchy, dim).points
    assert brute_force_score(hierarchy, points)[1] > 0.85
    assert np.array_equal(points, embed.train(embed.Hierarchy(reversed(edges)), dim).points)
    assert not np.array_equal(points, embed.train(hierarchy, dim, seed=1).points)


def test_the_command_embeds_the_mammals(tmp_path, capsys):
    out = tmp_path / "model.npz"
    assert cli.main(["embed", "--dataset", "mammals", "--out", str(out)]) == 0
    with np.load(out, allow_pickle=False) as stored:
        assert (stored["manifold"], stored["format_version"]) == ("lorentz", 1)
        assert stored["points"].shape == (1182, 11)
    hierarchy, model = (
        embed.Hierarchy(embed.read_edges(embed.dataset_path("mammals"))),
        embed.Embedding.load(out),
    )
    assert model.names == hierarchy.names
    mean_rank, precision = brute_force_score(hierarchy, model.points)
    assert mean_rank <= 1.1
    assert precision >= 0.98
    printed = capsys.readouterr()
    assert f"mean rank {mean_rank:.3f}, MAP {precision:.4f}" in printed.out
    assert "6,542 in the closure" in printed.out
    assert "100%" in printed.err


def test_the_smallest_hierarchy(tmp_path, capsys):
    (tmp_path / "edges").write_text("a\tb\n")
    assert (
        cli.main(["embed", str(tmp_path / "edges"), "--dim", "1", "--out", str(tmp_path / "exact.name")]) == 0
    )
    assert "MAP 1.0000" in capsys.readouterr().out
    assert embed.Embedding.load(tmp_path / "exact.name").names == ["a", "b"]


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        (None, [], "cannot read"),
        (b"", [], "no edges"),
        (b"a\ta\n", [], "nothing to embed"),
        (b"a\tb\nc,d\n", [], "line 2"),
        (b"a\tb\t0.5\n", [], "line 1"),
        (b"a\tb\n\xe9\tb\n", [], "line 2: this is not UTF-8"),
        (gzip.compress(b"a\tb\n")[:-6], [], "damaged"),
        (b"a\tb\nb\tc\nc\ta\n", [], "a -> b -> c -> a"),
        (b"a\tb\n", ["--dim", "0"], "dim must be"),
        (b"a\tb\n", ["--epochs", "-1"], "epochs must be"),
        (b"a\tb\n", ["--out", "missing/model.npz"], "folder"),
        (b"a\tb\n", ["--out", "."], "not a regular file"),
        (b"a\tb\n", ["--out", "edges"], "overwrite"),
    ],
)
def test_bad_input_leaves_an_earlier_model_whole(tmp_path, monkeypatch, capsys, data, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.npz").write_bytes(b"earlier")
    if data is not None:
        (tmp_path / "edges").write_bytes(data)
    assert cli.main(["embed", "edges", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "model.npz").read_bytes() == b"earlier"


def test_a_first_edge_that_looks_like_a_header(tmp_path):
    (tmp_path / "edges").write_text("target\tsource\nx\ttarget\n")
    assert embed.read_edges(tmp_path / "edges") == [("target", "source"), ("x", "target")]


def test_long_training_in_few_dimensions_stays_within_float64():
    hierarchy = embed.Hierarchy((str(i), str((i - 1) // 3)) for i in range(1, 200))
    points = embed.train(hierarchy, 2, epochs=3000).points
    assert points[:, 0].max() < 1e13
    assert brute_force_score(hierarchy, points)[1] > 0.9
