"""Triangular solves. All of the package's go through this module, which avoids a fault in torch on CUDA."""

import torch
from torch import Tensor

# Above this many, torch's batched solve on CUDA returns wrong numbers and no error.
_MOST_RIGHT_HAND_SIDES = 524_280


def solve_triangular(factor: Tensor, b: Tensor, *, upper: bool, left: bool = True) -> Tensor:
    """Return `torch.linalg.solve_triangular`, for any number of right-hand sides."""
    axis = -1 if left else -2
    if b.shape[axis] <= _MOST_RIGHT_HAND_SIDES:
        return torch.linalg.solve_triangular(factor, b, upper=upper, left=left)
    parts = b.split(_MOST_RIGHT_HAND_SIDES, axis)
    return torch.cat([solve_triangular(factor, part, upper=upper, left=left) for part in parts], axis)


def cholesky_solve(lower: Tensor, b: Tensor) -> Tensor:
    """Return (LL*)⁻¹B. Unlike `torch.cholesky_solve`, it does not wait for the device to report success."""
    return solve_triangular(lower.mH, solve_triangular(lower, b, upper=False), upper=True)
