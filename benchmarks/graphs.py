"""Embed general graphs with `riemtorch embed`: public ones beside their published figures, and growing ones.

The public graphs are not bundled. docs/graphs.md says what FOLDER must hold.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree
from timing import machine, run_embed

from riemtorch import embed

DISTORTION = ("--objective", "distortion", "--manifold", "auto", "--dim", 10)
LINKS = ("--objective", "links", "--dim", 16)


def public(folder: Path, scratch: Path, seeds: int) -> None:
    for path in [*sorted(folder.glob("*.txt")), *sorted(folder.glob("*_train.csv"))]:
        graph = embed.Graph(path, undirected=True)
        for seed in range(seeds):
            out, flags = scratch / f"{path.stem}-{seed}.npz", DISTORTION if path.suffix == ".txt" else LINKS
            _, seconds, _ = run_embed(path, *flags, "--seed", seed, "--out", out)
            model = embed.Embedding.load(out)
            if flags is DISTORTION:
                score = f"distortion {embed.distortion(graph, model):.4f} in {model.manifold}"
            else:
                held_out = path.with_name(path.name.replace("_train", "_held_out"))
                score = f"AUC {embed.link_auc(graph, model, held_out):.4f}"
            print(f"{path.name}, {len(graph):,} nodes, seed {seed}: {score}, {seconds:.1f} s", flush=True)


def growing(scratch: Path) -> None:
    """Each random point of the plane is joined to its three nearest, and one in twenty to any other."""
    for count in (5_000, 10_000, 100_000):
        rng, path = np.random.default_rng(0), scratch / "graph.tsv"
        points = rng.random((count, 2))
        near = np.c_[np.repeat(np.arange(count), 3), KDTree(points).query(points, 4)[1][:, 1:].ravel()]
        np.savetxt(path, np.vstack([near, rng.integers(count, size=(count // 20, 2))]), "%d", "\t")
        for flags in (DISTORTION, (*LINKS, "--holdout", 0.1)):
            result, seconds, memory = run_embed(path, *flags, "--out", scratch / "graph.npz")
            score = result["distortion"] if flags is DISTORTION else result["held_out"]["auc"]
            print(f"{count:,} nodes, {flags[1]}: {score:.4f}, {seconds:.1f} s, {memory:.2f} GB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=Path, metavar="FOLDER", help="without it, growing graphs are timed"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where to keep the models")
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        if options.folder:
            public(options.folder, options.keep or Path(scratch), options.seeds)
        else:
            growing(options.keep or Path(scratch))
