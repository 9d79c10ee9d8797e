"""The formats of edge files, and which one a file has."""

from collections.abc import Callable
from pathlib import PurePath

from riemtorch.embed.errors import InputError
from riemtorch.embed.io.reading.formats import graphs, lines, newick, sheets
from riemtorch.embed.io.reading.options import ReadingOptions
from riemtorch.embed.io.reading.report import Reading
from riemtorch.embed.io.reading.text import Text

READERS: dict[str, Callable[[Text, ReadingOptions], Reading]] = {
    "table": lines.read_delimited,
    "paths": lines.read_paths,
    "obo": graphs.read_obo,
    "xlsx": sheets.read_xlsx,
    "mtx": graphs.read_matrix_market,
    "graphml": graphs.read_graphml,
    "gml": graphs.read_gml,
    "newick": newick.read_newick,
}
_SUFFIXES = {f".{name}": name for name in ("obo", "xlsx", "mtx", "graphml", "gml", "newick")}
_SUFFIXES |= {".xlsm": "xlsx", ".nwk": "newick", ".tre": "newick", ".treefile": "newick"}
_STARTS = {
    (b"%%MatrixMarket", b"%MatrixMarket"): "mtx",
    (b"format-version:",): "obo",
    (b"<?xml",): "graphml",
    (b"((",): "newick",
}
_UNREAD = (".json", ".jsonl", ".dot", ".gv", ".gexf", ".owl", ".ttl")
_ARCHIVES = (b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\xfd7zXZ", b"BZh91AY", b"PAR1\x15")


def format_of(text: Text, options: ReadingOptions) -> str:
    suffix = PurePath(text.name.lower().removesuffix(".gz")).suffix
    if suffix in _UNREAD:
        raise InputError(
            f"{text.name}: {suffix} files are not read; save the edges as CSV, or pass --input-format table "
            "if this is a table"
        )
    if found := _SUFFIXES.get(suffix) or next(
        (name for start, name in _STARTS.items() if text.head.startswith(start)), None
    ):
        return found
    if text.head.startswith(_ARCHIVES):
        raise InputError(
            f"{text.name} is an archive or a workbook, not text: unpack it, save the edges as CSV, or pass "
            "--input-format xlsx if it is that"
        )
    return "paths" if lines.holds_paths(text, options) else "table"
