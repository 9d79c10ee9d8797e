"""Choose the reader for a file, and finish what any reader has read."""

import os
import unicodedata
from typing import Any

from riemtorch.embed.errors import InputError
from riemtorch.embed.io.edge_list import EdgeList
from riemtorch.embed.io.reading.direction import check_direction
from riemtorch.embed.io.reading.formats import READERS, format_of
from riemtorch.embed.io.reading.options import ReadingOptions
from riemtorch.embed.io.reading.report import Reading, count, facts
from riemtorch.embed.io.reading.text import open_text


def read_file(
    path: str | os.PathLike[str], options: ReadingOptions, *, undirected: bool
) -> tuple[EdgeList, dict[str, Any]]:
    """Return the edges, and what was read as plain data."""
    reading = read_path(path, options)
    edges = finish(reading, options, undirected)
    return edges, facts(reading, edges)


def read_path(path: str | os.PathLike[str], options: ReadingOptions) -> Reading:
    with open_text(path, options.encoding) as text:
        reading = READERS[options.input_format or format_of(text, options)](text, options)
    reading.form[:0] = ["gzip"] * text.gzip
    index = reading.edges.index  # an accent may be stored with its letter or after it
    composed = ((name, unicodedata.normalize("NFC", name)) for name in index if not name.isascii())
    if twins := {name: twin for name, twin in composed if twin != name and twin in index}:
        reading.edges.rename(twins)
        reading.notes.append(f"joined {count(len(twins), 'name')} whose accents are stored in two ways")
    return reading


def finish(reading: Reading, options: ReadingOptions, undirected: bool) -> EdgeList:
    """Turn what a reader collected into an `EdgeList`. Refuse it if it is empty or seems to be upside down."""
    if not reading.edges.numbers:
        raise InputError(f"{reading.source} holds no edges")
    if reading.undirected and not undirected:
        raise InputError(
            f"{reading.source} says that its edges have no direction: pass --undirected (undirected=True)"
        )
    edges = reading.edges.edge_list(undirected, options.duplicates)
    if not undirected and not reading.settled and not options.part:
        check_direction(reading, edges)
    return edges
