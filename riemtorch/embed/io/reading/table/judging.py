"""Check that a table's graph bears out how it was read. Each check yields line numbers with error messages."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

import numpy as np

from riemtorch.embed.io.reading.collecting import EXACT_INTEGERS, Collector
from riemtorch.embed.io.reading.table.layout import TableLayout
from riemtorch.embed.io.reading.table.rows import Line, Row, width_of
from riemtorch.embed.io.reading.table.titles import WEIGHT, WORDS, is_number, key, titled, values

NEVER_NAMES = {"NULL", r"\N", "<NA>", "#N/A", "(null)", "[NULL]", "<null>"}
NULLS = NEVER_NAMES | {"null", "Null", "NA", "N/A", "n/a", "None", "none", "NONE", "nan", "NaN", "nil", "-"}
_is_float = re.compile(r"\d+\.0|\d(\.\d+)?[eE]\+\d+").fullmatch
_HEADER = "pass --header if it holds column titles, or --no-header if it is an edge (header=)"
_QUOTES = "pass --quotes if they are its text, or --no-quotes if they are edges (quotes=)"
_COMMENT = "this may be a comment; pass --comments if so, or --no-comments if it is an edge (comments=)"


@dataclass
class DeferredRows:
    """Rows that are checked once the whole graph is known. `marked` indexes edges whose line starts with # or %."""

    comments: list[Line] = field(default_factory=list)
    roots: dict[str, Row] = field(default_factory=dict)
    nulls: dict[str, int] = field(default_factory=dict)
    spanning: list[Row] = field(default_factory=list)
    marked: list[int] = field(default_factory=list)
    repeated_header: int = 0
    """The first line that repeats the header, or 0."""


def judge(edges: Collector, layout: TableLayout, deferred: DeferredRows) -> None:
    options = layout.options
    for number, message in chain(
        _rows_that_are_edges(edges, layout, deferred),
        _nulls(edges, deferred) if options.nulls is None else (),
        _comments(edges, layout, deferred) if options.comments is None else (),
        _edges_that_are_titles(edges, layout) if options.header is None else (),
        _headers_that_are_edges(edges, layout, deferred),
        _rounded_ids(edges, deferred),
        _wrong_columns(edges, layout) if not (options.columns or options.relation or options.part) else (),
    ):
        raise layout.error(number, message)


def _nulls(edges: Collector, deferred: DeferredRows) -> Iterator[Line]:
    """Find words that may or may not mean null.

    Among names NA may be North America, but not among numbers. An outer join gives each leaf the child NULL.
    """
    keep = "or pass --no-nulls if it is a name (nulls=)"
    for word, number in deferred.nulls.items():
        if word not in NEVER_NAMES and not all(map(is_number, edges.index)):
            yield number, f"the parent {word!r} has no row of its own; pass --nulls if it means none, {keep}"
    for word in sorted(NEVER_NAMES & edges.index.keys()):
        rows, sides = np.nonzero(edges.pairs == edges.index[word])
        if len(rows) > 1 and not sides.any():
            yield edges.numbers[rows[0]], f"{word} is the child in several rows; remove them, {keep}"


def _wrong_columns(edges: Collector, layout: TableLayout) -> Iterator[Line]:
    (child, parent, weight, _), index, body, header = layout.columns, edges.index, layout.body, layout.header
    causes = [f"{name} stands beside {whole}" for name, whole in _floats(index).items() if whole in index]
    children, parents = (np.bincount(column, minlength=len(index)) > 0 for column in edges.pairs.T)
    if not (children & parents).any():  # a hierarchy of two levels, or the wrong columns
        named = titled(header, [])
        if not named and 4 < 0.9 * len(edges.pairs) <= min(parents.sum(), children.sum()):
            causes.append("nearly every parent has one child and no parent, so a column may be missing")
        for place in set(range(layout.width)) - {child, parent}:
            names, title = values(body, place), key(header[place]) if header else "none"
            varied = place != weight or len(names) > min(parents.sum(), children.sum())
            varied = len(names) > max(20, 0.9 * len(body)) if named else varied
            if varied and title not in ("", *WEIGHT) and len(names & index.keys()) > max(1, len(names) / 4):
                causes.append(f"no parent is also a child, while column {place + 1} holds names of nodes")
    if causes:
        names_in_order = list(islice(index, 6))
        read = (" under ".join(f"{names_in_order[node]!r:.40}" for node in pair) for pair in edges.pairs[:3])
        better = f"pass {layout.advice()}; or " if layout.width > 2 else ""
        advice = f"{better}confirm this reading with {layout.columns.flag()} (columns=)"
        yield edges.numbers[0], f"read as {', '.join(read)}, {causes[0]}; {advice}"


