"""The logarithm at the origin and the centroid at curvature -c, and their gradients, computed in float64.

Points come in sets. A set is a matrix with one row ("line") for each point. If `across` is set, as for an image whose
channels are the coordinates, it has one for each coordinate instead. A block is the part of a set that is processed
at once. z is c|x|², and `d_name` is the gradient of `name`.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from riemtorch.kernels.cpu.chunks import CHUNK_ENTRIES, decline, next_range, run_in_chunks
from riemtorch.kernels.cpu.compiler import compile_kernel
from riemtorch.kernels.cpu.doubles import DOUBLES, asinh, dot, read, row, write
from riemtorch.kernels.cpu.lanes import if_below, total
from riemtorch.kernels.cpu.primitives import Pointer, piece, pointer, routine, shift
from riemtorch.kernels.cpu.records import reader, structure

_LEAST_SPAN = 256  # points in a block of the logarithm, so that its lines are long if it lies across
_BAND = 8  # lines that are summed in a register
_SERIES_BELOW = 1e-4
_TIME_ROUNDING = 4 * 2.0**-52  # the share of a squared time that is lost in its rounding

Block = tuple[Pointer, int]
"""Where the spatial coordinates begin, and the step from line to line."""


class PointsJob(NamedTuple):
    ticket: int
    declined: int
    c: float
    limit: float
    """The bound on z."""
    on_ball: int
    across: int
    points: int
    in_set: int
    """The number of points in a set."""
    width: int
    size: int
    """The width, less any time coordinate."""
    span: int
    """The most points in a block."""
    chunk: int
    """The blocks that a thread takes at a time."""
    # Addresses.
    x: int
    weights: int
    y: int
    """Or in the backward pass its gradient."""
    notes: int
    """From the forward pass: two numbers for each point, and then for each centroid its sums."""
    work: int
    """For the backward pass: two numbers for each point, the first its share of d_c, and then each d_space."""
    d_x: int
    d_weights: int


_Packed, _read_job = structure(PointsJob), reader(PointsJob)


def forward(
    on_ball: bool, c: float, limit: float, axis: int, x: Tensor, weights: Tensor | None
) -> tuple[Any, Tensor, Tensor] | None:
    """Return the job, y and the notes, or None if a z reaches the limit or a weight is negative.

    x is contiguous, with its coordinates along `axis`. Without weights, y is the logarithm. With contiguous ones of
    float64 and shape (…, N, 1), it is the centroids.
    """
    width, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
    points, size = x.numel() // width, width - 1 + on_ball
    if weights is None:
        count = inner if inner > 1 else points
        span, sums = min(count, max(CHUNK_ENTRIES // width, _LEAST_SPAN if inner > 1 else 1)), 0
        y = x.new_empty(*x.shape[:axis], size, *x.shape[axis + 1 :])
    else:
        span = count = weights.shape[-2]
        y, sums = x.new_empty(*weights.shape[:-2], 1, width), points // count * (size + 4)
    notes, chunk = (
        x.new_empty(2 * points + sums, dtype=torch.float64),
        max(CHUNK_ENTRIES // (span * width), 1),
    )
    job = _Packed(0, 0, c, limit, on_ball, inner > 1, points, count, width, size, span, chunk)
    _run(job, x, weights, y, notes)
    return None if job.declined else (job, y, notes)


def backward(
    job: Any, gradient: Tensor, x: Tensor, notes: Tensor, weights: Tensor | None = None
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return the gradients of x and the weights, and a tensor whose first `job.points` entries sum to that of c."""
    job = _Packed.from_buffer_copy(job)  # several threads may differentiate one graph
    d_x, work, d_weights = torch.empty_like(x), torch.empty_like(notes), None
    job.work, job.d_x = work.data_ptr(), d_x.data_ptr()
    if weights is not None:
        d_weights = torch.empty_like(weights)
        job.d_weights = d_weights.data_ptr()
    _run(job, x, weights, gradient, notes)
    return d_x, d_weights, work


