"""Stream the rows of a table into edges."""

from itertools import chain

from riemtorch.embed.errors import InputError
from riemtorch.embed.io.reading.collecting import Collector
from riemtorch.embed.io.reading.options import ReadingOptions, delimiter_name
from riemtorch.embed.io.reading.report import Reading
from riemtorch.embed.io.reading.table.judging import (
    NEVER_NAMES,
    NULLS,
    DeferredRows,
    float_parents,
    judge,
    remark_on_two_levels,
)
from riemtorch.embed.io.reading.table.layout import TableLayout
from riemtorch.embed.io.reading.table.rows import Lines, Row, has_gap, is_comment, is_marked, split, width_of
from riemtorch.embed.io.reading.table.titles import titled


def read_table(name: str, lines: Lines, options: ReadingOptions, nulls: set[str] = NULLS) -> Reading:
    """Read a table's edges. A parent among `nulls` means none, unless it turns out to be a name."""
    layout = TableLayout(name, lines, options)
    reading, deferred = _report(layout), DeferredRows()
    _scan(lines, layout, set() if options.nulls is False else nulls, reading, deferred)
    edges = reading.edges
    names = deferred.nulls.keys() & chain(edges.index, deferred.roots)  # these have a row of their own
    if options.part and not options.nulls:  # or may have one in the rest of the graph
        names |= deferred.nulls.keys() - NEVER_NAMES
    if names:
        return read_table(name, lines, options, nulls - names)
    if not edges.numbers:
        cause = f" of the relation {options.relation!r}: pass {layout.advice()}" if options.relation else ""
        raise InputError(f"{name} holds no edges{cause}")
    reading.notes += [f"took {word} for no parent (see --no-nulls)" for word in deferred.nulls]
    if floats := float_parents(edges, deferred.roots):
        edges.rename(floats)
        reading.notes.append("took parents such as {} for {}".format(*next(iter(floats.items()))))
    judge(edges, layout, deferred)
    reading.notes += remark_on_two_levels(edges, layout)
    reading.note(
        "kept", len(deferred.roots.keys() - edges.index.keys()), "node (with no parent and no child)"
    )
    reading.note("kept", len(deferred.spanning), "row (of several lines)")
    reading.note("kept", len(deferred.marked), "edge (from a line that starts with # or %; see --comments)")
    for root in deferred.roots:
        edges.declare(root)
    return reading


def _scan(
    lines: Lines, layout: TableLayout, nulls: set[str], reading: Reading, deferred: DeferredRows
) -> None:
    """Take each row for an edge, a root or a comment, or refuse it."""
    options, header, edges, skipped = layout.options, layout.header, reading.edges, reading.skipped
    (child, parent, weight, _), relation, width = layout.columns, options.relation, layout.width
    any_width, spaced = bool(options.columns or relation), layout.delimiter == " "
    # A DataFrame's labels are often 0 and 1, which is also an edge. It repeats a header only if a file did.
    may_repeat = bool(header) and (not options.labelled or bool(titled(header, [])))
    for row in split(lines(), layout.delimiter, options, deferred.comments):
        number, cells, line = row
        spans = '"' in line and "\n" in line[:-1]
        marked = ("#" in line or "%" in line) and is_marked(line, options)
        if spans:
            deferred.spanning.append(row)
        if number < layout.start:
            skipped["comment line"] += marked and number != layout.header_line and row not in layout.titles
            continue
        if may_repeat and (cells == header or (marked and [cells[0][1:], *cells[1:]] == header)):
            deferred.repeated_header = deferred.repeated_header or number
            skipped["repeated header"] += 1
            continue
        if spaced and 1 < len(cells) < width and not marked and has_gap(line):
            cells = _with_empty_cells(row, layout)
        own = cells[child] if child < len(cells) else ""
        above = cells[parent] if parent < len(cells) else ""
        value = _number(cells[weight], layout.decimal) if weight is not None and weight < len(cells) else None
        fits = own and "\n" not in own and (len(cells) <= width or any_width or not any(cells[width:]))
        if relation and cells and (relation not in cells or relation in (own, above)):
            skipped["row (of another relation)"] += 1
        elif fits and above in nulls:
            deferred.nulls.setdefault(above, number)
            if own != above:
                deferred.roots[own] = number, cells, line
        elif fits and above and "\n" not in above and (weight is None or value is not None):
            if marked:
                deferred.marked.append(len(edges.numbers))
            edges.add(own, above, value, number)
        elif (marked and not spans) or (width_of(cells) == 1 and is_comment(cells[0], options)):
            skipped["comment line"] += 1  # a spreadsheet puts quotes around one that holds the delimiter
        elif fits and not above:
            deferred.roots[own] = number, cells, line
        else:
            raise layout.error(number, _fault(line.strip()[:80], cells, layout))
    skipped["comment line"] += sum(number != layout.header_line for number, _ in deferred.comments)


