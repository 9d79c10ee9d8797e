"""The command's arguments.

This does not import `riemtorch.embed`, so `--help` loads neither SciPy nor numba.
A test holds its choices to the library's.
"""

import argparse
from pathlib import Path

from riemtorch import __version__

CHOICES = {
    "dataset": ("mammals", "nouns"),
    "objective": ("rank", "distortion", "links"),
    "optimizer": ("adam", "sgd", "psgd", "lamb", "muon", "shampoo", "soap"),
    "holdout_from": ("edges", "closure"),
    "decimal": ("point", "comma"),
    "duplicates": ("max", "min", "sum"),
    "input_format": ("table", "paths", "xlsx", "mtx", "graphml", "gml", "obo", "newick"),
    "format": ("word2vec", "csv"),
    "coordinates": ("stored", "poincare"),
}
LABELS, MAX_NODES = 40, 3000


def make_parser() -> argparse.ArgumentParser:
    """Return the command's parser. The parsed `module` names the file here that runs the subcommand."""
    parser = argparse.ArgumentParser(
        prog="riemtorch", description="Embed a hierarchy or a graph on a manifold, and use the result."
    )
    parser.add_argument("--version", action="version", version=f"riemtorch {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    subcommands = {"embed": embed, "eval": evaluate, "neighbors": neighbors, "plot": plot, "export": export}
    for name, configure in subcommands.items():
        command = commands.add_parser(name, help=configure.__doc__, description=configure.__doc__)
        configure(command)
        command.add_argument("--json", action="store_true", help="print the result as one JSON object")
        command.set_defaults(module=configure.__name__)
    return parser


def embed(parser: argparse.ArgumentParser) -> None:
    """Embed a hierarchy or a graph, and score the result."""
    source(parser)
    add, default = parser.add_argument, " (default: %(default)s)"
    add("--out", default="model.npz", help="output file" + default)
    add(
        "--objective",
        choices=CHOICES["objective"],
        default="rank",
        help="rank ancestors or neighbors first, keep the lengths of paths, or predict missing edges"
        + default,
    )
    add("--lengths", action="store_true", help="for distortion: read the weights as the lengths of the edges")
    add("--dim", type=int, help="intrinsic dimension (default: 10)")
    add(
        "--manifold",
        metavar="SPACE",
        help="lorentz (the default), poincare, euclidean, sphere, a product such as lorentz:5,sphere:5, or auto",
    )
    add("--init", type=Path, metavar="OLD.npz", help="start from an earlier model, and keep its layout")
    add(
        "--no-closure",
        dest="closure",
        action="store_false",
        help="embed the edges as given, not all ancestors",
    )
    add("--undirected", action="store_true", help="a general graph: bring each node near its neighbors")
    add(
        "--holdout", type=float, metavar="SHARE", help="keep this share of the edges to score link prediction"
    )
    add(
        "--holdout-from",
        choices=CHOICES["holdout_from"],
        default="edges",
        help="close the edges that remain, or keep the pairs that held-out ones imply" + default,
    )
    add = parser.add_argument_group("training").add_argument
    add("--seed", type=int, default=0, help="random seed" + default)
    add("--epochs", type=int, help="passes over the nodes (default: by the graph's size and the dimension)")
    add("--optimizer", choices=CHOICES["optimizer"], default="adam", help="update rule" + default)
    add("--lr", type=float, help="peak learning rate (default: by the optimizer and the manifold)")
    add("--device", default="cpu", help="where the points are trained" + default)
    add("--resume", action="store_true", help="continue from OUT.checkpoint, if it exists")
    add(
        "--checkpoint-every",
        type=float,
        default=30,
        metavar="SECONDS",
        help="how often to write it" + default,
    )


def evaluate(parser: argparse.ArgumentParser) -> None:
    """Score a model by mean rank, MAP, distortion and link AUC, on its own edges or on others."""
    add, either = parser.add_argument, argparse.BooleanOptionalAction
    _model(parser)
    source(parser, required=False)
    add("--closure", action=either, help="rank all ancestors, or only the edges (default: as it was trained)")
    add("--undirected", action=either, help="rank each node's neighbors (default: as it was trained)")
    add("--lengths", action=either, help="the weights are edge lengths (default: as it was trained)")
    add("--held-out", metavar="FILE", help="edges to predict, read like EDGES (default: those of --holdout)")
    add("--sample", type=int, metavar="N", help="score at most N nodes (default: by the graph's size)")


def neighbors(command: argparse.ArgumentParser) -> None:
    """List the nodes nearest to a node."""
    # Both take one word, since argparse would spend an optional first one on nothing in `MODEL -k 5 NAME`.
    command.add_argument(
        "first", metavar="[MODEL] NAME", help="the node; write -- before one that starts with -"
    )
    command.add_argument("second", help=argparse.SUPPRESS).required = False
    command.add_argument("--model", type=Path, help="the model's file (default: model.npz)")
    command.add_argument("-k", type=int, default=10, help="how many to list (default: %(default)s)")


def plot(command: argparse.ArgumentParser) -> None:
    """Draw a model in the Poincaré disk, as PNG or SVG."""
    add = command.add_argument
    _model(command)
    add("--out", type=Path, default=Path("disk.png"), help="a .png or an .svg (default: %(default)s)")
    add("--labels", type=int, default=LABELS, metavar="N", help="label up to N nodes (default: %(default)s)")
    add("--label", action="append", default=[], metavar="NAME", help="label this node; may be repeated")
    add("--root", metavar="NAME", help="draw this node's subtree, or centre an undirected graph on it")
    add("--factor", type=int, metavar="N", help="a product's Nth factor (default: the one that matters most)")
    add("--no-shrink", dest="shrink", action="store_false", help="keep true distances from the centre")
    add(
        "--max-nodes",
        type=int,
        default=MAX_NODES,
        metavar="N",
        help="draw the N most important nodes (default: %(default)s)",
    )


def export(command: argparse.ArgumentParser) -> None:
    """Write a model as word2vec text or CSV."""
    add = command.add_argument
    _model(command)
    add("--out", type=Path, required=True, help="output file")
    add("--factor", type=int, metavar="N", help="write only a product's Nth factor")
    add(
        "--format",
        choices=CHOICES["format"],
        help="default: csv for .csv; word2vec for .txt, .vec, .w2v, .word2vec",
    )
    add(
        "--coordinates",
        choices=CHOICES["coordinates"],
        help="the model's own, or the ball's (default: the ball's for a hyperbolic model in word2vec text)",
    )
    add(
        "--max-radius",
        type=float,
        metavar="R",
        help="pull farther points in to distance R from the ball's centre, which changes their distances",
    )


def source(parser: argparse.ArgumentParser, required: bool = True) -> None:
    """Add the arguments that say where a subcommand's edges are, and how to read them."""
    either_source = parser.add_mutually_exclusive_group(required=required)
    either_source.add_argument(
        "edges",
        nargs="?",
        metavar="EDGES",
        help="a table of children and parents, or a graph file; - for standard input",
    )
    either_source.add_argument(
        "--dataset", choices=CHOICES["dataset"], help="a bundled hierarchy, in place of EDGES"
    )

    group = parser.add_argument_group("reading EDGES", "needed only where the file itself leaves a doubt")
    either = argparse.BooleanOptionalAction
    group.add_argument("--delimiter", help="tab, comma, semicolon, space, pipe, or one character")
    group.add_argument("--header", action=either, help="whether the first row holds column titles")
    order = group.add_mutually_exclusive_group()
    order.add_argument("--columns", metavar="CHILD,PARENT[,WEIGHT]", help="titles, or numbers from 1")
    for first in ("child", "parent"):
        order.add_argument(
            f"--{first}-first",
            dest="parent_first",
            action="store_const",
            const=first == "parent",
            help=f"the {first} stands to the left",
        )
    group.add_argument("--skip-rows", type=int, default=0, metavar="N", help="ignore the first N lines")
    group.add_argument(
        "--comments", action=either, help="all lines that start with # or %% are comments, or none"
    )
    group.add_argument("--quotes", action=either, help='whether " encloses a cell, or is part of a name')
    group.add_argument("--nulls", action=either, help="whether a parent such as NULL or NA means none")
    group.add_argument("--encoding", help="default: UTF-8, or what a byte-order mark says")
    group.add_argument("--decimal", choices=CHOICES["decimal"], help="the decimal mark of the weights")
    group.add_argument("--duplicates", choices=CHOICES["duplicates"], help="join a repeated edge's weights")
    group.add_argument("--relation", metavar="NAME", help="of triples or an ontology, keep this relation")
    group.add_argument(
        "--input-format", choices=CHOICES["input_format"], help="default: by the file's suffix"
    )
    group.add_argument("--sheet", metavar="NAME", help="the sheet of a workbook that has several")


def _model(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "model", nargs="?", type=Path, default=Path("model.npz"), metavar="MODEL", help="default: %(default)s"
    )
