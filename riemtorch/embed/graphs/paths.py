"""The lengths of shortest paths."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csgraph

from riemtorch.embed.errors import InputError
from riemtorch.embed.graphs.graph import Graph
from riemtorch.embed.jit import Lists, jit, lists_of


def path_lengths(graph: Graph, sources: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return a float64 row for each source: its distance from every node, or inf where no path leads.

    Args:
        graph: Paths follow its training edges in either direction. An edge has length 1, or its `lengths`.
        sources: Rows of the graph.
    """
    rows = np.asarray(sources)
    if not rows.size:
        return np.empty((0, len(graph)))
    if rows.ndim != 1 or rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= len(graph):
        raise InputError(f"sources must be a list of the graph's rows, from 0 to {len(graph) - 1:,}")
    if graph.lengths is not None:
        return csgraph.dijkstra(graph.matrix_of(graph.pairs, graph.lengths), indices=rows)
    links = (
        graph.targets if graph.undirected else graph.matrix_of(np.vstack([graph.pairs, graph.pairs[:, ::-1]]))
    )
    lengths = np.empty((len(rows), len(graph)))
    _breadth_first(lists_of(links), rows.astype(np.int64), lengths)
    return lengths


@jit
def _breadth_first(links: Lists, sources: np.ndarray, lengths: np.ndarray) -> None:
    """Fill `lengths` by breadth-first search. SciPy would run Dijkstra's method, which is several times slower."""
    starts, lists = links
    count = lengths.shape[1]
    queue, steps = np.empty(count, np.int32), np.empty(count, np.int32)
    for row, source in enumerate(sources):
        steps[:] = -1
        queue[0], steps[source], head, tail = source, 0, 0, 1
        while head < tail < count:
            node, head = queue[head], head + 1
            for entry in range(starts[node], starts[node + 1]):
                if steps[lists[entry]] < 0:
                    queue[tail], steps[lists[entry]], tail = lists[entry], steps[node] + 1, tail + 1
        for node in range(count):
            lengths[row, node] = steps[node] if steps[node] >= 0 else np.inf
