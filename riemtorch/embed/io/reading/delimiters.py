"""Tell the delimiter from the first lines."""

from collections import Counter

from riemtorch.embed.io.reading.cells import looks_numeric, split
from riemtorch.embed.io.reading.options import DELIMITERS, delimiter_name
from riemtorch.embed.io.reading.text import Text
from riemtorch.embed.io.reading.titles import columns_titled, is_title

Table = list[list[str]]


def find_delimiter(text: Text, sample: list[tuple[int, str]], quotes: bool) -> str:
    """The first of tab, semicolon, comma and space that splits most lines, unless another does as well."""
    tables = {mark: _table(sample, mark, quotes) for mark in DELIMITERS.values()}
    if all(row[0].endswith((",", ";")) for row in tables["\t"]):
        tables["\t"] = []  # tabs only line up the columns
    best = next(
        (mark for mark, table in tables.items() if 2 * len(table) >= len(sample)),
        max(tables, key=lambda mark: len(tables[mark])),
    )
    if not tables[best]:
        number, line = sample[0]
        raise text.error(
            number,
            f"expected a child and a parent with a tab, comma, semicolon or space between them, but found "
            f"{line[:80]!r}; name another delimiter with --delimiter (delimiter=)",
        )
    if any(map(columns_titled, tables[best][:20])):
        return best
    for mark, table in tables.items():
        headers = (
            row for row in table[:20] if columns_titled(row) and (mark != " " or all(map(is_title, row)))
        )
        if len(table) > len(tables[best]) and any(headers):
            return mark
    if best == "\t":
        return best
    for rival, table in tables.items():
        if rival == best or len(table) < len(tables[best]):
            continue
        if best == "," and _commas_are_decimal(table):
            return rival
        if rival == "," and _commas_are_decimal(tables[best]):
            continue
        ahead = _inner_nodes(tables[best]) - _inner_nodes(table)
        # Spaces are common in names, so they count only where they explain more of the file.
        if ahead < 0 or (ahead == 0 and (rival != " " or _inner_words(table, best))):
            number, line = next(entry for entry in sample if best in entry[1])
            raise text.error(
                number,
                f"{line[:80]!r} and the other lines split in two ways; pass --delimiter {delimiter_name(best)} "
                f"or --delimiter {delimiter_name(rival)} (delimiter=)",
            )
    return best


def usual_width(rows: Table) -> int:
    return Counter(len(row) for row in rows if len(row) > 1).most_common(1)[0][0]


def _table(sample: list[tuple[int, str]], delimiter: str, quotes: bool) -> Table:
    """The lines that this delimiter makes rows of."""
    rows = [row for _, line in sample if sum(map(bool, row := split(line, delimiter, quotes))) > 1]
    if delimiter != " " or not rows:
        return rows
    width = usual_width(rows)
    return [row for row in rows if len(row) == width]


def _commas_are_decimal(table: Table) -> bool:
    weights = [row[2] for row in table if len(row) == 3 and looks_numeric(row[2])]
    return (
        2 * len(weights) > len(table)
        and any("," in weight for weight in weights)
        and 2 * sum("," in row[0] + row[1] for row in table) < len(table)
    )


def _inner_nodes(table: Table) -> int:
    """How many names are both child and parent. The wrong delimiter leaves few."""
    return len({row[0] for row in table} & {row[1] for row in table})


def _inner_words(table: Table, mark: str) -> bool:
    """Whether a row of two words has no `mark`, and shares a name with one that has."""
    words = {word for row in table if mark in "".join(row) for word in row}
    return any(len(row) == 2 and mark not in "".join(row) and words.intersection(row) for row in table)