def _run(job: Any, x: Tensor, weights: Tensor | None, y: Tensor, notes: Tensor) -> None:
    job.x, job.y, job.notes = x.data_ptr(), y.data_ptr(), notes.data_ptr()
    job.weights = 0 if weights is None else weights.data_ptr()
    kernel = _kernel(x.dtype, weights is not None, bool(job.d_x))
    blocks = job.points // job.in_set * -(-job.in_set // job.span)
    run_in_chunks(kernel, job, blocks, job.chunk)


@piece
def _block(job: PointsJob, address: int, first: int, width: int, real: Any) -> Block:
    start, skipped = pointer(address, real), width - job.size
    if job.across:
        place = first % job.in_set
        return shift(start, (first - place) * width + skipped * job.in_set + place), job.in_set
    return shift(start, first * width + skipped), width


@piece
def _line(block: Block, i: int) -> Pointer:
    return shift(block[0], i * block[1])


@piece
def _column(job: PointsJob, address: int, index: int, first: int) -> Pointer:
    """Return a pointer to one of the arrays with a number for each point, from the point `first` on."""
    return row(address, 1, index * job.points + first, np.float64)


@piece
def _dot(a: Pointer, b: Pointer, end: int) -> float:
    """Return the dot product, with no mask on whole registers, and in two sums that do not wait for each other."""
    whole = end & -(2 * DOUBLES)
    even = odd = read(a, 0, 0)
    for k in range(0, whole, 2 * DOUBLES):
        u, v = shift(a, k), shift(b, k)
        even += read(u, 0, DOUBLES) * read(v, 0, DOUBLES)
        odd += read(u, DOUBLES, 2 * DOUBLES) * read(v, DOUBLES, 2 * DOUBLES)
    for k in range(whole, end, DOUBLES):
        even += read(a, k, end) * read(b, k, end)
    return total(even + odd)


@routine
def _inner(out: Pointer, a: Block, b: Block, lines: int, end: int, across: int) -> None:
    """Write the inner product of each point of a with the same point of b."""
    if not across:
        for i in range(lines):
            out[i] = _dot(_line(a, i), _line(b, i), end)
        return
    for top in range(0, lines, _BAND):
        for k in range(0, end, DOUBLES):
            sums = read(out, k, end if top else k)
            for i in range(top, min(top + _BAND, lines)):
                sums += read(_line(a, i), k, end) * read(_line(b, i), k, end)
            write(out, k, end, sums, np.float64)


@routine
def _product(out: Pointer, a: Block, vector: Pointer, lines: int, end: int, along: int) -> None:
    """Write the block times a vector, which runs along its lines, or else from line to line."""
    if along:
        for i in range(lines):
            out[i] = _dot(_line(a, i), vector, end)
        return
    for top in range(0, lines, _BAND):
        for k in range(0, end, DOUBLES):
            sums = read(out, k, end if top else k)
            for i in range(top, min(top + _BAND, lines)):
                sums += vector[i] * read(_line(a, i), k, end)
            write(out, k, end, sums, np.float64)


@piece
def _clear_times(job: PointsJob, d_x: Block, n: int) -> None:
    """The time coordinate is not read, so its gradient is 0."""
    for j in range(0 if job.on_ball else n):
        d_x[0][j - job.in_set if job.across else j * job.width - 1] = 0


