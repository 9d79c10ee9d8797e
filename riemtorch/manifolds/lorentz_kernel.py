"""Fused CPU kernels for many float32 distances on the hyperboloid, and their gradients.

They compute in float64, where the short formula cosh d - 1 = (|e|² - (y₀ - x₀)²)/2k is accurate enough
for float32 as long as x₀² stays below 1e9·k.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import types
from torch import Tensor

from riemtorch.linalg.precision import holds_plain_numbers
from riemtorch.simd import threads
from riemtorch.simd.compiler import compile_cached
from riemtorch.simd.lanes import convert, lane_count, load, store
from riemtorch.simd.primitives import piece, pointer, shift, take_ticket

_CHUNK = 2048
_FARTHEST = 1e9


class _Distance(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, y: Tensor, k: float, formula: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        result, notes = x.new_empty(*x.shape[:-1], 1), x.new_empty(*x.shape[:-1], 3, dtype=torch.float64)
        too_far = _run(_forward_kernel(), k, x, y, notes, result)
        ctx.save_for_backward(x, y, None if too_far else notes)
        ctx.formula = formula
        return formula(x, y) if too_far else result.log1p_().mul_(math.sqrt(k))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        x, y, notes = ctx.saved_tensors
        if notes is None or torch.is_grad_enabled() or not holds_plain_numbers(gradient):
            return *torch.func.vjp(ctx.formula, x, y)[1](gradient), None, None
        of_x, of_y = torch.empty_like(x), torch.empty_like(y)
        _run(
            _backward_kernel(),
            0.0,
            x,
            y,
            notes,
            gradient.resolve_neg().clone(memory_format=torch.contiguous_format),
            of_x,
            of_y,
        )
        return of_x, of_y, None, None


def distances(x: Tensor, y: Tensor, k: float, formula: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """With the last axis kept. `formula` is the same in torch, for far points and higher derivatives."""
    x, y = (points.resolve_neg().contiguous() for points in torch.broadcast_tensors(x, y))
    return _Distance.apply(x, y, k, formula)


def _run(kernel: Any, k: float, x: Tensor, *others: Tensor) -> bool:
    """The job is a ticket, a flag that is returned, k, the pairs, their width and the tensors' addresses."""
    pairs = x.numel() // x.shape[-1]
    job = np.array([0, 0, 0, pairs, x.shape[-1], *map(Tensor.data_ptr, (x, *others))], np.int64)
    job.view(np.float64)[2] = k
    threads.run(kernel, job.ctypes.data, -(-pairs // _CHUNK))
    return bool(job[1])


@piece
def _next_pairs(job: Any) -> tuple[int, int]:
    start = min(take_ticket(job) * _CHUNK, job[3])
    return start, min(start + _CHUNK, job[3])


@functools.cache
def _forward_kernel() -> Any:
    """Writes exp(d/√k) - 1, and the three numbers that the gradient needs."""

    def run(address: int) -> None:
        job = pointer(address, np.int64)
        k, width = pointer(address, np.float64)[2], job[4]
        xs, ys = pointer(job[5], np.float32), pointer(job[6], np.float32)
        notes, result = pointer(job[7], np.float64), pointer(job[8], np.float32)
        start, stop = _next_pairs(job)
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
                    job[1] = 1
                x0, y0 = math.sqrt(k + xx), math.sqrt(k + yy)
                shared = 1 / ((x0 + y0) * x0 * y0)
                lapse = rise * shared * x0 * y0
                gap = max((ee - lapse * lapse) * (0.5 / k), 0.0)
                sinh = math.sqrt(gap * (gap + 2))
                result[i] = gap + sinh
                notes[3 * i] = 1 / (math.sqrt(k) * sinh) if sinh > 0 else 0.0
                notes[3 * i + 1], notes[3 * i + 2] = rise * shared * y0, rise * shared * x0
            start, stop = _next_pairs(job)

    return compile_cached(run, "lorentz_distance", types.void(types.int64))


@functools.cache
def _backward_kernel() -> Any:
    def run(address: int) -> None:
        job = pointer(address, np.int64)
        width, notes, gradient = job[4], pointer(job[7], np.float64), pointer(job[8], np.float32)
        xs, ys = pointer(job[5], np.float32), pointer(job[6], np.float32)
        of_x, of_y = pointer(job[9], np.float32), pointer(job[10], np.float32)
        start, stop = _next_pairs(job)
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
            start, stop = _next_pairs(job)

    return compile_cached(run, "lorentz_distance_gradient", types.void(types.int64))
