"""The classifier's logits from CPU kernels, which compute what `hyperplanes.plane_distances` defines."""

import functools
from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg.precision import full_precision
from riemtorch.manifolds.internals.tunable import Number
from riemtorch.manifolds.stereographic.curvature import boundary_margin
from riemtorch.nn.fused.common import (
    as_float,
    can_use_kernels,
    contiguous,
    curvature_gradient,
    formula_gradients,
    kernels,
    needs_formula,
    save_with_curvature,
    saved_with_curvature,
)
from riemtorch.nn.hyperplanes import FARTHEST_TIME, normal_lengths, plane_distances

# Up to this time coordinate of a hyperplane's point, a float32 product loses 3 bits at most.
_FARTHEST_FLOAT32_TIME = 8


def fused_logits(on_ball: bool, c: Number, x: Tensor, points: Tensor, weight: Tensor) -> Tensor | None:
    """Return the logits, or None for what the kernels do not cover: other devices, transforms and extreme values."""
    if not can_use_kernels(x, points, weight, c):
        return None
    if points.shape[1:] != x.shape[1:] or weight.shape != (points.shape[0], x.shape[1] - (not on_ball)):
        return None
    number = as_float(c)
    for dtype, limits in _dtypes_to_try(on_ball, x.dtype):
        inputs = contiguous(x.to(dtype), points.to(dtype), weight.to(dtype))
        with torch.no_grad():
            found = kernels("logits").forward(on_ball, number, limits, x.dtype, *inputs)
        if found is not None:
            return _Logits.apply(*inputs, c, on_ball, number, found)
    return None


@functools.cache
def _dtypes_to_try(on_ball: bool, dtype: torch.dtype) -> list[tuple[torch.dtype, Any]]:
    """Return dtypes for the matrix product, each with the limits within which it is accurate and finite."""
    largest = torch.finfo(dtype).max ** 0.25
    outermost = 1 - 2 * boundary_margin(dtype) if on_ball else largest

    def limits(farthest: float) -> Any:
        return kernels("logits").Limits(outermost, farthest, largest)

    def square_at(time: float) -> float:
        return (time - 1) / (time + 1) if on_ball else time**2 - 1

    if dtype is torch.float64:
        return [(dtype, limits(square_at(FARTHEST_TIME) if on_ball else outermost))]
    return [(dtype, limits(square_at(_FARTHEST_FLOAT32_TIME))), (torch.float64, limits(outermost))]


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, points, weight, c, ctx.on_ball, ctx.c, (logits, *intermediates) = arguments
        save_with_curvature(ctx, c, x, points, weight, *intermediates)
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        c, x, points, weight, *intermediates = saved_with_curvature(ctx)
        needs = ctx.needs_input_grad[:4]
        with full_precision(gradient.device):
            if needs_formula(gradient):
                formula, arguments = functools.partial(_formula, ctx.on_ball), (x, points, weight, c)
                return *formula_gradients(formula, arguments, needs, gradient), None, None, None
            tensors = contiguous(gradient, x, points, weight, *intermediates)
            *found, terms = kernels("logits").backward(ctx.on_ball, ctx.c, needs[0], *tensors)
        return *found, curvature_gradient(terms, c) if needs[3] else None, None, None, None


def _formula(on_ball: bool, x: Tensor, points: Tensor, weight: Tensor, c: Number) -> Tensor:
    lengths = normal_lengths(weight)
    return 2 * lengths.T * plane_distances(on_ball, c, x, points, weight / lengths)
