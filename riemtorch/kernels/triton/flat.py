"""The step on flat space, where every entry is a point."""

import triton
import triton.language as tl

from riemtorch.kernels import rule
from riemtorch.kernels.triton import memory
from riemtorch.kernels.triton.job import ProgramJob
from riemtorch.kernels.triton.language import Block

_LONGEST_GRADIENT = tl.constexpr(rule.LONGEST_GRADIENT)


@triton.jit
def step_points(job: ProgramJob, variant: tl.constexpr) -> Block:
    """Step this program's entries, and return whether any was skipped."""
    places, step = (
        memory.locate(job, tl.arange(0, variant.points), variant),
        memory.narrowed(job.step, variant.real),
    )
    at, live = places.point, places.live
    x = memory.load_points(job, at, live, variant)
    g = memory.of_objective(memory.load_gradient(job, places, 0, live, variant), x, step)
    m, direction = memory.blend(g, tl.load(job.momentum + at, live & (job.slots > 0), 0.0), step)
    average, peak, divisor = memory.next_moments(job, memory.load_moments(job, at, live), g * g, step)
    y = step.shrink * x - step.lr * (tl.where(job.slots > 0, direction, g) / divisor)

    moderate = tl.abs(g) < _LONGEST_GRADIENT
    if variant.stored != variant.real:
        moderate &= tl.abs(y) < memory.storable(variant).to(variant.real)
    sound = tl.where(job.guarded != 0, live & moderate, live)
    memory.store_points(job, at, y, sound, variant)
    tl.store(job.momentum + at, m, sound & (job.slots > 0))
    memory.store_moments(job, at, sound, average, peak)
    return memory.any_of((live & ~sound) | places.stray)
