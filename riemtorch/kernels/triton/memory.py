"""How a program finds its points, and reads and writes them.

One program owns each point. Of the entries of a sparse gradient that share a row, the first sums them all.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch.torch_version import TorchVersion

from riemtorch.kernels import equations
from riemtorch.kernels.rule import Coefficients
from riemtorch.kernels.triton.job import ProgramJob
from riemtorch.kernels.triton.language import Block, maximum, rounded, sqrt, translated

blend, second_moment, denominator = map(
    translated, (equations.blend, equations.second_moment, equations.denominator)
)

# A tile's last axis is its lanes. Threads that are left over must go to its rows, not to the pieces of a row, or
# registers run out. Before 3.7, Triton gives them to the first of the other two axes; since then, to the second.
ROWS = tl.constexpr(int(TorchVersion(triton.__version__) >= "3.7"))
PIECES = tl.constexpr(1 - ROWS)


class Places(NamedTuple):
    """Where each of a program's points and its gradient lie."""

    live: Block
    """Whether the program steps it."""
    point: Block
    """Its index among the parameter's points."""
    source: Block
    """Its index among the gradient's points."""
    entry: Block
    """Its entry of a sparse gradient."""
    stray: Block
    """Whether that entry's row is out of range. It is left out, and counts as skipped."""


@triton.jit
def locate(job: ProgramJob, offsets: Block, variant: tl.constexpr) -> Places:
    point = job.start + offsets
    live, source, entry, stray = point < job.points, point, point, tl.zeros(offsets.shape, tl.int1)
    if variant.sparse:
        entry = point // job.sparse.per_row
        within, listed = point - entry * job.sparse.per_row, entry < job.sparse.entries
        row = tl.load(job.sparse.rows + entry, listed, 0)
        repeats = row == tl.load(job.sparse.rows + entry - 1, listed & (entry > 0), -1)
        stray = listed & ((row < 0) | (row >= job.points // job.sparse.per_row))
        live = listed & ~stray & ~repeats
        point = row * job.sparse.per_row + within
        source = tl.load(job.sparse.order + entry, listed, 0) * job.sparse.per_row + within
    return Places(live, point, source, entry, stray)


@triton.jit
def load_gradient(
    job: ProgramJob, places: Places, columns: Block, mask: Block, variant: tl.constexpr
) -> Block:
    """Return some columns of each point's gradient, with its duplicates summed in their order."""
    total = tl.load(job.gradient + places.source * job.space.width + columns, mask, 0.0).to(variant.real)
    if variant.sparse:
        row = tl.load(job.sparse.rows + places.entry, places.live, 0)
        within, entry = places.point - row * job.sparse.per_row, places.entry + 1
        more = row == tl.load(job.sparse.rows + entry, places.live & (entry < job.sparse.entries), -1)
        while any_of(more):
            source = tl.load(job.sparse.order + entry, more, 0) * job.sparse.per_row + within
            total += tl.load(job.gradient + source * job.space.width + columns, mask & more, 0.0).to(
                variant.real
            )
            entry += 1
            more = row == tl.load(job.sparse.rows + entry, more & (entry < job.sparse.entries), -1)
    return total


@triton.jit
def of_objective(gradient: Block, x: Block, step: Coefficients) -> Block:
    """Apply the sign and the coupled decay. With no decay an infinite entry of x, such as a mask's, is harmless."""
    return tl.cast(step.sign, x.dtype) * gradient + tl.where(
        step.decay != 0, tl.cast(step.decay, x.dtype) * x, 0.0
    )


@triton.jit
def load_points(job: ProgramJob, at: Block, mask: Block, variant: tl.constexpr) -> Block:
    x = tl.load(job.x + at, mask, 0.0).to(variant.real)
    if variant.stored != variant.real:
        # The master stands only while it still rounds to the parameter, which the user may have set.
        master = tl.load(job.master + at, mask, 0.0)
        stored = _as_stored(job, master, variant)
        x = tl.where(tl.abs(stored - x) <= tl.abs(stored - rounded(master, variant.stored)), master, x)
    return x


@triton.jit
def store_points(job: ProgramJob, at: Block, y: Block, mask: Block, variant: tl.constexpr) -> None:
    if variant.stored != variant.real:
        tl.store(job.master + at, y, mask)
        y = _as_stored(job, y, variant)
    tl.store(job.x + at, y.to(variant.stored), mask)


@triton.jit
def _as_stored(job: ProgramJob, x: Block, variant: tl.constexpr) -> Block:
    """Round to half precision as the manifold's `cast` does, which keeps rows within a radius."""
    if len(x.shape) == 3 and x.shape[PIECES] * x.shape[2] > 1:  # noqa: SIM102  # only the first test is the compiler's
        if job.stored_radius > 0:
            per_square = (1 / (job.stored_radius * job.stored_radius)).to(tl.float32)
            x = tl.div_rn(x, sqrt(maximum(row_sums(x * x) * per_square, 1.0)))
    return rounded(x, variant.stored)


@triton.jit
def load_moments(job: ProgramJob, at: Block, live: Block) -> tuple[Block, Block]:
    """Return the second moments and their peaks. Loaded with the points, they cost no wait of their own."""
    average = tl.load(job.square + at, live & (job.slots > 1), 0.0)
    return average, tl.load(job.peak + at, live & (job.slots > 2), 0.0)


@triton.jit
def next_moments(job: ProgramJob, old: Block, square: Block, step: Coefficients) -> tuple[Block, ...]:
    """Return the new second moments, their peaks, and what the direction is divided by."""
    average = second_moment(square, old[0].to(square.dtype), step).to(old[0].dtype)
    peak = maximum(average, old[1])
    return average, peak, tl.where(job.slots > 1, denominator(peak.to(square.dtype), step), 1.0)


@triton.jit
def store_moments(job: ProgramJob, at: Block, sound: Block, average: Block, peak: Block) -> None:
    tl.store(job.square + at, average, sound & (job.slots > 1))
    tl.store(job.peak + at, peak, sound & (job.slots > 2))


@triton.jit
def narrowed(step: Coefficients, real: tl.constexpr) -> Coefficients:
    return Coefficients(*[tl.cast(number, real) for number in step])


@triton.jit
def row_sums(tile: Block) -> Block:
    return tl.sum(tl.sum(tile, PIECES, keep_dims=True), 2, keep_dims=True)


@triton.jit
def counted_along(axis: tl.constexpr, count: tl.constexpr) -> Block:
    """Return 0, 1, ... along one axis of a tile."""
    return tl.arange(0, count)[:, None, None] if axis == 0 else tl.arange(0, count)[None, :, None]


@triton.jit
def any_of(mask: Block) -> Block:
    return tl.max(mask.to(tl.int32)) != 0


@triton.jit
def storable(variant: tl.constexpr) -> Block:
    """Return the largest coordinate that a step may leave."""
    if variant.stored == tl.float16:
        return tl.full((), 0.99 * 65504, tl.float64)
    return tl.full((), 1.3e154 if variant.stored == tl.float64 else 3.35e38, tl.float64)
