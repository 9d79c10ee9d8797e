"""Tell a hierarchy that was read upside down by its shape."""

import math

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from riemtorch.embed.io.edge_list import EdgeList
from riemtorch.embed.io.reading.rows import Rows


def check_direction(rows: Rows, edges: EdgeList) -> None:
    """A forest has at least as many leaves as roots, and so has its closure. Other hierarchies come close."""
    size = len(edges.names)
    parents, children = (np.bincount(column, minlength=size) for column in edges.pairs.T)
    roots = np.count_nonzero((children > 0) & (parents == 0))
    leaves = np.count_nonzero((parents > 0) & (children == 0))
    if roots < leaves + 2:
        return
    # Where roots and leaves are equally likely, their difference is about the root of their sum.
    if roots < 2 * leaves or roots - leaves < 3 * math.sqrt(roots + leaves):
        graph = sparse.coo_array((np.ones(len(edges.pairs), bool), tuple(edges.pairs.T)), shape=(size, size))
        parts = connected_components(graph, directed=False)[0] - np.count_nonzero(parents + children == 0)
        if leaves != parts:  # the other way up, some part would have several roots too
            return
    busiest = int(parents.argmax())
    child, parent = (edges.names[node] for node in edges.pairs[edges.pairs[:, 0].searchsorted(busiest)])
    row = int((rows.edges.pairs == [rows.edges.index[child], rows.edges.index[parent]]).all(axis=1).argmax())
    flags = ["--child-first (parent_first=False)", "--parent-first (parent_first=True)"]
    keep, turn = flags if rows.layout.columns.child < rows.layout.columns.parent else flags[::-1]
    raise rows.text.error(
        rows.edges.numbers[row],
        f"the file looks reversed: it makes {parent!r} one of {parents[busiest]:,} parents of {child!r}, and has "
        f"{roots:,} roots to {leaves:,} {'leaf' if leaves == 1 else 'leaves'}; pass {turn} if {child!r} is the "
        f"parent, {keep} if it is the child, or --undirected",
    )
