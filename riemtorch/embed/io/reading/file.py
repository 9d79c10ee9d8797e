"""Read an edge file from end to end."""

import os
import unicodedata
from typing import Any

from riemtorch.embed.io.edge_list import EdgeList
from riemtorch.embed.io.reading.direction import check_direction
from riemtorch.embed.io.reading.doubts import check_reading
from riemtorch.embed.io.reading.layout import find_layout
from riemtorch.embed.io.reading.options import Options
from riemtorch.embed.io.reading.report import facts
from riemtorch.embed.io.reading.rows import Rows, scan
from riemtorch.embed.io.reading.text import open_text


def read_file(
    path: str | os.PathLike[str], options: Options, *, undirected: bool
) -> tuple[EdgeList, dict[str, Any]]:
    """The edges, and what was read as plain data."""
    rows = read_rows(path, options)
    edges = rows.edges.edge_list(undirected, options.duplicates)
    if not undirected and not rows.layout.columns.settled:
        check_direction(rows, edges)
    return edges, facts(rows, edges, options)


def read_rows(path: str | os.PathLike[str], options: Options) -> Rows:
    with open_text(path, options.encoding) as text:
        rows = scan(text, find_layout(text, options), options)
    _join_spellings(rows)
    check_reading(rows, options)
    return rows


def _join_spellings(rows: Rows) -> None:
    """An accent may be stored with its letter or after it. Where a file has both, they are one name."""
    index = rows.edges.index
    spellings = {
        name: composed
        for name in index
        if not name.isascii()
        and (composed := unicodedata.normalize("NFC", name)) != name
        and composed in index
    }
    if spellings:
        rows.edges.join(spellings)
        rows.joined_spellings = len(spellings)
