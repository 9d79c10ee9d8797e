"""Score how well an embedding tells held-out edges from pairs that have no edge."""

from typing import Any

import numpy as np

from riemtorch.embed.checks import checked_geometry
from riemtorch.embed.errors import InputError
from riemtorch.embed.graphs.graph import Graph, as_graph
from riemtorch.embed.io.sources import as_edge_list
from riemtorch.embed.model import Embedding
from riemtorch.embed.names import rows_of

MOST_PAIRS = 500_000


def link_auc(graph: Any, embedding: Embedding, held_out: Any = None) -> float:
    """Return the chance that a held-out edge is shorter than a pair with no edge. Ties count half.

    Up to 1,000 nodes all such pairs are measured, and beyond that those among 500,000 random ones.

    Args:
        graph: A `Graph` or some edges. Its related pairs and the model's edges, in either direction, count as linked.
        embedding: The model to score. It must not have been trained on any of the held-out edges.
        held_out: Pairs of names, or their file. The default is what `Graph.hold_out` kept from training.

    Examples:
        The held-out edge from b to c is shorter than all three pairs that have no edge.

        >>> import numpy as np
        >>> from riemtorch import embed
        >>> model = embed.Embedding(list("abcd"), np.arange(4.0)[:, None], "euclidean")
        >>> embed.link_auc([("a", "b"), ("c", "d")], model, held_out=[("b", "c")])
        1.0
    """
    geometry, count = checked_geometry(embedding), len(embedding.names)
    graph = as_graph(graph, **embedding.kind)
    rows = rows_of(graph.names, embedding.names)
    wanted = rows[graph.held_out]
    if held_out is not None:
        edges = as_edge_list(held_out, undirected=True)
        wanted = rows_of(edges.names, embedding.names)[edges.pairs]
    elif not len(wanted):
        raise InputError(
            "this graph has no held-out edges: train on `graph.hold_out(0.1)`, or pass `held_out`"
        )
    check_unseen(wanted, embedding)
    if is_sampled(count):
        pairs = np.random.default_rng(0).integers(count, size=(MOST_PAIRS, 2))
    else:
        pairs = np.column_stack(np.triu_indices(count, 1))
    linked = _related(pairs, graph, rows, count) | among(pairs, wanted, count)
    if (own := embedding.all_edges()) is not None:
        linked |= among(pairs, own, count)
    pairs = pairs[~linked & (pairs[:, 0] != pairs[:, 1])]
    if not len(pairs):
        raise InputError("there is no unrelated pair of nodes to tell the held-out edges from")
    return auc_of(geometry.between(wanted), geometry.between(pairs))


def auc_of(present: np.ndarray, absent: np.ndarray) -> float:
    """Return the chance that one of the first distances is less than one of the second. Ties count half."""
    absent = np.sort(absent)
    shorter = (np.searchsorted(absent, present, "left") + np.searchsorted(absent, present, "right")) / 2
    return float(1 - shorter.mean() / len(absent))


def check_unseen(held_out: np.ndarray, embedding: Embedding) -> None:
    """Refuse held-out rows of the model that would not test its predictions."""
    if not len(held_out):
        raise InputError(
            "none of the held-out edges joins two different nodes, so there is nothing to predict"
        )
    if embedding.edges is not None and (seen := among(held_out, embedding.edges, len(embedding.names))).any():
        first, second = (embedding.names[row] for row in held_out[seen.argmax()])
        raise InputError(
            f"the model was trained on {seen.sum():,} of the {len(held_out):,} held-out edges, such as that "
            f"between {first!r} and {second!r}: leave those out of training, or out of the held-out edges"
        )


def is_sampled(nodes: int) -> bool:
    return nodes * (nodes - 1) // 2 > MOST_PAIRS


def _related(pairs: np.ndarray, graph: Graph, rows: np.ndarray, nodes: int) -> np.ndarray:
    """Return whether the graph, whose nodes are these `rows` of the model, relates each pair of the model's rows."""
    places = np.full(nodes, -1, np.int32)
    places[rows] = np.arange(len(rows))
    first, second = places[pairs].T
    marks = np.ravel(graph.related[first, second] + graph.related[second, first])
    return (marks != 0) & (first >= 0) & (second >= 0)


def among(pairs: np.ndarray, others: np.ndarray, nodes: int) -> np.ndarray:
    """Return whether each pair of rows is one of the others, in either order."""

    def keys(ends: np.ndarray) -> np.ndarray:
        first, second = np.asarray(ends, np.int64).reshape(-1, 2).T
        return np.minimum(first, second) * nodes + np.maximum(first, second)

    # `np.isin` takes several times as long on so many pairs.
    sought, known = keys(pairs), np.append(np.sort(keys(others)), nodes**2)
    return known[np.searchsorted(known, sought)] == sought
