"""Start from an earlier model, so that a graph that has changed a little keeps its layout."""

import hashlib
from typing import NamedTuple

import numpy as np
from scipy.sparse import csgraph

from riemtorch.embed.errors import InputError
from riemtorch.embed.graphs.graph import Graph
from riemtorch.embed.model import Embedding

_GENTLEST = 0.02


class WarmStart(NamedTuple):
    points: np.ndarray
    """A row for each node. A new one has that of the nearest known node, and the objective must part them."""
    scales: np.ndarray | None
    is_new: np.ndarray
    pace: float
    """What the learning rate of the known nodes is multiplied by: more, the more has changed."""

    def digest(self) -> str:
        """Return a short text that tells one start from another."""
        return hashlib.sha256(self.points.tobytes() + self.is_new.tobytes()).hexdigest()[:16]


def warm_start(graph: Graph, old: Embedding, objective: str, rng: np.random.Generator) -> WarmStart:
    """Match the nodes of `graph` to those of `old` by name."""
    index = {name: row for row, name in enumerate(old.names)}
    rows = np.array([index.get(name, -1) for name in graph.names])
    is_new = rows < 0
    if is_new.all():
        raise InputError(
            f"the model of --init has none of the graph's nodes, such as {graph.names[0]!r} "
            f"(it has {old.names[0]!r}): give one of an earlier version of this graph"
        )
    known = np.flatnonzero(~is_new)
    nearest = csgraph.dijkstra(
        graph.matrix_of(graph.pairs), False, known, return_predecessors=True, unweighted=True, min_only=True
    )[2]
    # A part of the graph that is wholly new starts at any known node.
    parts = csgraph.connected_components(graph.targets, directed=False)[1]
    nearest = np.where(nearest < 0, rng.choice(known, parts.max() + 1)[parts], nearest)

    changed = is_new[graph.pairs].any(1)
    if old.edges is not None and len(old.edges):
        ends = np.sort if graph.undirected else np.asarray
        key = np.array([len(old.names), 1], np.int64)
        changed |= ~np.isin(ends(rows[graph.pairs]) @ key, ends(old.edges) @ key)
    same_task = old.settings.get("objective", "rank") == objective and (
        (old.kind["closure"], old.kind["undirected"]) == (graph.closure, graph.undirected)
    )
    pace = float(np.clip(2 * changed.mean(), _GENTLEST, 1)) if same_task else 1.0
    return WarmStart(np.asarray(old.points, np.float64)[rows[nearest]], old.scales, is_new, pace)
