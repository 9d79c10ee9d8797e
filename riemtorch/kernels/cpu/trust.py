"""The kernel for a rule with a trust ratio on flat space: one pass for the norms, and one for the step."""

import functools
import math
from typing import Any

import numpy as np

from riemtorch.kernels.cpu.compiler import compile_kernel
from riemtorch.kernels.cpu.job import Job, read_job, report_skip
from riemtorch.kernels.cpu.lanes import convert, if_below, lane_count, load, store, total
from riemtorch.kernels.cpu.primitives import Pointer, piece, pointer, shift
from riemtorch.kernels.cpu.rows import next_chunk
from riemtorch.kernels.cpu.rule import all_moderate, second_moment
from riemtorch.kernels.registry import Numbers
from riemtorch.kernels.rule import LONGEST_GRADIENT


@piece
def _direction(x: Numbers, mean: Numbers, square: Numbers, job: Job) -> Numbers:
    return (
        mean / (job.step.scale * math.sqrt(square + job.step.inner_floor) + job.step.floor)
        + job.step.outward * x
    )


@piece
def _store_unless_skipped(
    to: Pointer, gradient: Pointer, i: int, count: int, new: Numbers, faulty: bool
) -> None:
    if faulty:
        g = load(shift(gradient, i), count)
        new = if_below(g * g, LONGEST_GRADIENT**2, new, load(shift(to, i), count))
    store(shift(to, i), count, new)


@functools.cache
def kernel(double: bool) -> Any:
    """Return a C function of a job's address. The job is one tensor, which one thread takes."""
    real = np.float64 if double else np.float32

    def run(address: int) -> None:
        job = read_job(address, real)
        start, stop = next_chunk(address, job)
        if start == stop:
            return
        points, gradient = pointer(job.x, real), pointer(job.gradient, real)
        means, squares, lanes = pointer(job.momentum, real), pointer(job.square, real), lane_count(points)
        faulty = job.guarded != 0 and not all_moderate(gradient, job.size)
        if faulty:
            report_skip(address)
        of_x = of_u = convert(load(points, 0), np.float64)
        for i in range(0, job.size, lanes):
            count = min(job.size - i, lanes)
            x = load(shift(points, i), count)
            g = job.step.sign * load(shift(gradient, i), count)
            g = g + job.step.decay * x if job.step.decay != 0 else g
            g = if_below(g * g, LONGEST_GRADIENT**2, g, 0.0) if faulty else g
            g = min(max(g, -job.step.clip), job.step.clip)
            mean = job.step.keep * load(shift(means, i), count) + job.step.intake * g
            square = second_moment(g * g, load(shift(squares, i), count), job.step)
            _store_unless_skipped(means, gradient, i, count, mean, faulty)
            _store_unless_skipped(squares, gradient, i, count, square, faulty)
            wide_x, wide_u = convert(x, np.float64), convert(_direction(x, mean, square, job), np.float64)
            of_x, of_u = of_x + wide_x * wide_x, of_u + wide_u * wide_u
        radius, length = (
            min(max(math.sqrt(total(of_x)), job.step.least), job.step.most),
            math.sqrt(total(of_u)),
        )
        rate = job.step.lr * (1.0 if radius == 0 or length == 0 else radius / length)
        for i in range(0, job.size, lanes):
            count = min(job.size - i, lanes)
            x, mean, square = (
                load(shift(points, i), count),
                load(shift(means, i), count),
                load(shift(squares, i), count),
            )
            _store_unless_skipped(
                points, gradient, i, count, x - rate * _direction(x, mean, square, job), faulty
            )

    return compile_kernel(run, f"trust_{real.__name__}")
