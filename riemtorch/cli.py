"""The `riemtorch` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from riemtorch import __version__, embed


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        _embed(options)
    except (embed.InputError, OSError) as error:
        print(f"riemtorch: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("riemtorch: interrupted", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="riemtorch", description="Riemannian optimization for PyTorch.")
    parser.add_argument("--version", action="version", version=f"riemtorch {__version__}")
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "embed",
        help="embed a hierarchy in hyperbolic space",
        description="Embed the transitive closure of a hierarchy in hyperbolic space, and score the result.",
    )
    source = command.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "edges", nargs="?", type=Path, metavar="EDGES", help="child<TAB>parent lines, gzipped or not"
    )
    source.add_argument(
        "--dataset", choices=list(embed.DATASETS), help="a bundled hierarchy, in place of EDGES"
    )
    command.add_argument("--dim", type=int, default=10, help="intrinsic dimension (default: %(default)s)")
    command.add_argument("--seed", type=int, default=0, help="random seed (default: %(default)s)")
    command.add_argument("--epochs", type=int, help="passes over the nodes (default: by the graph's size)")
    command.add_argument(
        "--out", type=Path, default=Path("model.npz"), help="output file (default: %(default)s)"
    )
    return parser


def _embed(options: argparse.Namespace) -> None:
    source = options.edges or embed.dataset_path(options.dataset)
    _check_output(options.out, source)
    hierarchy = embed.Hierarchy(embed.read_edges(source))
    print(
        f"read {len(hierarchy):,} nodes and {hierarchy.edge_count:,} edges, "
        f"{hierarchy.ancestors.nnz:,} in the closure",
        flush=True,
    )
    embedding = embed.train(hierarchy, options.dim, seed=options.seed, epochs=options.epochs, progress=True)
    embedding.save(options.out)
    print(f"wrote {options.out}", flush=True)
    result = embed.score(hierarchy, embedding)
    sample = (
        f" (a sample of {result.nodes:,} nodes)" if result.nodes < len(hierarchy.with_ancestors()) else ""
    )
    print(f"mean rank {result.mean_rank:.3f}, MAP {result.mean_average_precision:.4f}{sample}")


def _check_output(out: Path, source: Path) -> None:
    """Fail now, not after the training."""
    folder = out.resolve().parent
    if out.exists() and not out.is_file():
        raise embed.InputError(f"--out {out} is not a regular file: name one, such as model.npz")
    if out.exists() and source.exists() and out.samefile(source):
        raise embed.InputError(f"--out {out} would overwrite the edges: choose another name")
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise embed.InputError(f"--out {out}: the folder {folder} is missing or not writable; choose another")
