"""Checks that need the whole file: a line is what it was taken for only if the other lines agree."""

import re
from collections.abc import Iterable
from itertools import islice

import numpy as np

from riemtorch.embed.io.reading.cells import split
from riemtorch.embed.io.reading.options import DELIMITERS, Options
from riemtorch.embed.io.reading.rows import Rows
from riemtorch.embed.io.reading.titles import is_title

_HEADER_FLAGS = "pass --header if it holds column titles, or --no-header if it is an edge (header=)"
_COMMON_HEADERS = [("child", "parent"), ("parent", "child"), ("id1", "id2"), ("source", "target")]


def check_reading(rows: Rows, options: Options) -> None:
    uses = np.bincount(rows.edges.pairs.ravel())
    if options.quotes is None:
        _check_spanning(rows)
    _check_titles(rows, options)
    _check_roots(rows)
    if options.comments is None:
        _check_tagged(rows)
        _check_comments_after_names(rows)
    if options.header is None:
        if rows.layout.header:
            _check_header(rows, options)
        else:
            _check_first_edge(rows, uses)
            _check_line_apart(rows, uses)
        _check_stray_headers(rows, uses)


def _check_spanning(rows: Rows) -> None:
    """Two stray quotes would make one cell of all the edges between them."""
    index = rows.edges.index
    for number, parents in rows.spanning.items():
        if sum(parent in index for parent in parents) > 1:  # one line holds the record's own edge
            raise rows.text.error(
                number,
                "a quoted cell runs from here over lines that look like edges; pass --quotes if they are its "
                "text, or --no-quotes if they are edges (quotes=)",
            )


def _check_titles(rows: Rows, options: Options) -> None:
    """A title that names a node where a parent would stand may be an edge, perhaps with the wrong delimiter."""
    layout = rows.layout
    above: set[str] = set()
    for number, line in layout.titles:
        if layout.header:
            cells = split(line, layout.delimiter, options.quoted)
            suspects = cells if 1 < len(cells) <= layout.width else []
        else:
            splits = [split(line, mark, options.quoted) for mark in DELIMITERS.values()]
            suspects = [cell for cells in splits for cell in cells[-1:] + cells[1:2] * (len(cells) < 4)]
        if not any(cell in rows.edges.index or cell in above for cell in suspects):
            above.update(filter(None, suspects if layout.header and layout.delimiter != " " else ()))
            continue
        skip = f"pass --skip-rows {layout.titles[-1][0]} (skip_rows=)"
        raise rows.text.error(
            number,
            f"{line[:80]!r} looks like an edge, but stands above the header on line {layout.header_line}; move "
            f"the header up, {skip} for a title, or --no-header (header=False) if that line is an edge too"
            if layout.header
            else f"{line[:80]!r} is either a title or a broken edge; {skip}, or write it like the other lines",
        )


def _check_header(rows: Rows, options: Options) -> None:
    layout = rows.layout
    assert layout.header and layout.header_line
    if len(layout.header) > 2 or not all(map(str.isdecimal, options.wanted)):
        return
    for title in layout.header:
        if title in rows.edges.index:
            raise rows.text.error(
                layout.header_line, f"this looks like a header, but {title!r} is also a node; {_HEADER_FLAGS}"
            )


def _check_first_edge(rows: Rows, uses: np.ndarray) -> None:
    """A header in unknown words, or a title that splits in two, is an edge that touches no other."""
    pairs = rows.edges.pairs
    rest = pairs[(pairs != pairs[0]).any(axis=1)]
    if pairs[0, 0] == pairs[0, 1] or not len(rest) or (rest < 2).any():  # the first two names are 0 and 1
        return
    child, parent, *others = islice(rows.edges.index, 2000)
    patterns = _patterns(others)
    counted = re.fullmatch(r"(\D+)[01]\t\1[12]", f"{child}\t{parent}")  # col1,col2
    foreign = counted and not any(name.startswith(counted[1]) for name in others)
    if not foreign and all("0" in own and own in patterns for own in _patterns([child, parent])):
        return
    lone_share = (uses[rest] == 1).all(axis=1).mean()
    unlike_the_ids = len(rest) > 1 and all("0" in pattern for pattern in patterns)
    if is_title(child) or is_title(parent) or unlike_the_ids or (len(rest) > 2 and lone_share < 0.1):
        number = rows.edges.numbers[0]
        raise rows.text.error(
            number,
            f"{child!r} and {parent!r} are on no other line, so this may not be an edge; {_HEADER_FLAGS}, "
            f"or --skip-rows {number} if it is a title",
        )


