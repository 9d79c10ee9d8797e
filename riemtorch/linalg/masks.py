"""Cheap tests that let a function skip the code for a rare case, when no entry of the batch needs it."""

import math

import torch
from torch import Tensor

from riemtorch.linalg.readable import can_branch_on


def may_hold(mask: Tensor) -> bool:
    """Return whether any entry is set, or True without looking if that would synchronize or break a trace."""
    return not can_branch_on(mask) or bool(mask.any())


def may_be_below(values: Tensor, bound: float) -> bool:
    """Return `may_hold(values <= bound)`, with one operation fewer. NaN also gives True."""
    return not (can_branch_on(values) and values.min().item() > bound)


def nan_where(invalid: Tensor, value: Tensor) -> Tensor:
    """Return `value` with NaN where `invalid`, in its derivatives too. A masked fill would give a gradient of 0."""
    if not may_hold(invalid):
        return value
    return value * torch.ones_like(invalid, dtype=value.real.dtype).masked_fill(invalid, math.nan)
