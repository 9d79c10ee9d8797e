"""Number a graph's nodes along a spanning forest, so that related nodes are close in memory."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from riemtorch.embed.graphs.closure import parents_first
from riemtorch.embed.graphs.graph import Graph
from riemtorch.embed.jit import Lists, jit, lists_of


class Forest(NamedTuple):
    """A graph in depth-first order: the subtree of node i is i, ..., i + sizes[i] - 1."""

    places: np.ndarray
    """For each of the graph's rows, its number here."""
    parents: np.ndarray
    """-1 for a root."""
    sizes: np.ndarray
    targets: sparse.csr_array
    closed: bool
    """Whether a node's targets are all its ancestors."""


def spanning_forest(graph: Graph) -> Forest:
    """Return the forest in which each node keeps its deepest parent. With cycles, hubs become the roots."""
    order, depths = parents_first(lists_of(graph.targets))
    if len(depths):
        parents = _deepest_parents(lists_of(graph.targets), depths)
    else:
        order, parents = _from_hubs(graph.targets)
    places, sizes = depth_first(order, parents)
    nodes = np.argsort(places)
    targets = graph.targets[nodes]
    _renumber(targets.indices, places)
    targets.has_sorted_indices = False
    targets.sort_indices()
    parents = np.append(places, -1)[parents[nodes]].astype(np.int32)
    return Forest(places, parents, sizes[nodes], targets, graph.closure)


def _from_hubs(targets: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Search breadth first from each component's node of highest degree. Return the order and the parents."""
    count, links = targets.shape[0], (targets + targets.T).tocsr()
    by_degree = np.argsort(-np.diff(links.indptr), kind="stable")
    components = csgraph.connected_components(links, directed=False)[1]
    hubs = by_degree[np.unique(components[by_degree], return_index=True)[1]]
    # One more node, above all hubs, lets a single search cover every component.
    lists = np.concatenate([links.indices, hubs]), np.append(links.indptr, links.nnz + len(hubs))
    joined = sparse.csr_array((np.ones(len(lists[0])), *lists), shape=(count + 1,) * 2)
    order, parents = csgraph.breadth_first_order(joined, count)
    return order[1:], np.where(parents == count, -1, parents)[:-1].astype(np.int32)


@jit
def _deepest_parents(targets: Lists, depths: np.ndarray) -> np.ndarray:
    parents = np.full(len(depths), -1, np.int32)
    for node in range(len(depths)):
        for entry in range(targets[0][node], targets[0][node + 1]):
            if depths[targets[1][entry]] == depths[node] - 1:
                parents[node] = targets[1][entry]
    return parents


@jit
def depth_first(order: np.ndarray, parents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's number in depth-first order, and its subtree's size. In `order` parents come first."""
    sizes = np.ones(len(order) + 1, np.int32)  # the last entries stand for the roots' parent, -1
    for i in range(len(order) - 1, -1, -1):
        sizes[parents[order[i]]] += sizes[order[i]]
    places, free = np.empty(len(order), np.int32), np.zeros(len(order) + 1, np.int32)
    for node in order:
        places[node], free[node] = free[parents[node]], free[parents[node]] + 1
        free[parents[node]] += sizes[node]
    return places, sizes[:-1]


@jit
def _renumber(nodes: np.ndarray, places: np.ndarray) -> None:
    for i in range(len(nodes)):
        nodes[i] = places[nodes[i]]
