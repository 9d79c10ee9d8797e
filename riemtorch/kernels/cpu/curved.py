"""The kernel for a manifold of rows, built from its `RowFormulas`, `rule` and `tile`.

On these manifolds a step stays in the span of the point x, the gradient g and the momentum m. So
the rows are only ever multiplied and added, and the geometry is arithmetic on inner products, done
in float64 for a whole tile at once. Each tangent is split as a multiple of x (along) plus a part
orthogonal to x (across, ⊥), which keeps those products free of cancellation.
"""

import functools
import math
from typing import Any

import numpy as np

from riemtorch.kernels.cpu import tile as passes
from riemtorch.kernels.cpu.compiler import compile_kernel
from riemtorch.kernels.cpu.job import Job, read_job, report_skip
from riemtorch.kernels.cpu.lanes import REGISTER_BYTES, any_infinite, convert, if_below, zeros
from riemtorch.kernels.cpu.primitives import formula, piece, pointer
from riemtorch.kernels.cpu.rows import next_chunk
from riemtorch.kernels.cpu.rule import blend, denominator, second_moment
from riemtorch.kernels.cpu.tile import Tile, note, noted
from riemtorch.kernels.registry import Numbers, RowFormulas
from riemtorch.kernels.rule import LARGEST_GROWTH, LONGEST_GRADIENT

_UNROLLED = 8  # rows of up to this many registers get a kernel of their own, with no loop along the row
_OVERFLOW_SCALE = 2.0**-68


