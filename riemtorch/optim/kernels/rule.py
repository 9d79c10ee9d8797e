"""The three equations of a `RowRule`."""

import math

from riemtorch.optim.kernels.job import Job
from riemtorch.simd.primitives import Numbers, piece


@piece
def blend(gradient: Numbers, momentum: Numbers, job: Job) -> tuple[Numbers, Numbers]:
    """The new momentum and the direction. Both are linear, so any one coordinate will do."""
    updated = job.keep * momentum + job.intake * gradient
    return updated, job.from_momentum * updated + job.from_gradient * gradient


@piece
def record(square: Numbers, average: Numbers, job: Job) -> Numbers:
    return job.square_keep * average + job.square_intake * square


@piece
def denominator(average: Numbers, job: Job) -> Numbers:
    return job.scale * math.sqrt(average) + job.floor
