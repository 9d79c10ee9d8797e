"""Start from an earlier model, so that a graph that has changed a little keeps its layout."""

import hashlib
from typing import NamedTuple

import numpy as np
from scipy import sparse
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
    """A node that has moved to other ancestors counts as new."""
    is_free: np.ndarray
    """The new nodes and those whose targets have changed, which train at the full rate."""
    pace: float
    """What the learning rate of the others is multiplied by: more, the more has changed. At 0 they stay."""

    def digest(self) -> str:
        """Return a short text that tells one start from another."""
        return hashlib.sha256(self.points.tobytes() + self.is_free.tobytes()).hexdigest()[:16]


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
    kind = {"closure": graph.closure, "undirected": graph.undirected}
    same_task = old.settings.get("objective", "rank") == objective and old.kind == kind
    is_free = is_new | _has_other_targets(graph, old, rows) if same_task else np.ones(len(graph), bool)
    pace = float(np.clip(2 * is_free.mean(), _GENTLEST, 1))
    if objective == "rank" and is_free.any() and pace < 1:
        # The ranking loss has no minimum, so under it the old nodes would drift at any rate.
        pace, is_new = 0.0, is_free if graph.closure else is_new

    known = np.flatnonzero(~is_new)
    nearest = csgraph.dijkstra(
        graph.matrix_of(graph.pairs), False, known, return_predecessors=True, unweighted=True, min_only=True
    )[2]
    # A part of the graph that is wholly new starts at any known node.
    parts = csgraph.connected_components(graph.targets, directed=False)[1]
    nearest = np.where(nearest < 0, rng.choice(known, parts.max() + 1)[parts], nearest)
    return WarmStart(np.asarray(old.points, np.float64)[rows[nearest]], old.scales, is_new, is_free, pace)


def _has_other_targets(graph: Graph, old: Embedding, rows: np.ndarray) -> np.ndarray:
    """Return which nodes have gained or lost a target among the nodes that both graphs have."""
    changed = np.zeros(len(graph), bool)
    if old.edges is not None and len(old.edges):
        edges = sparse.csr_array((np.ones(len(old.edges)), old.edges.T), shape=(len(old.names),) * 2)
        known = np.flatnonzero(rows >= 0)
        before = Graph(edges, **old.kind).targets[rows[known]][:, rows[known]]
        differences = before.astype(bool) != graph.targets[known][:, known].astype(bool)
        changed[known] = np.diff(differences.indptr) > 0
    return changed
