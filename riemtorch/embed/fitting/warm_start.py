"""Start from an earlier model, so that a graph that has changed a little keeps its layout."""

import hashlib
from typing import NamedTuple

import numpy as np
from scipy.sparse import csgraph

from riemtorch.embed.checks import checked_geometry
from riemtorch.embed.errors import InputError
from riemtorch.embed.graphs.graph import Graph
from riemtorch.embed.graphs.paths import path_lengths
from riemtorch.embed.io.edge_list import EdgeList
from riemtorch.embed.model import Embedding

_LEAST_LR_FACTOR = 0.02
_SOURCES = 32  # nodes whose paths are compared
_WHOLLY_CHANGED = 0.1  # the mean relative change of the paths from which a layout trains at the full rate


class WarmStart(NamedTuple):
    points: np.ndarray
    """A row for each node. A new one has that of the nearest known node, and the objective must separate them."""
    scales: np.ndarray | None
    is_new: np.ndarray
    """A node that has moved to other ancestors counts as new."""
    is_free: np.ndarray
    """The new nodes and those whose targets have changed, which train at the full rate."""
    lr_factor: float
    """The factor on the other nodes' learning rate, which grows with the graph's change. At 0 they stay."""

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
    before = _graph_of(old)
    _check_unseen(graph, before, rows)
    kind = {"closure": graph.closure, "undirected": graph.undirected}
    same_task = old.objective == objective and old.kind == kind
    is_free = is_new | _has_other_targets(graph, before, rows) if same_task else np.ones(len(graph), bool)
    lr_factor = float(np.clip(2 * is_free.mean(), _LEAST_LR_FACTOR, 1))
    if objective == "rank" and is_free.any() and lr_factor < 1:
        # The ranking loss has no minimum, so under it the old nodes would drift at any rate.
        lr_factor, is_new = 0.0, is_free if graph.closure else is_new

    known = np.flatnonzero(~is_new)
    scales = old.scales if old.objective == objective else None  # each objective has a unit of its own
    if objective == "distortion":
        sources = rng.permutation(known[np.diff(graph.targets.indptr)[known] > 0])[:_SOURCES]
        paths = path_lengths(graph, sources)[:, known]
        # One new edge can shorten most paths, far from its own ends.
        if same_task and before is not None:
            change = _change(path_lengths(before, rows[sources])[:, rows[known]], paths)
            lr_factor = min(max(lr_factor, change / _WHOLLY_CHANGED), 1)
        if lr_factor == 1:
            geometry = checked_geometry(old)
            distances = geometry.from_rows(rows[sources])[:, rows[known]]
            scales = geometry.scales * _stretch(distances, paths, graph)

    nearest = csgraph.dijkstra(
        graph.matrix_of(graph.pairs), False, known, return_predecessors=True, unweighted=True, min_only=True
    )[2]
    # A part of the graph that is wholly new starts at any known node.
    parts = csgraph.connected_components(graph.targets, directed=False)[1]
    nearest = np.where(nearest < 0, rng.choice(known, parts.max() + 1)[parts], nearest)
    return WarmStart(np.asarray(old.points, np.float64)[rows[nearest]], scales, is_new, is_free, lr_factor)


def _graph_of(old: Embedding) -> Graph | None:
    """Return the graph that a model was trained on, if it records one."""
    if old.edges is None or not len(old.edges):
        return None
    return Graph(EdgeList(old.names, old.edges, old.lengths), lengths=old.lengths is not None, **old.kind)


def _check_unseen(graph: Graph, before: Graph | None, rows: np.ndarray) -> None:
    """Refuse a start that has learned the edges which are held out to test the result."""
    pairs = rows[graph.held_out]
    pairs = pairs[(pairs >= 0).all(1)]
    if len(pairs) and before is not None:
        pairs = pairs[np.ravel(before.targets[*pairs.T] + before.targets[*pairs.T[::-1]]) > 0]
    if len(pairs):
        raise InputError(
            f"the model of --init {'may have been' if before is None else 'was'} trained on {len(pairs):,} of "
            f"the {len(graph.held_out):,} held-out edges, so they would not test predictions: "
            "leave out --init or --holdout"
        )


def _has_other_targets(graph: Graph, before: Graph | None, rows: np.ndarray) -> np.ndarray:
    """Return which nodes have gained or lost a target among the nodes that both graphs have."""
    changed = np.zeros(len(graph), bool)
    if before is not None:
        known = np.flatnonzero(rows >= 0)
        earlier = before.targets[rows[known]][:, rows[known]]
        differences = earlier.astype(bool) != graph.targets[known][:, known].astype(bool)
        changed[known] = np.diff(differences.indptr) > 0
    return changed


def _change(earlier: np.ndarray, paths: np.ndarray) -> float:
    """Return the mean relative change of the paths that exist now. Each counts for at most 1."""
    joined = (paths > 0) & (paths < np.inf)
    return float(np.abs(earlier[joined] / paths[joined] - 1).clip(max=1).mean()) if joined.any() else 0.0


def _stretch(distances: np.ndarray, paths: np.ndarray, graph: Graph) -> float:
    """Return the factor that brings distances to the unit of the paths."""
    joined = (paths > 0) & (paths < np.inf) & (distances > 0)
    if joined.any():
        return float(np.median(paths[joined] / distances[joined]))
    return float((1 if graph.lengths is None else graph.lengths.mean()) / (distances.max(initial=0) or 1))