def _check_line_apart(rows: Rows, uses: np.ndarray) -> None:
    """Between spaces, the title "animal taxonomy" would put a new root above the node `animal`."""
    steps = np.diff(rows.edges.numbers[:20])
    apart = len(steps) > 2 and steps[0] > 1 and (steps[1:] == 1).all()
    if apart and rows.layout.delimiter == " " and uses[rows.edges.pairs[0, 1]] == 1:
        number = rows.edges.numbers[0]
        raise rows.text.error(
            number,
            f"this line stands apart, like a title; pass --skip-rows {number} (skip_rows=) if it is one, "
            "or --no-header (header=False) if it is an edge",
        )


def _patterns(names: Iterable[str]) -> set[str]:
    """`dog.n.01` and `sea_lion.n.02` have one pattern."""
    return {re.sub(r"\d+", "0", re.sub(r"[^\d.:/]+", "a", name)) for name in names}


def _check_stray_headers(rows: Rows, uses: np.ndarray) -> None:
    """Sorting a file moves its header among the edges."""
    index = rows.edges.index
    for titles in _COMMON_HEADERS:
        for case in (str.lower, str.title, str.upper):
            nodes = [index.get(case(title), -1) for title in titles]
            if min(nodes) >= 0 and (uses[nodes] == 1).all():
                for row in np.flatnonzero((rows.edges.pairs == nodes).all(axis=1)):
                    raise rows.text.error(
                        rows.edges.numbers[row],
                        f"{' and '.join(map(case, titles))} look like column titles among the edges; remove the "
                        f"line, or pass --{'' if rows.layout.header else 'no-'}header (header=) if it is an edge",
                    )


def _check_tagged(rows: Rows) -> None:
    """A line that starts with `#name` is an edge if it joins the graph, and `name` is no node."""
    if not rows.tagged:
        return
    index, pairs = rows.edges.index, rows.edges.pairs
    names = list(index)
    distinct = np.concatenate([np.delete(pairs, rows.tagged, axis=0), np.unique(pairs[rows.tagged], axis=0)])
    uses = np.bincount(distinct.ravel())
    for row in rows.tagged:
        ends = [names[node] for node in pairs[row]]
        marked = [name for name in ends if name.startswith("#")]
        if len(marked) < 2 and (uses[pairs[row]].max() < 2 or any(name[1:] in index for name in marked)):
            raise rows.text.error(
                rows.edges.numbers[row],
                f"this is either a comment or an edge from {ends[0]!r} to {ends[1]!r}; pass --comments or "
                "--no-comments (comments=), or write a space after the # of a comment",
            )


def _check_comments_after_names(rows: Rows) -> None:
    index = rows.edges.index
    for name in index:
        if " #" in name and (match := re.match(r"(.*?\S) +# ", name)) and match[1] in index:
            row = int((rows.edges.pairs == index[name]).any(axis=1).argmax())
            raise rows.text.error(
                rows.edges.numbers[row],
                f"{name[:80]!r} looks like a name with a comment after it; put the comment on its own line, "
                "or pass --no-comments (comments=False) if it is a name",
            )


def _check_roots(rows: Rows) -> None:
    """An empty parent marks a root only for a node that has children and no parent elsewhere."""
    if not rows.roots:
        return
    index, pairs = rows.edges.index, rows.edges.pairs
    has_parent = np.zeros(len(index), bool)
    has_parent[pairs[pairs[:, 0] != pairs[:, 1], 0]] = True
    for name, number in rows.roots.items():
        if name not in index or has_parent[index[name]]:
            raise rows.text.error(
                number,
                f"the parent of {name[:80]!r} is missing, and it is no root; fill it in, remove the line, "
                "or check the delimiter (--delimiter)",
            )
