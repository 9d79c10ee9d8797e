"""Tell from the first lines where the edges start and which columns hold them."""

from collections import deque
from dataclasses import dataclass

from riemtorch.embed.errors import InputError
from riemtorch.embed.io.reading.cells import (
    has_decimal_comma,
    is_comment,
    looks_numeric,
    split,
    starts_with_hash,
)
from riemtorch.embed.io.reading.delimiters import find_delimiter, usual_width
from riemtorch.embed.io.reading.options import Options
from riemtorch.embed.io.reading.records import records
from riemtorch.embed.io.reading.text import Text
from riemtorch.embed.io.reading.titles import Columns, columns_titled, is_numbered, is_title, is_weight_title

_SAMPLE_LINES = 1000
_MOST_TITLE_LINES = 20

Line = tuple[int, str]
Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Layout:
    delimiter: str
    columns: Columns
    width: int
    """The most cells that a row may have."""
    decimal: str
    header: list[str] | None
    header_line: int | None
    titles: list[Line]
    """What stands above the header or, with none, above the first edge."""


def find_layout(text: Text, options: Options) -> Layout:
    remarks, sample = _sample(text, options)
    delimiter = options.delimiter or find_delimiter(text, sample, options.quoted)
    rows = [(number, split(line, delimiter, options.quoted)) for number, line in sample]
    if all(len(cells) < 2 for _, cells in rows):
        raise text.error(sample[0][0], f"{sample[0][1][:80]!r} has no {delimiter!r}; check --delimiter")
    width = usual_width([cells for _, cells in rows])
    header_line, header = _header(rows, remarks, delimiter, width, options) or (None, None)
    body = [row for row in rows if row[0] > (header_line or 0)]
    if not body:
        raise InputError(f"{text.name} holds a header on line {header_line} but no edges")
    columns = _columns(text, header, body, width, options)
    if options.columns:
        width = max(len(cells) for _, cells in body)
    start = header_line or _first_edge(body, width, delimiter, columns if options.columns else None)
    weights = (
        [] if columns.weight is None else [cell for _, cells in body for cell in cells[columns.weight :][:1]]
    )
    return Layout(
        delimiter,
        columns,
        len(header) if header else width,
        options.decimal or ("comma" if any(map(has_decimal_comma, weights)) else "point"),
        header,
        header_line,
        [line for line in sample if line[0] < start],
    )


def _sample(text: Text, options: Options) -> tuple[list[Line], list[Line]]:
    """The last comments at the top, and the first lines that are unlikely to be comments."""
    remarks: deque[Line] = deque(maxlen=_MOST_TITLE_LINES)
    sample: list[Line] = []
    tagged: list[Line] = []
    for number, line in records(text, options, options.delimiter):
        if options.comments is not False and starts_with_hash(line):
            if not sample:
                remarks.append((number, line))
            if not is_comment(line, options.comments) and len(tagged) < _SAMPLE_LINES:
                tagged.append((number, line))
        elif line.strip(',;\t "' + (options.delimiter or "")):
            sample.append((number, line))
            if len(sample) == _SAMPLE_LINES:
                break
    if len(sample) < _MOST_TITLE_LINES:  # too few to go by: most names may start with #
        rows = [
            entry for entry in tagged if "\t" in entry[1] or (" " not in entry[1] and _has_mark(entry[1]))
        ]
        sample = sorted(sample + rows) or tagged
    if not sample:
        raise InputError(f"{text.name} holds no edges: write a child and its parent on each line")
    return list(remarks), sample


def _has_mark(line: str) -> bool:
    return "," in line or ";" in line


def _header(rows: list[Row], remarks: list[Line], delimiter: str, width: int, options: Options) -> Row | None:
    if options.header is False:
        return None
    top = rows[:_MOST_TITLE_LINES]
    if titles := {title for title in options.wanted if not title.isdecimal()}:
        return next((row for row in top if titles <= {cell.casefold() for cell in row[1]}), None)
    known = [row for row in top if columns_titled(row[1]) and (delimiter != " " or len(row[1]) == width)]
    if any(is_numbered(cell) and not is_title(cell) for _, cells in rows for cell in cells[:2]):
        known = [row for row in known if len(row[1]) > 2 or not all(map(is_numbered, row[1]))]
    if known:  # a title such as "child, parent, and more" has fewer known words than the header below it
        return max(known, key=lambda row: sum(map(is_title, row[1])))
    for number, line in reversed(remarks):
        for mark in (delimiter, " "):
            cells = split(line.lstrip("# \t"), mark, options.quoted)
            if len(cells) == width and columns_titled(cells) and all(map(is_title, cells)):
                return number, cells
    if options.header:
        return next((row for row in rows if len(row[1]) >= width), None)
    return None


def _columns(text: Text, header: list[str] | None, body: list[Row], width: int, options: Options) -> Columns:
    number, cells = next((row for row in body if len(row[1]) == width), body[0])
    if options.columns:
        titles = [title.casefold() for title in header or ()]
        most = max(len(titles), *(len(row[1]) for row in body))
        places = {str(place + 1): place for place in range(most)} | {
            title: place for place, title in enumerate(titles) if not title.isdecimal()
        }
        chosen = [places[title] for title in options.wanted if title in places]
        if len(set(chosen)) != len(options.wanted):
            raise text.error(
                number,
                f"cannot find the columns {', '.join(options.wanted)} in {header or cells!r:.120}; "
                f"--columns (columns=) takes titles from the header, or numbers from 1 to {most}",
            )
        return Columns(chosen[0], chosen[1], chosen[2] if len(chosen) == 3 else None, settled=True)
    columns = columns_titled(header) if header else None
    if columns is None:
        weighted = width == 3 and any(looks_numeric(row[1][2]) for row in body if len(row[1]) == 3)
        if weighted and is_title(third := (header or cells)[-1]) and not is_weight_title(third):
            weighted = False  # id,name,parent_id
        if width != 2 and not weighted:
            raise text.error(
                number,
                f"expected a child, a parent and perhaps a weight, but found {cells!r:.120}; choose with "
                "--columns CHILD,PARENT (columns=), or pass --delimiter if names were split",
            )
        columns = Columns(0, 1, 2 if weighted else None)
    if options.parent_first is None:
        return columns
    child, parent = sorted(columns[:2], reverse=options.parent_first)
    return Columns(child, parent, columns.weight, settled=True)


def _first_edge(body: list[Row], width: int, delimiter: str, chosen: Columns | None) -> int:
    """With no header, only a line of one cell, or of words, can be a title: other lines are broken edges."""
    for number, cells in body[:_MOST_TITLE_LINES]:
        if delimiter != " ":
            if sum(map(bool, cells)) > 1:
                return number
        elif len(cells) == width or (chosen and len(cells) > max(chosen[:2])):
            return number
    return body[0][0]
