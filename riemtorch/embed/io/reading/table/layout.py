"""Tell from the first rows what the delimiter is, where the edges start and which columns hold them."""

import math
import re
from collections import Counter
from itertools import islice

from riemtorch.embed.errors import InputError
from riemtorch.embed.io.reading.options import DELIMITERS, ReadingOptions, delimiter_name
from riemtorch.embed.io.reading.table import titles
from riemtorch.embed.io.reading.table.rows import Line, Lines, Row, has_gap, is_marked, split, width_of
from riemtorch.embed.io.reading.table.titles import WORDS, Columns, Table, is_number, key, titled, values

_SAMPLE_ROWS, _TOP_ROWS = 1000, 20
_RULE = re.compile(r"(?=.*--)[-+:|,;\s]+")  # SQL shells and Markdown draw one under the header
_has_comma = re.compile(r"(?![1-9]\d{0,2},\d{3}$)\d*,\d+([eE][-+]?\d+)?").fullmatch  # 1,234 may be a thousand


class TableLayout:
    """A table's delimiter, header and columns, inferred from its first rows.

    `width` is the usual number of cells, `titles` are the rows above the table, and `body` its first rows.
    """

    def __init__(self, name: str, lines: Lines, options: ReadingOptions) -> None:
        self.name, self.options, self._lines = name, options, lines
        self.delimiter = options.delimiter or self._find_delimiter()
        rows, comments, table = self._sample(self.delimiter)
        if not rows:
            raise InputError(f"{name} holds no edges: write a child and its parent on each line")
        if not table:
            raise self.error(
                rows[0][0],
                f"expected a child and a parent, but found {rows[0][2].strip()[:80]!r}; name what stands between "
                "them with --delimiter (delimiter=), or the kind of file with --input-format",
            )
        self.width = _usual_width(table)
        self.header_line, self.header = self._find_header(rows, comments)
        edges = (row[0] for row in rows[:_TOP_ROWS] if not row[1] or self._may_be_edge(row[1]))
        first = self.header_line or next(edges, 0)
        self.titles = [row for row in rows if row[0] < first]
        self.start = 1 + (self.header_line or max((row[0] for row in self.titles), default=0))
        below = next((row for row in rows if row[0] == self.start), None)
        self.start += bool(self.header and below and _RULE.fullmatch(below[2]))
        self.aligned = any(has_gap(line) for _, cells, line in rows if len(cells) == self.width)
        self.body = [cells for number, cells, _ in rows if number >= self.start]
        if not self.body:
            raise InputError(f"{name} holds a header on line {self.header_line} but no edges")
        self.columns = self._chosen_columns() if options.columns else self._find_columns(rows)
        self.width = len(self.header) or self.width
        weights = set() if self.columns.weight is None else values(self.body, self.columns.weight)
        self.decimal = options.decimal or ("comma" if any(map(_has_comma, weights)) else "point")

    def error(self, number: int, message: str) -> InputError:
        return InputError(f"{self.name}, line {number}: {message}")

    def columns_error(self, cause: str, flags: str) -> InputError:
        """Return the error for ambiguous columns, which shows the first rows as they were split."""
        shown = f"the rows start {[self.header] * bool(self.header) + self.body[:3]!r:.200}"
        return self.error(self.header_line or self.start, f"{cause}; {shown}; pass {flags} (columns=)")

    def advice(self) -> str:
        """Return the flags for the likeliest graph.

        A first row is a header if it has a gap, or only words of its own.
        """
        first, *rest = self.body
        own = not any(map(is_number, first)) and not any(set(first) & set(row) for row in rest)
        has_titles = not self.header and bool(rest) and (own or first[:1] == [""])
        body = self.body
        if has_titles:
            body = rest if any(first[:1]) else [["", *row[1:]] for row in rest]
        flags = "--header " * has_titles + titles.suggest(body, self.width)
        return f"{as_paths}, or {flags}" if (as_paths := self.advice_for_levels(body)) else flags

    def advice_for_levels(self, body: Table) -> str:
        """Return the flags that read each row as a path, if `body` has a column for each level, or else ""."""
        if self.delimiter == " " or not titles.are_levels(body, self.width):
            return ""
        above = self.start - 1 + len(self.body) - len(body)
        from_sheet = self.options.from_sheet
        flags = (
            f"--input-format paths --delimiter {'comma' if from_sheet else delimiter_name(self.delimiter)}"
        )
        flags += f" --skip-rows {above}" * bool(above) + " with a copy saved as CSV" * from_sheet
        return f"{flags} if each column is a level"

    def parent_in(self, line: str) -> str:
        """Return the parent that a line would name if its quotes and its # meant nothing."""
        return "".join(line.split(self.delimiter.strip(" ") or None)[self.columns.parent :][:1]).strip('" \n')

    def _sample(self, mark: str) -> tuple[list[Row], list[Line], Table]:
        """Return the first rows, their comments (with lines like `#a remark`), and the rows that `mark` splits."""
        comments: list[Line] = []
        rows = list(islice(split(self._lines(), mark, self.options, comments), _SAMPLE_ROWS))
        remarks = {
            number: line
            for number, cells, line in rows
            if is_marked(line, self.options) and (width_of(cells) < 2 or (" " in line and mark != "\t"))
        }
        rows = [row for row in rows if row[0] not in remarks] or rows
        table = [cells for _, cells, _ in rows if width_of(cells) > 1]
        if table and mark == " ":  # any title holds spaces, so the width must fit too
            width = _usual_width(table)
            table = [cells for cells in table if len(cells) == width]
        return rows, sorted([*comments, *remarks.items()]), table

    def _find_delimiter(self) -> str:
        """Return the first of `DELIMITERS` that splits most rows, unless another makes as good a graph of them."""
        samples, tables = {}, {}
        for mark in DELIMITERS.values():
            samples[mark], _, tables[mark] = self._sample(mark)
        if all(re.fullmatch(r".*[,;]\t.*|\d+ \d+\t\d+", "\t".join(row[:2])) for row in tables["\t"]):
            tables["\t"] = []  # tabs only line up the columns
        share = {mark: len(tables[mark]) / max(1, len(rows)) for mark, rows in samples.items()}
        marks = [mark for mark in share if share[mark] >= min(0.5, max(share.values()))]
        for mark in marks:
            headers = (row for row in tables[mark][:_TOP_ROWS] if titled(row, []))
            if any(mark != " " or WORDS.issuperset(map(key, row)) for row in headers):
                return mark
        if any(_commas_are_decimal(tables[mark]) for mark in marks if mark != ","):
            marks = [mark for mark in marks if mark != ","]
        best = marks[0]
        inner = {mark: len(values(tables[mark], 0) & values(tables[mark], 1)) for mark in marks}
        for rival in marks[1:] if best != "\t" and tables[best] else ():
            # Spaces and pipes are common in names, so they count only where they join more of the rows.
            if share[rival] >= share[best] and inner[rival] >= inner[best] + (rival in " |"):
                number, _, line = next(row for row in samples[best] if best in row[2])
                raise self.error(
                    number,
                    f"{line.strip()[:80]!r} and the other lines split in two ways; pass --delimiter "
                    f"{delimiter_name(best)} or --delimiter {delimiter_name(rival)} (delimiter=)",
                )
        return best

    def _find_header(self, rows: list[Row], comments: list[Line]) -> tuple[int, list[str]]:
        """Return the header's line number and titles, or 0 and an empty list."""
        options = self.options
        top = [(number, cells) for number, cells, _ in rows[:_TOP_ROWS]]
        if options.labelled:
            return top[0]
        first = next(number for number, cells, _ in rows if width_of(cells) == self.width)
        for number, line in [line for line in comments if line[0] < first][: -_TOP_ROWS - 1 : -1]:
            for mark in (self.delimiter, " "):
                for _, cells, _ in split([(number, line.lstrip("#% \t"))], mark, options, []):
                    known = WORDS.issuperset(map(key, cells)) or (mark != " " and titled(cells, []))
                    top += [(number, cells)] if known and len(cells) == self.width else []
        wanted = {title for title in options.wanted if not title.isdecimal()}
        names = Counter(cell for _, cells, _ in rows for cell in cells)
        series = {"node0", "node3", "id0", "id3"} & set(map(key, names))  # beside these, node1 is a name
        numbered = {"node1", "node2", "id1", "id2"} if series else set()

        def is_header(cells: list[str]) -> bool:
            if wanted:
                return wanted <= {cell.casefold() for cell in cells}
            others = [cell for cell in cells if key(cell) not in numbered]
            return bool(titled(others, [])) and (self.delimiter != " " or len(cells) == self.width)

        found = [row for row in top if is_header(row[1])]
        full = next((row for row in top if width_of(row[1]) >= self.width), None)
        if full and not found and not wanted:
            unique = all(names[cell] == 1 for cell in full[1] if cell)
            if options.header or (unique and titled(full[1], [], loosely=True) and not titled(full[1], [])):
                found = [full]
        if not found or options.header is False:
            return 0, []
        # A title such as "child, parent, and more" has fewer known words than the header below it.
        return max(found, key=lambda row: sum(key(cell) in WORDS for cell in row[1]))

    def _may_be_edge(self, cells: list[str]) -> bool:
        if self.delimiter != " ":
            return sum(map(bool, cells)) > 1
        chosen = [int(place) for place in self.options.wanted if place.isdecimal()]
        return len(cells) == self.width or len(cells) >= max(chosen, default=math.inf)

    def _chosen_columns(self) -> Columns:
        wanted, most = self.options.wanted, max(map(len, [self.header, *self.body]))
        places = {title.casefold(): place for place, title in enumerate(self.header)}
        places |= {str(place + 1): place for place in range(most)}
        chosen = [places[title] for title in wanted if title in places]
        if len(set(chosen)) != len(wanted):
            flags = f"titles from the header, or numbers from 1 to {most}, to --columns"
            raise self.columns_error(f"cannot find the columns {', '.join(wanted)}", flags)
        return Columns(chosen[0], chosen[1], chosen[2] if len(chosen) == 3 else None, settled=True)

    def _find_columns(self, rows: list[Row]) -> Columns:
        header, body, relation = self.header, self.body, self.options.relation
        for number, cells, line in rows:  # R and pandas write no title above the names of the rows
            short = number < self.start and line[0] in '" ' and len(cells) == self.width - 1
            if short and (named := titled(cells, [], loosely=True)):
                flags = f"--skip-rows {number} {named.flag(shift=1)} if the first column names the rows"
                raise self.error(number, f"the header has one cell fewer than the rows; pass {flags}")
        if columns := titled(header, body) or titled(header, body, loosely=True):
            if (other := titles.rival(header, body, columns)) is not None:
                both = (
                    f"{fit.flag()} for {header[fit.child]!r}"
                    for fit in (columns, columns._replace(child=other))
                )
                raise self.columns_error("two columns fit as the child", ", or ".join(both))
        elif relation and self.width > 2:
            holding = (place for place in (1, 2, 0) if relation in values(body, place))
            child, parent = sorted({0, 1, 2} - {next(holding, titles.relation_column(body))})
            columns = Columns(child, parent)
        else:
            has_names = key("".join((header or body[0])[2:3])) in WORDS - titles.WEIGHT
            weighted = self.width == 3 and any(map(is_number, values(body, 2))) and not has_names
            if self.width != 2 and not weighted:
                raise self.columns_error("expected a child, a parent and perhaps a weight", self.advice())
            columns = Columns(0, 1, 2 if weighted else None)
        if self.options.parent_first is None:
            return columns
        child, parent = sorted(columns[:2], reverse=self.options.parent_first)
        return Columns(child, parent, columns.weight, settled=True)


def _usual_width(table: Table) -> int:
    return Counter(map(width_of, table)).most_common(1)[0][0]


def _commas_are_decimal(table: Table) -> bool:
    weights = [row[2] for row in table if width_of(row) == 3 and is_number(row[2])]
    in_names = sum("," in row[0] + row[1] for row in table)
    return 2 * in_names < len(table) < 2 * len(weights) and "," in "".join(weights)
