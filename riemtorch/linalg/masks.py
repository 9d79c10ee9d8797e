"""Rare cases within a batch, which cost next to nothing where they can be ruled out."""

import math

import torch
from torch import Tensor

from riemtorch.linalg.precision import can_branch_on


def may_hold(mask: Tensor) -> bool:
    """Return False only if no entry is set, and finding that out waits for no device."""
    return not can_branch_on(mask) or bool(mask.any())


def may_be_below(values: Tensor, bound: float) -> bool:
    """`may_hold(values <= bound)`, with one operation fewer."""
    return not (can_branch_on(values) and values.min().item() > bound)


def nan_where(invalid: Tensor, value: Tensor) -> Tensor:
    """NaN in the value and in its derivatives, where a masked fill would give a gradient of 0."""
    if not may_hold(invalid):
        return value
    return value * torch.ones_like(invalid, dtype=value.real.dtype).masked_fill(invalid, math.nan)
