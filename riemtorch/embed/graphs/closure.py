"""Order a directed graph, and take its transitive closure."""

import numpy as np
from scipy import sparse

from riemtorch.embed import limits
from riemtorch.embed.jit import Lists, jit, lists_of

_SAMPLED_NODES = 512


@jit
def parents_first(parents: Lists) -> tuple[np.ndarray, np.ndarray]:
    """Sort the nodes so that parents come first. Return that order, and the longest path up from each node.

    If the graph has a cycle, return its nodes and an empty array instead.
    """
    starts, lists = parents
    count = len(starts) - 1
    order, path = np.empty(count, np.int32), np.empty(count, np.int32)
    depths, cursors = np.full(count, -2, np.int32), starts[:-1].copy()  # -2: unseen; -1: on the path
    ordered = 0
    for first in range(count):
        if depths[first] != -2:
            continue
        path[0], depths[first], length = first, -1, 1
        while length:
            node = path[length - 1]
            if cursors[node] == starts[node + 1]:
                depths[node] = 0
                for entry in range(starts[node], starts[node + 1]):
                    depths[node] = max(depths[node], depths[lists[entry]] + 1)
                order[ordered], ordered, length = node, ordered + 1, length - 1
                continue
            parent = lists[cursors[node]]
            cursors[node] += 1
            if depths[parent] == -2:
                path[length], depths[parent], length = parent, -1, length + 1
            elif depths[parent] == -1:
                begin = 0
                while path[begin] != parent:
                    begin += 1
                return path[begin:length], depths[:0]
    return order, depths


def close(
    parents: sparse.csr_array, order: np.ndarray, depths: np.ndarray
) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the closure, and for each direct edge whether a longer path implies it.

    A direct edge keeps its weight. Any other pair has that of the weakest edge on its strongest path.
    """
    least = int(depths.sum(dtype=np.int64))  # exact for a forest
    limits.check_closure(least)
    likely = _estimate(parents, least)
    rows = np.repeat(np.arange(len(order), dtype=np.int32), np.diff(parents.indptr))
    # Deepest parents first: any parent that they have already brought is implied, and needs no merging.
    by_depth = np.lexsort((-depths[parents.indices], rows))
    weighted = parents.dtype != bool
    direct = (parents.indptr, parents.indices[by_depth]), parents.data[by_depth].astype(np.float64)
    spans, implied = np.zeros((len(order), 2), np.int64), np.zeros(parents.nnz, bool)
    found, strengths, done = np.empty(0, np.int32), np.empty(0), 0
    while done < len(order):
        room = max(likely + likely // 8, len(found) + len(found) // 2) + len(order)
        found.resize(room, refcheck=False)
        strengths.resize(room if weighted else 0, refcheck=False)
        done = _merge(*direct, order, done, spans, found, strengths, implied)
        limits.check_closure(int(spans[order[done - 1], 1]))
    starts = np.concatenate([[0], np.cumsum(spans[:, 1] - spans[:, 0])]).astype(np.int32)
    data = _gather(strengths, spans, starts) if weighted else np.ones(starts[-1], bool)
    closure = sparse.csr_array((data, _gather(found, spans, starts), starts), shape=parents.shape)
    if weighted:
        closure = closure - closure.multiply(parents != 0) + parents
    closure.sort_indices()
    return closure, implied[np.argsort(by_depth)]


def _estimate(parents: sparse.csr_array, least: int) -> int:
    """Estimate the closure's size. Nodes with several parents can make it far more than their depths show."""
    count = parents.shape[0]
    if np.diff(parents.indptr).max() <= 1:
        return least
    nodes = np.random.default_rng(0).choice(count, min(count, _SAMPLED_NODES), replace=False)
    sizes = _count_ancestors(lists_of(parents), nodes, 8 * limits.MOST_CLOSURE_EDGES * len(nodes) // count)
    scale = count / len(sizes)
    # The sample may have hit a few nodes with very many ancestors, so only its lower bound refuses.
    limits.check_closure(int(scale * (sizes.sum() - 3 * sizes.std() * len(sizes) ** 0.5)), "an estimated")
    return max(least, min(int(scale * sizes.sum()), limits.MOST_CLOSURE_EDGES))


@jit
def _count_ancestors(parents: Lists, nodes: np.ndarray, enough: int) -> np.ndarray:
    """Count the ancestors of each of these nodes, or of the first few if their total passes `enough`."""
    starts, lists = parents
    seen, queue = np.full(len(starts), -1, np.int32), np.empty(len(starts), np.int32)
    sizes, total = np.zeros(len(nodes), np.int64), 0
    for i, node in enumerate(nodes):
        queue[0], head, tail = node, 0, 1
        while head < tail:
            for entry in range(starts[queue[head]], starts[queue[head] + 1]):
                if seen[lists[entry]] != i:
                    seen[lists[entry]], queue[tail], tail = i, lists[entry], tail + 1
            head += 1
        sizes[i], total = tail - 1, total + tail - 1
        if total > enough and i >= 32:
            return sizes[: i + 1]
    return sizes


@jit
def _merge(
    parents: Lists,
    weights: np.ndarray,
    order: np.ndarray,
    done: int,
    spans: np.ndarray,
    found: np.ndarray,
    strengths: np.ndarray,
    implied: np.ndarray,
) -> int:
    """Write each node's ancestors to its span of `found`, until that may overflow. Returns how many are done."""
    places = np.full(len(order), -1, np.int64)  # where each node was last written
    end, weighted = spans[order[done - 1], 1] if done else 0, len(strengths) > 0
    while done < len(order) and end + len(order) <= len(found):
        node, begin = order[done], end
        for entry in range(parents[0][node], parents[0][node + 1]):
            parent = parents[1][entry]
            implied[entry] = places[parent] >= begin
            if implied[entry] and not weighted:
                continue
            for source in range(spans[parent, 0] - 1, spans[parent, 1]):
                inherited = source >= spans[parent, 0]
                ancestor = found[source] if inherited else parent
                if places[ancestor] < begin:
                    found[end], places[ancestor], end = ancestor, end, end + 1
                if weighted:
                    strength = min(weights[entry], strengths[source]) if inherited else weights[entry]
                    strengths[places[ancestor]] = max(strengths[places[ancestor]], strength)
        spans[node, 0], spans[node, 1], done = begin, end, done + 1
    return done


@jit
def _gather(values: np.ndarray, spans: np.ndarray, starts: np.ndarray) -> np.ndarray:
    result = np.empty(starts[-1], values.dtype)
    for node in range(len(spans)):
        for i in range(starts[node + 1] - starts[node]):
            result[starts[node] + i] = values[spans[node, 0] + i]
    return result
