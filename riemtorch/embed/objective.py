"""The ranking loss on the hyperboloid: its negatives, and its sparse Euclidean gradient.

A sample is a node with all its ancestors, which share one set of negatives. With
w = exp(-sharpness·dist), each ancestor p costs -log(w_p / (w_p + Σ w_negative)).
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch

from riemtorch.embed.hierarchy import Hierarchy

REMEMBERED = 8  # each node's nearest non-ancestors, which are negatives at every visit
CANDIDATES = 32  # further negatives drawn at a visit
# The loss rewards spreading out for ever, and float64 gives out near x₀ = 1e16. Past this x₀ a
# point's gradient is that of its radius, which turns it back.
FARTHEST = 1e11
NEGLIGIBLE = 1e-4  # terms with less weight than this are left out of the gradient


class RankingLoss:
    def __init__(self, hierarchy: Hierarchy, sharpness: float, rng: np.random.Generator) -> None:
        self._above = (hierarchy.ancestors.indptr, hierarchy.ancestors.indices)
        self._below = (hierarchy.descendants.indptr, hierarchy.descendants.indices)
        self._ancestor_counts = np.diff(hierarchy.ancestors.indptr)
        self._remembered = rng.integers(len(hierarchy), size=(len(hierarchy), REMEMBERED))
        self._taken = np.zeros(len(hierarchy), bool)
        self._sharpness, self._rng = sharpness, rng

    def evaluate(self, points: torch.Tensor, nodes: np.ndarray) -> tuple[float, torch.Tensor]:
        """The summed loss of these nodes and its gradient, in which a row may appear many times."""
        room = int(self._ancestor_counts[nodes].sum()) + len(nodes) * (1 + REMEMBERED + CANDIDATES)
        rows, values = np.empty(room, np.int64), np.empty((room, points.shape[1]))
        chance = self._rng.random((len(nodes), CANDIDATES, 2))
        graph = (self._above, self._below, self._remembered, self._taken)
        loss, used = _batch(points.detach().numpy(), nodes, *graph, chance, self._sharpness, rows, values)
        indices = torch.from_numpy(rows[None, :used])
        return loss, torch.sparse_coo_tensor(
            indices, torch.from_numpy(values[:used]), points.shape, check_invariants=False
        )


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    options = {"fastmath": {"contract"}, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no folder for the cache can be written
        return numba.njit(**options)(function)


Lists = tuple[np.ndarray, np.ndarray]  # where each node's list starts, and all the lists


@jit
def _batch(
    points: np.ndarray,
    nodes: np.ndarray,
    above: Lists,
    below: Lists,
    remembered: np.ndarray,
    taken: np.ndarray,
    chance: np.ndarray,
    sharpness: float,
    rows: np.ndarray,
    values: np.ndarray,
) -> tuple[float, int]:
    loss, used = 0.0, 0
    for i, node in enumerate(nodes):
        ancestors = above[1][above[0][node] : above[0][node + 1]]
        negatives = _draw_negatives(node, ancestors, above, below, remembered, taken, chance[i])
        cost, used, distances = sample_terms(
            points, node, ancestors, negatives, sharpness, rows, values, used
        )
        loss += cost
        for j in range(min(REMEMBERED, len(negatives))):
            nearest = 0
            for other in range(len(negatives)):  # np.argmin takes a second to compile
                nearest = other if distances[other] < distances[nearest] else nearest
            remembered[node, j], distances[nearest] = negatives[nearest], np.inf
    for entry in range(used):
        if points[rows[entry], 0] > FARTHEST:
            for j in range(points.shape[1]):
                values[entry, j] = sharpness / points[rows[entry], 0] if j == 0 else 0.0
    return loss, used


@jit
def _draw_negatives(
    node: int,
    ancestors: np.ndarray,
    above: Lists,
    below: Lists,
    remembered: np.ndarray,
    taken: np.ndarray,
    chance: np.ndarray,
) -> np.ndarray:
    """Distinct nodes other than this one and its ancestors, most of them likely to be near it."""
    taken[node] = True
    for ancestor in ancestors:
        taken[ancestor] = True
    negatives, count = np.empty(REMEMBERED + CANDIDATES, np.int64), 0
    for draw in range(-REMEMBERED, CANDIDATES):
        first, second = chance[max(draw, 0), 0], chance[max(draw, 0), 1]
        if draw < 0:
            candidate = remembered[node, draw + REMEMBERED]
        elif draw % 4 == 1:
            candidate = _pick(below, ancestors[int(first * len(ancestors))], second)
        elif draw % 4 == 2 and count > 0:
            candidate = remembered[negatives[int(first * count)], int(second * REMEMBERED)]
        elif draw % 4 == 3:
            candidate = _pick(above, remembered[node, int(first * REMEMBERED)], second)
        else:
            candidate = int(first * len(taken))
        if not taken[candidate]:
            taken[candidate], negatives[count] = True, candidate
            count += 1
    taken[node] = False
    for ancestor in ancestors:
        taken[ancestor] = False
    for j in range(count):
        taken[negatives[j]] = False
    return negatives[:count]


@jit
def _pick(lists: Lists, node: int, chance: float) -> int:
    """A member of a node's list, or the node itself if that is empty."""
    start, stop = lists[0][node], lists[0][node + 1]
    return lists[1][start + int(chance * (stop - start))] if stop > start else node


