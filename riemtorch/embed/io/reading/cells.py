"""What one record holds: a comment, or cells with names and a weight."""

import csv
import re

_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_COMMENT = re.compile(r"#+( |$)")
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_DECIMAL_COMMA = re.compile(r"(?![1-9]\d{0,2},\d{3}$)\d*,\d+([eE][-+]?\d+)?")  # 1,234 may be a thousand


def split(line: str, delimiter: str, quotes: bool = True) -> list[str]:
    """Cells without the space around them, and without the empty ones at the end."""
    if delimiter == " ":
        line = line.replace("\t", " ").strip()
    if quotes and '"' in line:
        cells = _split_quoted(line, delimiter)
    else:
        cells = [cell.strip() for cell in line.split(delimiter) if cell or delimiter != " "]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _split_quoted(line: str, delimiter: str) -> list[str]:
    """Empty if a quote never closes."""
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:  # text follows a closing quote: "Big" Ben
        cells = [cell.strip() for cell in line.split(delimiter) if cell or delimiter != " "]
        if any(cell.startswith('"') and cell.count('"') % 2 for cell in cells):
            return []
        cells = [
            match[1].replace('""', '"') if (match := _QUOTED.fullmatch(cell)) else cell for cell in cells
        ]
    return [cell.strip() for cell in cells]


def starts_with_hash(line: str) -> bool:
    return line.lstrip().startswith("#")


def is_comment(line: str, comments: bool | None) -> bool:
    """Whether it is one whatever its cells are. Unless the user says so, `#tag` may be a name."""
    if comments is None:
        return bool(_COMMENT.match(line.lstrip()))
    return comments and starts_with_hash(line)


def looks_numeric(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def has_decimal_comma(cell: str) -> bool:
    return bool(_DECIMAL_COMMA.fullmatch(cell))


def to_number(cell: str, decimal: str) -> float | None:
    if decimal == "comma":
        if "." in cell:
            return None
        cell = cell.replace(",", ".")
    try:
        return float(cell)
    except ValueError:
        return None
