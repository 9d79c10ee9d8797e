"""The Möbius affine map (W ⊗ x) ⊕ b on the ball of curvature -c, as a torch formula and from CPU kernels."""

from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg import series
from riemtorch.linalg.masks import may_be_below
from riemtorch.manifolds.internals.tunable import Number
from riemtorch.manifolds.stereographic.curvature import Curvature, boundary_margin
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
from riemtorch.nn.squares import squared_norm


def mobius_affine(square: Tensor, image: Tensor, bias: Tensor | None, c: Number) -> Tensor:
    """Return (W ⊗ x) ⊕ b, given `square` = |x|² and `image` = Wx. x and the bias must be inside the ball."""
    shift = image.new_zeros(image.shape[-1]) if bias is None else bias
    if can_use_kernels(square, image, shift, c) and shift.shape == image.shape[-1:]:
        number, inputs = as_float(c), contiguous(square, image, shift)
        if found := kernels("mobius").forward(number, boundary_margin(image.dtype), *inputs):
            return _MobiusAffine.apply(*inputs, c, number, found)
    return _formula(square, image, bias, c)


def _formula(square: Tensor, image: Tensor, bias: Tensor | None, c: Number) -> Tensor:
    """Compute the map in torch. log₀ and exp₀ only scale a point, so both become one factor after the product."""
    curvature, margin = Curvature(-c, -1), boundary_margin(image.dtype)
    # The ratios' series keep the digits of the curvature's gradient where space is nearly flat.
    stretch, image_square = curvature.arctan_ratio(square), c * squared_norm(image)
    factor = stretch * series.tanh_ratio(image_square * stretch.square())
    factor = factor.minimum((1 - margin) * image_square.clamp_min(margin).rsqrt())
    if bias is None:
        return factor * image
    # The form of Möbius addition that does not cancel, as in `mobius.fraction`.
    total, bias_room = torch.addcmul(bias, factor, image), curvature.exact_room(bias)
    share = c * squared_norm(total) / (1 - factor.square() * image_square)
    denominator = bias_room + share
    y = torch.addcmul((1 + share) / denominator * total, share / denominator, -bias)
    return curvature.confine(y) if may_be_below(bias_room / denominator, 8 * margin) else y


class _MobiusAffine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        square, image, bias, c, ctx.c, (y, intermediates) = arguments
        save_with_curvature(ctx, c, square, image, bias, intermediates)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (c, *inputs, intermediates), needs = saved_with_curvature(ctx), ctx.needs_input_grad[:4]
        if needs_formula(gradient):
            return *formula_gradients(_formula, (*inputs, c), needs, gradient), None, None
        *found, d_c = kernels("mobius").backward(ctx.c, *contiguous(gradient, *inputs, intermediates))
        return *found, curvature_gradient(d_c, c) if needs[3] else None, None, None
