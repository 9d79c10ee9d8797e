"""Which nodes matter most in a picture, and which belong together."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order

_LARGEST_BRANCH = 0.2  # as a share of all nodes


class Ranking(NamedTuple):
    weights: np.ndarray
    """1 or more for each node, larger if it matters more."""
    branches: np.ndarray
    """For each node the top of its branch, or -1 if it lies above the branches or there are none."""
    criterion: str


def rank(count: int, edges: np.ndarray, directed: bool) -> Ranking:
    if directed and (forest := _spanning_forest(count, edges)):
        return _by_subtree(*forest)
    return Ranking(1 + np.bincount(edges.ravel(), minlength=count), np.full(count, -1), "with the most edges")


def subtree(count: int, edges: np.ndarray, root: int) -> np.ndarray:
    return np.sort(breadth_first_order(_children(count, edges), root, return_predecessors=False))


def _children(count: int, edges: np.ndarray) -> sparse.csr_matrix:
    return sparse.csr_matrix((np.ones(len(edges)), (edges[:, 1], edges[:, 0])), shape=(count, count))


def _spanning_forest(count: int, edges: np.ndarray) -> tuple[list[int], list[int]] | None:
    """Return the nodes with parents first, and each one's deepest parent (-1 for a root). None for a cycle."""
    matrix = _children(count, edges)
    starts, children = matrix.indptr.tolist(), matrix.indices.tolist()
    waiting = np.bincount(matrix.indices, minlength=count).tolist()
    order = [node for node in range(count) if not waiting[node]]
    parents = [-1] * count
    for node in order:
        for child in children[starts[node] : starts[node + 1]]:
            waiting[child] -= 1
            if not waiting[child]:
                parents[child] = node
                order.append(child)
    return (order, parents) if len(order) == count else None


def _by_subtree(order: list[int], parents: list[int]) -> Ranking:
    sizes, branches = [1] * len(order), [-1] * len(order)
    for node in reversed(order):
        if parents[node] >= 0:
            sizes[parents[node]] += sizes[node]
    for node in order:
        if parents[node] >= 0 and branches[parents[node]] >= 0:
            branches[node] = branches[parents[node]]
        elif sizes[node] <= _LARGEST_BRANCH * len(order):
            branches[node] = node
    return Ranking(np.array(sizes), np.array(branches), "with the largest subtrees")
