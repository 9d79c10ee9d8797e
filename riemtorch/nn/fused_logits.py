"""The classifier's logits from a CPU's kernels, which compute what `hyperplanes.plane_distances` defines."""

import functools
from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg.precision import full_precision
from riemtorch.manifolds.internals.tunable import Number
from riemtorch.manifolds.stereographic.curvature import boundary_margin
from riemtorch.nn.fused import by_formula, kernels, laid_out, needs_formula, suit_kernels
from riemtorch.nn.hyperplanes import FARTHEST_TIME, normal_lengths, plane_distances

_FARTHEST_NARROW_TIME = 8  # of a hyperplane's point, so that a float32 product loses 3 bits at most


def fused_logits(on_ball: bool, c: Number, x: Tensor, points: Tensor, weight: Tensor) -> Tensor | None:
    """Return None for what the kernels do not cover: other devices, transforms, and what is beyond their limits."""
    if not suit_kernels(x, points, weight, c):
        return None
    if points.shape[1:] != x.shape[1:] or weight.shape != (points.shape[0], x.shape[1] - (not on_ball)):
        return None
    number = c.item() if isinstance(c, Tensor) else c
    for dtype, limits in _attempts(on_ball, x.dtype):
        inputs = laid_out(x.to(dtype), points.to(dtype), weight.to(dtype))
        with torch.no_grad():
            found = kernels("logits").forward(on_ball, number, limits, x.dtype, *inputs)
        if found is not None:
            return _Logits.apply(*inputs, c, on_ball, number, found)
    return None


@functools.cache
def _attempts(on_ball: bool, dtype: torch.dtype) -> list[tuple[torch.dtype, Any]]:
    """The dtypes to try for the product, each with the limits within which it is accurate and cannot overflow."""
    largest = torch.finfo(dtype).max ** 0.25
    outermost = 1 - 2 * boundary_margin(dtype) if on_ball else largest

    def limits(farthest: float) -> Any:
        return kernels("logits").Limits(outermost, farthest, largest)

    def square_at(time: float) -> float:
        return (time - 1) / (time + 1) if on_ball else time**2 - 1

    if dtype is torch.float64:
        return [(dtype, limits(square_at(FARTHEST_TIME) if on_ball else outermost))]
    return [(dtype, limits(square_at(_FARTHEST_NARROW_TIME))), (torch.float64, limits(outermost))]


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, points, weight, c, ctx.on_ball, ctx.c, (logits, *notes) = arguments
        ctx.save_for_backward(x, points, weight, c if isinstance(c, Tensor) else None, *notes)
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, points, weight, c, *notes = ctx.saved_tensors
        needs = ctx.needs_input_grad[:4]
        with full_precision(gradient.device):
            if needs_formula(gradient):
                formula, arguments = (
                    functools.partial(_formula, ctx.on_ball),
                    (x, points, weight, ctx.c if c is None else c),
                )
                return *by_formula(formula, arguments, needs, gradient), None, None, None
            tensors = laid_out(gradient, x, points, weight, *notes)
            *found, terms = kernels("logits").backward(ctx.on_ball, ctx.c, needs[0], *tensors)
        return *found, terms.sum().to(c.dtype).reshape(c.shape) if needs[3] else None, None, None, None


def _formula(on_ball: bool, x: Tensor, points: Tensor, weight: Tensor, c: Number) -> Tensor:
    lengths = normal_lengths(weight)
    return 2 * lengths.T * plane_distances(on_ball, c, x, points, weight / lengths)
