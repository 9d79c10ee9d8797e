"""Number the names of edges as they arrive, and bring the edges into the one form of an `EdgeList`."""

import math
from array import array
from typing import Any

import numpy as np

from riemtorch.embed.errors import InputError
from riemtorch.embed.io.edge_list import EdgeList
from riemtorch.embed.io.reading import limits


class Collector:
    """Edges in the order of their source. `unit` is what an edge's number counts, for messages."""

    def __init__(self, unit: str) -> None:
        self.unit = unit
        self.index: dict[str, int] = {}
        self.numbers = array("i")
        self._ends = array("i")
        self._weights = array("d")

    def add(self, child: str, parent: str, weight: float | None, number: int) -> None:
        index = self.index
        if len(child) > limits.LONGEST_NAME or len(parent) > limits.LONGEST_NAME:
            raise InputError(
                f"{self.unit} {number}: a name is longer than the limit of {limits.LONGEST_NAME:,} characters"
            )
        if weight is not None:
            if not 0 <= weight < math.inf:
                raise InputError(f"{self.unit} {number}: the weight is {weight}, but must be finite and >= 0")
            self._weights.append(weight)
        self._ends.append(index.setdefault(child, len(index)))
        self._ends.append(index.setdefault(parent, len(index)))
        self.numbers.append(number)
        if len(index) > limits.MOST_NODES or len(self.numbers) > limits.MOST_EDGES:
            limits.check(len(index), limits.MOST_NODES, "nodes", f"{self.unit} {number}: the graph")
            limits.check(len(self.numbers), limits.MOST_EDGES, "edges", f"{self.unit} {number}: the graph")

    @property
    def pairs(self) -> np.ndarray:
        return np.frombuffer(self._ends, np.int32).reshape(-1, 2)

    @property
    def weights(self) -> np.ndarray | None:
        return np.frombuffer(self._weights, np.float64) if self._weights else None

    def declare(self, name: str) -> None:
        """Keep a node even if no edge has it."""
        self.index.setdefault(name, len(self.index))
        limits.check(len(name), limits.LONGEST_NAME, "characters", f"the name {name[:40]!r}")
        limits.check(len(self.index), limits.MOST_NODES, "nodes", "the graph")

    def rename(self, names: dict[str, str]) -> None:
        """Rename nodes by a mapping from old names to new ones. Nodes that then have the same name become one."""
        index: dict[str, int] = {}
        nodes = [index.setdefault(names.get(name, name), len(index)) for name in self.index]
        self.pairs[:], self.index = np.array(nodes)[self.pairs], index

    def edge_list(self, undirected: bool, duplicates: str | None) -> EdgeList:
        names = list(self.index)
        order = sorted(self.index.values(), key=names.__getitem__)
        names, rank = [names[node] for node in order], np.empty(len(names), np.int32)
        rank[order] = np.arange(len(names))
        return merge(names, rank[self.pairs], self.weights, undirected, duplicates, self)


EXACT_INTEGERS = 2**53  # from here on a float cannot hold every integer, so an id may have been rounded


def node_name(value: Any) -> str:
    """Return a value as a node's name, or "" if it is missing. An array with weights holds node 7 as 7.0."""
    if isinstance(value, float | np.floating):
        is_exact = value.is_integer() and abs(float(value)) < EXACT_INTEGERS
        return "" if np.isnan(value) else str(int(value) if is_exact else value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)


def merge(
    names: list[str],
    pairs: np.ndarray,
    weights: np.ndarray | None,
    undirected: bool,
    duplicates: str | None,
    source: Collector | None = None,
) -> EdgeList:
    """Sort the pairs, and drop self-loops, repeats and edges of weight 0."""
    if undirected:
        pairs = np.sort(pairs, axis=1)
    rows = np.flatnonzero(pairs[:, 0] != pairs[:, 1])
    keys = pairs[rows, 0].astype(np.int64) * len(names) + pairs[rows, 1]
    # By weight too, so that a sum does not depend on the order of the rows.
    order = np.argsort(keys) if weights is None else np.lexsort((weights[rows], keys))
    rows, is_new = rows[order], np.diff(keys[order], prepend=-1) != 0
    kept, zero_weights = rows[is_new], 0
    if weights is not None:
        ordered = weights[rows]
        clashes = np.flatnonzero(~is_new[1:] & (ordered[1:] != ordered[:-1]))
        if len(clashes) and duplicates is None:
            first, second = sorted(rows[clashes[0] :][:2])
            child, parent = (names[node] for node in pairs[first])
            unit, numbers = (source.unit, source.numbers) if source else ("edge", range(1, len(pairs) + 1))
            where = f"{unit} {numbers[second]} repeats {unit.split()[-1]} {numbers[first]}"
            raise InputError(
                f"{where}: the edge between {child!r} and {parent!r} has the weights {weights[first]} and "
                f"{weights[second]}; keep one, or pass --duplicates max, min or sum (duplicates=)"
            )
        with np.errstate(over="ignore"):
            join = {"sum": np.add, "min": np.minimum}.get(duplicates or "", np.maximum)
            joined = join.reduceat(ordered, np.flatnonzero(is_new))
        if np.isinf(joined).any():
            raise InputError("the sum of an edge's weights overflows: scale the weights down")
        kept, zero_weights, joined = kept[joined > 0], int((joined == 0).sum()), joined[joined > 0]
        weights = joined if (joined != 1).any() else None
    return EdgeList(
        names,
        pairs[kept].astype(np.int32, copy=False),
        weights,
        duplicates=int((~is_new).sum()),
        self_loops=len(pairs) - len(rows),
        zero_weights=zero_weights,
    )
