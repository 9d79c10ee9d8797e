"""The logarithm and the centroid from CPU kernels, in hyperbolic space.

Each function takes the torch `formula` that it replaces, and runs that where the kernels cannot: other devices and
curvatures, transforms, higher derivatives, negative weights, and points that are NaN or at the ball's rim.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from riemtorch.manifolds import Lorentz, Stereographic
from riemtorch.manifolds.internals.tunable import Number
from riemtorch.manifolds.stereographic.curvature import boundary_margin
from riemtorch.nn.fused.common import (
    as_float,
    can_use_kernels,
    contiguous,
    formula_gradients,
    kernels,
    needs_formula,
    save_with_curvature,
    saved_with_curvature,
)
from riemtorch.nn.layer import curvature_of

Space = Lorentz | Stereographic
Formula = Callable[..., Tensor]

_FLOAT64 = torch.empty(0, dtype=torch.float64, device="cpu")  # asks for the curvature in float64
_FARTHEST = 1e100  # c|x|² on Lorentz, so that its powers fit float64


def fused_logarithm(formula: Formula, manifold: Space, x: Tensor) -> Tensor:
    """Return `formula(manifold, x)`, where the formula is the logarithm of `FromManifold`."""
    y = _fused(formula, manifold, x, None)
    return formula(manifold, x) if y is None else y


def fused_centroid(formula: Formula, manifold: Space, x: Tensor, weights: Tensor) -> Tensor:
    """Return `formula(manifold, x, weights)`: the centroid (…, 1, size) of (…, N, size) under weights (…, N, 1)."""
    y = _fused(formula, manifold, x, weights)
    return formula(manifold, x, weights) if y is None else y


def _fused(formula: Formula, manifold: Space, x: Tensor, weights: Tensor | None) -> Tensor | None:
    """Run the logarithm's kernel, or with weights the centroid's. Return None if it cannot take these inputs."""
    if not (can_use_kernels(x) if weights is None else can_use_kernels(x, weights)):
        return None
    number, on_ball = manifold.number_for(_FLOAT64), not isinstance(manifold, Lorentz)
    if isinstance(number, Tensor) and not can_use_kernels(number):
        return None
    k = curvature_of(manifold, _FLOAT64).k
    if not (c := -as_float(k)) > 0:
        return None
    # The coordinates' axis goes back to its place in memory, so that an image is not transposed.
    axis = last = x.ndim - 1
    if (steps := x.stride())[-1] > 1:
        axis -= sum(0 < step < steps[-1] for step in steps[0 if weights is None else -2 : -1])
    (x,) = contiguous(x if axis == last else x.movedim(-1, axis))
    if weights is not None:
        (weights,) = contiguous(weights.double())
    limit = 1 - 2 * boundary_margin(x.dtype) if on_ball else _FARTHEST
    if (found := kernels("points").forward(on_ball, c, limit, axis, x, weights)) is None:
        return None
    y = _Points.apply(x, weights, number, (formula, manifold, axis, *found))
    return y.movedim(axis, -1) if weights is None and axis != last else y


class _Points(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, weights, number, (ctx.formula, ctx.manifold, ctx.axis, ctx.job, y, intermediates) = arguments
        save_with_curvature(ctx, number, x, weights, intermediates)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (number, x, weights, intermediates), job, needs = (
            saved_with_curvature(ctx),
            ctx.job,
            ctx.needs_input_grad[:3],
        )

        def formula(x: Tensor, weights: Tensor | None, number: Number) -> Tensor:
            manifold = ctx.manifold._with_number(number) if isinstance(number, Tensor) else ctx.manifold
            if weights is None:
                return ctx.formula(manifold, x.movedim(ctx.axis, -1)).movedim(-1, ctx.axis)
            return ctx.formula(manifold, x.movedim(ctx.axis, -1), weights)

        if needs_formula(gradient):
            return *formula_gradients(formula, (x, weights, number), needs, gradient), None
        tensors = contiguous(gradient, x, intermediates, *(() if weights is None else (weights,)))
        d_x, d_weights, terms = kernels("points").backward(job, *tensors)
        # The manifold's number is ±c, or 1/c on Lorentz.
        d_number = (
            terms[: job.points].sum() * (job.c if job.on_ball else -job.c) / number if needs[2] else None
        )
        return d_x, d_weights, d_number, None
