"""A graph, and the pairs of its nodes that an embedding should bring near."""

import copy
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from riemtorch.embed.errors import InputError, require_whole
from riemtorch.embed.graphs.closure import close, parents_first
from riemtorch.embed.io.edge_list import EdgeList
from riemtorch.embed.io.sources import as_edge_list
from riemtorch.embed.jit import lists_of

HOLDOUT_SOURCES = ("edges", "closure")


class Graph:
    """A graph, and the pairs of its nodes that an embedding should bring near.

    Args:
        edges: Pairs of names, a SciPy sparse matrix, a path, or anything else that `as_edge_list` takes.
        closure: Whether a node's targets are all its ancestors, and not only its parents.
        undirected: Whether edges have no direction, so that a node's targets are its neighbors.
        lengths: Whether the weights of an undirected graph are the lengths of its edges, and do not weigh the loss.
            An edge that is given with two lengths is refused, unless `duplicates="min"` keeps the shorter, as a
            shortest path would.
        **options: Further arguments of `as_edge_list`.

    Attributes:
        names: The nodes' names. A node's row is its index here.
        pairs: The (child, parent) rows of the edges as given.
        targets: A sparse matrix whose row i marks the nodes that node i should be nearest to, or holds their weights.
        related: `targets` before any edges were held out.
        held_out: The rows of the edges that are kept from training.
        lengths: The length of each of `pairs`, or None.

    Examples:
        >>> from riemtorch import embed
        >>> edges = [("cat", "mammal"), ("mammal", "animal")]
        >>> embed.Graph(edges).targets.nnz, embed.Graph(edges, closure=False).targets.nnz
        (3, 2)
    """

    def __init__(
        self,
        edges: Any,
        *,
        closure: bool = True,
        undirected: bool = False,
        lengths: bool = False,
        **options: Any,
    ) -> None:
        if lengths and not undirected:
            raise InputError("only an undirected graph has lengths: pass --undirected (undirected=True)")
        found = as_edge_list(edges, undirected=undirected, lengths=lengths, **options)
        if not len(found.pairs):
            raise InputError("there is no edge between two different nodes, so there is nothing to embed")
        self.names, self.pairs = found.names, found.pairs
        self.closure, self.undirected = bool(closure and not undirected), bool(undirected)
        self.held_out = self.pairs[:0]
        self.lengths = _lengths_of(found) if lengths else None
        weighs = not lengths and found.weights is not None and np.ptp(found.weights)
        self._weights = found.weights if weighs else None
        self.holdout_from: str | None = None
        self._find_targets()
        self.related = self.targets

    def _find_targets(self) -> None:
        self._implied = np.zeros(len(self.pairs), bool)
        self.targets = self.matrix_of(self.pairs, self._weights)
        if self.closure:
            order, depths = parents_first(lists_of(self.targets))
            if not len(depths):
                raise InputError(_about_cycle([self.names[node] for node in order]))
            self.targets, self._implied = close(self.targets, order, depths)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def edge_count(self) -> int:
        """The number of direct edges to train on."""
        return len(self.pairs)

    def with_targets(self) -> np.ndarray:
        """Return the rows of the nodes that have a target."""
        return np.flatnonzero(np.diff(self.targets.indptr))

    def matrix_of(self, pairs: np.ndarray, weights: np.ndarray | None = None) -> sparse.csr_array:
        """Return these pairs of rows as a sparse matrix, in both directions if the graph is undirected."""
        data = np.ones(len(pairs), bool) if weights is None else weights
        matrix = sparse.csr_array((data, pairs.astype(np.int32).T), shape=(len(self),) * 2)
        return matrix + matrix.T if self.undirected else matrix

    def parent_counts(self) -> np.ndarray:
        """Return the number of each node's parents, without those that a longer path implies."""
        return np.bincount(self.pairs[~self._implied, 0], minlength=len(self))

    def hold_out(self, fraction: float, seed: int = 0, source: str = "edges") -> Self:
        """Return the graph to train on when some edges are kept back, as its `held_out`, to test the result.

        Only edges that nothing else implies are taken, so closing what remains does not bring one back, and each node
        keeps something to learn from.

        Args:
            fraction: The share of the edges to hold out.
            seed: The seed that chooses them.
            source: With "edges", the closure is taken of the edges that remain. With "closure", it is taken first, so
                the pairs that a held-out edge implies stay.
        """
        if not 0 < fraction < 1:
            raise InputError(f"--holdout is a share of the edges, between 0 and 1; got {fraction!r}")
        if source not in HOLDOUT_SOURCES or (source == "closure" and not self.closure):
            raise InputError(
                f"--holdout-from must be edges or closure, and closure needs a directed graph without "
                f"--no-closure; got {source!r}"
            )
        require_whole("seed", seed, 0)
        if len(self.held_out):
            raise InputError("this graph has held-out edges already: start from the whole one")
        wanted, chosen = max(round(fraction * len(self.pairs)), 1), list[int]()
        ends = np.concatenate(self.targets.nonzero()) if source == "closure" else self.pairs.ravel()
        degrees = np.bincount(ends, minlength=len(self))
        for edge in np.random.default_rng(seed).permutation(np.flatnonzero(~self._implied)):
            if degrees[self.pairs[edge]].min() > 1:
                degrees[self.pairs[edge]] -= 1
                chosen.append(edge)
                if len(chosen) == wanted:
                    return self.without(self.pairs[np.sort(chosen)], source)
        remedies = ["hold out less" if chosen else "leave out --holdout"]
        remedies += ["pass --holdout-from closure"] * (self.closure and source == "edges")
        remedies += ["pass --no-closure if the file is a closure already"] * bool(self._implied.any())
        raise InputError(
            f"--holdout {fraction} asks for {wanted:,} edges, but only {len(chosen):,} of {len(self.pairs):,} can go "
            f"without being implied by others or leaving a node with nothing to learn from: {', or '.join(remedies)}"
        )

    def without(self, pairs: np.ndarray, source: str = "edges") -> Self:
        """Return the graph with these (child, parent) rows of its edges held out. `source` is as in `hold_out`."""
        rest, key = copy.copy(self), np.array([len(self), 1], np.int64)
        kept = ~np.isin(self.pairs @ key, pairs @ key)
        rest.pairs, rest._implied = self.pairs[kept], self._implied[kept]
        rest._weights = None if self._weights is None else self._weights[kept]
        rest.lengths = None if self.lengths is None else self.lengths[kept]
        rest.held_out, rest.holdout_from = pairs, source
        if source == "edges":
            rest._find_targets()
        else:
            rest.targets = self.targets - self.targets.multiply(self.matrix_of(pairs))
        return rest

    def bridges_held_out(self) -> int:
        """Return how many held-out edges join parts of the graph that nothing in training connects."""
        parts = csgraph.connected_components(self.targets, directed=False)[1][self.held_out]
        return int(np.count_nonzero(parts[:, 0] != parts[:, 1]))


