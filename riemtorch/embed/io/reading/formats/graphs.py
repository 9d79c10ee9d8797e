"""Graphs that SciPy, networkx and obonet read: Matrix Market, GraphML, GML and OBO."""

import io
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

from scipy import sparse
from scipy.io import mminfo, mmread

from riemtorch.embed.errors import InputError
from riemtorch.embed.io.reading import limits
from riemtorch.embed.io.reading.collecting import Collector, node_name
from riemtorch.embed.io.reading.formats.libraries import extra, parsing, refuse_entities
from riemtorch.embed.io.reading.options import ReadingOptions
from riemtorch.embed.io.reading.report import Reading
from riemtorch.embed.io.reading.text import Text
from riemtorch.embed.limits import check_memory


def read_matrix_market(text: Text, options: ReadingOptions) -> Reading:
    options.allow("Matrix Market, unless with --input-format table", "parent_first", "columns")
    limits.check(text.size, limits.MOST_PARSED_BYTES, "bytes", text.name)
    with parsing(text.name, "Matrix Market"):
        # SciPy's parser keeps its stream after an error, and must not find it closed.
        data = text.bytes().read().removeprefix(b"\xef\xbb\xbf") + b"\n"
        size, columns, entries, _, field, symmetry = mminfo(io.BytesIO(data))
        if size != columns or field == "complex":
            raise InputError(f"{text.name} must be square and real, but is {size} by {columns} and {field}")
        limits.check(size, limits.MOST_NODES, "nodes", text.name)
        limits.check(entries, limits.MOST_EDGES, "entries", text.name)
        check_memory(250 * size, f"a graph of {size:,} nodes", "use less input")
        matrix = sparse.coo_array(mmread(io.BytesIO(data)))
    if symmetry != "general":
        matrix = sparse.tril(matrix)
    edges = zip(matrix.row.tolist(), matrix.col.tolist(), matrix.data.tolist(), strict=True)
    names = {row: str(row + 1) for row in range(size)}
    return _collect(text.name, "Matrix Market", names, edges, symmetry == "general", options)


def read_graphml(text: Text, options: ReadingOptions) -> Reading:
    options.allow("GraphML", "parent_first", "columns")
    limits.check(text.size, limits.MOST_PARSED_BYTES, "bytes", text.name)
    networkx = extra("networkx", text.name)
    with parsing(text.name, "GraphML"), warnings.catch_warnings(action="ignore"):
        refuse_entities(text.bytes(), text.name)
        graph = networkx.read_graphml(text.bytes(), force_multigraph=True)
    numbered = all(node == f"n{place}" for place, node in enumerate(graph))  # as igraph and yEd write them
    return _from_graph(graph, text.name, "GraphML", options, labelled=numbered)


def read_gml(text: Text, options: ReadingOptions) -> Reading:
    options.allow("GML", "parent_first", "columns", "encoding")
    limits.check(text.size, limits.MOST_PARSED_BYTES, "bytes", text.name)
    networkx = extra("networkx", text.name)
    with parsing(text.name, "GML"):
        # Published files repeat edges, which networkx takes only in a multigraph.
        source = re.sub(
            r"\bgraph\s*\[", r"\g<0> multigraph 1 ", text.characters().read().lstrip("\ufeff"), count=1
        )
        graph = networkx.parse_gml(source, label=None)
    return _from_graph(graph, text.name, "GML", options, labelled=True)


def read_obo(text: Text, options: ReadingOptions) -> Reading:
    options.allow("OBO", "relation", "encoding")
    limits.check(text.size, limits.MOST_PARSED_BYTES, "bytes", text.name)
    obonet, relation = extra("obonet", text.name), options.relation or "is_a"
    with parsing(text.name, "OBO"):
        graph = obonet.read_obo(nullcontext(_obo_links(text)), ignore_obsolete=False)
    obsolete = [term for term, flag in graph.nodes(data="is_obsolete") if flag == "true"]
    graph.remove_edges_from(list(graph.out_edges(obsolete, keys=True)))
    graph.remove_nodes_from([term for term in obsolete if not graph.in_degree(term)])
    links = [(term, parent, 1) for term, parent, kind in graph.edges(keys=True) if kind == relation]
    if graph.edges and not links:
        flags = " or ".join(f"--relation {kind}" for kind in sorted({edge[2] for edge in graph.edges})[:12])
        raise InputError(f"{text.name} holds no edges of the relation {relation!r}: pass {flags}")
    terms = {term: term for term in graph}
    reading = _collect(
        text.name, f"OBO, relation {relation}", terms, links, True, ReadingOptions(parent_first=False)
    )
    reading.skipped["obsolete term"] = len(obsolete)
    reading.skipped["link (of another relation; see --relation)"] = len(graph.edges) - len(links)
    return reading


def _obo_links(text: Text) -> Iterator[str]:
    """Yield only the lines that hold the graph, with blank ones only between stanzas, as obonet needs."""
    yield "ontology: edges"
    for _, line in text.lines():
        line = " ".join(line.partition("!")[0].partition("{")[0].split())
        if line.startswith("["):
            yield from ("", line) if line == "[Term]" else ("", "[Instance]")
        elif line.startswith(("id:", "is_a:", "relationship:", "is_obsolete:")):
            yield line


def from_networkx(graph: Any, options: ReadingOptions) -> Reading:
    options.allow("a networkx graph", "parent_first", "columns")
    return _from_graph(graph, "the graph", "networkx", options, labelled=False)


def _from_graph(graph: Any, source: str, kind: str, options: ReadingOptions, labelled: bool) -> Reading:
    """Read a networkx graph. If `labelled`, labels replace the ids, provided that they tell the nodes apart."""
    attempts = [dict(graph.nodes(data=title)) for title in ("name", "label") if labelled]
    for labels in [*attempts, {node: node for node in graph}]:
        names = {node: node_name(label) for node, label in labels.items()}
        if len(set(names.values()) - {""}) == len(names):
            edges = graph.edges(data="weight", default=graph.graph.get("edge_default", {}).get("weight", 1))
            return _collect(source, kind, names, edges, graph.is_directed(), options)
    raise InputError(
        f"{source} has a node with no name, or two with the same text, like 1 and '1': rename one"
    )


def _collect(
    source: str,
    kind: str,
    names: dict[Any, str],
    edges: Iterable[Any],
    directed: bool,
    options: ReadingOptions,
) -> Reading:
    """Collect edges, each of which counts as a row of source, target and weight."""
    if options.columns and (
        sorted(options.wanted[:2]) != ["1", "2"] or options.wanted[2:] not in ([], ["3"])
    ):
        raise InputError(
            f"--columns for {kind} takes 1 for an edge's source, 2 for its target and 3 for its weight"
        )
    turned, weighted = bool(options.parent_first) or options.wanted[:1] == ["2"], len(options.wanted) != 2
    found = Collector(f"{source}, edge")
    for name in names.values():
        found.declare(name)
    for number, (start, end, weight) in enumerate(edges, start=1):
        try:
            value = float(weight) if weighted else 1.0
        except (TypeError, ValueError, OverflowError):
            value = -1.0
        if not 0 <= value < float("inf"):
            raise InputError(
                f"{source}, edge {number}: the weight is {weight!r:.40}, but must be a finite number >= 0; "
                f"--columns {'2,1' if turned else '1,2'} (columns=) ignores the weights"
            )
        found.add(names[end if turned else start], names[start if turned else end], value, number)
    direction = "undirected" if not directed else "parent to child" if turned else "child to parent"
    settled = options.parent_first is not None or bool(options.columns)
    return Reading(source, found, [kind, direction], settled, undirected=not directed)
