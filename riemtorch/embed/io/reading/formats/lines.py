"""Formats that are read line by line: tables, networkx's edge lists, and lists of paths."""

import csv
import re
from collections.abc import Iterator
from itertools import islice, pairwise

from riemtorch.embed.errors import InputError
from riemtorch.embed.io.reading.collecting import Collector
from riemtorch.embed.io.reading.options import ReadingOptions
from riemtorch.embed.io.reading.report import Reading
from riemtorch.embed.io.reading.table.rows import Line, is_comment
from riemtorch.embed.io.reading.table.scanning import read_table
from riemtorch.embed.io.reading.text import Text

_ATTRIBUTES = re.compile(r"(?<=[\s,;|])\{('.*)?\}\s*$")
_WEIGHT = re.compile(r"""['"]weight['"]: (?:np\.\w+\()?'?([^,')}]*)""")
_ID = re.compile(r"\S+ +[-:] |\d+[\t,;]")  # before each path of a product taxonomy


def read_delimited(text: Text, options: ReadingOptions) -> Reading:
    if options.sheet:
        raise InputError("--sheet applies only to a workbook: leave it out")
    top = _top(text, options)
    from_networkx = bool(top) and 2 * sum(
        line[-1] == "}" and bool(_ATTRIBUTES.search(line)) for line in top
    ) > len(top)

    def lines() -> Iterator[Line]:
        found = text.lines(options.skip_rows)
        return (
            ((number, _ATTRIBUTES.sub(_weight, line)) for number, line in found) if from_networkx else found
        )

    reading = read_table(text.name, lines, options)
    reading.form[:0] = [text.encoding.upper()] + ["networkx's attributes"] * from_networkx
    reading.layout["encoding"] = text.encoding
    return reading


def _weight(attributes: re.Match[str]) -> str:
    """Return the weight in the `{'weight': 2}` with which networkx ends a line. A missing one is 1."""
    return (weight[1] if (weight := _WEIGHT.search(attributes[0])) else "1") + "\n"


def _filled(text: Text, options: ReadingOptions) -> Iterator[Line]:
    """Yield the lines but for comments, without the empty cells that a spreadsheet adds."""
    for number, line in text.lines(options.skip_rows):
        if (line := line.strip().rstrip(",;\t")) and not is_comment(line.lstrip('"'), options):
            yield number, line


def _top(text: Text, options: ReadingOptions) -> list[str]:
    return [line for _, line in islice(_filled(text, options), 1000)]


def _have_ids(top: list[str]) -> bool:
    """Return whether nearly every line has an id of its own before a path of its own."""
    found = [(match[0], line[match.end() :]) for line in top if (match := _ID.match(line))]
    return all(len({pair[side] for pair in found}) == len(found) > max(1, len(top) - 3) for side in (0, 1))


def _parts(line: str, mark: str, have_ids: bool, options: ReadingOptions) -> list[str]:
    if have_ids and (match := _ID.match(line)):
        line = line[match.end() :]
    if (
        options.quotes is not False
        and line[:1] == line[-1:] == '"'
        and '"' not in line[1:-1].replace('""', "")
    ):
        line = line[1:-1].replace('""', '"')
    elif options.quotes is not False and '"' in line and mark in ",;\t":  # a column for each level
        cells = next(csv.reader([line], delimiter=mark, skipinitialspace=True))
        return [cell.strip() for cell in cells if cell.strip()]
    return [part.strip() for part in line.split(mark) if part.strip()]


def _is_row(path: list[str], mark: str) -> bool:
    """Return whether `mark` seems to separate cells, as in `A > B,12` and `A > B > C,A > B`."""
    roots = [cell.partition(">")[0].strip(' "') for cell in ">".join(path).split(mark)]
    return len(roots) > 1 and (
        mark == "\t" or len(set(roots)) < len(roots) or (mark != " " and mark in path[-1])
    )


def holds_paths(text: Text, options: ReadingOptions) -> bool:
    """Return whether lines like `A > B > C` fill the file. A table's names may hold `>` too."""
    if options.delimiter or options.columns or options.relation or options.parent_first is not None:
        return False
    top = _top(text, options)
    have_ids = _have_ids(top)
    lines = [_parts(line, ">", have_ids, options) for line in top]
    paths = [
        path for path in lines if len(path) > 1 and "<" not in path[0] and not path[0].endswith(("-", "="))
    ]
    roots = {path[0] for path in paths}
    if 2 * len(paths) <= sum(len(path) != 1 or path[0] not in roots for path in lines):
        return False
    if any(all(_is_row(path, mark) for path in paths) for mark in "\t,; "):
        return False
    if len(roots) > len(paths) / 2 and any(all(mark in root for root in roots) for mark in ",;"):
        return False
    if max(map(len, paths)) == 2 and roots & {path[1] for path in paths}:
        raise InputError(
            f"{text.name}: lines like {' > '.join(paths[0])!r:.80} are either edges or paths from a root; pass "
            "--delimiter '>' or --input-format paths"
        )
    return True


def read_paths(text: Text, options: ReadingOptions) -> Reading:
    options.allow("a list of paths", "delimiter", "header", "skip_rows", "comments", "quotes", "encoding")
    mark, edges = options.delimiter or ">", Collector(f"{text.name}, line")
    joint, have_ids = " > " if mark == ">" else mark, _have_ids(_top(text, options))
    alone: list[Line] = []
    for number, line in islice(_filled(text, options), int(bool(options.header)), None):
        parts = _parts(line, mark, have_ids, options)
        if len(parts) == 1:
            alone.append((number, parts[0]))
        known = joint.join(parts) in edges.index
        for child, parent in pairwise(joint.join(parts[:depth]) for depth in range(len(parts), 0, -1)):
            if known:  # an earlier line has placed the rest of this path
                break
            known = parent in edges.index
            edges.add(child, parent, None, number)
    for number, name in alone:
        on_top = number == alone[0][0] < next(iter(edges.numbers), 0)
        if on_top and options.header is None and name not in edges.index:
            advice = "pass --header if it is a title, or --no-header if it is a node (header=)"
            raise text.error(number, f"no path starts with {name!r:.80}; {advice}")
        edges.declare(name)
    return Reading(
        text.name, edges, [text.encoding.upper(), "a path on each line" + " after an id" * have_ids]
    )
