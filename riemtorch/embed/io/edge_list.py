"""Edges between named nodes, in one form whatever their source."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class EdgeList:
    """Edges between named nodes, as `as_edge_list` returns them.

    The same edges give the same arrays, whatever their order and however often they are repeated.

    Examples:
        >>> from riemtorch import embed
        >>> edges = embed.as_edge_list([("dog", "mammal"), ("cat", "mammal"), ("dog", "mammal")])
        >>> edges.pairs.tolist(), edges.duplicates
        ([[0, 2], [1, 2]], 1)
    """

    names: list[str]
    """The nodes' names, sorted. For a matrix they are in the order of its rows."""
    pairs: np.ndarray
    """int32 rows of (child, parent): sorted, distinct, and with no self-loop. Undirected: the lower number first."""
    weights: np.ndarray | None = None
    """One positive float64 for each pair. None where all are 1."""
    duplicates: int = 0
    """How many edges of the source repeated an earlier one."""
    self_loops: int = 0
    """How many edges joined a node to itself, and so only declared it."""
    zero_weights: int = 0
    """How many were left out for a weight of 0. Their nodes stay."""
