"""Products and factorisations of small row-major matrices, on one thread."""

import math
from typing import Any

from riemtorch.kernels.cpu.lanes import lane_count, load, store
from riemtorch.kernels.cpu.primitives import Pointer, piece, routine, shift

_DEPTH = 128  # terms summed at a time: their rows stay in the cache, and rounding errors stay small
_BAND = 16


@routine
def _product(
    c: Pointer,
    a: Pointer,
    b: Pointer,
    rows: int,
    depth: int,
    columns: int,
    strides: tuple[int, int],
    add: bool,
) -> None:
    """C = AB or C += AB, where A[i, k] lies at i·strides[0] + k·strides[1]. Four rows by two registers at a time."""
    lanes, (row_stride, depth_stride) = lane_count(c), strides
    for first in range(0, depth, _DEPTH):
        for j in range(0, columns, 2 * lanes):
            left, right = columns - j, columns - j - lanes
            for i in range(0, rows, 4):
                # Past the last row it is computed again, and stored again with the same values.
                i1, i2, i3 = min(i + 1, rows - 1), min(i + 2, rows - 1), min(i + 3, rows - 1)
                c0, c1 = shift(c, i * columns + j), shift(c, i1 * columns + j)
                c2, c3 = shift(c, i2 * columns + j), shift(c, i3 * columns + j)
                s0 = s1 = s2 = s3 = t0 = t1 = t2 = t3 = load(c, 0)
                for k in range(first, min(first + _DEPTH, depth)):
                    row, column = shift(b, k * columns + j), shift(a, k * depth_stride)
                    u, v = load(row, left), load(shift(row, lanes), right)
                    a0, a1 = column[i * row_stride], column[i1 * row_stride]
                    a2, a3 = column[i2 * row_stride], column[i3 * row_stride]
                    s0, s1, s2, s3 = s0 + a0 * u, s1 + a1 * u, s2 + a2 * u, s3 + a3 * u
                    t0, t1, t2, t3 = t0 + a0 * v, t1 + a1 * v, t2 + a2 * v, t3 + a3 * v
                _store_four((c0, c1, c2, c3), 0, left, (s0, s1, s2, s3), add or first > 0)
                if right > 0:
                    _store_four((c0, c1, c2, c3), lanes, right, (t0, t1, t2, t3), add or first > 0)


@piece
def _store_four(rows: Any, offset: int, count: int, sums: Any, add: bool) -> None:
    r0, r1, r2, r3 = (
        shift(rows[0], offset),
        shift(rows[1], offset),
        shift(rows[2], offset),
        shift(rows[3], offset),
    )
    s0, s1, s2, s3 = sums
    if add:
        s0, s1, s2, s3 = (
            s0 + load(r0, count),
            s1 + load(r1, count),
            s2 + load(r2, count),
            s3 + load(r3, count),
        )
    store(r0, count, s0)
    store(r1, count, s1)
    store(r2, count, s2)
    store(r3, count, s3)


@piece
def multiply(c: Pointer, a: Pointer, b: Pointer, n: int, p: int, add: bool) -> None:
    """C = AB or C += AB, for n×p A and p×p B."""
    _product(c, a, b, n, p, p, (p, 1), add)


@piece
def overlap(c: Pointer, a: Pointer, b: Pointer, n: int, p: int) -> None:
    """C = A'B, for n×p A and B."""
    _product(c, a, b, p, n, p, (1, p), False)


@routine
def combine(c: Pointer, alpha: float, a: Pointer, beta: float, b: Pointer, size: int) -> None:
    """C = αA + βB."""
    for i in range(0, size, lane_count(c)):
        store(shift(c, i), size - i, alpha * load(shift(a, i), size - i) + beta * load(shift(b, i), size - i))


@routine
def transpose(c: Pointer, a: Pointer, n: int, p: int) -> None:
    """C = A', for n×p A. It goes in bands, whose cache lines are used up before they are lost."""
    for first in range(0, n, _BAND):
        count = min(n - first, _BAND)
        for j in range(p):
            row, column = shift(c, j * n + first), shift(a, first * p + j)
            for i in range(count):
                row[i] = column[i * p]


@routine
def square_sum(a: Pointer, size: int) -> float:
    """In double precision, which no square of a float32 overflows."""
    s0 = s1 = s2 = s3 = 0.0
    for i in range(0, size - 3, 4):
        a0, a1, a2, a3 = 1.0 * a[i], 1.0 * a[i + 1], 1.0 * a[i + 2], 1.0 * a[i + 3]
        s0, s1, s2, s3 = s0 + a0 * a0, s1 + a1 * a1, s2 + a2 * a2, s3 + a3 * a3
    for i in range(size - size % 4, size):
        s0 += 1.0 * a[i] * a[i]
    return s0 + s1 + s2 + s3


@routine
def mix_with_transpose(a: Pointer, p: int, own: float, mirrored: float) -> None:
    """A ← own·A + mirrored·A'."""
    for i in range(p):
        for j in range(i + 1):
            lower, upper = a[i * p + j], a[j * p + i]
            a[i * p + j], a[j * p + i] = own * lower + mirrored * upper, own * upper + mirrored * lower


@piece
def add_to_diagonal(a: Pointer, p: int, factor: float, term: float) -> None:
    for i in range(p):
        a[i * p + i] = factor * a[i * p + i] + term


@routine
def factorise(a: Pointer, inverse: Pointer, p: int) -> bool:
    """With A = R'R: A ← R and inverse ← R⁻¹, both upper triangular. False, and NaN, if A is not definite."""
    for i in range(p * p):
        inverse[i] = 0
    add_to_diagonal(inverse, p, 0.0, 1.0)
    for k in range(p):
        pivot = a[k * p + k]
        scale = 1 / math.sqrt(pivot) if pivot > 0 else math.nan
        row, other = shift(a, k * p), shift(inverse, k * p)
        for j in range(k):
            row[j] = 0
        _subtract(row, row, 0.0, scale, p)
        _subtract(other, other, 0.0, scale, k + 1)
        for i in range(k + 1, p):
            _subtract(shift(a, i * p), row, row[i], 1.0, p)
            _subtract(shift(inverse, i * p), other, row[i], 1.0, k + 1)
    mix_with_transpose(inverse, p, 0.0, 1.0)
    return a[p * p - 1] > 0


@piece
def _subtract(row: Pointer, other: Pointer, multiple: float, scale: float, size: int) -> None:
    for j in range(0, size, lane_count(row)):
        at, count = shift(row, j), size - j
        store(at, count, scale * load(at, count) - multiple * load(shift(other, j), count))
