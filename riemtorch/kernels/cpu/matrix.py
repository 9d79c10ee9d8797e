"""The kernel for manifolds whose points are matrices. A module of `geometry/` takes one point at a time."""

import functools
from typing import Any

import numpy as np

from riemtorch.kernels.cpu.compiler import compile_kernel
from riemtorch.kernels.cpu.job import read_job, report_skip
from riemtorch.kernels.cpu.matrices import combine, transpose
from riemtorch.kernels.cpu.primitives import pointer, shift
from riemtorch.kernels.cpu.rows import next_chunk
from riemtorch.kernels.cpu.rule import denominator, second_moment
from riemtorch.kernels.rule import LONGEST_GRADIENT

_SQUARE_SCRATCH = 5


@functools.cache
def kernel(geometry: Any, double: bool) -> Any:
    """Return a C function of a job's address. Any number of threads may run it at once to share the job."""
    real = np.float64 if double else np.float32
    eps = float(np.finfo(real).eps)
    to_gradient, move = geometry.to_gradient, geometry.move

    def run(address: int) -> None:
        job = read_job(address, real)
        start, stop = next_chunk(address, job)
        if start == stop:
            return
        size, p, has_momentum = job.space.width, job.space.columns, job.momentum != 0
        n, copies = size // p, 2 * size * job.transposed
        memory = np.empty(copies + size + _SQUARE_SCRATCH * p**2, real)
        turned = pointer(memory.ctypes.data, real)
        work = shift(turned, copies)
        scratch, average, peak = shift(work, size), pointer(job.square, real), pointer(job.peak, real)
        while start < stop:
            for i in range(start, stop):
                x = stored_x = shift(pointer(job.x, real), i * size)
                momentum = stored_momentum = shift(pointer(job.momentum, real), i * size)
                gradient = shift(pointer(job.gradient, real), i * size)
                if job.transposed:
                    transpose(work, gradient, p, n)
                    x, momentum, gradient = turned, shift(turned, size), work
                    transpose(x, stored_x, p, n)
                    if has_momentum:
                        transpose(momentum, stored_momentum, p, n)
                combine(work, job.step.sign, gradient, job.step.decay, x, size)
                square, rate = to_gradient(x, work, scratch, job.space), -job.step.lr
                if not square < LONGEST_GRADIENT**2:
                    report_skip(address)
                    continue
                if job.square:
                    average[i] = second_moment(square, average[i], job.step)
                    if job.peak:
                        peak[i] = max(average[i], peak[i])
                    rate /= denominator(peak[i] if job.peak else average[i], job.step)
                if has_momentum:
                    combine(momentum, job.step.keep, momentum, job.step.intake, work, size)
                source = momentum if has_momentum else work
                combine(
                    work, rate * job.step.from_momentum, source, rate * job.step.from_gradient, work, size
                )
                move(x, work, momentum, has_momentum, scratch, job.space, eps)
                if job.transposed:
                    transpose(stored_x, x, n, p)
                    if has_momentum:
                        transpose(stored_momentum, momentum, n, p)
            start, stop = next_chunk(address, job)
        memory[0] = 0  # keeps the array alive while pointers into it are used

    name = f"{geometry.__name__.rpartition('.')[2]}_{real.__name__}"
    return compile_kernel(run, name, move)
