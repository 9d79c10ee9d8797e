"""The path lengths that training sees: those from a uniform sample of the nodes."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csgraph

from riemtorch.embed.graphs.graph import Graph
from riemtorch.embed.graphs.paths import path_lengths

_MOST_ENTRIES = 36_000_000  # every node is a landmark up to 6,000 nodes
_FEWEST = 360
_SMALL = 0.02  # a component with a smaller share of the nodes meets its landmarks too seldom
_PARTNERS = 32


class Landmarks(NamedTuple):
    """Lengths are float32, in units of `unit`, and inf where no path leads."""

    rows: np.ndarray
    """The landmarks, in random order."""
    lengths: np.ndarray
    """A row for each landmark, and a column for each node."""
    unit: float
    """The mean length of a path."""
    components: np.ndarray
    small: np.ndarray
    """The nodes of small components, which also have `partners` in their own."""
    partners: np.ndarray
    partner_lengths: np.ndarray

    def sample(self, size: int, rng: np.random.Generator) -> "Landmarks":
        """Return the same for a graph of `size` of the nodes, with true path lengths between them."""
        if size >= len(self.components):
            return self
        rows = self.rows[:size]
        others = np.setdiff1d(np.arange(len(self.components)), rows)
        nodes = np.append(rows, rng.choice(others, size - len(rows), replace=False))
        return Landmarks(
            np.arange(len(rows)),
            self.lengths[: len(rows), nodes],
            self.unit,
            self.components[nodes],
            self.small[:0],
            self.partners[:0],
            self.partner_lengths[:0],
        )


def landmark_count(nodes: int) -> int:
    return min(nodes, max(_MOST_ENTRIES // nodes, _FEWEST))


def landmarks_of(graph: Graph, rng: np.random.Generator) -> Landmarks:
    rows = rng.permutation(len(graph))[: landmark_count(len(graph))]
    components = csgraph.connected_components(graph.targets, directed=False)[1]
    small, partners, partner_lengths = _partners(graph, components, rng)
    # The longest edge is a first unit, so that no length leaves float32's range.
    longest = 1.0 if graph.lengths is None else float(graph.lengths.max())
    lengths = np.empty((len(rows), len(graph)), np.float32)
    for start in range(0, len(rows), 32):
        lengths[start : start + 32] = path_lengths(graph, rows[start : start + 32]) / longest
    # Landmarks may all be isolated nodes, and then that unit stays.
    seen = lengths[:64][np.isfinite(lengths[:64]) & (lengths[:64] > 0)]
    mean = float(seen.mean(dtype=np.float64)) if len(seen) else 1.0
    lengths /= mean
    unit = mean * longest
    return Landmarks(
        rows, lengths, unit, components, small, partners, (partner_lengths / unit).astype(np.float32)
    )


def _partners(
    graph: Graph, components: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the nodes of small components, some nodes of the same component for each, and the lengths."""
    sizes = np.bincount(components)[components]
    small = np.flatnonzero((sizes > 1) & (sizes < max(_SMALL * len(graph), 3)))
    partners, lengths = np.empty((len(small), _PARTNERS), np.int64), np.empty((len(small), _PARTNERS))
    if len(small):
        links = graph.matrix_of(graph.pairs, graph.lengths)[small][:, small]
        order = np.lexsort((rng.random(len(small)), components[small]))
        _, firsts, counts = np.unique(components[small][order], return_index=True, return_counts=True)
        for turn in range(_PARTNERS):  # one search from a node of each component serves them all
            lengths[:, turn], _, sources = csgraph.dijkstra(
                links, indices=order[firsts + turn % counts], return_predecessors=True, min_only=True
            )
            partners[:, turn] = small[sources]
    return small, partners, lengths
