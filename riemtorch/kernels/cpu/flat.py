"""The kernel for flat space, where every entry is a point."""

import functools
from typing import Any

import numpy as np

from riemtorch.kernels.cpu.compiler import compile_kernel
from riemtorch.kernels.cpu.job import Job, read_job, report_skip
from riemtorch.kernels.cpu.primitives import Pointer, piece, pointer, shift
from riemtorch.kernels.cpu.rows import locate, next_chunk, next_duplicate
from riemtorch.kernels.cpu.rule import all_moderate, blend, denominator, second_moment
from riemtorch.kernels.rule import LONGEST_GRADIENT


@functools.cache
def kernel(slot_count: int, double: bool) -> Any:
    """Return a C function of a job's address. Any number of threads may run it at once to share the job."""
    real = np.float64 if double else np.float32

    def run(address: int) -> None:
        job = read_job(address, real)
        width = job.space.width
        scratch = np.empty(width if job.indices else 1, real)
        summed = pointer(scratch.ctypes.data, real)
        start, stop = next_chunk(address, job)
        while start < stop:
            for i in range(start, stop):
                row, entry = locate(i, job)
                gradient, first = _row_gradient(pointer(job.gradient, real), entry, summed, job), row * width
                count = min(width, job.size - first)
                if job.guarded and not all_moderate(gradient, count):
                    report_skip(address)
                    for j in range(count):
                        if abs(gradient[j]) < LONGEST_GRADIENT:
                            _update(first + j, gradient[j], slot_count, real, job)
                else:
                    for j in range(count):
                        _update(first + j, gradient[j], slot_count, real, job)
            start, stop = next_chunk(address, job)
        scratch[0] = 0  # keeps the array alive while pointers into it are used

    return compile_kernel(run, f"flat_{slot_count}_{real.__name__}")


@piece
def _update(at: int, gradient: float, slot_count: int, real: type, job: Job) -> None:
    points, momenta = pointer(job.x, real), pointer(job.momentum, real)
    average, peak = pointer(job.square, real), pointer(job.peak, real)
    g = job.step.sign * gradient
    if job.step.decay != 0:  # or an infinite entry, such as a mask's, would turn NaN
        g += job.step.decay * points[at]
    direction = g
    if slot_count > 0:
        momenta[at], direction = blend(g, momenta[at], job.step)
    if slot_count > 1:
        square = average[at] = second_moment(g * g, average[at], job.step)
        if slot_count > 2:
            square = peak[at] = max(square, peak[at])
        direction /= denominator(square, job.step)
    points[at] = job.step.shrink * points[at] - job.step.lr * direction


@piece
def _row_gradient(values: Pointer, entry: int, summed: Pointer, job: Job) -> Pointer:
    """Return the entry itself if it is its row's only one, or else the sum of the row's entries in `summed`."""
    result = shift(values, entry * job.space.width)
    entry = next_duplicate(entry, job)
    while entry >= 0:
        for j in range(job.space.width):
            summed[j] = result[j] + values[entry * job.space.width + j]
        result, entry = summed, next_duplicate(entry, job)
    return result