@piece
def _logarithm(job: PointsJob, first: int, n: int, lines: int, end: int, real: Any) -> bool:
    """Write y, which is x times the distance from the origin in radii over √z. Return False past the limit."""
    x, y = _block(job, job.x, first, job.width, real), _block(job, job.y, first, job.size, real)
    squares, ratios = _column(job, job.notes, 0, first), _column(job, job.notes, 1, first)
    _inner(squares, x, x, lines, end, job.across)
    for j in range(n):
        if not job.c * squares[j] < job.limit:
            return False
    for j in range(0, n, DOUBLES):
        z = max(job.c * read(squares, j, n), 1e-100)
        root = math.sqrt(z)
        sinh, cosh = (2 * root / (1 - z), (1 + z) / (1 - z)) if job.on_ball else (root, math.sqrt(1 + z))
        write(ratios, j, n, asinh(sinh, cosh) / root, np.float64)
    for i in range(lines):  # plain loops, since masked stores take several times as long
        out, u = _line(y, i), _line(x, i)
        if job.across:
            for k in range(end):
                out[k] = ratios[k] * u[k]
        else:
            ratio = ratios[i]
            for k in range(end):
                out[k] = ratio * u[k]
    return True


@piece
def _logarithm_gradient(job: PointsJob, first: int, n: int, lines: int, end: int, real: Any) -> bool:
    x, d_y = _block(job, job.x, first, job.width, real), _block(job, job.y, first, job.size, real)
    squares, ratios = _column(job, job.notes, 0, first), _column(job, job.notes, 1, first)
    d_c, radial = _column(job, job.work, 0, first), _column(job, job.work, 1, first)
    d_x = _block(job, job.d_x, first, job.width, real)
    _inner(radial, x, d_y, lines, end, job.across)
    for j in range(0, n, DOUBLES):
        z = job.c * read(squares, j, n)
        if job.on_ball:
            slope, series = 2 / (1 - z), 2 / 3 + z * (4 / 5 + z * (6 / 7))
        else:
            slope, series = 1 / math.sqrt(1 + z), -1 / 6 + z * (3 / 20 - z * (15 / 112))
        d_z = read(radial, j, n) * if_below(z, _SERIES_BELOW, series, (slope - read(ratios, j, n)) / (2 * z))
        write(d_c, j, n, d_z * read(squares, j, n), np.float64)
        write(radial, j, n, 2 * job.c * d_z, np.float64)
    for i in range(lines):
        out, u, v = _line(d_x, i), _line(x, i), _line(d_y, i)
        if job.across:
            for k in range(end):
                out[k] = radial[k] * u[k] + ratios[k] * v[k]
        else:
            p, q = radial[i], ratios[i]
            for k in range(end):
                out[k] = p * u[k] + q * v[k]
    _clear_times(job, d_x, n)
    return True


@piece
def _lift(job: PointsJob, z: float) -> tuple[float, float]:
    """Return the factor from a point to its spatial coordinates on the hyperboloid, and its time there in radii."""
    return (2 / (1 - z), 2 / (1 - z) - 1) if job.on_ball else (1.0, math.sqrt(1 + z))


