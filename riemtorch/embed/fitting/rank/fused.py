"""The loss on the hyperboloid as one CPU kernel, which draws, measures and writes the gradient."""

import numpy as np
import torch
from torch import Tensor

from riemtorch.embed.fitting.rank.coordinates import MAX_HALFWAY_COSH
from riemtorch.embed.fitting.rank.recipe import Stage
from riemtorch.embed.fitting.rank.sampling import (
    NEGATIVES,
    REMEMBERED,
    SLACK,
    Loss,
    NodeBatch,
    draw,
    launch,
    random_below,
    read_batch,
)
from riemtorch.kernels.cpu import approximate
from riemtorch.kernels.cpu.lanes import lane_count, load, store, total
from riemtorch.kernels.cpu.primitives import Pointer, piece, pointer, prefetch, shift, take_ticket

_PADDING = 8  # loops run over whole registers


class FusedLoss(Loss):
    # These buffers have room for every row that a batch might write, but only the pages that it does write take memory.
    _rows, _values = np.empty(0, np.int64), np.empty((0, 0))

    def evaluate(self, points: Tensor, nodes: np.ndarray, stage: Stage, seed: int) -> tuple[float, Tensor]:
        """Return the same as `Loss.evaluate`. The gradient may repeat rows, and the next call overwrites it."""
        batch = self.batch(nodes, seed, REMEMBERED)
        starts = np.append(0, np.cumsum(self.target_counts[nodes] + NEGATIVES + 1, dtype=np.int64))[
            batch.bounds
        ]
        if starts[-1] > len(self._rows):
            room = starts[-1] + starts[-1] // 4
            self._rows, self._values = np.empty(room, np.int64), np.empty((room, points.shape[1]))
        batch = batch._replace(
            points=points.detach().numpy(),
            width=points.shape[1],
            least_slope=self.least_slope,
            ends=starts.copy(),
            rows=self._rows,
            values=self._values,
            misses=np.empty(len(nodes)),
            **stage._asdict(),
        )
        if self.weights is not None:
            batch = batch._replace(weighted=1, weights=self.weights)
        launch(_evaluate_all, batch)
        self.remembered[nodes] = batch.chosen
        used = 0
        for start, end in zip(starts[:-1].tolist(), batch.ends.tolist(), strict=False):
            self._rows[used : used + end - start] = self._rows[start:end]
            self._values[used : used + end - start] = self._values[start:end]
            used += end - start
        rows, values = torch.from_numpy(self._rows[None, :used]), torch.from_numpy(self._values[:used])
        return batch.misses.sum(), torch.sparse_coo_tensor(rows, values, points.shape, check_invariants=False)


def _evaluate_all(address: int) -> None:
    batch = read_batch(address, np.float64)
    room, marks = batch.most_targets + NEGATIVES + _PADDING, np.zeros(batch.node_count, np.uint8)
    drawn, coming = np.empty(room, np.int32), np.empty(room, np.int32)
    separations, logs, slopes = np.empty(room), np.empty(room), np.empty(room)
    for _ in range(batch.parts):
        part = take_ticket(pointer(address, np.int64))
        if part >= batch.parts:
            break
        first, stop, end, targets, count = batch.bounds[part], batch.bounds[part + 1], batch.ends[part], 0, 0
        # Each sample is drawn one turn early, so that its rows arrive while the last one is worked on.
        for sample in range(first - 1, stop):
            next_counts = draw(batch, min(sample + 1, stop - 1), coming, marks)
            for i in range(next_counts[1]):
                prefetch(shift(batch.points, coming[i] * batch.width))
                prefetch(shift(batch.points, (coming[i] + 1) * batch.width - 1))
            if sample >= first:
                _measure(batch, batch.nodes[sample], drawn, count, separations, logs)
                _keep_nearest(batch, sample, drawn, targets, count, logs)
                batch.misses[sample] = 0.0
                if count > targets:
                    _loss_slopes(batch, sample, targets, count, logs, slopes)
                    end = _write_gradient(batch, sample, drawn, targets, count, separations, slopes, end)
            drawn, coming, (targets, count) = coming, drawn, next_counts
        batch.ends[part] = end


@piece
def _padded(count: int) -> int:
    return (count + _PADDING - 1) & -_PADDING


