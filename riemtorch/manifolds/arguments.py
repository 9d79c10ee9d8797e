"""Checks of the arguments that manifolds take."""

import math
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

Size = int | Sequence[int]


def as_shape(size: tuple[Size, ...]) -> torch.Size:
    """Accept both `random(2, 3)` and `random((2, 3))`."""
    shape = torch.Size(size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size)  # type: ignore[arg-type]
    if any(length < 0 for length in shape):
        raise ValueError(f"sizes cannot be negative; got {tuple(shape)}")
    return shape


def as_curvature(name: str, value: float | Tensor, learnable: bool) -> float:
    """A Python float, which no cast of the module can round."""
    if learnable:
        raise ValueError(f"learnable=True is not supported: give {name} a fixed value")
    if isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad:
        value = value.item()
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be one fixed, positive, finite number; got {value!r}")
    return float(value)


def as_retraction(value: str, *choices: str) -> str:
    if value not in choices:
        raise ValueError(f"retraction must be one of {choices}; got {value!r}")
    return value
