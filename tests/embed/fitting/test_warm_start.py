"""A model that starts from an earlier one keeps its layout, and places the new nodes."""

from dataclasses import replace

import numpy as np
import pytest

from riemtorch import cli, embed
from riemtorch.embed.checks import checked_geometry
from tests.support.hierarchies import random_edges, write_edges

OLD = random_edges(150, second_parents=999)
NEW = [*OLD, ("a", "n040"), ("b", "a"), ("c", "n003")]


def distances(model, names):
    rows = [model.names.index(name) for name in names]
    return checked_geometry(model).from_rows(rows)[:, rows]


def joint_distances(old, new):
    """How far each old node has moved, beside the mean distance between nodes."""
    rows, count = [new.names.index(name) for name in old.names], len(old.names)
    both = embed.Embedding(
        [str(i) for i in range(2 * count)],
        np.vstack([old.points, new.points[rows]]),
        old.manifold,
        scales=old.scales,
    )
    moved = checked_geometry(both).between(np.arange(2 * count).reshape(2, -1).T)
    return moved / distances(old, old.names).mean()


@pytest.mark.parametrize(
    ("objective", "space"),
    [
        ("rank", "lorentz"),
        ("rank", "poincare"),
        ("rank", "lorentz:3,sphere:2"),
        ("distortion", "poincare:3,sphere:2"),
    ],
)
def test_a_few_new_nodes_leave_the_layout(objective, space):
    options = {"objective": objective, "epochs": 60 if objective == "rank" else 300}
    old = embed.train(OLD, 5, manifold=space, **options)
    new = embed.train(NEW, init=old, **options)
    assert new.manifold == space
    if objective == "rank":
        assert joint_distances(old, new).max() < 1e-6
        graph, model = embed.Graph(NEW), checked_geometry(new)
        intruders = []
        for row in map(new.names.index, "abc"):
            apart, ancestors = model.from_rows([row])[0], graph.targets[[row]].indices
            intruders += [np.sum(np.delete(apart, [row, *ancestors]) <= x) for x in apart[ancestors]]
        assert 1 + np.mean(intruders) < 1.2
        assert (
            embed.score(graph, new).mean_average_precision
            > embed.score(OLD, old).mean_average_precision - 0.02
        )
    else:
        assert np.median(joint_distances(old, new)) < 0.1
        assert distances(new, ["b", "n040"])[0, 1] == pytest.approx(2, rel=0.3)
        assert embed.distortion(NEW, new) < 1.05 * embed.distortion(OLD, old)


def test_a_subtree_that_moves_follows_its_new_parent_and_the_rest_stay():
    old, child = embed.train(OLD, 8, epochs=60), "n020"
    moved = [(a, "n007" if a == child else b) for a, b in OLD]
    graph, new = embed.Graph(moved), embed.train(moved, init=old, epochs=100)
    subtree = graph.targets[:, [graph.names.index(child)]].toarray()[:, 0] | (np.array(graph.names) == child)
    assert moved != OLD and joint_distances(old, new)[~subtree].max() < 1e-6
    assert embed.score(graph, old).mean_rank > 1.1 > 1.05 > embed.score(graph, new).mean_rank


def test_the_command_may_replace_the_model_that_it_starts_from(tmp_path, capsys):
    out, old = str(tmp_path / "model.npz"), embed.train(OLD, 4, epochs=30)
    old.save(out)
    command = ["embed", write_edges(tmp_path / "new.tsv", NEW), "--init", out, "--out", out, "--epochs", "10"]
    assert cli.main([*command, "--dim", "5"]) != 0
    assert "leave out --manifold and --dim" in capsys.readouterr().err
    assert cli.main(command) == 0
    new = embed.Embedding.load(out)
    assert len(new.names) == 153 and np.median(joint_distances(old, new)) < 0.1


def test_a_model_of_other_nodes_is_refused():
    with pytest.raises(embed.InputError, match="none of the graph's nodes"):
        embed.train([("x", "y")], init=embed.train(OLD, 2, epochs=0))


def with_lengths(unit, seed=0):
    lengths = unit * np.random.default_rng(seed).uniform(1, 9, len(OLD))
    return embed.Graph([(*e, x) for e, x in zip(OLD, lengths, strict=True)], undirected=True, lengths=True)


@pytest.mark.parametrize(
    ("objective", "unit", "seed"), [("distortion", 1000, 0), ("distortion", 1, 1), ("links", 1e-9, 0)]
)
def test_other_lengths_are_fitted_as_well_as_afresh(objective, unit, seed):
    old, graph = embed.train(with_lengths(1), objective=objective, epochs=60), with_lengths(unit, seed)
    new, afresh = (embed.train(graph, objective="distortion", epochs=150, init=x) for x in (old, None))
    assert embed.distortion(graph, new) < embed.distortion(graph, afresh) + 0.01


def test_one_edge_that_shortens_many_paths_bends_the_layout():
    ring = [(i, (i + 1) % 100) for i in range(100)]
    options = {"objective": "distortion", "manifold": "euclidean", "epochs": 150}
    new, afresh = (embed.train(ring, init=x, **options) for x in (embed.train(ring[1:], **options), None))
    assert embed.distortion(ring, new) < embed.distortion(ring, afresh) + 0.01


def test_links_ignore_the_unit_of_another_objective():
    old = embed.train(with_lengths(1), objective="distortion", epochs=5)
    starts = (old, replace(old, scales=old.scales * 1e9))
    first, second = (embed.train(OLD, objective="links", epochs=5, init=start) for start in starts)
    assert np.array_equal(first.points, second.points)


def test_a_start_that_has_seen_the_held_out_edges_is_refused():
    split = embed.Graph(OLD, undirected=True).hold_out(0.05)
    for objective in ("rank", "links"):
        old = embed.train(OLD, objective=objective, epochs=0)
        with pytest.raises(embed.InputError, match=f"was trained on {len(split.held_out)} of the"):
            embed.train(split, objective="links", init=old)
    with pytest.raises(embed.InputError, match="may have been trained on"):
        embed.train(split, objective="links", init=replace(old, edges=None))
    unseen = embed.train(split, objective="links", epochs=0)
    assert np.allclose(embed.train(split, objective="links", init=unseen, epochs=0).points, unseen.points)
