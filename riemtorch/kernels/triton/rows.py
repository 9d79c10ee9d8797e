"""The step on a manifold with `RowFormulas`: each row is read once, kept in registers, and written once.

The geometry is arithmetic on a row's inner products, in float64. Every thread that holds a piece of the row
repeats it, so a tile has three axes, for rows, pieces of a row and lanes, and few lanes share a row.
"""

import functools
from typing import Any

import triton
import triton.language as tl

from riemtorch.kernels import rule
from riemtorch.kernels.registry import Constants, RowFormulas
from riemtorch.kernels.triton import memory
from riemtorch.kernels.triton.job import ProgramJob
from riemtorch.kernels.triton.language import Block, constant, maximum, minimum, translated, with_globals
from riemtorch.kernels.triton.memory import PIECES, ROWS, counted_along, row_sums

_LONGEST_SQUARE, _SQUARED_GROWTH = (
    tl.constexpr(rule.LONGEST_GRADIENT**2),
    tl.constexpr(rule.LARGEST_GROWTH**2),
)
# `stepper` gives each copy of `_step_points` its own.
gradient: Any = None
pull: Any = None
move: Any = None
settle: Any = None


@functools.cache
def stepper(formulas: RowFormulas) -> Any:
    names = {
        name: translated(getattr(formulas, name) or _settled)
        for name in ("gradient", "pull", "move", "settle")
    }
    return with_globals(_step_points, names)


def _settled(yy: Block, ym: Block, space: Constants) -> tuple[Block, Block]:
    return 1.0, 0.0


def _step_points(job: ProgramJob, variant: tl.constexpr) -> Block:
    """Step this program's points, and return whether any was skipped."""
    real: tl.constexpr = variant.real
    space, step = job.space, job.step
    places = memory.locate(job, counted_along(ROWS, variant.points), variant)
    columns = (
        counted_along(PIECES, variant.height) * variant.lanes + tl.arange(0, variant.lanes)[None, None, :]
    )
    columns += 1 if variant.has_time else 0
    first, mask = places.point * space.width, places.live & (columns < space.width)

    x = memory.load_points(job, first + columns, mask, variant)
    g = memory.of_objective(memory.load_gradient(job, places, columns, mask, variant), x, step)
    m = tl.load(job.momentum + first + columns, mask & (job.slots > 0), 0.0)
    moments = memory.load_moments(job, places.point, places.live)
    g_time = tl.zeros(first.shape, tl.float64)
    if variant.has_time:
        time = memory.load_points(job, first, places.live, variant)
        g_time += memory.of_objective(memory.load_gradient(job, places, 0, places.live, variant), time, step)
    xx = row_sums(x * x).to(tl.float64)

    # Each tangent is split into a multiple of x and a part across x, so that the products do not cancel.
    per_square = tl.where(xx < constant(xx, 3.6e-29 if real == tl.float32 else 1.8e-231), 0.0, 1 / xx)
    g_along, m_along = row_sums(x * g) * per_square, row_sums(x * m) * per_square
    g, m = g - g_along.to(real) * x, m - m_along.to(real) * x
    gg, gm, mm = _wide_dot(g, g), _wide_dot(g, m), _wide_dot(m, m)

    # Tangents have three coordinates from here on: along x, of g⊥ and of m⊥.
    r_along, r_of_g, square = gradient(xx, g_along, gg, g_time, space)
    m_along, u_along = memory.blend(r_along, m_along, step)
    m_of_g, u_of_g = memory.blend(r_of_g, 0.0, step)
    m_of_m, u_of_m = memory.blend(0.0, 1.0, step)
    average, peak, divisor = memory.next_moments(job, moments, square, step)
    factor = -step.lr / divisor
    u_along, u_g, u_m = factor * u_along, factor * u_of_g, factor * u_of_m
    if step.pull != 0:
        u_along += step.pull * pull(xx, space)
    ug, um = u_g * gg + u_m * gm, u_g * gm + u_m * mm
    uu = maximum(u_g * ug + u_m * um, 0.0)
    y_x, y_u, m_m, m_x, m_u = move(xx, u_along, m_along, uu, m_of_g * ug + m_of_m * um, space)

    # The new point's squared length, or with a time coordinate the square of that, shows a step that went too far.
    offset = space.curvature * (1.0 if variant.has_time else 0.0)
    reach = offset + (1 + y_x) * (1 + y_x) * xx + y_u * y_u * uu
    largest = minimum(
        memory.storable(variant) * memory.storable(variant),
        constant(xx, 8.5e37 if real == tl.float32 else 4.4e307),
    )
    sound = places.live & (square < _LONGEST_SQUARE)
    sound &= reach < minimum(maximum(offset + xx, 1.0) * _SQUARED_GROWTH, largest)

    y = x + _combined(y_x, x, y_u * u_g, g, y_u * u_m, m)
    m = _combined(m_x, x, m_m * m_of_g + m_u * u_g, g, m_m * m_of_m + m_u * u_m, m)
    for_y, for_m = settle(row_sums(y * y).to(tl.float64), row_sums(y * m).to(tl.float64), space)
    tl.debug_barrier()  # other threads may have yet to read a number that belongs to the whole row
    if variant.has_time:
        memory.store_points(job, first, for_y.to(real), sound, variant)
        tl.store(job.momentum + first, for_m.to(real), sound & (job.slots > 0))
    else:
        y, m = tl.cast(for_y, real) * y, m - tl.cast(for_m, real) * y
    memory.store_points(job, first + columns, y, mask & sound, variant)
    tl.store(job.momentum + first + columns, m, mask & sound & (job.slots > 0))
    memory.store_moments(job, places.point, sound, average, peak)
    return memory.any_of((places.live & ~sound) | places.stray)


@triton.jit
def _wide_dot(a: Block, b: Block) -> Block:
    """Return dot products in float64, since near the ball's rim the square of a sound gradient can overflow float32."""
    return row_sums(a.to(tl.float64) * b.to(tl.float64))


@triton.jit
def _combined(of_x: Block, x: Block, of_g: Block, g: Block, of_m: Block, m: Block) -> Block:
    return of_x.to(x.dtype) * x + of_g.to(x.dtype) * g + of_m.to(x.dtype) * m
