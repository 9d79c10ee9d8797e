"""Tell a hierarchy that was read upside down by its shape."""

import math

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from riemtorch.embed.errors import InputError
from riemtorch.embed.io.edge_list import EdgeList
from riemtorch.embed.io.reading.report import Reading, count


def check_direction(reading: Reading, edges: EdgeList) -> None:
    """Refuse a hierarchy with too many roots for its leaves, which was probably read upside down.

    A forest has at least as many leaves as roots, and so has its closure. Other hierarchies come close.
    """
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
    read = reading.edges
    row = int((read.pairs == [read.index[child], read.index[parent]]).all(axis=1).argmax())
    flags = ["--child-first (parent_first=False)", "--parent-first (parent_first=True)"]
    keep, turn = flags[::-1] if reading.parent_first else flags
    raise InputError(
        f"{read.unit} {read.numbers[row]}: the hierarchy looks reversed: it makes {parent!r} one of "
        f"{count(parents[busiest], 'parent')} of {child!r}, and has {roots:,} roots to {leaves:,} "
        f"{'leaf' if leaves == 1 else 'leaves'}; pass {turn} if {child!r} is the parent, {keep} if it is the "
        "child, or --undirected"
    )
