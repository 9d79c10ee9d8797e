"""The `eval` command."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.sparse.csgraph import floyd_warshall
from sklearn.metrics import roc_auc_score

from riemtorch import embed
from riemtorch.cli import main
from tests.support.embeddings import product, product_distances, tree


@pytest.mark.parametrize(
    ("arguments", "lengths"),
    [
        ("stored.npz", True),
        ("stored.npz --no-lengths", False),
        ("trained.npz --held-out held.txt", True),
        ("bare.npz train.txt --held-out held.txt --lengths", True),
        ("trained.npz whole.txt --held-out held.txt", True),
        ("bare.npz train.txt --held-out held.txt", False),
    ],
)
def test_eval_scores_a_disconnected_graph_as_scipy_and_scikit_learn_do(folder, capsys, arguments, lengths):
    model, distances = product()[0], product_distances()
    # Two subtrees are cut loose, and so is the last node.
    edges, held = model.edges[2:-1], np.array([[1, 0], [2, 0], [5, 30], [39, 12]])
    weights = np.linspace(0.5, 3, len(edges))
    trained = replace(model, edges=edges, lengths=weights)
    trained.save("trained.npz")
    replace(trained, held_out=held).save("stored.npz")
    replace(model, edges=None).save("bare.npz")
    train = "".join(f"n{a} n{b} {weight}\n" for (a, b), weight in zip(edges, weights, strict=True))
    (folder / "train.txt").write_text(train)
    (folder / "held.txt").write_text("".join(f"n{a} n{b}\n" for a, b in held))
    (folder / "whole.txt").write_text(train + "".join(f"n{a} n{b} 0.1\n" for a, b in held))
    matrix, wanted = np.zeros((2, 40, 40))
    matrix[*edges.T], wanted[*held.T] = weights if lengths else 1, 1
    paths, scored = floyd_warshall(matrix, directed=False), np.triu(matrix + matrix.T == 0, 1)
    connected = np.isfinite(paths) & (paths > 0)
    distortion = np.abs(distances[connected] / paths[connected] - 1).mean()
    auc = roc_auc_score((wanted + wanted.T)[scored], -distances[scored])
    assert main(["eval", *arguments.split(), "--json"]) == 0
    out, err = capsys.readouterr()
    assert (json.loads(out)["distortion"], json.loads(out)["held_out"]["auc"]) == pytest.approx(
        (distortion, auc)
    )
    assert f"distortion {distortion:.4f}\n" in err and f"4 held-out edges: AUC {auc:.4f}\n" in err


def test_eval_says_what_it_samples(folder, capsys):
    replace(tree(names=1100), held_out=np.array([[5, 9]])).save("model.npz")
    assert main(["eval", "--sample", "9", "--json"]) == 0
    out, err = capsys.readouterr()
    assert "at the best scale (a sample of 9 of 1,100 nodes)" in err and "a sample of 500,000 pairs" in err
    assert json.loads(out)["distortion_sampled"] and json.loads(out)["held_out"]["auc_sampled"]


def test_a_complete_graph_keeps_its_other_scores(folder, capsys):
    replace(tree(names=3), held_out=np.array([[1, 2]]), settings={"objective": "links"}).save("model.npz")
    assert main(["eval", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["held_out"]["auc"] is None and "no AUC, since there is no unrelated pair" in err


@pytest.mark.parametrize("measure", [embed.score_held_out, embed.link_auc])
def test_edges_that_the_model_has_seen_do_not_count_as_held_out(measure):
    graph = embed.Graph([(node, (node + 1) % 10) for node in range(10)], undirected=True)
    model = embed.Training(graph, 2).embedding()
    with pytest.raises(embed.InputError, match="trained on 2 of the 2 held-out edges"):
        measure(graph.hold_out(0.2), model)