@functools.cache
def kernel(formulas: RowFormulas, width: int, has_momentum: bool, double: bool) -> Any:
    """Return a C function of a job's address. Any number of threads may run it at once to share the job."""
    count = -(-(width - formulas.has_time) * (8 if double else 4) // REGISTER_BYTES)
    return _build(
        formulas, count if count <= _UNROLLED else 0, has_momentum, np.float64 if double else np.float32
    )


@functools.cache
def _build(formulas: RowFormulas, fixed_count: int, has_momentum: bool, real: type) -> Any:
    gradient, pull, move = map(formula, (formulas.gradient, formulas.pull, formulas.move))
    settle = formulas.settle and formula(formulas.settle)
    time, lanes = int(formulas.has_time), REGISTER_BYTES // np.dtype(real).itemsize
    at_origin = float(np.finfo(real).tiny) ** 0.75
    largest = float(np.finfo(real).max) / 4

    def run(address: int) -> None:
        job, exact = read_job(address, real), read_job(address, np.float64)
        n = fixed_count if fixed_count else (job.space.width - time + lanes - 1) // lanes
        scratch, places = np.empty(passes.scratch_size(lanes, n, job), real), np.zeros(6 * lanes, np.int64)
        tile = passes.make_tile(scratch, places, real, lanes, n, time, has_momentum, job)

        start, stop = next_chunk(address, job)
        passes.find_rows(tile, start, job)
        while start < stop:
            count = min(passes.height(tile), stop - start)
            start += count
            if start == stop:
                start, stop = next_chunk(address, job)
            passes.find_rows(tile, start, job)

            xx, xg, xm, g_time = passes.load_rows(tile, count, job)
            per_square = if_below(xx, at_origin, 0.0, 1 / xx)
            g_along, m_along = xg * per_square, xm * per_square
            note(tile, 0, g_along, real)
            note(tile, 1, m_along, real)
            gg, gm, mm = _across_products(tile, count, job)

            # Tangents have three coordinates from here on: along x, of g⊥ and of m⊥.
            r_along, r_of_g, square = gradient(xx, g_along, gg, g_time, exact.space)
            m_along, u_along = blend(r_along, m_along, exact.step)
            m_of_g, u_of_g = blend(r_of_g, 0.0, exact.step)
            m_of_m, u_of_m = blend(0.0, 1.0, exact.step)
            factor = _factor(tile, count, square, real, exact)
            u_along, u_g, u_m = factor * u_along, factor * u_of_g, factor * u_of_m
            if job.step.pull != 0:
                note(tile, 0, xx, real)
                for r in range(count):
                    tile.notes[r] = pull(np.float64(tile.notes[r]), exact.space)
                u_along += exact.step.pull * noted(tile, 0)

            ug, um = u_g * gg + u_m * gm, u_g * gm + u_m * mm
            uu = max(u_g * ug + u_m * um, 0.0)
            y_x, y_u, m_m, m_x, m_u = move(xx, u_along, m_along, uu, m_of_g * ug + m_of_m * um, exact.space)
            weights = (y_x, y_u * u_g, y_u * u_m, m_x, m_m * m_of_g + m_u * u_g, m_m * m_of_m + m_u * u_m)
            for index in range(6):
                note(tile, index, weights[index], real)
            # From the new point's squared length, or with a time coordinate the square of that.
            offset = exact.space.curvature * time
            reach = offset + (1 + y_x) * (1 + y_x) * xx + y_u * y_u * uu
            bound = min(max(offset + xx, 1.0) * LARGEST_GROWTH**2, largest)
            fault = if_below(square, LONGEST_GRADIENT**2, if_below(reach, bound, 0.0, 1.0), 1.0)
            note(tile, passes.FAULT, fault, real)
            yy, ym = passes.combine_rows(tile, count, job)

            if settle is not None:
                for_point, for_momentum = settle(yy, ym, exact.space)
                note(tile, 0, for_point, real)
                note(tile, 1, for_momentum, real)
            if passes.store_rows(tile, count, settle is not None and not time, job):
                report_skip(address)
                _undo_second_moments(tile, count, real, job)
        scratch[0] = places[0] = 0  # keeps the arrays alive while pointers into them are used

    name = f"{move.__module__.rpartition('.')[2]}_{fixed_count}x{lanes}_{has_momentum:d}_{real.__name__}"
    return compile_kernel(run, name, *filter(callable, formulas))


@piece
def _across_products(tile: Tile, count: int, job: Job) -> tuple[Numbers, ...]:
    """Return g⊥·g⊥, g⊥·m⊥ and m⊥·m⊥, computed again at a smaller scale where they overflow."""
    gg, gm, mm = passes.split_rows(tile, count, job)
    both = gg + mm
    if any_infinite(both):
        small_gg, small_gm, small_mm = passes.scaled_products(tile, count, _OVERFLOW_SCALE)
        gg = if_below(gg, math.inf, gg, small_gg / _OVERFLOW_SCALE**2)
        gm = if_below(both, math.inf, gm, small_gm / _OVERFLOW_SCALE**2)
        mm = if_below(mm, math.inf, mm, small_mm / _OVERFLOW_SCALE**2)
    return gg, gm, mm


@piece
def _factor(tile: Tile, count: int, square: Numbers, real: type, job: Job) -> Numbers:
    """Update the second moments, and return -lr over the rule's denominator."""
    if not job.square:
        return convert(zeros(tile.rows), np.float64) - job.step.lr
    averages, peaks = pointer(job.square, real), pointer(job.peak, real)
    average = passes.read_per_point(tile, count, averages, job)
    note(tile, passes.OLD_AVERAGE, average, real)
    average = passes.write_per_point(
        tile, count, averages, second_moment(square, average, job.step), real, job
    )
    if job.peak:
        peak = passes.read_per_point(tile, count, peaks, job)
        note(tile, passes.OLD_PEAK, peak, real)
        average = passes.write_per_point(tile, count, peaks, max(average, peak), real, job)
    return -job.step.lr / denominator(average, job.step)


@piece
def _undo_second_moments(tile: Tile, count: int, real: type, job: Job) -> None:
    for r in range(count):
        if job.square and tile.notes[passes.FAULT * tile.lanes + r]:
            pointer(job.square, real)[tile.places[r]] = tile.notes[passes.OLD_AVERAGE * tile.lanes + r]
            if job.peak:
                pointer(job.peak, real)[tile.places[r]] = tile.notes[passes.OLD_PEAK * tile.lanes + r]
