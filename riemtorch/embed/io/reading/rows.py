"""Stream the lines of a file into edges."""

from dataclasses import dataclass, field

from riemtorch.embed.errors import InputError
from riemtorch.embed.io.reading.cells import is_comment, split, starts_with_hash, to_number
from riemtorch.embed.io.reading.collecting import Collector
from riemtorch.embed.io.reading.layout import Layout
from riemtorch.embed.io.reading.options import Options, delimiter_name
from riemtorch.embed.io.reading.records import records
from riemtorch.embed.io.reading.text import Text

_CLOSE_IT = "close its quote on the same line, or pass --no-quotes (quotes=False)"


@dataclass
class Rows:
    """The edges of a file, and what else was met on the way."""

    text: Text
    layout: Layout
    edges: Collector
    comments: int = 0
    repeated_headers: int = 0
    joined_spellings: int = 0
    tagged: list[int] = field(default_factory=list)
    """The edges whose line starts with #."""
    roots: dict[str, int] = field(default_factory=dict)
    """Names whose parent is left empty, each with its line."""
    spanning: dict[int, list[str]] = field(default_factory=dict)
    """For each record of several lines, the parents that those would name on their own."""


def scan(text: Text, layout: Layout, options: Options) -> Rows:
    rows = Rows(text, layout, Collector(f"{text.name}, line"))
    child, parent, weight_column, named = layout.columns
    delimiter, quotes, header, add = layout.delimiter, options.quoted, layout.header, rows.edges.add
    fewest = max(child, parent, weight_column or 0) + 1
    above = layout.header_line or max((number for number, _ in layout.titles), default=0)
    not_comments = {layout.header_line, *(number for number, _ in layout.titles)}
    for number, line in records(text, options, delimiter):
        if spans := "\n" in line:
            rows.spanning[number] = _parents_of_lines(line, layout, fewest)
        tagged = "#" in line and options.comments is not False and starts_with_hash(line)
        if number <= above or (tagged and is_comment(line, options.comments)):
            rows.comments += tagged and number not in not_comments
            continue
        cells = split(line, delimiter, quotes)
        if cells == header:
            rows.repeated_headers += 1
            continue
        if spans and len(cells) > 1 and any("\n" in name for name in cells[child:][:1] + cells[parent:][:1]):
            raise text.error(number, f"a name in {line[:80]!r} runs over several lines; {_CLOSE_IT}")
        if fewest <= len(cells) <= layout.width and cells[child] and cells[parent]:
            weight = None if weight_column is None else to_number(cells[weight_column], layout.decimal)
            if weight_column is None or weight is not None:
                if tagged:
                    rows.tagged.append(len(rows.edges.numbers))
                add(cells[child], cells[parent], weight, number)
                continue
        # A spreadsheet puts quotes around a comment that holds the delimiter.
        if tagged or (len(cells) == 1 and is_comment(cells[0], options.comments)):
            rows.comments += 1
        elif header and named and child < len(cells) <= layout.width and _lacks_only_parent(cells, layout):
            rows.roots.setdefault(cells[child], number)
        elif line.replace('""', "").strip(" \t" + delimiter):
            raise text.error(number, _fault(line, cells, layout, fewest))
    if not rows.edges.numbers:
        raise InputError(f"{text.name} holds no edges: write a child and its parent on each line")
    return rows


def _parents_of_lines(record: str, layout: Layout, fewest: int) -> list[str]:
    table = [split(line, layout.delimiter, quotes=False) for line in record.split("\n")]
    return [cells[layout.columns.parent].strip('"') for cells in table if len(cells) >= fewest]


def _lacks_only_parent(cells: list[str], layout: Layout) -> bool:
    return bool(cells[layout.columns.child]) and not any(cells[layout.columns.parent :][:1])


def _fault(line: str, cells: list[str], layout: Layout, fewest: int) -> str:
    child, parent, weight, _ = layout.columns
    if not cells or (len(cells) == 1 and "\n" in line):
        return f"a cell in {line[:80]!r} does not end; {_CLOSE_IT}"
    if len(cells) == weight and weight > max(child, parent):
        return (
            f"the weight is missing in {line[:80]!r}; fill it in, or pass --columns {child + 1},{parent + 1}"
        )
    if not fewest <= len(cells) <= layout.width:
        return (
            f"expected {layout.width} columns with a {delimiter_name(layout.delimiter)} between them, but found "
            f"{len(cells)} in {line[:80]!r}; mend the line, put quotes around a name that holds the delimiter, "
            "or pass --delimiter or --skip-rows (delimiter=, skip_rows=)"
        )
    if weight is None or not cells[child] or not cells[parent]:
        return f"a name is missing in {line[:80]!r}; fill it in or remove the line"
    other = "point" if layout.decimal == "comma" else "comma"
    remedy = (
        f"write it with no thousands mark, or pass --decimal {other} (decimal=)"
        if to_number(cells[weight], other) is not None
        else "mend it, or pass --header (header=True) if this line holds column titles"
        if layout.header is None
        else "mend it"
    )
    return (
        f"the weight {cells[weight][:40]!r} is not a plain number with a decimal {layout.decimal}; {remedy}; "
        f"--columns {child + 1},{parent + 1} ignores the weights"
    )