class Hierarchy(Graph):
    """A directed acyclic graph with its transitive closure.

    Args:
        edges: (child, parent) pairs, a path, or anything else that `as_edge_list` takes.
        **options: Further arguments of `as_edge_list`.

    Examples:
        >>> from riemtorch import embed
        >>> tree = embed.Hierarchy([("cat", "mammal"), ("mammal", "animal")])
        >>> [tree.names[row] for row in tree.ancestors[[tree.names.index("cat")]].indices]
        ['animal', 'mammal']
    """

    def __init__(self, edges: Any, **options: Any) -> None:
        super().__init__(edges, closure=True, undirected=False, **options)

    @property
    def ancestors(self) -> sparse.csr_array:
        """A sparse matrix whose row i marks the ancestors of node i."""
        return self.targets


def as_graph(source: Any, **kind: Any) -> Graph:
    return source if isinstance(source, Graph) else Graph(source, **kind)


def _lengths_of(edges: EdgeList) -> np.ndarray:
    if edges.zero_weights:
        raise InputError(
            f"{edges.zero_weights:,} of the edges have length 0, against which no relative error can be "
            "measured: give each a positive length, or make its ends one node"
        )
    if edges.weights is None:
        raise InputError(
            "the edges have no weights to read as lengths, or all are 1: leave out --lengths (lengths=True), "
            "or give each edge its length in a third column"
        )
    if not (np.isfinite(edges.weights) & (edges.weights > 0)).all():
        raise InputError("the lengths of edges must be positive and finite")
    return edges.weights


def _about_cycle(cycle: list[str]) -> str:
    shown = [repr(name) for name in [*cycle, cycle[0]]]
    shown = shown if len(shown) <= 12 else [*shown[:8], "...", *shown[-3:]]
    return (
        f"the edges form a cycle, {' -> '.join(shown)}: remove one of its edges, or if this is no hierarchy "
        "pass --undirected (undirected=True) or --no-closure (closure=False)"
    )
