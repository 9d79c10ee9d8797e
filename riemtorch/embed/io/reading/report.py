"""What was read, as data and in words."""

import unicodedata
from typing import Any

from riemtorch.embed.io.edge_list import EdgeList
from riemtorch.embed.io.reading.options import Options, delimiter_name
from riemtorch.embed.io.reading.rows import Rows

_ENCODINGS = {
    "utf-8": "UTF-8",
    "utf-8-sig": "UTF-8 with a BOM",
    "utf-16": "UTF-16",
    "utf-32": "UTF-32",
    "windows-1252": "Windows-1252",
}


def facts(rows: Rows, edges: EdgeList, options: Options) -> dict[str, Any]:
    """Lines and columns count from 1."""
    layout = rows.layout
    child, parent, weight, _ = layout.columns
    return {
        "source": rows.text.name,
        "gzip": rows.text.gzip,
        "encoding": rows.text.encoding,
        "delimiter": delimiter_name(layout.delimiter),
        "header": layout.header,
        "header_line": layout.header_line,
        "child_column": child + 1,
        "parent_column": parent + 1,
        "weight_column": None if weight is None else weight + 1,
        "ignored_columns": [
            place + 1 for place in range(layout.width) if place not in (child, parent, weight)
        ],
        "decimal": layout.decimal,
        "skipped_rows": options.skip_rows,
        "title_lines": [number for number, _ in layout.titles],
        "title": layout.titles[0][1] if layout.titles else None,
        "comment_lines": rows.comments,
        "repeated_headers": rows.repeated_headers,
        "root_rows": len(rows.roots),
        "multiline_rows": len(rows.spanning),
        "first_multiline_row": next(iter(rows.spanning), None),
        "hash_edges": len(rows.tagged),
        "first_hash_edge_line": rows.edges.numbers[rows.tagged[0]] if rows.tagged else None,
        "joined_spellings": rows.joined_spellings,
        "similar_names": _similar_names(rows.edges.index),
        "nodes": len(edges.names),
        "edges": len(edges.pairs),
        "duplicates": edges.duplicates,
        "self_loops": edges.self_loops,
        "zero_weights": edges.zero_weights,
        "weighted": edges.weights is not None,
    }


def _similar_names(index: dict[str, int]) -> list[str] | None:
    """Two names that may be one, mistyped: they differ in case, in letter width or by a final period."""
    for name in index:
        plain = unicodedata.normalize("NFKC", name).lower().rstrip(".")
        if plain != name and plain in index:
            return [name, plain]
    return None


def describe(read: dict[str, Any]) -> list[str]:
    """A line on the form of the file, and one on the graph."""
    form = ["gzip"] * read["gzip"] + [
        _ENCODINGS.get(read["encoding"], read["encoding"]),
        f"{read['delimiter']}-separated",
        f"header on line {read['header_line']}" if read["header"] else "no header",
        f"child in column {read['child_column']}",
        f"parent in {read['parent_column']}",
    ]
    if read["weight_column"]:
        form.append(f"weight in {read['weight_column']}" + " (decimal comma)" * (read["decimal"] == "comma"))
    if count := read["multiline_rows"]:
        form.append(f"{_count(count, 'row')} of several lines, from line {read['first_multiline_row']} on")
    titles = [
        repr(read["header"][place - 1]) if read["header"] else str(place) for place in read["ignored_columns"]
    ]
    skipped = [
        _count(read["skipped_rows"], "line", " at the top"),
        _count(len(read["title_lines"]), "title line", f" ({read['title']!r:.60})"),
        _count(read["comment_lines"], "comment line"),
        _count(read["repeated_headers"], "repeated header"),
        _count(read["root_rows"], "root's row"),
        _count(len(titles), "column", f" ({', '.join(titles):.80}; see --columns)"),
    ]
    dropped = [
        _count(read["duplicates"], "duplicate"),
        _count(read["self_loops"], "self-loop"),
        _count(read["zero_weights"], "edge", " of weight 0"),
    ]
    graph = [
        f"{_count(read['nodes'], 'node')} and {_count(read['edges'], 'edge') or 'no edges'}"
        + (", weighted" if read["weighted"] else ", of equal weight" if read["weight_column"] else ""),
        _listed("dropped", dropped),
        _listed(
            "joined", [_count(read["joined_spellings"], "name", " whose accents are stored in two ways")]
        ),
    ]
    if read["similar_names"]:
        graph.append("{!r:.40} and {!r:.40} are different nodes".format(*read["similar_names"]))
    if read["hash_edges"]:
        graph.append(
            f"took {_count(read['hash_edges'], 'line')} starting with # for edges, from line "
            f"{read['first_hash_edge_line']} on (--comments skips them)"
        )
    lines = [[f"{read['source']}: {', '.join(form)}", _listed("skipped", skipped)], graph]
    first, second = ("; ".join(filter(None, parts)) for parts in lines)
    return [first, f"read {second}"]


def _count(count: int, thing: str, rest: str = "") -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}{rest}" if count else ""


def _listed(verb: str, things: list[str]) -> str:
    return f"{verb} {', '.join(filter(None, things))}" if any(things) else ""
