"""Score how well an embedding keeps the lengths of shortest paths (Gu et al. 2019)."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from riemtorch.embed.checks import checked_geometry
from riemtorch.embed.graphs.graph import Graph, as_graph
from riemtorch.embed.graphs.paths import path_lengths
from riemtorch.embed.measures.scoring import sample_of
from riemtorch.embed.model import Embedding
from riemtorch.embed.names import rows_of
from riemtorch.embed.spaces import ModelGeometry

_ALL_NODES = 2000
_SAMPLED_PAIRS = 10**7
_LEAST_SAMPLE = 100
_PAIRS_A_BLOCK = 2 * 10**6
_DROPPED_BITS = 10  # of a float32, so that a bin of ratios is at most 2⁻¹³ of its value wide


def distortion(graph: Any, embedding: Embedding, sample: int | None = None) -> float:
    """Return the mean over connected pairs of |embedded distance - shortest path| / shortest path.

    Args:
        graph: A `Graph` or some edges. Paths follow the training edges in either direction. The weights of
            plain edges are read as lengths if the embedding has `lengths`.
        embedding: Its `scales` are used as they are. One without gets the best single scale, which is
            found from a histogram and may understate the result by up to 0.0001.
        sample: The most nodes to measure from, each to all others. By default all are used in a graph of up to
            2,000 nodes. The sample then shrinks, to 500 at 20,000 nodes and 100 from 100,000. Edge lengths halve
            those two.

    Examples:
        A path fits on a line with no distortion.

        >>> import numpy as np
        >>> from riemtorch import embed
        >>> model = embed.Embedding(list("abc"), np.array([[0.0], [2.0], [4.0]]), "euclidean")
        >>> embed.distortion([("a", "b"), ("b", "c")], model)
        0.0
    """
    geometry = checked_geometry(embedding)
    graph = as_graph(graph, undirected=True, lengths=embedding.lengths is not None)
    ratios = _ratios(graph, geometry.at(rows_of(graph.names, embedding.names)), sources_of(graph, sample))
    if embedding.scales is None:
        return _at_best_scale(ratios, 1.0 if graph.lengths is None else float(graph.lengths.mean()))
    total, count = np.sum([(np.abs(block - 1).sum(), len(block)) for block in ratios], axis=0)
    return float(total / count)


def sources_of(graph: Graph, sample: int | None) -> np.ndarray:
    """Return the nodes that `distortion` measures from."""
    cost = 1 if graph.lengths is None else 2  # Dijkstra's method is slower than a search by breadth
    default = min(max(_SAMPLED_PAIRS // len(graph), _LEAST_SAMPLE) // cost, _ALL_NODES)
    return sample_of(np.unique(graph.pairs), sample, default)


def _ratios(graph: Graph, geometry: ModelGeometry, sources: np.ndarray) -> Iterator[np.ndarray]:
    """Yield embedded distance over shortest path, for the pairs of a few sources at a time."""
    step = max(_PAIRS_A_BLOCK // len(graph), 1)
    for start in range(0, len(sources), step):
        paths = path_lengths(graph, sources[start : start + step])
        connected = (paths > 0) & (paths < np.inf)
        yield geometry.from_rows(sources[start : start + step])[connected] / paths[connected]


def _at_best_scale(ratios: Iterable[np.ndarray], typical_length: float) -> float:
    """Return the mean of |scale · ratio - 1| at the scale that minimises it.

    1 / scale is then the median of the ratios, each weighted by its value.
    """
    counts, sums = np.zeros((2, 1 << (31 - _DROPPED_BITS)))
    for block in ratios:
        # The bits of a positive float grow with its value, so they number bins of even relative width.
        bins = (block * typical_length).astype(np.float32).view(np.int32) >> _DROPPED_BITS
        np.add.at(counts, bins, 1.0)
        np.add.at(sums, bins, block)
    counts, sums = counts[counts > 0], sums[counts > 0]
    if not sums.any():  # all points coincide
        return 1.0
    middle = np.searchsorted(np.cumsum(sums), sums.sum() / 2)
    return float(np.abs(sums * (counts[middle] / sums[middle]) - counts).sum() / counts.sum())
