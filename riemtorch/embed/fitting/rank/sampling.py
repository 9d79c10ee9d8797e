"""Draw each node's negatives: the nearest ones found so far (`remembered`), and new random candidates."""

import ctypes
import functools
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from riemtorch.embed.fitting.rank.recipe import Stage
from riemtorch.embed.graphs.forest import Forest
from riemtorch.kernels.cpu import threads
from riemtorch.kernels.cpu.compiler import compile_kernel
from riemtorch.kernels.cpu.primitives import Pointer, piece, pointer, shift, take_ticket
from riemtorch.kernels.cpu.records import Int32s, Int64s, Reals, pack, reader

REMEMBERED = 12
NEGATIVES = REMEMBERED + 24  # at most: repeats and targets are left out
SLACK = 0.3
# A smaller slope becomes this or 0, at random and without bias, which spares most rows of the gradient.
LEAST_SLOPE = 0.1
_PARTS = 16  # of a batch. It is fixed, so that the result does not depend on the number of threads.


class NodeBatch(NamedTuple):
    """The arguments of the kernels for one batch of nodes. Threads take its parts in turn."""

    ticket: int
    parts: int
    bounds: Int64s
    """Where each part starts among `nodes`."""
    nodes: Int64s
    seed: int
    node_count: int
    most_targets: int
    target_starts: Int32s
    targets: Int32s
    sizes: Int32s
    remembered: Int32s
    chosen: Int32s
    """Written: a row of negatives for each of `nodes`, filled up with the node itself."""
    # For the fused loss alone.
    points: Reals = np.empty(0)
    width: int = 0
    weighted: int = 0
    weights: Reals = np.empty(0)
    sharpness: float = 0.0
    urgency: float = 0.0
    softening: float = 0.0
    least_slope: float = 0.0
    ends: Int64s = np.empty(0, np.int64)
    """Where each part may start writing `rows` and `values`, and afterwards where it stopped."""
    rows: Int64s = np.empty(0, np.int64)
    values: Reals = np.empty(0)
    misses: Reals = np.empty(0)


read_batch = reader(NodeBatch)


class Loss(ABC):
    """The ranking loss's state: the graph, and each node's nearest negatives so far."""

    def __init__(self, forest: Forest, rng: np.random.Generator, least_slope: float = LEAST_SLOPE) -> None:
        count, data = len(forest.sizes), forest.targets.data
        self.remembered = rng.integers(count, size=(count, REMEMBERED), dtype=np.int32)
        self.forest, self.least_slope = forest, least_slope
        self.target_counts = np.diff(forest.targets.indptr)
        self.weights = None if data.dtype == bool else data / data.max() / (data / data.max()).mean()

    @abstractmethod
    def evaluate(self, points: Tensor, nodes: np.ndarray, stage: Stage, seed: int) -> tuple[float, Tensor]:
        """Return a soft count of these nodes' targets that lose to a negative, and the loss's gradient."""

    def batch(self, nodes: np.ndarray, seed: int, chosen: int) -> NodeBatch:
        parts, targets = min(_PARTS, -(-len(nodes) // 32)), self.forest.targets
        return NodeBatch(
            ticket=0,
            parts=parts,
            bounds=np.arange(parts + 1, dtype=np.int64) * len(nodes) // parts,
            nodes=nodes.astype(np.int64, copy=False),
            seed=seed,
            node_count=len(self.remembered),
            most_targets=self.target_counts[nodes].max(),
            target_starts=targets.indptr,
            targets=targets.indices,
            sizes=self.forest.sizes,
            remembered=self.remembered,
            chosen=np.empty((len(nodes), chosen), np.int32),
        )

    def negatives(self, nodes: np.ndarray, seed: int) -> np.ndarray:
        batch = self.batch(nodes, seed, NEGATIVES)
        launch(_draw_all, batch)
        return batch.chosen


def launch(function: Any, batch: NodeBatch) -> None:
    packed = pack(batch)
    threads.run(_compiled(function), ctypes.addressof(packed), batch.parts)


@functools.cache
def _compiled(function: Any) -> Any:
    return compile_kernel(function, function.__name__)


def _draw_all(address: int) -> None:
    batch = read_batch(address, np.float64)
    drawn, marks = np.empty(batch.most_targets + NEGATIVES, np.int32), np.zeros(batch.node_count, np.uint8)
    for _ in range(batch.parts):
        part = take_ticket(pointer(address, np.int64))
        if part >= batch.parts:
            break
        for sample in range(batch.bounds[part], batch.bounds[part + 1]):
            targets, count = draw(batch, sample, drawn, marks)
            chosen = shift(batch.chosen, sample * NEGATIVES)
            for i in range(NEGATIVES):
                chosen[i] = drawn[targets + i] if targets + i < count else batch.nodes[sample]


@piece
def draw(batch: NodeBatch, sample: int, drawn: Pointer, marks: Pointer) -> tuple[int, int]:
    """Write a sample's targets, then its distinct negatives. Returns where each ends. `marks` stays clear."""
    node = batch.nodes[sample]
    first, targets = _targets_of(batch, node)
    for i in range(targets):
        drawn[i] = batch.targets[first + i]
    for i in range(REMEMBERED):
        drawn[targets + i] = batch.remembered[node * REMEMBERED + i]
    # No candidate depends on another, so that their cache misses overlap.
    for i in range(REMEMBERED, NEGATIVES, 4):
        place, key = targets + i, batch.seed + sample * NEGATIVES + i
        anyone = random_below(key, 0, batch.node_count)
        drawn[place] = anyone if i % 8 else _one_remembered(batch, drawn[random_below(key, 1, targets)], key)
        target = drawn[random_below(key + 1, 1, targets)]
        drawn[place + 1] = target + random_below(key + 1, 0, batch.sizes[target])
        drawn[place + 2] = _one_remembered(
            batch, drawn[targets + random_below(key + 2, 1, REMEMBERED)], key + 2
        )
        rival = drawn[targets + random_below(key + 3, 1, REMEMBERED)]
        start, count = _targets_of(batch, rival)
        drawn[place + 3] = batch.targets[start + random_below(key + 3, 0, count)] if count else rival
    marks[node], count = 1, 0
    for i in range(targets + NEGATIVES):
        drawn[count] = candidate = drawn[i]
        count += 1 - marks[candidate]
        marks[candidate] = 1
    marks[node] = 0
    for i in range(count):
        marks[drawn[i]] = 0
    return targets, count


@piece
def random_below(key: int, half: int, limit: int) -> int:
    """Hash a key to a random number from 0 to limit - 1. `half`, 0 or 1, selects one of two such numbers."""
    bits = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(32))) >> np.uint64(32 * half)
    return int(np.int64(bits & np.uint64(0xFFFFFFFF)) * limit >> 32)


@piece
def _targets_of(batch: NodeBatch, node: int) -> tuple[int, int]:
    return batch.target_starts[node], batch.target_starts[node + 1] - batch.target_starts[node]


@piece
def _one_remembered(batch: NodeBatch, node: int, key: int) -> int:
    return batch.remembered[node * REMEMBERED + random_below(key, 0, REMEMBERED)]
