"""Products and factorisations of small row-major matrices, on one thread."""

import math
from typing import Any

from riemtorch.kernels.cpu.lanes import (
    REGISTER_BYTES,
    lane_count,
    load,
    local_registers,
    store,
    total,
    transpose_registers,
    zeros,
)
from riemtorch.kernels.cpu.primitives import Pointer, piece, prefetch, routine, shift

# Terms summed at a time: their two registers each fill half the first cache, and rounding errors stay small.
_DEPTH = min(2**13 // REGISTER_BYTES, 256)
_HEIGHT = 288  # rows of the left factor that stay in the cache together
_PANEL = 2 * _DEPTH
_MOST_LANES = 16
_RUN = 1024


@routine
def product(
    c: Pointer,
    a: Pointer,
    b: Pointer,
    rows: int,
    depth: int,
    columns: int,
    strides: tuple[int, int, int],
    weights: tuple[float, float],
    upper: tuple[bool, bool],
) -> None:
    """C ← weights[0]·C + weights[1]·AB. C is not read if its weight is 0.

    A[i, k] lies at i·strides[0] + k·strides[1], and C[i, j] at i·strides[2] + j.
    `upper` says whether B is upper triangular, and whether only the upper triangle of C is wanted.
    """
    lanes, panel = lane_count(c), local_registers(c, _PANEL)
    for top in range(0, rows, _HEIGHT):
        for first in range(0, depth, _DEPTH):
            for j in range(0, columns, 2 * lanes):
                count = min(_DEPTH, (min(depth, j + 2 * lanes) if upper[0] else depth) - first)
                bottom = min(top + _HEIGHT, min(rows, j + 2 * lanes) if upper[1] else rows)
                if count <= 0 or bottom <= top:
                    continue
                # Left in place, rows whose distance is a power of two would evict each other from the cache.
                for k in range(count):
                    row = shift(b, (first + k) * columns + j)
                    panel[2 * k] = weights[1] * load(row, columns - j)
                    panel[2 * k + 1] = weights[1] * load(shift(row, lanes), columns - j - lanes)
                i, keep = top, 1.0 if first else weights[0]
                while i < bottom:
                    corner = shift(c, i * strides[2] + j)
                    band = shift(a, i * strides[0] + first * strides[1])
                    if bottom - i >= 6 and bottom - i != 8 and columns - j >= 2 * lanes:
                        _six_rows(corner, band, panel, count, strides, keep)
                        i += 6
                    else:
                        _four_rows(corner, band, panel, count, strides, keep, bottom - i, columns - j)
                        i += 4


@piece
def _six_rows(
    c: Pointer, a: Pointer, panel: Pointer, depth: int, strides: tuple[int, int, int], keep: float
) -> None:
    """Compute six rows by two whole registers of the product. With the operands, they fill AVX2's sixteen."""
    lanes, step, pitch = lane_count(c), strides[0], strides[2]
    for i in range(6):
        prefetch(shift(c, i * pitch))
        prefetch(shift(c, i * pitch + 2 * lanes - 1))
    s0 = s1 = s2 = s3 = s4 = s5 = t0 = t1 = t2 = t3 = t4 = t5 = zeros(panel)
    for k in range(depth):
        u, v, column = panel[2 * k], panel[2 * k + 1], shift(a, k * strides[1])
        s0, t0 = s0 + column[0] * u, t0 + column[0] * v
        s1, t1 = s1 + column[step] * u, t1 + column[step] * v
        s2, t2 = s2 + column[2 * step] * u, t2 + column[2 * step] * v
        s3, t3 = s3 + column[3 * step] * u, t3 + column[3 * step] * v
        s4, t4 = s4 + column[4 * step] * u, t4 + column[4 * step] * v
        s5, t5 = s5 + column[5 * step] * u, t5 + column[5 * step] * v
    for i, (s, t) in enumerate(((s0, t0), (s1, t1), (s2, t2), (s3, t3), (s4, t4), (s5, t5))):
        _deposit(shift(c, i * pitch), lanes, s, keep)
        _deposit(shift(c, i * pitch + lanes), lanes, t, keep)


@piece
def _four_rows(
    c: Pointer,
    a: Pointer,
    panel: Pointer,
    depth: int,
    strides: tuple[int, int, int],
    keep: float,
    height: int,
    width: int,
) -> None:
    """Compute up to four rows by two registers, at an edge of the product. Missing rows repeat the last."""
    lanes, step, pitch = lane_count(c), strides[0], strides[2]
    at1, at2, at3 = min(1, height - 1) * step, min(2, height - 1) * step, min(3, height - 1) * step
    s0 = s1 = s2 = s3 = t0 = t1 = t2 = t3 = zeros(panel)
    for k in range(depth):
        u, v, column = panel[2 * k], panel[2 * k + 1], shift(a, k * strides[1])
        a0, a1, a2, a3 = column[0], column[at1], column[at2], column[at3]
        s0, s1, s2, s3 = s0 + a0 * u, s1 + a1 * u, s2 + a2 * u, s3 + a3 * u
        t0, t1, t2, t3 = t0 + a0 * v, t1 + a1 * v, t2 + a2 * v, t3 + a3 * v
    for i, (s, t) in enumerate(((s0, t0), (s1, t1), (s2, t2), (s3, t3))):
        if i < height:
            _deposit(shift(c, i * pitch), width, s, keep)
            _deposit(shift(c, i * pitch + lanes), width - lanes, t, keep)


@piece
def _deposit(at: Pointer, count: int, value: Any, keep: float) -> None:
    if count > 0:
        put(at, count, value + keep * load(at, count) if keep else value)


@piece
def put(at: Pointer, count: int, value: Any) -> None:
    """Do as `store`, but with no mask for a whole register. On AMD's processors a masked store is many times slower."""
    lanes = lane_count(at)
    if count >= lanes:
        store(at, lanes, value)
    else:
        store(at, count, value)


@piece
def multiply(c: Pointer, a: Pointer, b: Pointer, n: int, p: int, add: bool) -> None:
    """C = AB or C += AB, for n×p A and p×p B."""
    product(c, a, b, n, p, p, (p, 1, p), (1.0 * add, 1.0), (False, False))


@routine
def multiply_add(
    c: Pointer, beta: float, alpha: float, a: Pointer, b: Pointer, rows: int, depth: int, columns: int
) -> None:
    """C ← βC + αAB."""
    if columns > 1:
        product(c, a, b, rows, depth, columns, (depth, 1, columns), (beta, alpha), (False, False))
        return
    for i in range(rows):  # a single column would fill one lane of each register
        c[i] = (beta * c[i] if beta else 0.0) + alpha * dot(shift(a, i * depth), b, depth)


@piece
def multiply_by_upper(c: Pointer, a: Pointer, b: Pointer, n: int, p: int) -> None:
    """C = AB, for n×p A and p×p B that is zero below its diagonal."""
    product(c, a, b, n, p, p, (p, 1, p), (0.0, 1.0), (True, False))


@piece
def overlap(c: Pointer, a: Pointer, b: Pointer, n: int, p: int) -> None:
    """C = A'B, for n×p A and B."""
    product(c, a, b, p, n, p, (1, p, p), (0.0, 1.0), (False, False))


@piece
def gram_matrix(c: Pointer, a: Pointer, n: int, p: int) -> None:
    """C = A'A, for n×p A."""
    product(c, a, a, p, n, p, (1, p, p), (0.0, 1.0), (False, True))
    mirror(c, p)


@routine
def combine(c: Pointer, alpha: float, a: Pointer, beta: float, b: Pointer, size: int) -> None:
    """C = αA + βB."""
    for i in range(0, size, lane_count(c)):
        put(shift(c, i), size - i, alpha * load(shift(a, i), size - i) + beta * load(shift(b, i), size - i))


@routine
def scale_columns(c: Pointer, a: Pointer, factors: Pointer, n: int, p: int) -> None:
    """C = A·diag(factors), for n×p A."""
    for i in range(n):
        for j in range(0, p, lane_count(c)):
            at, count = i * p + j, p - j
            put(shift(c, at), count, load(shift(a, at), count) * load(shift(factors, j), count))


@routine
def transpose(c: Pointer, a: Pointer, n: int, p: int) -> None:
    """C = A', for n×p A."""
    lanes, square = lane_count(c), local_registers(c, _MOST_LANES)
    for i in range(0, n, lanes):
        for j in range(0, p, lanes):
            _transpose_square(shift(c, j * n + i), shift(a, i * p + j), square, n, p, n - i, p - j)


@routine
def mirror(a: Pointer, p: int) -> None:
    """Copy the upper triangle to the lower."""
    lanes, square = lane_count(a), local_registers(a, _MOST_LANES)
    for j in range(0, p, lanes):
        for i in range(0, j, lanes):
            _transpose_square(shift(a, j * p + i), shift(a, i * p + j), square, p, p, lanes, p - j)
        for i in range(j, min(j + lanes, p)):
            for k in range(j, i):
                a[i * p + k] = a[k * p + i]


@piece
def _transpose_square(
    c: Pointer, a: Pointer, square: Pointer, n: int, p: int, height: int, width: int
) -> None:
    """Transpose the corner that fits in a square of registers. Rows lie n apart in C, and p in A."""
    lanes = lane_count(c)
    for i in range(lanes):
        square[i] = load(shift(a, min(i, height - 1) * p), width)
    transpose_registers(square)
    for j in range(lanes):
        if j < width:
            put(shift(c, j * n), height, square[j])


@routine
def dot(a: Pointer, b: Pointer, size: int) -> float:
    """Return the dot product, summed in runs that are added in float64. As in torch, a product may overflow."""
    result = 0.0
    for first in range(0, size, _RUN):
        sums, stop = load(a, 0), min(first + _RUN, size)
        for i in range(first, stop, lane_count(a)):
            sums += load(shift(a, i), stop - i) * load(shift(b, i), stop - i)
        result += total(sums)
    return result


@routine
def square_sum(a: Pointer, size: int) -> float:
    """Return the sum of squares in float64, which no square of a float32 overflows."""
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
            left = i - i % lane_count(a)  # nothing below the diagonal is read
            _subtract(shift(a, i * p + left), shift(row, left), row[i], 1.0, p - left)
            _subtract(shift(inverse, i * p), other, row[i], 1.0, k + 1)
    mix_with_transpose(inverse, p, 0.0, 1.0)
    return a[p * p - 1] > 0


@piece
def _subtract(row: Pointer, other: Pointer, multiple: float, scale: float, size: int) -> None:
    for j in range(0, size, lane_count(row)):
        at, count = shift(row, j), size - j
        put(at, count, scale * load(at, count) - multiple * load(shift(other, j), count))
