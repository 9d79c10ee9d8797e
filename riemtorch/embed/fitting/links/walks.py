"""A random walk on an undirected graph, and starting points that are smoothed by it."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from riemtorch.embed.graphs.graph import Graph
from riemtorch.embed.spaces import SpaceFactor

_JUMP = 0.1  # in edges
_ROUNDS, _STEPS_A_ROUND = 10, 10
_NEAREST_RADIUS, _RADIUS_SLOPE = 0.5, 0.25
_PRIOR_DEGREE = 5  # a few edges say little about a node's popularity


class RandomWalk:
    """A step follows an edge, chosen by weight, or jumps to any node, chosen by its degree plus one.

    The jump counts as a tenth of an edge, so that it is all that an isolated node has, and nothing to a hub.
    """

    def __init__(self, graph: Graph) -> None:
        edges = graph.targets
        self.degrees = np.diff(edges.indptr)
        rows = np.repeat(np.arange(len(graph)), self.degrees)
        heaviest = np.zeros(len(graph))
        np.maximum.at(heaviest, rows, edges.data.astype(np.float64))
        shares = edges.data / heaviest[rows]  # whose sums cannot overflow
        shares *= self.degrees[rows] / np.bincount(rows, shares)[rows]
        # Each row sums to its node's degree, so the running sum passes a row's start at its `indptr`.
        self._edges = sparse.csr_array((shares, edges.indices, edges.indptr), edges.shape)
        self._running = np.cumsum(shares) if np.ptp(shares) else None
        self._landings = np.repeat(np.arange(len(graph)), self.degrees + 1)

    def step(self, nodes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return where one step leads from each of these nodes."""
        degrees, starts = self.degrees[nodes], self._edges.indptr[nodes]
        drawn = rng.random(nodes.shape) * (degrees + _JUMP)
        places = starts + drawn
        places = places.astype(np.int64) if self._running is None else np.searchsorted(self._running, places)
        neighbors = self._edges.indices[
            np.clip(places, starts, starts + degrees - 1).clip(0, self._edges.nnz - 1)
        ]
        return np.where(drawn < degrees, neighbors, rng.choice(self._landings, nodes.shape))

    def layout(self, factors: Sequence[SpaceFactor], rng: np.random.Generator) -> np.ndarray:
        """Return tangents at the origin that are short for hubs, and point the same way within a community.

        Random directions are averaged over lazy walks, which leaves the graph's slowest modes.
        """
        directions = rng.standard_normal((len(self.degrees), sum(factor.dim for factor in factors)))
        for _ in range(_ROUNDS):
            for _ in range(_STEPS_A_ROUND):
                directions += (self._edges @ directions + directions) / (self.degrees[:, None] + 1)
            # Otherwise small components, which mix with nothing, would come to outweigh the largest.
            directions = _unit(directions - directions.mean(0))
        directions += 0.01 * rng.standard_normal(directions.shape)  # equal points would never separate
        popularity = self.degrees + _PRIOR_DEGREE
        radii = _NEAREST_RADIUS + _RADIUS_SLOPE * np.log(popularity.max() / popularity)
        parts = np.split(directions, np.cumsum([factor.dim for factor in factors])[:-1], 1)
        # Past a sphere's equator, points would draw together again.
        return np.hstack(
            [
                _unit(part) * (radii.clip(max=np.pi / 2) if factor.kind == "sphere" else radii)[:, None]
                for factor, part in zip(factors, parts, strict=True)
            ]
        )


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-300)
