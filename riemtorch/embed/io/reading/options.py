"""The options for reading edges. Those left at None are inferred from the file."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, fields

from riemtorch.embed.errors import InputError

DELIMITERS = {"tab": "\t", "semicolon": ";", "comma": ",", "space": " ", "pipe": "|"}
CHOICES = {
    "decimal": ("point", "comma"),
    "duplicates": ("max", "min", "sum"),
    "input_format": ("table", "paths", "xlsx", "mtx", "graphml", "gml", "obo", "newick"),
}


@dataclass
class ReadingOptions:
    delimiter: str | None = None
    """One character, or a key of `DELIMITERS`. A space stands for any run of spaces and tabs."""
    header: bool | None = None
    columns: str | Sequence[str | int] | None = None
    """Child, parent and perhaps weight: titles, or numbers from 1."""
    parent_first: bool | None = None
    skip_rows: int = 0
    comments: bool | None = None
    """Whether every line that starts with # or % is a comment, or none."""
    quotes: bool | None = None
    """Whether quotes enclose a cell even if the lines in it look like edges, or never."""
    nulls: bool | None = None
    """Whether a parent such as NULL or NA, which has no row of its own, means none."""
    encoding: str | None = None
    decimal: str | None = None
    duplicates: str | None = None
    """How to join the weights of an edge that is repeated."""
    relation: str | None = None
    """The one relation to keep, of triples or of an ontology."""
    input_format: str | None = None
    sheet: str | None = None
    lengths: bool = False
    """Whether weights are wanted as lengths, which a Newick tree then supplies."""
    part: bool = False
    """Whether these are only some edges of a graph, so that their shape proves nothing."""
    labelled: bool = False
    """Whether the first row is known to be the header, as a DataFrame's column labels are."""
    from_sheet: bool = False
    """Whether the lines were made from a workbook or a DataFrame, so that options for text do not apply."""

    def __post_init__(self) -> None:
        if self.delimiter is not None:
            self.delimiter = {**DELIMITERS, "\\t": "\t"}.get(self.delimiter, self.delimiter)
            if len(self.delimiter) != 1 or self.delimiter in '"\r\n':
                raise InputError(
                    f"--delimiter must be {', '.join(DELIMITERS)} or one character, not {self.delimiter!r}"
                )
        if self.columns is not None and (
            len(self.wanted) not in (2, 3) or len(set(self.wanted) - {""}) != len(self.wanted)
        ):
            raise InputError(f"--columns must be CHILD,PARENT or CHILD,PARENT,WEIGHT, not {self.columns!r}")
        if self.columns is not None and self.parent_first is not None:
            raise InputError("--columns names the child first: leave out --child-first and --parent-first")
        if not isinstance(self.skip_rows, int) or self.skip_rows < 0:
            raise InputError(f"--skip-rows must be a whole number, 0 or more, not {self.skip_rows!r}")
        for name, choices in CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                flag = name.replace("_", "-")
                raise InputError(f"--{flag} must be {' or '.join(choices)}, not {getattr(self, name)!r}")
        try:
            io.TextIOWrapper(io.BytesIO(), "utf-8" if self.encoding is None else self.encoding)
        except LookupError:
            raise InputError(
                f"--encoding {self.encoding!r} is unknown: try utf-8, utf-16 or cp1252"
            ) from None

    def allow(self, where: str, *names: str) -> None:
        """Refuse the options that this kind of source would ignore."""
        for field in fields(self):
            ignored = field.name not in (*names, "duplicates", "input_format", "lengths", "part")
            if ignored and getattr(self, field.name) != field.default:
                raise InputError(f"--{field.name.replace('_', '-')} does not apply to {where}: leave it out")

    @property
    def wanted(self) -> list[str]:
        columns = self.columns.split(",") if isinstance(self.columns, str) else self.columns or ()
        return [str(column).strip().casefold() for column in columns]


def delimiter_name(delimiter: str) -> str:
    return next((name for name, character in DELIMITERS.items() if character == delimiter), delimiter)