@piece
def _centroid(job: PointsJob, first: int, n: int, lines: int, end: int, real: Any) -> bool:
    """Write a set's centroid, as in `centroid_from_sums`. Return False past the limit, or for a negative weight.

    `space` and `time` are the weighted mean, and `length` is its Minkowski length.
    """
    x, weights = _block(job, job.x, first, job.width, real), _column(job, job.weights, 0, first)
    squares, shares = _column(job, job.notes, 0, first), _column(job, job.notes, 1, first)
    size, space = job.size, _column(job, job.notes, 2, first // n * (job.size + 4))
    _inner(squares, x, x, lines, end, job.across)
    weight = 0.0
    for j in range(n):
        weight += weights[j]
        if not (weights[j] >= 0 and job.c * squares[j] < job.limit):
            return False
    inverse, time = (1 / weight, 0.0) if weight else (0.0, 1.0)
    for j in range(n):
        factor, own_time = _lift(job, job.c * squares[j])
        shares[j] = weights[j] * inverse * factor
        time += weights[j] * inverse * own_time
    _product(space, x, shares, lines, end, job.across)
    space_square = dot(space, space, size)
    square = time * time - job.c * space_square
    length = 1.0 if square - 1 < _TIME_ROUNDING * time * time else math.sqrt(square)
    space[size], space[size + 1], space[size + 2], space[size + 3] = space_square, time, length, inverse
    y, ratio = row(job.y, first // n, job.width, real), 1 / (length + job.on_ball * time)
    y[0] = math.sqrt(1 / job.c + ratio * ratio * space_square)  # on the ball this is overwritten
    for k in range(0, size, DOUBLES):
        write(shift(y, job.width - size), k, size, ratio * read(space, k, size), real)
    return True


@piece
def _centroid_gradient(job: PointsJob, first: int, n: int, lines: int, end: int, real: Any) -> bool:
    c, size, place = job.c, job.size, first // n * (job.size + 4)
    x, d_x = _block(job, job.x, first, job.width, real), _block(job, job.d_x, first, job.width, real)
    d_weights = _column(job, job.d_weights, 0, first)
    squares, shares = _column(job, job.notes, 0, first), _column(job, job.notes, 1, first)
    d_c, radial = _column(job, job.work, 0, first), _column(job, job.work, 1, first)
    space, d_space = _column(job, job.notes, 2, place), _column(job, job.work, 2, place)
    space_square, time, length, inverse = space[size], space[size + 1], space[size + 2], space[size + 3]
    d_y, ratio = row(job.y, first // n, job.width, real), 1 / (length + job.on_ball * time)
    # On Lorentz the result's time is the root of `height`, which is 1/c + |mean|².
    d_height = 0.0 if job.on_ball else d_y[0] / (2 * math.sqrt(1 / c + ratio * ratio * space_square))
    d_mean = shift(d_y, job.width - size)
    d_length = -ratio * ratio * (dot(d_mean, space, size) + 2 * d_height * ratio * space_square)
    d_time, along_space = (
        d_length * (job.on_ball + time / length),
        2 * d_height * ratio**2 - c * d_length / length,
    )
    for k in range(0, size, DOUBLES):
        write(
            d_space, k, size, ratio * read(d_mean, k, size) + along_space * read(space, k, size), np.float64
        )
    _product(radial, x, d_space, lines, end, 1 - job.across)
    for j in range(n):
        d_share, (factor, own_time) = radial[j], _lift(job, c * squares[j])
        d_z = shares[j] / 2 * ((d_share + d_time) * factor if job.on_ball else d_time / own_time)
        d_weights[j] = (d_share * factor + d_time * own_time) * inverse
        d_c[j], radial[j] = d_z * squares[j], 2 * c * d_z
    d_c[0] -= d_length * space_square / (2 * length) + d_height / (c * c)
    for i in range(lines):
        out, u = _line(d_x, i), _line(x, i)
        if job.across:
            q = d_space[i]
            for k in range(end):
                out[k] = radial[k] * u[k] + q * shares[k]
        else:
            p, q = radial[i], shares[i]
            for k in range(end):
                out[k] = p * u[k] + q * d_space[k]
    _clear_times(job, d_x, n)
    return True


@functools.cache
def _kernel(dtype: torch.dtype, pools: bool, backwards: bool) -> Any:
    real = np.float32 if dtype is torch.float32 else np.float64
    on_block = ((_logarithm, _logarithm_gradient), (_centroid, _centroid_gradient))[pools][backwards]

    def run(address: int) -> None:
        job = _read_job(address, np.float64)
        parts = -(-job.in_set // job.span)
        blocks = job.points // job.in_set * parts
        start, stop = next_range(address, blocks, job.chunk)
        while start < stop:
            for i in range(start, stop):
                place = i % parts * job.span
                n = min(job.span, job.in_set - place)
                lines, end = (job.size, n) if job.across else (n, job.size)
                if not on_block(job, i // parts * job.in_set + place, n, lines, end, real):
                    decline(address)
            start, stop = next_range(address, blocks, job.chunk)

    return compile_kernel(run, f"points{on_block.__name__}_{real.__name__}")
