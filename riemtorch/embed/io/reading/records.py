"""Join the lines that a quoted cell spans, as a spreadsheet saves a cell with line breaks."""

import re
from collections.abc import Iterator

from riemtorch.embed.io.reading import limits
from riemtorch.embed.io.reading.options import Options
from riemtorch.embed.io.reading.text import Text

_INSIDE = r'(?:[^"]|"")*+'


def records(text: Text, options: Options, delimiter: str | None) -> Iterator[tuple[int, str]]:
    """Each with the number of its first line. A quote that no well-formed record closes joins nothing."""
    lines = text.lines(options.skip_rows)
    return _joined(lines, delimiter or "\t;,") if options.quoted and delimiter != " " else lines


def _joined(lines: Iterator[tuple[int, str]], delimiters: str) -> Iterator[tuple[int, str]]:
    opening = _after_cells(delimiters, f' *"{_INSIDE}')
    whole = _after_cells(delimiters, _cell(""))
    for first in lines:
        if '"' not in first[1] or not first[1].count('"') % 2 or not opening.fullmatch(first[1]):
            yield first
            continue
        held, size = [first], len(first[1])
        for entry in lines:
            held.append(entry)
            size += 1 + len(entry[1])
            if entry[1].count('"') % 2 or size > limits.LONGEST_LINE:
                break
        record = "\n".join(line for _, line in held)
        yield from [(first[0], record)] if size <= limits.LONGEST_LINE and whole.fullmatch(record) else held


def _after_cells(delimiters: str, last: str) -> re.Pattern[str]:
    """No comment, but cells with one of the delimiters after each, and then `last`."""
    cells = "|".join(f"(?:{_cell(mark)}{mark})*+" for mark in map(re.escape, delimiters))
    return re.compile(rf"(?!\s*#)(?:{cells}){last}")


def _cell(mark: str) -> str:
    return f'(?> *"{_INSIDE}" *|[^"\n{mark}]*)'