def remark_on_two_levels(edges: Collector, layout: TableLayout) -> list[str]:
    """Return a note if a hierarchy has only two levels while a column went unread, which may be the right one."""
    is_all_read = layout.width <= 2 + (layout.columns.weight is not None)
    if is_all_read or layout.options.part or np.isin(edges.pairs[:, 1], edges.pairs[:, 0]).any():
        return []
    as_paths = layout.advice_for_levels(layout.body)
    remedy = f"pass {as_paths}" if as_paths else "check the columns if there should be more"
    return [f"no parent is also a child, so there are only two levels ({remedy})"]


def _rounded_ids(edges: Collector, deferred: DeferredRows) -> Iterator[Line]:
    """Find long ids that lost their last digits, as pandas stores them in a column with gaps."""
    long = {
        float(name): name
        for name in chain(edges.index, deferred.roots)
        if len(name) > 15 and name.isdecimal()
    }
    for name, node in edges.index.items() if long else ():
        if _is_float(name) and float(name) >= EXACT_INTEGERS and (whole := long.get(float(name))):
            number = edges.numbers[(edges.pairs == node).any(axis=1).argmax()]
            advice = 'export the ids as text, or in pandas read them with dtype="Int64"'
            yield number, f"{name} looks like the id {whole}, rounded to a float; {advice}"


def _floats(names: Iterable[str]) -> dict[str, str]:
    return {name: name[:-2] for name in names if name[-2:] == ".0" and name[:-2].lstrip("-").isdecimal()}


def float_parents(edges: Collector, roots: Container[str]) -> dict[str, str]:
    """Return a renaming of parents such as 1.0 to 1, since pandas writes ids as floats in a column with gaps."""
    names = _floats(edges.index)
    if not any(whole in edges.index or whole in roots for whole in names.values()):
        return {}
    floats, whole = np.array([(name in names, name.isdecimal()) for name in edges.index]).T
    return {} if floats[edges.pairs[:, 0]].any() or whole[edges.pairs[:, 1]].any() else names


def _headers_that_are_edges(edges: Collector, layout: TableLayout, deferred: DeferredRows) -> Iterator[Line]:
    """Find a row that names a node, and was taken for the header in place of one above it, or for its repeat."""
    header, line = layout.header, layout.header_line
    titles = [title for place, title in enumerate(header) if place in layout.columns[:2]]
    if not (name := next((title for title in titles if title in edges.index or title in deferred.roots), "")):
        return
    cause = f"but {name!r} is also a node"
    if layout.options.header and any(width_of(cells) >= layout.width for _, cells, _ in layout.titles):
        flags = f"--skip-rows {line - 1} (skip_rows=), with --header if it holds column titles"
        yield line, f"this looks like the header, {cause}; pass {flags}, or --no-header if it is an edge"
    if deferred.repeated_header:
        advice = "remove it, or if it is an edge give the columns other titles"
        yield deferred.repeated_header, f"this repeats the header, {cause}; {advice}"


def _edges_that_are_titles(edges: Collector, layout: TableLayout) -> Iterator[Line]:
    """Find a header in unknown words, a title or a line of counts that was read as an edge."""
    index, pairs, first, header = edges.index, edges.pairs, edges.numbers[0], layout.header
    uses, names = np.bincount(pairs.ravel()), list(index)
    lone = (uses[pairs] == 1).all(axis=1)
    for row in np.flatnonzero(lone)[:1000]:  # sorting a file moves its header among the edges
        ends = [names[node] for node in pairs[row]]
        if row and titled(ends, []) and not _are_ids_like(ends, list(set(names[:50]) - set(ends))):
            keep = f"pass --{'no-' * (not header)}header (header=) if it is an edge"
            yield edges.numbers[row], f"these look like column titles; remove the line, or {keep}"
    if width_of(header) == 2 and all(map(str.isdecimal, layout.options.wanted)) and index.keys() & header:
        yield layout.header_line, f"this looks like a header, but names a node; {_HEADER}"
    rest = (pairs != pairs[0]).any(axis=1)
    if header or pairs[0, 0] == pairs[0, 1] or not rest.any():
        return
    ends, others = names[:2], names[2:2000]
    skip = f"pass --skip-rows {first} (skip_rows=) to skip it, or --no-header if it is an edge"
    nodes, rows = len(index) - np.count_nonzero(uses[:2] == 1), len(pairs) - 1
    counts = ({str(nodes), str(rows)}, {str(nodes), str(rows / 2).removesuffix(".0")})
    is_chain = uses.max() == 2 and not lone[0]  # "9 8" above "8 7", ..., "1 0"
    if rows > 3 and set(ends) in counts and not is_chain:
        yield first, f"this counts the nodes and edges below it; {skip}"
    if (pairs[rest] > 1).all() and not _are_ids_like(ends, others):
        rare = rest.sum() > 2 and lone[rest].mean() < 0.1
        among_ids = rest.sum() > 1 and all("0" in _shape(name) for name in others)
        if rare or among_ids or WORDS & set(map(key, ends)):
            advice = f"{_HEADER}, or --skip-rows {first} for a title"
            yield first, f"{ends[0]!r} and {ends[1]!r} are on no other line; {advice}"
    steps = np.diff(edges.numbers[:20])  # "animal taxonomy" would put a new root above `animal`
    if layout.delimiter == " " and uses[1] == 1 and len(steps) > 2 and steps[0] > 1 == steps[1:].max():
        yield first, f"this line stands apart, like a title; {skip}"


