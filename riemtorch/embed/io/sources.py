"""Edges from pairs of names, a sparse matrix, a DataFrame, a networkx graph or a file."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from riemtorch.embed.errors import InputError
from riemtorch.embed.io.edge_list import EdgeList
from riemtorch.embed.io.reading import limits
from riemtorch.embed.io.reading.collecting import Collector, merge, node_name
from riemtorch.embed.io.reading.file import finish, read_file, read_path
from riemtorch.embed.io.reading.formats.graphs import from_networkx
from riemtorch.embed.io.reading.formats.sheets import from_frame
from riemtorch.embed.io.reading.options import ReadingOptions


def as_edge_list(
    source: Any, *, names: Iterable[Any] | None = None, undirected: bool = False, **reading_options: Any
) -> EdgeList:
    """Read edges from any supported source, into one sorted form.

    Args:
        source: One of these:

            - (child, parent) or (child, parent, weight) items, whose names become `str`;
            - a SciPy sparse matrix, whose entry [i, j] is the weight of the edge from child i to parent j;
            - the path of a file, or "-" for standard input;
            - a pandas DataFrame, which is read like a table with a header;
            - a networkx graph, whose edges run from child to parent unless `parent_first=True`;
            - an `EdgeList`.
        names: The names of a sparse matrix's rows. By default they are the rows' numbers.
        undirected: Whether (a, b) and (b, a) are one edge.
        **reading_options: The command's flags for edge files, as keywords: `delimiter`, `header`, `columns`,
            `parent_first`, `skip_rows`, `comments`, `quotes`, `nulls`, `encoding`, `decimal`, `duplicates`,
            `relation`, `input_format`, `sheet` and `lengths`.

    Examples:
        >>> from riemtorch import embed
        >>> edges = embed.as_edge_list([("dog", "mammal", 2.0), ("cat", "mammal", 1.0)])
        >>> edges.names, edges.weights.tolist()
        (['cat', 'dog', 'mammal'], [1.0, 2.0])
    """
    options = ReadingOptions(**reading_options)
    if names is not None and not sparse.issparse(source):
        raise InputError("`names` labels the rows of a sparse matrix; other sources hold their own names")
    if isinstance(source, str | os.PathLike):
        return read_file(source, options, undirected=undirected)[0]
    if hasattr(source, "itertuples"):
        return finish(from_frame(source, options), options, undirected)
    if hasattr(source, "is_multigraph"):
        return finish(from_networkx(source, options), options, undirected)
    if unused := sorted(reading_options.keys() - {"duplicates", "lengths"}):
        raise InputError(f"`{unused[0]}` says how to read a file, but the edges are not a path: leave it out")
    if isinstance(source, EdgeList):
        if not undirected or (source.pairs[:, 0] < source.pairs[:, 1]).all():
            return source
        merged = merge(source.names, source.pairs, source.weights, undirected, options.duplicates)
        duplicates = source.duplicates + merged.duplicates
        return replace(source, pairs=merged.pairs, weights=merged.weights, duplicates=duplicates)
    if sparse.issparse(source):
        return _from_matrix(source, names, undirected, options.duplicates)
    return _from_items(source).edge_list(undirected, options.duplicates)


def read_edges(path: str | os.PathLike[str], **reading_options: Any) -> list[tuple[str, str]]:
    """Return the (child, parent) pairs of a file in its order, with repeats and self-loops.

    Rows of weight 0 are left out. Unlike `as_edge_list`, this does not ask whether the file looks reversed.

    Args:
        path: The file, or "-" for standard input.
        **reading_options: As in `as_edge_list`.

    Examples:
        >>> from pathlib import Path
        >>> from riemtorch import embed
        >>> _ = Path("edges.csv").write_text("child,parent\\ndog,mammal\\ncat,mammal\\n")
        >>> embed.read_edges("edges.csv")
        [('dog', 'mammal'), ('cat', 'mammal')]
    """
    rows = read_path(path, ReadingOptions(**reading_options)).edges
    names, pairs, weights = list(rows.index), rows.pairs, rows.weights
    if weights is not None:
        pairs = pairs[weights > 0]
    return [(names[child], names[parent]) for child, parent in zip(*pairs.T.tolist(), strict=True)]


def _from_items(items: Any) -> Collector:
    if not isinstance(items, Iterable) or isinstance(items, bytes | Mapping):
        raise InputError(
            f"cannot take edges from a {type(items).__name__}: pass (child, parent) pairs, "
            "a SciPy sparse matrix, a DataFrame, a networkx graph or a path"
        )
    edges, width = Collector("edge"), 0
    for number, item in enumerate(items, start=1):
        values = item.tolist() if hasattr(item, "tolist") else item
        if not isinstance(values, Sequence) or isinstance(values, str | bytes) or len(values) not in (2, 3):
            raise InputError(
                f"edge {number}: expected (child, parent) or (child, parent, weight), not {item!r:.80}"
            )
        width = width or len(values)
        if len(values) != width:
            raise InputError(f"edge {number}: {item!r:.80} is unlike edge 1; give all a weight, or none")
        try:
            weight = float(values[2]) if width == 3 else None
        except (TypeError, ValueError, OverflowError):
            raise InputError(f"edge {number}: the weight {values[2]!r:.80} is not a number") from None
        child, parent = node_name(values[0]), node_name(values[1])
        if not child or not parent:
            raise InputError(f"edge {number}: {item!r:.80} lacks a name; a root needs no edge of its own")
        edges.add(child, parent, weight, number)
    if not width:
        raise InputError("there are no edges: pass at least one (child, parent) pair")
    return edges


def _from_matrix(
    matrix: Any, names: Iterable[Any] | None, undirected: bool, duplicates: str | None
) -> EdgeList:
    size = matrix.shape[0]
    if matrix.shape != (size, size) or matrix.dtype.kind == "c":
        raise InputError(f"the matrix must be square and real, but is {matrix.shape} of {matrix.dtype}")
    limits.check(size, limits.MOST_NODES, "nodes", "the matrix")
    limits.check(matrix.nnz, limits.MOST_EDGES, "entries", "the matrix")
    labels = [node_name(name) for name in (range(size) if names is None else names)]
    if len(labels) != size or len(set(labels)) != size or not all(labels):
        raise InputError(
            f"`names` must hold a different name for each of the {size:,} rows, "
            f"but holds {len(labels):,}, with {len(set(labels) - {''}):,} different ones"
        )
    limits.check(max(map(len, labels), default=0), limits.LONGEST_NAME, "characters in a name", "`names`")
    entries = sparse.csr_array(matrix, copy=True)
    entries.sum_duplicates()  # as SciPy reads them
    entries.eliminate_zeros()
    entries = entries.tocoo()
    pairs, weights = np.column_stack([entries.row, entries.col]), entries.data.astype(np.float64)
    if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise InputError(
            f"entry {pairs[bad[0]].tolist()} of the matrix is {weights[bad[0]]}: weights must be finite and >= 0"
        )
    return merge(labels, pairs, weights, undirected, duplicates)