@jit
def sample_terms(
    points: np.ndarray,
    node: int,
    ancestors: np.ndarray,
    negatives: np.ndarray,
    sharpness: float,
    rows: np.ndarray,
    values: np.ndarray,
    used: int,
) -> tuple[float, int, np.ndarray]:
    """Append one sample's gradient rows. Returns its loss, the rows now used, and the negatives' distances."""
    distances = np.empty(len(negatives))
    if len(negatives) == 0:
        return 0.0, used, distances
    nearest = np.inf
    for j in range(len(negatives)):
        distances[j] = _distance(points, node, negatives[j])
        nearest = min(nearest, distances[j])
    weights, crowd = np.empty(len(negatives)), 0.0
    for j in range(len(negatives)):
        weights[j] = math.exp(sharpness * (nearest - distances[j]))
        crowd += weights[j]

    own, loss, pressure = used, 0.0, 0.0
    rows[own] = node
    for j in range(values.shape[1]):
        values[own, j] = 0.0
    used += 1
    for ancestor in ancestors:
        distance = _distance(points, node, ancestor)
        margin = sharpness * (distance - nearest) + math.log(crowd)
        cost = max(margin, 0.0) + math.log1p(math.exp(-abs(margin)))
        miss = math.exp(margin - cost)
        loss, pressure = loss + cost, pressure + miss
        if miss > NEGLIGIBLE:
            used = _add_pair(points, own, ancestor, distance, sharpness * miss, rows, values, used)
    for j in range(len(negatives)):
        share = pressure * weights[j] / crowd
        if share > NEGLIGIBLE:
            used = _add_pair(points, own, negatives[j], distances[j], -sharpness * share, rows, values, used)
    return loss, used if used > own + 1 else own, distances


@jit
def _distance(points: np.ndarray, a: int, b: int) -> float:
    """Through the ball's coordinates x/(1 + x₀): in few dimensions x₀ grows until x₀y₀ - x·y is all rounding."""
    shrink_a, shrink_b, square = 1 / (1 + points[a, 0]), 1 / (1 + points[b, 0]), 0.0
    for j in range(1, points.shape[1]):
        square += (points[a, j] * shrink_a - points[b, j] * shrink_b) ** 2
    return math.acosh(1 + square / (2 * shrink_a * shrink_b))


@jit
def _add_pair(
    points: np.ndarray,
    own: int,
    other: int,
    distance: float,
    slope: float,
    rows: np.ndarray,
    values: np.ndarray,
    used: int,
) -> int:
    """Add slope times the gradient of a distance: to entry `own`, and to a new entry for `other`."""
    node, scale = rows[own], slope / max(math.sinh(distance), 1e-6)
    size_a, size_b = 1 + points[node, 0], 1 + points[other, 0]
    rows[used], values[used, 0] = other, 0.0
    for j in range(1, points.shape[1]):
        a, b = points[node, j] / size_a, points[other, j] / size_b
        of_node, of_other = scale * size_b * (a - b), scale * size_a * (b - a)
        values[own, j] += of_node
        values[used, j] = of_other
        values[own, 0] -= of_node * (a + b) / 2
        values[used, 0] -= of_other * (a + b) / 2
    return used + 1