def _are_ids_like(names: list[str], others: list[str]) -> bool:
    """Return whether names follow the others' pattern, as `dog.n.01` does that of `sea_lion.n.02`.

    The titles `V1` and `V2` are like no id but `V3`.
    """
    if counted := re.fullmatch(r"(\D+)[01]\t\1[12]", "\t".join(names)):
        return any(other.startswith(counted[1]) for other in others)
    return all("0" in shape and shape in map(_shape, others) for shape in map(_shape, names))


def _shape(name: str) -> str:
    return re.sub(r"\d+", "0", re.sub(r"[^\d.:/]+", "a", name))


def _rows_that_are_edges(edges: Collector, layout: TableLayout, deferred: DeferredRows) -> Iterator[Line]:
    """Find a title, a quoted cell or a root's row that may be a broken edge."""
    (_, parent, weight, settled), index, above = layout.columns, edges.index, Counter[str]()
    for number, _, text in deferred.spanning if layout.options.quotes is None else ():
        if sum(layout.parent_in(line) in index for line in text.split("\n")) > 1:  # one is the row's own
            yield number, f"a quoted cell runs over lines that look like edges; {_QUOTES}"
    for number, cells, line in layout.titles:
        words = re.split(r"[\s,;]+", line.strip(" \t\n,;"))[1:][-1:] + re.split("[,;]", line.strip())[1:][-1:]
        if layout.header:
            words = [cell for cell in cells if cell] if 1 < width_of(cells) <= layout.width else []
            above.update(set(words) if layout.delimiter != " " else ())
        if any(word in index or above[word] > 1 for word in words):
            skip = f"pass --skip-rows {layout.titles[-1][0]} (skip_rows=) if it is a title"
            skip += f", or --no-header if line {layout.header_line} is an edge" * bool(layout.header)
            yield number, f"{line.strip()[:80]!r} may be an edge above the table; mend or move it, or {skip}"
    for root, (number, cells, line) in deferred.roots.items():
        if root in index or any(cells[parent:][:1]):  # a null says that no parent is meant
            continue
        whole = len(cells) > parent or _are_ids_like([root], list(islice(index, 20)))
        total = weight is not None and any(cells[weight:][:1])
        if total or not settled or not whole:
            yield number, f"the parent is missing in {line.strip()[:80]!r}; fill it in, or remove the line"


def _comments(edges: Collector, layout: TableLayout, deferred: DeferredRows) -> Iterator[Line]:
    index, pairs, names = edges.index, edges.pairs, list(edges.index)
    for number, line in deferred.comments:  # "% of sales" may be a name
        if line[:1] == "%" and layout.delimiter != " " and layout.parent_in(line) in index:
            yield number, _COMMENT
    distinct = np.concatenate(
        [np.delete(pairs, deferred.marked, 0), np.unique(pairs[deferred.marked], axis=0)]
    )
    uses = np.bincount(distinct.ravel())
    for row in deferred.marked:  # `#tag` is a name if its edge joins the graph, and `tag` is no node
        bare = [names[node][1:] for node in pairs[row] if names[node][0] in "#%"]
        if len(bare) < 2 and (uses[pairs[row]].max() < 2 or any(name in index for name in bare)):
            yield edges.numbers[row], _COMMENT
    for node, name in enumerate(names):
        if " # " in name and name.partition(" # ")[0].rstrip() in index:
            advice = "put that on its own line, or pass --no-comments (comments=False) if it is a name"
            yield edges.numbers[(pairs == node).argmax() // 2], f"{name[:80]!r} ends in a comment; {advice}"
