"""Score how well an embedding reconstructs its graph (Nickel and Kiela 2017, arXiv:1705.08039)."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from riemtorch.embed.checks import checked_geometry
from riemtorch.embed.errors import InputError, require_whole
from riemtorch.embed.graphs.graph import Graph, as_graph
from riemtorch.embed.measures.auc import check_unseen
from riemtorch.embed.measures.ranks import count_nearer
from riemtorch.embed.model import Embedding
from riemtorch.embed.names import rows_of
from riemtorch.embed.spaces import ModelGeometry


class Score(NamedTuple):
    """The mean rank and mean average precision (MAP) of an embedding. Both are 1 at best.

    Examples:
        >>> import numpy as np
        >>> from riemtorch import embed
        >>> model = embed.Embedding(list("abc"), np.array([[0.0], [3.0], [1.0]]), "euclidean")
        >>> embed.score([("a", "b")], model)  # c is nearer to a than its parent b is
        Score(mean_rank=2.0, mean_average_precision=0.5, nodes=1)
    """

    mean_rank: float
    """The mean over (node, target) pairs of 1 + the unrelated nodes at most as far from the node as the target."""
    mean_average_precision: float
    """The mean over nodes of the average precision with which distance retrieves their targets."""
    nodes: int
    """How many were scored: all that have a target, or a sample if the graph is very large."""


def score(hierarchy: Any, embedding: Embedding, *, sample: int | None = None) -> Score:
    """Score how well an embedding reconstructs a graph, by ranking each node's targets against all other points.

    Args:
        hierarchy: A `Graph`, or some edges, which are read as the kind of graph that the embedding was trained on.
        embedding: The model to score.
        sample: The most nodes to score. By default all are scored in a graph of up to 100,000 nodes (10,000 if it
            is undirected, 5,000 on a product), and a sample in a larger one.

    Examples:
        >>> import numpy as np
        >>> from riemtorch import embed
        >>> points = np.array([[0.5, 0.0], [-0.5, 0.0], [0.0, 0.0]])
        >>> model = embed.Embedding(["cat", "dog", "mammal"], points, "poincare")
        >>> embed.score([("cat", "mammal"), ("dog", "mammal")], model)
        Score(mean_rank=1.0, mean_average_precision=1.0, nodes=2)
    """
    geometry = checked_geometry(embedding)
    graph = as_graph(hierarchy, **embedding.kind)
    return _score(graph, graph.targets, embedding, geometry, sample)


def score_held_out(graph: Graph, embedding: Embedding, *, sample: int | None = None) -> Score:
    """Score link prediction: the ranks of `score`, for the edges that `Graph.hold_out` kept from training.

    Args:
        graph: The result of `Graph.hold_out`.
        embedding: A model that was trained on that graph. One that has seen a held-out edge is refused.
        sample: The most nodes to score, as in `score`.

    Examples:
        >>> import numpy as np
        >>> from riemtorch import embed
        >>> graph = embed.Graph([("a", "b"), ("b", "c"), ("c", "d")], undirected=True).hold_out(0.3)
        >>> model = embed.Embedding(list("abcd"), np.arange(4.0)[:, None], "euclidean")
        >>> embed.score_held_out(graph, model).mean_rank
        1.0
    """
    if not len(graph.held_out):
        raise InputError("this graph has no held-out edges: train on `graph.hold_out(0.1)`, and pass that")
    geometry = checked_geometry(embedding)
    check_unseen(rows_of(graph.names, embedding.names)[graph.held_out], embedding)
    return _score(graph, graph.matrix_of(graph.held_out), embedding, geometry, sample)


def sample_of(nodes: np.ndarray, sample: int | None, default: int) -> np.ndarray:
    """Return at most `sample` of the nodes, in order, and the same ones each time."""
    sample = default if sample is None else require_whole("sample", sample, 1)
    return np.sort(np.random.default_rng(0).permutation(nodes)[:sample])


def _score(
    graph: Graph, wanted: sparse.csr_array, embedding: Embedding, geometry: ModelGeometry, sample: int | None
) -> Score:
    related = graph.related
    if embedding.names != graph.names:
        rows = rows_of(graph.names, embedding.names)
        wanted, related = (_renumbered(matrix, rows, len(embedding.names)) for matrix in (wanted, related))
    counts = np.diff(wanted.indptr)
    nodes = sample_of(np.flatnonzero(counts), sample, _default_sample(graph, embedding))
    rank_sum = precision_sum = 0.0
    for some, nearer in count_nearer(geometry, nodes, wanted, related):
        starts = np.cumsum(counts[some]) - counts[some]
        places = np.arange(1, len(nearer) + 1) - np.repeat(starts, counts[some])
        rank_sum += nearer.sum() + len(nearer)
        precision_sum += (np.add.reduceat(places / (places + nearer), starts) / counts[some]).sum()
    return Score(float(rank_sum / counts[nodes].sum()), float(precision_sum / len(nodes)), len(nodes))


def _default_sample(graph: Graph, embedding: Embedding) -> int:
    """Return how many nodes to score. A hierarchy rules out most points unmeasured, and a product costs more."""
    if "," in embedding.manifold:
        pairs, least = 5_000**2, 250
    else:
        pairs, least = (10_000 if graph.undirected else 100_000) ** 2, 1000
    return max(pairs // len(embedding.names), least)


def _renumbered(matrix: sparse.csr_array, rows: np.ndarray, size: int) -> sparse.csr_array:
    entries = matrix.tocoo()
    return sparse.csr_array((entries.data, (rows[entries.row], rows[entries.col])), shape=(size, size))
