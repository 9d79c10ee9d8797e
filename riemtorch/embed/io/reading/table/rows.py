"""Split lines into rows of cells."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from riemtorch.embed.io.reading import limits
from riemtorch.embed.io.reading.options import ReadingOptions

Line = tuple[int, str]
Lines = Callable[[], Iterable[Line]]
"""Gives the numbered lines from the start, each time it is called."""
Row = tuple[int, list[str], str]
"""The number of its first line, its cells, and its text. A row whose quotes do not close has no cells."""
has_gap = re.compile(r"^[ \t]|\s\s\S").search


def split(
    lines: Iterable[Line], delimiter: str, options: ReadingOptions, comments: list[Line]
) -> Iterator[Row]:
    """Yield the rows that are not blank. Comments go to `comments` unparsed, since a quote in one opens no cell."""
    held: list[str] = []
    first = size = 0

    def feed() -> Iterator[str]:
        nonlocal first, size
        blank = ",;\t \n" + delimiter
        for number, line in lines:
            if held:
                size += len(line)
                if size > limits.LONGEST_LINE:
                    return
            elif not (start := line.lstrip(blank)):
                continue
            elif start[0] in "#%" and is_comment(line, options):
                comments.append((number, line if len(comments) < 10_000 else ""))
                continue
            else:
                first, size = number, len(line)
            held.append(line)
            yield line.replace("\t", " ").strip() + "\n" if delimiter == " " else line

    quoting: Any = csv.QUOTE_NONE if options.quotes is False else csv.QUOTE_MINIMAL
    reader = csv.reader(feed(), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    while True:
        try:
            for raw in reader:
                if any(cells := list(map(str.strip, raw))):
                    yield first, cells, "".join(held)
                held.clear()
            return
        except csv.Error:  # the reader goes on with the next line
            yield first, _as_typed(held[0], delimiter) if len(held) == 1 else [], "".join(held)
            held.clear()


def _as_typed(line: str, delimiter: str) -> list[str]:
    """Return the cells of a line where text follows a closing quote, as in `"Big" Ben`."""
    cells = [cell.strip() for cell in line.split(delimiter.strip(" ") or None)]
    if any(cell.startswith('"') and cell.count('"') % 2 for cell in cells):
        return []
    return [
        cell[1:-1].strip() if cell[:1] == cell[-1:] == '"' and cell.count('"') == 2 else cell
        for cell in cells
    ]


def is_marked(line: str, options: ReadingOptions) -> bool:
    return options.comments is not False and line.lstrip().startswith(("#", "%"))


def is_comment(line: str, options: ReadingOptions) -> bool:
    """Return whether a line is a comment whatever its cells are. Unless the user says so, `#tag` may be a name."""
    after = line.strip().lstrip("#%")
    return is_marked(line, options) and bool(options.comments or after[:1] in ("", " "))


def width_of(cells: list[str]) -> int:
    return max((place + 1 for place, cell in enumerate(cells) if cell), default=0)
