"""Rounding to half precision that keeps each vector's norm."""

import math

import torch
from torch import Tensor

from riemtorch.linalg.vectors import dot

_HALVINGS, _CORRECTIONS = 5, 3


def round_keeping_norm(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round each entry up or down, so that the norm along the last axis hardly changes.

    Most entries are rounded to nearest. Those closest to a tie are rounded the other way, until that cancels the
    error in the norm.
    """
    rounded, x = x.to(dtype), x.detach()
    near = rounded.detach().to(x.dtype)
    error = x - near
    gap = rounded.detach().nextafter(torch.full_like(rounded, math.inf).copysign(error.to(dtype))) - near
    unit = x.abs().amax(-1, keepdim=True)  # so that no square overflows
    # `missing` is what the squared norm has lost, and `gains` what rounding an entry the other way would add.
    missing = dot(error / unit, (x + near) / unit)
    gains, closeness = gap / unit * (gap.add(near, alpha=2) / unit) * error.sign().abs(), error / gap

    # Find by bisection how close to a tie an entry must be, for those entries to add enough. Sorting is much slower.
    helpful, least = (gains * missing.sign()).clamp_min(0), torch.zeros_like(missing)
    for width in (2.0**-k for k in range(2, 2 + _HALVINGS)):
        least = least + width * (dot(helpful, (closeness - (least + width)).ceil()) >= missing.abs())
    taken, left = helpful * (closeness - least).ceil(), gains
    for turn in range(1 + _CORRECTIONS):
        if turn:  # cancel the remainder with small entries, or it could accumulate over many steps
            taken = (left * missing.sign()).clamp_min(0)
            taken = taken * (2 * missing.abs() - taken).sign().clamp_min(0)
        taken = taken * (missing.abs() - taken.cumsum(-1).sub(taken, alpha=0.5)).sign().clamp_min(0)
        taken = taken * missing.sign()
        left, missing = left - taken, missing - taken.sum(-1, keepdim=True)
    return rounded + torch.where((gains - left).abs() > 0, gap, -0.0).to(dtype)
