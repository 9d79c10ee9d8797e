"""The step on Stiefel matrices, with the Cholesky-QR retraction and transport by projection.

One program takes a matrix. It keeps the p×p matrices in registers, padded with zeros, and passes over the
n×p ones a band of rows at a time. A whole matrix of 128×32 would spill registers, and the bands stay in the cache.
"""

import triton
import triton.language as tl

from riemtorch.kernels import rule
from riemtorch.kernels.rule import Coefficients
from riemtorch.kernels.triton import memory
from riemtorch.kernels.triton.job import ProgramJob
from riemtorch.kernels.triton.language import Block, minimum, sqrt

_LONGEST_SQUARE = tl.constexpr(rule.LONGEST_GRADIENT**2)
_BAND = 16  # rows, and the side of the smallest matrix that Triton multiplies
_LARGEST_PRODUCT = 2**21  # np², beyond which a matrix deserves more than one program


def tile(rows: int, columns: int, double: bool) -> tuple[int, int, int] | None:
    """Return a band's rows and columns, and the warps, or None if the matrix is too large."""
    padded = max(triton.next_power_of_2(columns), _BAND)
    fits = padded <= (32 if double else 64) and rows * padded**2 <= _LARGEST_PRODUCT
    return (_BAND, padded, padded // 8) if fits else None


@triton.jit
def step_points(job: ProgramJob, variant: tl.constexpr) -> Block:
    """Step this program's matrix, and return whether it was skipped."""
    real: tl.constexpr = variant.real
    eps: tl.constexpr = 2.0**-23 if real == tl.float32 else 2.0**-52
    step, beta = memory.narrowed(job.step, real), tl.cast(job.space.rotation_weight, real)
    n, norm = job.space.width // job.space.columns, tl.cast(job.space.norm, real)

    overlap = tl.full((variant.lanes, variant.lanes), 0, real)
    for first in range(0, n, variant.height):
        at, mask = _band(job, first, variant)
        x = memory.load_points(job, at, mask, variant)
        overlap = _product(tl.trans(x), _euclidean_gradient(job, x, at, mask, step), overlap)
    overlap *= 1 / (norm * norm)
    turn = (overlap - tl.trans(overlap)) * (0.5 / beta)
    correction = turn - overlap  # the Riemannian gradient is G + X·correction

    squares, lengths = (
        tl.full((variant.height, variant.lanes), 0, real),
        tl.full((variant.height,), 0, tl.float64),
    )
    for first in range(0, n, variant.height):
        at, mask = _band(job, first, variant)
        x, g, m, direction = _heading(job, at, mask, correction, step, variant)
        squares += g * g
        lengths += tl.sum(direction.to(tl.float64) * direction.to(tl.float64), 1)
    square = tl.abs(tl.sum(squares) - (1 - beta) * norm * norm * tl.sum(turn * turn))
    length = tl.sqrt(tl.sum(lengths))
    average, peak, divisor = memory.next_moments(job, memory.load_moments(job, 0, True), square, step)
    # Past this length the Gram matrix is singular to rounding, and the retraction has all but reached its limit.
    rate = -minimum(job.step.lr / divisor, 0.5 * eps**-0.5 * job.space.norm / length).to(real)

    sound = square + (rate * length).to(real) * 0.0 < _LONGEST_SQUARE  # NaN unless the step is finite
    tl.debug_barrier()  # other threads may have yet to read the second moment
    if sound:
        memory.store_moments(job, 0, True, average, peak)
        gram = tl.zeros_like(correction)
        for first in range(0, n, variant.height):
            at, mask = _band(job, first, variant)
            x, g, m, direction = _heading(job, at, mask, correction, step, variant)
            moved = x + rate * direction
            gram = _product(tl.trans(moved), moved, gram)
            tl.debug_barrier()
            tl.store(_working_points(job, variant) + at, moved, mask)
            tl.store(job.momentum + at, m, mask & (job.slots > 0))
        _orthonormalize(job, gram * (1 / (norm * norm)), eps, variant)
    return tl.where(sound, 0, 1) != 0


@triton.jit
def _orthonormalize(job: ProgramJob, gram: Block, eps: tl.constexpr, variant: tl.constexpr) -> None:
    """Replace the points by their Q factor, and project the momentum. Gram matrices are in units of the norm.

    Unless they are nearly orthonormal that takes two passes, of which the first is shifted so that it cannot fail.
    """
    points, p, sides = _working_points(job, variant), job.space.columns, tl.arange(0, variant.lanes)
    n, identity = job.space.width // p, (sides[:, None] == sides[None, :]).to(gram.dtype)
    defect = tl.where(sides[None, :] < p, gram - identity, 0.0)
    passes = tl.where(tl.sum(defect * defect) <= 0.25, 1, 2)
    gram += tl.where(passes > 1, 8 * eps * tl.sum(gram * identity), 0.0) * identity
    for left in range(passes, 0, -1):
        factor = _inverse_factor(tl.where(sides[None, :] < p, gram, identity), identity, p)
        gram = tl.zeros_like(gram)  # the next pass's, or after the last one Y'M
        tl.debug_barrier()
        for first in range(0, n, variant.height):
            at, mask = _band(job, first, variant)
            y = _product(tl.load(points + at, mask, 0.0), factor, None)
            m = tl.load(job.momentum + at, mask & (job.slots > 0), 0.0)
            gram = _product(tl.trans(y), tl.where(left > 1, y, m), gram)
            tl.debug_barrier()
            memory.store_points(job, at, y, mask, variant)
        gram *= tl.cast(1 / (job.space.norm * job.space.norm), gram.dtype)
    if job.slots > 0:
        normal = -0.5 * (gram + tl.trans(gram))
        tl.debug_barrier()
        for first in range(0, n, variant.height):
            at, mask = _band(job, first, variant)
            m = _product(tl.load(points + at, mask, 0.0), normal, tl.load(job.momentum + at, mask, 0.0))
            tl.debug_barrier()
            tl.store(job.momentum + at, m, mask)


@triton.jit
def _inverse_factor(gram: Block, identity: Block, p: Block) -> Block:
    """Return R⁻¹ for the Gram matrix R'R, by the column operations that make the Gram matrix lower triangular."""
    rows, columns = tl.arange(0, gram.shape[0])[:, None], tl.arange(0, gram.shape[0])[None, :]
    inverse = identity
    for k in range(p - 1):
        row = tl.sum(tl.where(rows == k, gram, 0.0), 0, keep_dims=True)
        pivot = tl.sum(tl.where(columns == k, row, 0.0), 1, keep_dims=True)
        multiples = tl.where(columns > k, row / pivot, 0.0)
        gram -= tl.sum(tl.where(columns == k, gram, 0.0), 1, keep_dims=True) * multiples
        inverse -= tl.sum(tl.where(columns == k, inverse, 0.0), 1, keep_dims=True) * multiples
    return inverse / sqrt(tl.sum(gram * identity, 0, keep_dims=True))


@triton.jit
def _heading(
    job: ProgramJob, at: Block, mask: Block, correction: Block, step: Coefficients, variant: tl.constexpr
) -> tuple[Block, ...]:
    """Return a band of the point, the Riemannian gradient, the new momentum and the direction."""
    x = memory.load_points(job, at, mask, variant)
    g = _product(x, correction, _euclidean_gradient(job, x, at, mask, step))
    m, direction = memory.blend(g, tl.load(job.momentum + at, mask & (job.slots > 0), 0.0), step)
    return x, g, m, direction


@triton.jit
def _euclidean_gradient(job: ProgramJob, x: Block, at: Block, mask: Block, step: Coefficients) -> Block:
    return memory.of_objective(tl.load(job.gradient + at, mask, 0.0).to(x.dtype), x, step)


@triton.jit
def _band(job: ProgramJob, first: Block, variant: tl.constexpr) -> tuple[Block, Block]:
    """Return the offsets and the mask of the rows from `first` on."""
    n, p = job.space.width // job.space.columns, job.space.columns
    rows, columns = first + tl.arange(0, variant.height)[:, None], tl.arange(0, variant.lanes)[None, :]
    return columns * n + rows if variant.transposed else rows * p + columns, (rows < n) & (columns < p)


@triton.jit
def _working_points(job: ProgramJob, variant: tl.constexpr) -> Block:
    return job.x if variant.stored == variant.real else job.master


@triton.jit
def _product(a: Block, b: Block, base: Block) -> Block:
    """Return base + AB. Triton's default is TF32, which would take points off the manifold."""
    return tl.dot(a, b, base, input_precision="ieee", out_dtype=a.dtype)
