"""Divided differences f[x₀, …, xₖ] of a scalar function, accurate however close the nodes are."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Elementwise = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class ScalarFunction:
    """An elementwise function f, with optional closed forms for its divided differences and derivatives."""

    value: Elementwise
    slope: Callable[[Tensor, Tensor], Tensor] | None = None
    """f[a, b] for a ≤ b, where a closed form avoids the cancellation."""
    taylor: Callable[[int, Tensor], Tensor] | None = None
    """f⁽ᵏ⁾(x)/k! for k ≥ 1, where a closed form saves differentiating f."""


def _exp_slope(a: Tensor, b: Tensor) -> Tensor:
    return b.exp() * torch.where(a == b, 1, torch.expm1(a - b) / (a - b))


def _log_slope(a: Tensor, b: Tensor) -> Tensor:
    gap = b - a
    excess = gap / a
    return torch.where(
        a == b, a.reciprocal(), torch.where(excess < 4, excess.log1p(), b.log() - a.log()) / gap
    )


def _sqrt_slope(a: Tensor, b: Tensor) -> Tensor:
    return 1 / (a.sqrt() + b.sqrt())


def _power_taylor(power: float, order: int, x: Tensor) -> Tensor:
    return math.prod([(power - k) / (k + 1) for k in range(order)]) * x ** (power - order)


EXP = ScalarFunction(torch.exp, _exp_slope, lambda order, x: x.exp() / math.factorial(order))
LOG = ScalarFunction(torch.log, _log_slope, lambda order, x: (-x) ** -order / -order)
SQRT = ScalarFunction(torch.sqrt, _sqrt_slope, functools.partial(_power_taylor, 0.5))
RSQRT = ScalarFunction(
    torch.rsqrt,
    lambda a, b: -_sqrt_slope(a, b) * a.rsqrt() * b.rsqrt(),
    functools.partial(_power_taylor, -0.5),
)


def divided_differences(function: ScalarFunction, *axes: Tensor) -> Tensor:
    """Return f[x₀, …, xₖ] for every choice of one entry from each (…, n) argument.

    The result has shape (…, nᵏ⁺¹), in row-major order.
    """
    nodes = [axes[0]]
    for axis in axes[1:]:
        *grid, last = (
            a.flatten(-2) for a in torch.broadcast_tensors(*(x[..., None] for x in nodes), axis[..., None, :])
        )
        nodes = []
        for node in grid:  # an insertion sort, which keeps the widest gap for the last division
            nodes.append(torch.minimum(node, last))
            last = torch.maximum(node, last)
        nodes.append(last)
    return _difference(function, nodes)[0]


def _difference(function: ScalarFunction, nodes: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the divided difference at ascending nodes, and its rounding error in units of eps.

    No fixed threshold on the gap suits every f. So the estimate from derivatives is used wherever it agrees with
    the quotient to within the quotient's rounding error, which is safe at kinks and at any scale.
    """
    if len(nodes) == 1 or (len(nodes) == 2 and function.slope is not None):
        exact = function.value(nodes[0]) if len(nodes) == 1 else function.slope(*nodes)  # type: ignore[misc]
        return exact, exact.abs()
    (low, low_error), (high, high_error) = _difference(function, nodes[:-1]), _difference(function, nodes[1:])
    gap, eps = nodes[-1] - nodes[0], torch.finfo(low.dtype).eps
    estimate, ends = _from_derivatives(function, nodes)
    error = low_error + high_error
    # Where the derivative hardly varies, allow for cancellation inside f, as in log(1 + x) near 0.
    steady = (ends - estimate).abs() < eps**0.5 * estimate.abs()
    uncertainty = error + estimate.abs() * (nodes[0].abs() + nodes[-1].abs()) + steady * (1 + estimate.abs())
    agrees = (gap == 0) | (
        ((high - low - estimate * gap).abs() <= 2 * eps * uncertainty) & estimate.isfinite()
    )
    gap = gap.masked_fill(agrees, 1)
    return torch.where(agrees, estimate, (high - low) / gap), torch.where(agrees, estimate.abs(), error / gap)


def _from_derivatives(function: ScalarFunction, nodes: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return two estimates of f[x₀, …, xₖ], which is the mean of f⁽ᵏ⁾/k! under the nodes' B-spline.

    The first is by Gauss quadrature, and the second is the mean of the values at the two ends.
    """
    count, first, last = len(nodes), nodes[0], nodes[-1]
    gap = last - first
    positions = (torch.stack(list(nodes)) - first) / gap.masked_fill(gap == 0, 1)
    mean = positions.mean(0)
    reach = ((positions - mean).square().sum(0) * (9 / 5 / count / (count + 1))).sqrt()
    inside = first + gap * torch.stack([mean - reach, mean, mean + reach]).clamp(0, 1)
    points = torch.cat([*inside.unbind(), first, last], -1)
    left, middle, right, *ends = (
        _taylor(function, count - 1, points).unflatten(-1, (5, first.shape[-1])).unbind(-2)
    )
    return middle + 5 / 18 * (left + right - 2 * middle), (ends[0] + ends[1]) / 2


def _taylor(function: ScalarFunction, order: int, x: Tensor) -> Tensor:
    if order == 0:
        return function.value(x)
    if function.taylor is not None:
        return function.taylor(order, x)
    return torch.func.grad(lambda t: _taylor(function, order - 1, t).sum())(x) / order