@piece
def _measure(
    batch: NodeBatch, node: int, drawn: Pointer, count: int, separations: Pointer, logs: Pointer
) -> None:
    """Write the separation of each drawn node from `node`, and its logarithm."""
    width = batch.width
    x = shift(batch.points, node * width)
    for i in range(count):
        y = shift(batch.points, drawn[i] * width)
        gap = load(shift(x, 1), width - 1) * y[0] - load(shift(y, 1), width - 1) * x[0]
        square = gap * gap
        for j in range(1 + lane_count(x), width, lane_count(x)):
            gap = load(shift(x, j), width - j) * y[0] - load(shift(y, j), width - j) * x[0]
            square += gap * gap
        separations[i] = 4 * total(square) + batch.softening
    for i in range(count, _padded(count)):
        separations[i] = 1e300
    for i in range(_padded(count)):
        logs[i] = approximate.log(separations[i])


@piece
def _keep_nearest(
    batch: NodeBatch, sample: int, drawn: Pointer, targets: int, count: int, logs: Pointer
) -> None:
    """Write the sample's nearest negatives to `chosen`, so that its next turn tries them again."""
    chosen = shift(batch.chosen, sample * REMEMBERED)
    for i in range(REMEMBERED):
        chosen[i] = batch.nodes[sample]
    negatives = logs[targets:count]
    for i in range(len(negatives)):
        nearer, own = 0, negatives[i]
        for j in range(len(negatives)):
            nearer += negatives[j] < own
        if nearer < REMEMBERED:
            chosen[nearer] = drawn[targets + i]


@piece
def _loss_slopes(
    batch: NodeBatch, sample: int, targets: int, count: int, logs: Pointer, slopes: Pointer
) -> None:
    """Write to `slopes` the size of the loss's derivative by each of the logs."""
    nearest, negatives_total, total_pull, misses = np.inf, 0.0, 0.0, 0.0
    for i in range(targets, count):
        nearest = min(nearest, logs[i])
    for i in range(_padded(count)):
        slopes[i] = approximate.exp(batch.sharpness * (nearest - logs[i]))
    for i in range(targets, count):
        negatives_total += slopes[i]
    for i in range(targets):
        miss = negatives_total / (negatives_total + slopes[i])
        slopes[i] = miss * (1 + batch.urgency * max(logs[i] - nearest - SLACK, 0.0))
        if batch.weighted:
            slopes[i] *= batch.weights[batch.target_starts[batch.nodes[sample]] + i]
        total_pull, misses = total_pull + slopes[i], misses + miss
    for i in range(targets, count):
        slopes[i] *= total_pull / negatives_total
    batch.misses[sample] = misses


@piece
def _write_gradient(
    batch: NodeBatch,
    sample: int,
    drawn: Pointer,
    targets: int,
    count: int,
    separations: Pointer,
    slopes: Pointer,
    end: int,
) -> int:
    """Append the gradient's row for the node and for each partner that it keeps. Returns the new end."""
    node, width, least = batch.nodes[sample], batch.width, batch.least_slope
    x, of_x, own = shift(batch.points, node * width), shift(batch.values, end * width), end
    batch.rows[own], end = node, end + 1
    for j in range(width):
        of_x[j] = 0.0
    # Targets and negatives are rounded by one random number, so that pull and push stay in balance.
    chance = least * random_below(batch.seed + sample * NEGATIVES, 0, 2**24) / 2**24
    owed, force = chance, 0.0
    for i in range(count):
        slope, owed = slopes[i], chance if i == targets else owed
        if slope < least:
            owed += slope
            if owed < least:
                continue
            slope, owed = least, owed - least
        y, of_y = shift(batch.points, drawn[i] * width), shift(batch.values, end * width)
        batch.rows[end], end, force = drawn[i], end + 1, force + slope
        _add_pair(x, y, of_x, of_y, width, (slope if i < targets else -slope) / separations[i])
        _limit_radius(y, of_y, width, slope)
    _limit_radius(x, of_x, width, force)
    return end if end > own + 1 else own


@piece
def _add_pair(x: Pointer, y: Pointer, of_x: Pointer, of_y: Pointer, width: int, factor: float) -> None:
    """Add a multiple of the separation's gradient at x to `of_x`, and write that at y to `of_y`."""
    of_y[0] = 0.0
    for j in range(1, width, lane_count(x)):
        a, b = load(shift(x, j), width - j), load(shift(y, j), width - j)
        gap = (a * y[0] - b * x[0]) * (8 * factor)
        store(shift(of_x, j), width - j, load(shift(of_x, j), width - j) + gap * y[0])
        store(shift(of_y, j), width - j, gap * -x[0])
        of_x[0] -= total(gap * b)
        of_y[0] += total(gap * a)


@piece
def _limit_radius(x: Pointer, of_x: Pointer, width: int, force: float) -> None:
    """Replace the gradient of a point beyond `MAX_HALFWAY_COSH` by one that pulls it toward the origin."""
    if x[0] > MAX_HALFWAY_COSH:
        for j in range(width):
            of_x[j] = force / x[0] if j == 0 else 0.0
