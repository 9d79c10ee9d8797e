"""Checks of the arguments that manifolds take."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch

Size = int | Sequence[int]
Device = torch.device | str | int | None


def is_whole_number(value: Any) -> bool:
    """Return whether this is an integer of Python or NumPy. True and False are not."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def as_shape(size: tuple[Size, ...]) -> torch.Size:
    """Accept both `random(2, 3)` and `random((2, 3))`."""
    shape = torch.Size(size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size)  # type: ignore[arg-type]
    if any(length < 0 for length in shape):
        raise ValueError(f"sizes cannot be negative; got {tuple(shape)}")
    return shape


def as_retraction(value: str, *choices: str) -> str:
    if value not in choices:
        raise ValueError(f"retraction must be one of {choices}; got {value!r}")
    return value
