"""Starting points that already follow the graph, which matters more than any training option."""

import numpy as np

from riemtorch.embed.hierarchy import Hierarchy

# With more dimensions than this, random directions keep branches apart without being allotted.
_MOST_CROWDED_DIM = 7


def starting_tangents(hierarchy: Hierarchy, dim: int, rng: np.random.Generator) -> np.ndarray:
    """For each node a vector at the origin: long for a small subtree, and pointing as its branch does."""
    share = (1 + np.diff(hierarchy.descendants.indptr)) / len(hierarchy)
    scattered = _unit(rng.standard_normal((len(hierarchy), dim)))
    if dim > _MOST_CROWDED_DIM:
        directions, stretch = _inherited(hierarchy, scattered, share), 0.3
    else:
        directions, stretch = _allotted(hierarchy, scattered), 3 / max(dim, 2)
    return _unit(directions) * (-stretch * np.log(share))[:, None]


def _inherited(hierarchy: Hierarchy, scattered: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Each node's own direction plus those of its ancestors."""
    # A node above most of the graph would pull every direction the same way.
    own = scattered * np.where(share > 0.5, 0.01, share**0.2)[:, None]
    return own + hierarchy.ancestors @ own


def _allotted(hierarchy: Hierarchy, scattered: np.ndarray) -> np.ndarray:
    """Divide the scattered directions among subtrees by size, and point each node at the mean of its cell."""
    roots, children, sizes = _spanning_forest(hierarchy)
    directions = np.empty_like(scattered)
    pending = [(roots, scattered)]
    while pending:
        siblings, cell = pending.pop()
        if len(siblings) == 1:
            directions[siblings[0]] = cell.mean(0)
            if children[siblings[0]]:
                pending.append((children[siblings[0]], cell))
            continue
        running = np.cumsum(sizes[siblings])
        split = 1 + int(np.abs(running[:-1] - running[-1] / 2).argmin())
        centred = cell - cell.mean(0)
        longest_axis = np.linalg.eigh(centred.T @ centred)[1][:, -1]
        cell, cut = cell[np.argsort(cell @ longest_axis)], len(cell) * running[split - 1] // running[-1]
        pending += [(siblings[:split], cell[:cut]), (siblings[split:], cell[cut:])]
    return directions


def _spanning_forest(hierarchy: Hierarchy) -> tuple[list[int], list[list[int]], np.ndarray]:
    """Roots, children and subtree sizes, when each node keeps only its parent with the most ancestors."""
    starts, lists = hierarchy.ancestors.indptr, hierarchy.ancestors.indices
    depth, sizes = np.diff(starts), np.ones(len(hierarchy), np.int64)
    children: list[list[int]] = [[] for _ in range(len(hierarchy))]
    for node in np.argsort(-depth, kind="stable")[: np.count_nonzero(depth)].tolist():
        above = lists[starts[node] : starts[node + 1]]
        parent = above[depth[above].argmax()]
        children[parent].append(node)
        sizes[parent] += sizes[node]
    return np.flatnonzero(depth == 0).tolist(), children, sizes


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
