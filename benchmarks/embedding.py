"""Embed WordNet with `riemtorch embed`, then give gensim and a geoopt loop the same time.

Ours is timed as a whole command, scoring included. A peer gets that time for training alone.
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

import geoopt
import numpy as np
import torch
from gensim.models.poincare import PoincareModel
from timing import run_embed

from riemtorch import embed

CASES = [("mammals", 2), ("mammals", 5), ("nouns", 2), ("nouns", 5), ("nouns", 10)]
# The best of 0.01, 0.03, 0.1 and 0.3 for geoopt, and of 0.1 (its default), 0.3 and 1 for gensim, on the mammals.
GEOOPT_LR, GENSIM_LR = 0.1, 0.3
BATCH, NEGATIVES = 512, 50


def with_gensim(graph: embed.Graph, dim: int, seconds: float, lr: float = GENSIM_LR) -> embed.Embedding:
    class Timed(PoincareModel):
        def _train_on_batch(self, *arguments: object, **options: object) -> object:
            if time.perf_counter() > deadline:  # an epoch of the nouns is longer than the whole budget
                raise TimeoutError
            return super()._train_on_batch(*arguments, **options)

    pairs = graph.targets.tocoo()
    relations = [(graph.names[a], graph.names[b]) for a, b in zip(pairs.row, pairs.col, strict=True)]
    model = Timed(relations, size=dim, alpha=lr, burn_in=0)  # the burn-in would take all the time
    deadline = time.perf_counter() + seconds
    with contextlib.suppress(TimeoutError):
        model.train(epochs=10**6)
    return embed.Embedding(graph.names, model.kv[graph.names].astype(np.float64), "poincare")


def with_geoopt(graph: embed.Graph, dim: int, seconds: float, lr: float = GEOOPT_LR) -> embed.Embedding:
    """Nickel and Kiela's loss, with uniform negatives and a learning rate that falls to 0."""
    torch.manual_seed(0)
    ball, count, pairs = geoopt.PoincareBall().double(), len(graph), graph.targets.tocoo()
    children, parents = torch.from_numpy(pairs.row).long(), torch.from_numpy(pairs.col).long()
    related = (children * count + parents).sort().values
    points = geoopt.ManifoldParameter(1e-3 * torch.randn(count, dim, dtype=torch.float64), manifold=ball)
    optimizer = geoopt.optim.SparseRiemannianAdam([points], lr=lr)
    deadline = time.perf_counter() + seconds
    while (left := deadline - time.perf_counter()) > 0:
        batch = torch.randint(len(children), (BATCH, 1))
        nodes, others = children[batch], torch.randint(count, (BATCH, NEGATIVES))
        keys = nodes * count + others
        wrong = (related[torch.searchsorted(related, keys).clamp_max(len(related) - 1)] == keys) | (
            others == nodes
        )
        rows = torch.nn.functional.embedding(
            torch.cat([nodes, parents[batch], others], 1), points, sparse=True
        )
        logits = -ball.dist(rows[:, :1], rows[:, 1:])
        logits = logits.masked_fill(torch.nn.functional.pad(wrong, (1, 0)), -torch.inf)
        optimizer.zero_grad()
        (-logits.log_softmax(1)[:, 0].mean()).backward()
        optimizer.param_groups[0]["lr"] = lr * left / seconds
        optimizer.step()
    return embed.Embedding(graph.names, points.detach().numpy(), "poincare")


def compare(folder: Path, seeds: int) -> None:
    run_embed("--dataset", "mammals", "--epochs", 1, "--out", folder / "warm-up.npz")
    for dataset, dim in CASES:
        times = []
        for seed in range(seeds):
            out = folder / f"{dataset}-{dim}-{seed}.npz"
            result, seconds, memory = run_embed(
                "--dataset", dataset, "--dim", dim, "--seed", seed, "--out", out
            )
            times.append(seconds)
            print(
                f"{dataset} {dim}, seed {seed}: {describe(result)}, {seconds:.1f} s, {memory:.2f} GB",
                flush=True,
            )
        graph = embed.Graph(embed.dataset_path(dataset))
        for name, peer in (("gensim", with_gensim), ("geoopt", with_geoopt)):
            rank, precision, _ = embed.score(graph, peer(graph, dim, max(times)))
            print(
                f"{dataset} {dim}, {name} in {max(times):.1f} s: rank {rank:.2f}, MAP {precision:.3f}",
                flush=True,
            )


def scale(folder: Path) -> None:
    """Random trees, in which a node's parent is any earlier node, at a fixed number of epochs."""
    for count in (125_000, 250_000, 500_000, 1_000_000):
        children = np.arange(1, count)
        np.savetxt(
            folder / "tree.tsv", np.c_[children, np.random.default_rng(0).integers(children)], "%d", "\t"
        )
        result, seconds, memory = run_embed(folder / "tree.tsv", "--epochs", 10, "--out", folder / "tree.npz")
        print(
            f"{count:,} nodes, {result['pairs']:,} pairs: {describe(result)}, {seconds:.1f} s, {memory:.2f} GB"
        )


def describe(result: dict) -> str:
    return ", ".join(
        f"{name}rank {score['mean_rank']:.3f}, MAP {score['map']:.4f}"
        for name, score in (("", result), ("start ", result["start"]))
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--scaling", action="store_true", help="time growing trees instead")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where to keep the models")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.scaling:
            scale(options.keep or Path(scratch))
        else:
            compare(options.keep or Path(scratch), options.seeds)
