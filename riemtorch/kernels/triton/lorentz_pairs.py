"""Distances between pairs of points of the hyperboloid, and their gradients, in float64.

Of the spatial coordinates, n are those of the point nearer the origin, and the other's are (1 + α)·n + e with
e orthogonal to n. In these terms nothing cancels, however close or far out the points are.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from riemtorch.kernels.triton.language import WARP, Block, constant, double, launching, log1p, register_limit

THREADS = 128
OPTIONS = {"num_warps": THREADS // WARP, "maxnreg": register_limit(THREADS)}


class Pairs(NamedTuple):
    """What `measure` finds. Each field is a column with one number for each pair."""

    x: Block
    y: Block
    """Pointers to the points."""
    live: Block
    swapped: Block
    """Whether y is the nearer point."""
    along: Block
    """α."""
    gap: Block
    """cosh(d/√k) - 1."""
    turn: Block
    """n₀(1 + α) - f₀, with f the farther point."""
    near_time: Block
    far_time: Block


def forward(x: Tensor, y: Tensor, k: float) -> tuple[Tensor, None]:
    distances = x.new_empty(*x.shape[:-1], 1)
    _launch(_distances, k, x, y, distances)
    return distances, None


def backward(x: Tensor, y: Tensor, k: float, notes: None, gradient: Tensor) -> tuple[Tensor, Tensor]:
    of_x, of_y = torch.empty_like(x), torch.empty_like(y)
    _launch(_gradients, k, x, y, gradient, of_x, of_y)
    return of_x, of_y


def lanes_for(width: int) -> int:
    """Return the lanes for a row. Each repeats the arithmetic on a pair's inner products, so short rows get few."""
    return 4 if width <= 33 else 8 if width <= 257 else 32


def _launch(kernel: triton.JITFunction, k: float, x: Tensor, *others: Tensor) -> None:
    count, lanes = x.numel() // x.shape[-1], lanes_for(x.shape[-1])
    with launching(x.device):
        kernel[(triton.cdiv(count, THREADS // lanes),)](
            x, *others, count, x.shape[-1], k, THREADS // lanes, lanes, **OPTIONS
        )


@triton.jit(do_not_specialize=["x", "y", "distances", "count", "width"])
def _distances(
    x: Block,
    y: Block,
    distances: Block,
    count: tl.int64,
    width: tl.int32,
    k: tl.float64,
    rows: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)[:, None]
    pairs = measure(x + at * width, y + at * width, at < count, width, double(k), lanes)
    tl.store(distances + at, distance(pairs.gap, double(k)), pairs.live)


@triton.jit(do_not_specialize=["x", "y", "gradient", "of_x", "of_y", "count", "width"])
def _gradients(
    x: Block,
    y: Block,
    gradient: Block,
    of_x: Block,
    of_y: Block,
    count: tl.int64,
    width: tl.int32,
    k: tl.float64,
    rows: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)[:, None]
    pairs = measure(x + at * width, y + at * width, at < count, width, double(k), lanes)
    weight = tl.load(gradient + at, pairs.live, 0.0) * slope(pairs.gap, double(k))
    tl.store(of_x + at * width, 0.0, pairs.live)
    tl.store(of_y + at * width, 0.0, pairs.live)
    for first in range(1, width, lanes):
        columns = first + tl.arange(0, lanes)[None, :]
        for_x, for_y = pulls(pairs, weight, columns, width)
        tl.store(of_x + at * width + columns, for_x, pairs.live & (columns < width))
        tl.store(of_y + at * width + columns, for_y, pairs.live & (columns < width))


@triton.jit
def measure(x: Block, y: Block, live: Block, width: Block, k: Block, lanes: tl.constexpr) -> Pairs:
    zeros = tl.full((live.shape[0], lanes), 0, tl.float64)
    xx, yy, xe, ye = zeros, zeros, zeros, zeros
    for first in range(1, width, lanes):
        a, b = _coordinates(x, y, live, first + tl.arange(0, lanes)[None, :], width)
        xx, yy, xe, ye = xx + a * a, yy + b * b, xe + a * (b - a), ye + b * (a - b)
    x_square, y_square = tl.sum(xx, 1, keep_dims=True), tl.sum(yy, 1, keep_dims=True)
    swapped = y_square < x_square
    nn, ff = tl.where(swapped, y_square, x_square), tl.where(swapped, x_square, y_square)
    along = tl.where(
        nn < constant(nn, 1e-200), 0.0, tl.sum(tl.where(swapped, ye, xe), 1, keep_dims=True) / nn
    )

    squares = zeros
    for first in range(1, width, lanes):
        across = _split(x, y, live, swapped, along, first + tl.arange(0, lanes)[None, :], width)[1]
        squares += across * across
    ee, ratio, near_time, far_time = (
        tl.sum(squares, 1, keep_dims=True),
        1 + along,
        tl.sqrt(k + nn),
        tl.sqrt(k + ff),
    )
    times, same_side = near_time * far_time + k, ratio >= 0
    acute = (k * along * (along * nn) + (k + nn) * ee) / (times + ratio * nn)
    gap = tl.where(same_side, acute, (k * (nn + ff) + nn * ff) / times - ratio * nn) / k
    turn = (k * along * (2 + along) - ee) / (near_time * ratio + far_time)
    turn = tl.where(same_side, turn, near_time * ratio - far_time)
    return Pairs(x, y, live, swapped, along, gap, turn, near_time, far_time)


@triton.jit
def distance(gap: Block, k: Block) -> Block:
    return tl.sqrt(k) * log1p(gap + tl.sqrt(gap) * tl.sqrt(gap + 2))


@triton.jit
def slope(gap: Block, k: Block) -> Block:
    """Return the distance's derivative by k·gap. It counts as 0 between equal points."""
    return tl.where(gap == 0, 0.0, 1 / (tl.sqrt(k * gap) * tl.sqrt(gap + 2)))


@triton.jit
def pulls(pairs: Pairs, weight: Block, columns: Block, width: Block) -> tuple[Block, Block]:
    """Return some columns of the gradients of weight·k·gap, by x and by y."""
    near, across = _split(pairs.x, pairs.y, pairs.live, pairs.swapped, pairs.along, columns, width)
    of_near = -weight * (across + pairs.turn / pairs.near_time * near)
    of_far = weight / pairs.far_time * (pairs.near_time * across + pairs.turn * near)
    return tl.where(pairs.swapped, of_far, of_near), tl.where(pairs.swapped, of_near, of_far)


@triton.jit
def _split(
    x: Block, y: Block, live: Block, swapped: Block, along: Block, columns: Block, width: Block
) -> tuple[Block, Block]:
    """Return some columns of n and of e."""
    a, b = _coordinates(x, y, live, columns, width)
    near = tl.where(swapped, b, a)
    return near, tl.where(swapped, a - b, b - a) - along * near


@triton.jit
def _coordinates(x: Block, y: Block, live: Block, columns: Block, width: Block) -> tuple[Block, Block]:
    mask = live & (columns < width)
    return tl.load(x + columns, mask, 0.0).to(tl.float64), tl.load(y + columns, mask, 0.0).to(tl.float64)