def _with_empty_cells(row: Row, layout: TableLayout) -> list[str]:
    """Split a row at single spaces, so that two enclose an empty cell. Refuse it if the columns are aligned."""
    number, cells, line = row
    if not layout.aligned and '"' not in line and line.count(" ") + 1 == layout.width:
        return [cell.strip() for cell in line.split(" ")]
    if layout.options.delimiter:
        return cells
    advice = 'write "" for it, or pass --delimiter space (delimiter=) if only the last cells are empty'
    raise layout.error(number, f"spaces do not show which cell of {line.strip()[:80]!r} is empty; {advice}")


def _number(cell: str, decimal: str) -> float | None:
    try:
        return float(cell.replace(".", "!").replace(",", ".") if decimal == "comma" else cell)
    except ValueError:
        return None


def _fault(line: str, cells: list[str], layout: TableLayout) -> str:
    child, parent, weight, _ = layout.columns
    ends, unweighted = cells[child:][:1] + cells[parent:][:1], f"--columns {child + 1},{parent + 1}"
    if not cells or "\n" in "".join(ends):
        return f"a quote in {line!r} does not close on its line; close it, or pass --no-quotes (quotes=False)"
    if not layout.options.columns and cells == layout.body[0] and "--header" in (flags := layout.advice()):
        flags = flags.removesuffix(" --columns 1,2")
        return f"{line!r} is no edge; mend it, or pass {flags} if it holds column titles (header=True)"
    if len(ends) < 2 or not all(ends):
        return f"a name is missing in {line!r}; fill it in or remove the line"
    if width_of(cells) > layout.width and not layout.options.columns:
        return (
            f"expected {layout.width} columns, but found {width_of(cells)} in {line!r}; put quotes around a name "
            f"that holds a {delimiter_name(layout.delimiter)}, or pass {unweighted} to ignore further cells"
        )
    cell, other = "".join(cells[weight:][:1]), "point" if layout.decimal == "comma" else "comma"
    advice = "mend it"
    if _number(cell, other) is not None:
        advice = f"write it with no thousands mark, or pass --decimal {other} (decimal=)"
    fault = f"{cell[:40]!r} is not a plain number with a decimal {layout.decimal}" if cell else "is missing"
    return f"the weight {fault} in {line!r}; {advice}; {unweighted} ignores the weights"


def _report(layout: TableLayout) -> Reading:
    """Return an empty reading that describes the layout. Lines and columns count from 1."""
    child, parent, weight, settled = layout.columns
    form = [
        f"{delimiter_name(layout.delimiter)}-separated",
        f"header on line {layout.header_line}" if layout.header else "no header",
        f"child in column {child + 1}, parent in {parent + 1}",
    ]
    if weight is not None:
        form.append(f"weight in {weight + 1}" + " (decimal comma)" * (layout.decimal == "comma"))
    edges = Collector(f"{layout.name}, line")
    reading = Reading(layout.name, edges, form, settled, parent_first=parent < child)
    ignored = [place for place in range(layout.width) if place not in (child, parent, weight)]
    titles = ", ".join(repr(layout.header[place]) if layout.header else str(place + 1) for place in ignored)
    reading.skipped["line (at the top)"] = layout.options.skip_rows
    if layout.titles:
        reading.skipped[f"title line ({layout.titles[0][2].strip()[:60]!r})"] = len(layout.titles)
    reading.skipped[f"column ({titles:.80}; see --columns)"] = len(ignored)
    reading.layout = {
        "delimiter": delimiter_name(layout.delimiter),
        "header": layout.header or None,
        "child_column": child + 1,
        "parent_column": parent + 1,
        "weight_column": None if weight is None else weight + 1,
    }
    return reading
