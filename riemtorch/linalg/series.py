"""Even functions of t, each of which takes t² as its argument. `f_ratio` is f(t)/t.

Geometry needs them at t = |u|, and the norm has no derivative at u = 0. In t² they are analytic,
so a short series near zero gives right values and right derivatives there.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from riemtorch.linalg.transforms import may_be_differentiated

EvenFunction = Callable[[Tensor], Tensor]


def _of_square(function: EvenFunction, *coefficients: float) -> EvenFunction:
    """Return `function` as a function of t². Near 0 it uses the series in t² with these coefficients."""

    def evaluate(square: Tensor) -> Tensor:
        # Below this the first omitted term is under the rounding error.
        near_zero = square < torch.finfo(square.dtype).eps ** (1 / len(coefficients))
        small = square.masked_fill(~near_zero, 0)
        series = coefficients[-1] * small
        for coefficient in coefficients[-2:0:-1]:
            series = (series + coefficient) * small
        exact = function(square.masked_fill(near_zero, 1).sqrt())
        return torch.where(near_zero, series + coefficients[0], exact)

    return evaluate


cos = _of_square(torch.cos, 1, -1 / 2, 1 / 24, -1 / 720)
cosh = _of_square(torch.cosh, 1, 1 / 2, 1 / 24, 1 / 720)
sech = _of_square(lambda t: 2 * torch.exp(-t) / (1 + torch.exp(-2 * t)), 1, -1 / 2, 5 / 24, -61 / 720)
sin_ratio = _of_square(lambda t: torch.sin(t) / t, 1, -1 / 6, 1 / 120, -1 / 5040)
sinh_ratio = _of_square(lambda t: torch.sinh(t) / t, 1, 1 / 6, 1 / 120, 1 / 5040)
tan_ratio = _of_square(lambda t: torch.tan(t) / t, 1, 1 / 3, 2 / 15, 17 / 315)
tanh_ratio = _of_square(lambda t: torch.tanh(t) / t, 1, -1 / 3, 2 / 15, -17 / 315)
atan_ratio = _of_square(lambda t: torch.atan(t) / t, 1, -1 / 3, 1 / 5, -1 / 7)
asin_ratio = _of_square(lambda t: torch.asin(t) / t, 1, 1 / 6, 3 / 40, 5 / 112)
asinh_ratio = _of_square(lambda t: torch.asinh(t) / t, 1, -1 / 6, 3 / 40, -5 / 112)


def sinh_ratio_and_cosh(square: Tensor) -> tuple[Tensor, Tensor]:
    """Return sinh(t)/t and cosh(t). Only derivatives need the series, so it is skipped when none is taken."""
    if may_be_differentiated(square):
        return sinh_ratio(square), cosh(square)
    t = square.clamp_min(torch.finfo(square.dtype).tiny).sqrt()
    return t.sinh() / t, t.cosh()
