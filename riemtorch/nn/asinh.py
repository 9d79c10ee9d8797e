"""asinh from vectorised functions. On a CPU torch computes it entry by entry, several times as slowly."""

from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg.precision import widest_float
from riemtorch.linalg.readable import holds_plain_numbers

_LEAST_ENTRIES = 2**12  # for fewer, the extra calls would not pay


def asinh(x: Tensor) -> Tensor:
    """Return `torch.asinh(x)`, for entries below half the largest number of their dtype."""
    if x.is_cpu and holds_plain_numbers(x) and x.numel() >= _LEAST_ENTRIES:
        return _Asinh.apply(x)
    return torch.asinh(x.to(widest_float(x.device))).to(x.dtype)  # its gradient squares x, which may overflow


def _asinh_and_cosh(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return asinh(x) and √(1 + x²). It works in place, so autograd cannot differentiate it.

    The formula, log1p(|x| + x²/(1 + √(1 + x²))) with the sign of x, has no cancellation.
    """
    cosh = torch.hypot(x, x.new_ones(()))
    spare = cosh + 1
    return x.abs().addcmul_(x, torch.div(x, spare, out=spare)).log1p_().copysign_(x), cosh


class _Asinh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        result, cosh = _asinh_and_cosh(x)
        ctx.save_for_backward(x, cosh)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        x, cosh = ctx.saved_tensors
        # A second derivative needs the dependence on x, which the saved cosh has lost.
        return grad / (torch.hypot(x, x.new_ones(())) if torch.is_grad_enabled() else cosh)
