"""(W ⊗ x) ⊕ b on the ball of curvature -c, from |x|² and the image Wx: as a formula, and from a CPU's kernels."""

from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg import series
from riemtorch.linalg.masks import may_be_below
from riemtorch.manifolds.internals.tunable import Number
from riemtorch.manifolds.stereographic.curvature import Curvature, boundary_margin
from riemtorch.nn.fused import by_formula, kernels, laid_out, needs_formula, suit_kernels
from riemtorch.nn.squares import squared_norm


def from_image(square: Tensor, image: Tensor, bias: Tensor | None, c: Number) -> Tensor:
    """x and the bias must be inside the ball."""
    shift = image.new_zeros(image.shape[-1]) if bias is None else bias
    if suit_kernels(square, image, shift, c) and shift.shape == image.shape[-1:]:
        number, inputs = c.item() if isinstance(c, Tensor) else c, laid_out(square, image, shift)
        if found := kernels("mobius").forward(number, boundary_margin(image.dtype), *inputs):
            return _FromImage.apply(*inputs, c, number, found)
    return _formula(square, image, bias, c)


def _formula(square: Tensor, image: Tensor, bias: Tensor | None, c: Number) -> Tensor:
    """log₀ and exp₀ only scale a point, so both are applied after the product, as one factor."""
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


class _FromImage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        square, image, bias, c, ctx.c, (y, notes) = arguments
        ctx.save_for_backward(square, image, bias, notes, c if isinstance(c, Tensor) else None)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, notes, c = ctx.saved_tensors
        if needs_formula(gradient):
            arguments = *inputs, ctx.c if c is None else c
            return *by_formula(_formula, arguments, ctx.needs_input_grad[:4], gradient), None, None
        *found, of_c = kernels("mobius").backward(ctx.c, *laid_out(gradient, *inputs, notes))
        return *found, None if c is None else of_c.to(c.dtype).reshape(c.shape), None, None
