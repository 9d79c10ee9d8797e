"""Distances between all pairs of (batch, N) and (batch, M) points of the hyperboloid, and their gradients.

Minkowski products come from one matrix product in float64. A kernel turns them into distances, and measures
again, one by one, the pairs for which the product has cancelled. So the host need not learn which those are.
"""

import triton
import triton.language as tl
from torch import Tensor

from riemtorch.kernels.distance import cancelling_share
from riemtorch.kernels.triton.language import Block, double, launching
from riemtorch.kernels.triton.lorentz_pairs import OPTIONS, THREADS, distance, measure, pulls, slope

_COLUMNS = tl.constexpr(2 * THREADS)
_LANES = tl.constexpr(THREADS)


def forward(x: Tensor, y: Tensor, k: float) -> tuple[Tensor, Tensor]:
    (xs, x_times), (ys, y_times) = _widened(x, k), _widened(y, k)
    products, distances = xs @ ys.mT, x.new_empty(len(x), x.shape[1], y.shape[1])
    sizes = x.shape[1], y.shape[1], x.shape[2]
    with launching(x.device):
        programs = x_times.numel() * triton.cdiv(y.shape[1], _COLUMNS.value)
        _distances[(programs,)](
            x, y, x_times, y_times, products, distances, *sizes, k, cancelling_share(x.dtype), **OPTIONS
        )
    return distances, products


def backward(x: Tensor, y: Tensor, k: float, products: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    wide_x, wide_y = _widened(x, k), _widened(y, k)
    of_x = _gradient_by_rows(x, y, wide_x, wide_y, k, products, gradient)
    return of_x, _gradient_by_rows(y, x, wide_y, wide_x, k, products.mT, gradient.mT)


def _widened(points: Tensor, k: float) -> tuple[Tensor, Tensor]:
    spatial = points[..., 1:].double()
    return spatial, (spatial * spatial).sum(-1, keepdim=True).add_(k).sqrt_()


def _gradient_by_rows(
    x: Tensor,
    y: Tensor,
    wide_x: tuple[Tensor, Tensor],
    wide_y: tuple[Tensor, Tensor],
    k: float,
    products: Tensor,
    gradient: Tensor,
) -> Tensor:
    """Return the gradient by x. One program owns each row, so the sums have a fixed order.

    `products` and `gradient` have equal strides.
    """
    (xs, x_times), (ys, y_times) = wide_x, wide_y
    weights, total = products.new_empty(products.shape), products.new_zeros(x.shape)
    sizes = x.shape[1], y.shape[1], x.shape[2], *products.stride()[1:]
    with launching(x.device):
        _weights[(x_times.numel(),)](
            x,
            y,
            x_times,
            y_times,
            products,
            gradient,
            weights,
            total,
            *sizes,
            k,
            cancelling_share(x.dtype),
            **OPTIONS,
        )
    total[..., 1:].addcmul_(weights @ y_times / x_times, xs).sub_(weights @ ys)
    return total.to(x.dtype)


def _unspecialized(function: object) -> triton.JITFunction:
    return triton.jit(function, do_not_specialize=list(function.__annotations__))


@_unspecialized
def _distances(
    x: Block,
    y: Block,
    x_times: Block,
    y_times: Block,
    products: Block,
    distances: Block,
    rows: tl.int64,
    columns: tl.int64,
    width: tl.int32,
    k: tl.float64,
    share: tl.float64,
) -> None:
    k, pieces = double(k), tl.cdiv(columns, _COLUMNS)
    row, first = tl.program_id(0).to(tl.int64) // pieces, tl.program_id(0).to(tl.int64) % pieces * _COLUMNS
    others, at = row // rows * columns, first + tl.arange(0, _COLUMNS)
    live = at < columns
    gap, doubtful = _gaps(x_times + row, y_times + others + at, products + row * columns + at, live, k, share)
    tl.store(distances + row * columns + at, distance(gap, k), live & ~doubtful)
    column = tl.min(tl.where(doubtful, at, columns))
    while column < columns:
        one = tl.full((1, 1), 0, tl.int64)
        pairs = measure(
            x + row * width + one, y + (others + column) * width + one, one == 0, width, k, _LANES
        )
        tl.store(distances + row * columns + column + one, distance(pairs.gap, k))
        column = tl.min(tl.where(doubtful & (at > column), at, columns))


@_unspecialized
def _weights(
    x: Block,
    y: Block,
    x_times: Block,
    y_times: Block,
    products: Block,
    gradient: Block,
    weights: Block,
    total: Block,
    rows: tl.int64,
    columns: tl.int64,
    width: tl.int32,
    row_stride: tl.int64,
    column_stride: tl.int64,
    k: tl.float64,
    share: tl.float64,
) -> None:
    """Write the derivative by each sound pair's k·gap, and add the other pairs' gradients to `total`."""
    k, row = double(k), tl.program_id(0).to(tl.int64)
    others, start = row // rows * columns, row // rows * rows * columns + row % rows * row_stride
    for first in range(0, columns, _COLUMNS):
        at = first + tl.arange(0, _COLUMNS)
        live, given = at < columns, start + at * column_stride
        gap, doubtful = _gaps(x_times + row, y_times + others + at, products + given, live, k, share)
        weight = tl.load(gradient + given, live, 0.0) * slope(gap, k)
        tl.store(weights + row * columns + at, tl.where(doubtful, 0.0, weight), live)
        column = tl.min(tl.where(doubtful, at, columns))
        while column < columns:
            one = tl.full((1, 1), 0, tl.int64)
            pairs = measure(
                x + row * width + one, y + (others + column) * width + one, one == 0, width, k, _LANES
            )
            own = tl.load(gradient + start + column * column_stride) * slope(pairs.gap, k)
            for coordinate in range(1, width, _LANES):
                lanes = coordinate + tl.arange(0, _LANES)[None, :]
                sums = total + row * width + lanes
                tl.store(
                    sums, tl.load(sums, lanes < width) + pulls(pairs, own, lanes, width)[0], lanes < width
                )
            tl.debug_barrier()
            column = tl.min(tl.where(doubtful & (at > column), at, columns))


@triton.jit
def _gaps(
    x_time: Block, y_times: Block, products: Block, live: Block, k: Block, share: Block
) -> tuple[Block, Block]:
    """Return cosh(d/√k) - 1, and where that has lost too many digits."""
    times = tl.load(x_time) * tl.load(y_times, live, 0.0)
    gap = (times - tl.load(products, live, 0.0)) / k - 1
    return gap, live & ~(gap > double(share) * times / k)
