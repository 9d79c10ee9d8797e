"""Read a subcommand's edges."""

import argparse
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from riemtorch.embed.errors import InputError
from riemtorch.embed.io.datasets import dataset_path
from riemtorch.embed.io.edge_list import EdgeList
from riemtorch.embed.io.reading.file import read_file
from riemtorch.embed.io.reading.options import ReadingOptions
from riemtorch.embed.io.reading.report import describe


def given(options: argparse.Namespace) -> bool:
    return options.edges is not None or options.dataset is not None


def path(options: argparse.Namespace) -> Path | None:
    """Return the input file, or None for standard input or none."""
    if options.dataset is not None:
        return dataset_path(options.dataset)
    return None if options.edges in (None, "-") else Path(options.edges)


def read(
    options: argparse.Namespace, say: Callable[[str], None], *, undirected: bool, lengths: bool = False
) -> tuple[EdgeList, dict[str, Any]]:
    """Read the edges and print what was read. Return the edges, and the same facts as plain data."""
    if not given(options):
        raise InputError("there are no edges to read: name a file, - for standard input, or a --dataset")
    names = {field.name for field in dataclasses.fields(ReadingOptions)}
    reading = ReadingOptions(
        **{name: value for name, value in vars(options).items() if name in names and value is not None}
    )
    reading.lengths |= lengths
    edges, facts = read_file(path(options) or "-", reading, undirected=undirected)
    facts["source"] = options.dataset or facts["source"]
    for line in describe(facts):
        say(line)
    return edges, facts
