"""Stream the rows of a table into edges."""

from collections.abc import Callable, Iterable

from riemtorch.embed.errors import InputError
from riemtorch.embed.io.reading.collecting import Collector
from riemtorch.embed.io.reading.options import Options, delimiter_name
from riemtorch.embed.io.reading.report import Reading, count
from riemtorch.embed.io.reading.table.judging import Aside, float_parents, judge
from riemtorch.embed.io.reading.table.layout import Layout
from riemtorch.embed.io.reading.table.rows import Line, is_comment, is_marked, split, width_of


def read_table(name: str, lines: Callable[[], Iterable[Line]], options: Options) -> Reading:
    """`lines` gives the numbered lines from the start, each time it is called."""
    layout, edges, aside = Layout(name, lines, options), Collector(f"{name}, line"), Aside()
    reading = _report(layout, edges)
    child, parent, weight, _ = layout.columns
    header, relation, start, skipped = layout.header, options.relation, layout.start, reading.skipped
    fewest, most = max(child, parent, weight or 0) + 1, None if options.columns or relation else layout.width
    for row in split(lines(), layout.delimiter, options, aside.comments):
        number, cells, line = row
        spans = '"' in line and "\n" in line[:-1]
        marked = ("#" in line or "%" in line) and is_marked(line, options)
        if spans:
            aside.spanning.append(row)
        if number < start:
            skipped["comment line"] += marked and number != layout.header_line and row not in layout.titles
            continue
        if header and (cells == header or (marked and cells[1:] == header[1:] and cells[0][1:] == header[0])):
            skipped["repeated header"] += 1
            continue
        if (
            relation
            and cells
            and (relation not in cells or relation in cells[child:][:1] + cells[parent:][:1])
        ):
            skipped["row (of another relation)"] += 1
            continue
        fits = most is None or len(cells) <= most or not any(cells[most:])
        if fits and len(cells) >= fewest and cells[child] and cells[parent]:
            value = None if weight is None else _number(cells[weight], layout.decimal)
            if (weight is None or value is not None) and not (spans and "\n" in cells[child] + cells[parent]):
                if marked:
                    aside.marked.append(len(edges.numbers))
                edges.add(cells[child], cells[parent], value, number)
                continue
        # A spreadsheet puts quotes around a comment that holds the delimiter.
        if (marked and not spans) or (width_of(cells) == 1 and is_comment(cells[0], options)):
            skipped["comment line"] += 1
        elif fits and any(own := cells[child:][:1]) and not any(cells[parent:][:1]) and "\n" not in own[0]:
            aside.roots.append(row)
        else:
            raise layout.error(number, _fault(line.strip()[:80], cells, layout))
    if not edges.numbers:
        cause = f" of the relation {relation!r}: pass {layout.advice()}" if relation else ""
        raise InputError(f"{name} holds no edges{cause}")
    if floats := float_parents(edges):
        edges.rename(floats)
        reading.notes.append("took parents such as {} for {}".format(*next(iter(floats.items()))))
    judge(edges, layout, aside)
    linked = len(edges.index)
    for _, cells, _ in aside.roots:
        edges.declare(cells[child])
    skipped["comment line"] += sum(number != layout.header_line for number, _ in aside.comments)
    for found, thing in [
        (len(edges.index) - linked, "node (with no parent and no child)"),
        (len(aside.spanning), "row (of several lines)"),
        (len(aside.marked), "edge (from a line that starts with # or %; see --comments)"),
    ]:
        reading.notes += [f"kept {count(found, thing)}"] if found else []
    return reading


def _number(cell: str, decimal: str) -> float | None:
    try:
        return float(cell.replace(".", "!").replace(",", ".") if decimal == "comma" else cell)
    except ValueError:
        return None


def _fault(line: str, cells: list[str], layout: Layout) -> str:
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


def _report(layout: Layout, edges: Collector) -> Reading:
    """An empty reading that describes the layout. Lines and columns count from 1."""
    child, parent, weight, settled = layout.columns
    form = [
        f"{delimiter_name(layout.delimiter)}-separated",
        f"header on line {layout.header_line}" if layout.header else "no header",
        f"child in column {child + 1}, parent in {parent + 1}",
    ]
    if weight is not None:
        form.append(f"weight in {weight + 1}" + " (decimal comma)" * (layout.decimal == "comma"))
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
