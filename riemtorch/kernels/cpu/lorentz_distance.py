"""Fused CPU kernels for many float32 distances on the hyperboloid, and their gradients.

They compute in float64, where the short formula cosh d - 1 = (|e|² - (y₀ - x₀)²)/2k is accurate enough
for float32 as long as x₀² stays below 1e9·k.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from riemtorch.kernels.cpu.chunks import decline, next_range, run_in_chunks
from riemtorch.kernels.cpu.compiler import compile_kernel
from riemtorch.kernels.cpu.lanes import convert, lane_count, load, store
from riemtorch.kernels.cpu.primitives import pointer, shift
from riemtorch.kernels.cpu.records import pack, reader

_CHUNK = 2048
_FARTHEST = 1e9


class PairsJob(NamedTuple):
    ticket: int
    declined: int
    k: float
    pairs: int
    width: int
    # Addresses.
    x: int
    y: int
    notes: int
    distances: int
    """Or in the backward pass their gradients."""
    of_x: int = 0
    of_y: int = 0


_read_job = reader(PairsJob)


def forward(x: Tensor, y: Tensor, k: float) -> tuple[Tensor, Tensor] | None:
    result, notes = x.new_empty(*x.shape[:-1], 1), x.new_empty(*x.shape[:-1], 3, dtype=torch.float64)
    too_far = _run(_forward_kernel(), k, x=x, y=y, notes=notes, distances=result)
    return None if too_far else (result.log1p_().mul_(math.sqrt(k)), notes)


def backward(x: Tensor, y: Tensor, k: float, notes: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    of_x, of_y = torch.empty_like(x), torch.empty_like(y)
    _run(_backward_kernel(), k, x=x, y=y, notes=notes, distances=gradient, of_x=of_x, of_y=of_y)
    return of_x, of_y


def _run(kernel: Any, k: float, **tensors: Tensor) -> bool:
    addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
    pairs, width = tensors["distances"].numel(), tensors["x"].shape[-1]
    job = pack(PairsJob(ticket=0, declined=0, k=k, pairs=pairs, width=width, **addresses))
    return run_in_chunks(kernel, job, pairs, _CHUNK)


@functools.cache
def _forward_kernel() -> Any:
    """Return the kernel that writes exp(d/√k) - 1, and the three numbers that the gradient needs."""

    def run(address: int) -> None:
        job = _read_job(address, np.float64)
        k, width = job.k, job.width
        xs, ys = pointer(job.x, np.float32), pointer(job.y, np.float32)
        notes, result = pointer(job.notes, np.float64), pointer(job.distances, np.float32)
        start, stop = next_range(address, job.pairs, _CHUNK)
        while start < stop:
            for i in range(start, stop):
                xx = yy = ee = rise = 0.0
                for j in range(i * width + 1, (i + 1) * width):
                    a, b = np.float64(xs[j]), np.float64(ys[j])
                    xx, yy, ee, rise = (
                        xx + a * a,
                        yy + b * b,
                        ee + (b - a) * (b - a),
                        rise + (b - a) * (b + a),
                    )
                if not xx + yy < _FARTHEST * k:
                    decline(address)
                x0, y0 = math.sqrt(k + xx), math.sqrt(k + yy)
                shared = 1 / ((x0 + y0) * x0 * y0)
                lapse = rise * shared * x0 * y0
                gap = max((ee - lapse * lapse) * (0.5 / k), 0.0)
                sinh = math.sqrt(gap * (gap + 2))
                result[i] = gap + sinh
                notes[3 * i] = 1 / (math.sqrt(k) * sinh) if sinh > 0 else 0.0
                notes[3 * i + 1], notes[3 * i + 2] = rise * shared * y0, rise * shared * x0
            start, stop = next_range(address, job.pairs, _CHUNK)

    return compile_kernel(run, "lorentz_distance")


@functools.cache
def _backward_kernel() -> Any:
    def run(address: int) -> None:
        job = _read_job(address, np.float64)
        width, notes, gradient = job.width, pointer(job.notes, np.float64), pointer(job.distances, np.float32)
        xs, ys = pointer(job.x, np.float32), pointer(job.y, np.float32)
        of_x, of_y = pointer(job.of_x, np.float32), pointer(job.of_y, np.float32)
        start, stop = next_range(address, job.pairs, _CHUNK)
        while start < stop:
            for i in range(start, stop):
                weight, end = gradient[i] * notes[3 * i], (i + 1) * width
                of_x[i * width] = of_y[i * width] = 0
                for j in range(i * width + 1, end, lane_count(xs)):
                    a = convert(load(shift(xs, j), end - j), np.float64)
                    b = convert(load(shift(ys, j), end - j), np.float64)
                    store(
                        shift(of_x, j),
                        end - j,
                        convert(weight * (notes[3 * i + 1] * a - (b - a)), np.float32),
                    )
                    store(
                        shift(of_y, j),
                        end - j,
                        convert(weight * ((b - a) - notes[3 * i + 2] * b), np.float32),
                    )
            start, stop = next_range(address, job.pairs, _CHUNK)

    return compile_kernel(run, "lorentz_distance_gradient")
