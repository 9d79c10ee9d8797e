"""Work out how `constrain` reshapes a layer's weight into points, and check its `axis` and `blocks`."""

import math
from typing import Any, NamedTuple

import torch

from riemtorch.manifolds.base import Manifold
from riemtorch.manifolds.internals.arguments import is_whole_number


class WeightLayout(NamedTuple):
    """The arguments of `Reshaped` that follow its base manifold."""

    outer: tuple[int, ...]
    inner_shape: tuple[int, ...]
    transposed: bool = False
    axis: int = 0
    blocks: int = 1


def weight_layout(manifold: Manifold, shape: torch.Size, axis: int, blocks: int) -> WeightLayout | None:
    """Read a weight as outputs × rest: rows that are vectors, or matrices of `blocks` equal groups of rows.

    A matrix is transposed if the manifold only holds it that way. None means that the weight fits as it is.
    """
    axis = _checked_axis(shape, axis, blocks)
    if manifold._is_flat or not manifold.ndim or len(shape) < manifold.ndim:
        return None
    if manifold.ndim > 2:
        if axis or blocks > 1:
            raise ValueError(
                f"axis and blocks need a manifold of vectors or matrices; {manifold!r} is neither"
            )
        return None
    rows, rest = shape[axis] // blocks, (*shape[:axis], *shape[axis + 1 :])
    if not rest:
        return None if blocks == 1 else WeightLayout(shape, (rows,), blocks=blocks)
    if manifold.ndim == 1:  # its rows are apart already, so blocks change nothing
        if axis:
            return WeightLayout(shape, (math.prod(rest),), axis=axis)
        return None if len(shape) == 2 else WeightLayout(rest, (math.prod(rest),))
    outer = tuple(shape)
    if rows == 1 < blocks and len(rest) > 1:  # the axis counts a stack of weights
        rows, rest, outer = rest[0], rest[1:], outer if axis else rest
    matrix = rows, math.prod(rest)
    transposed = manifold._shape_problem(torch.Size(matrix)) is not None
    if len(shape) == 2 and blocks == 1 and not (transposed or axis):
        return None
    return WeightLayout(outer, matrix, transposed, axis, blocks)


def layout_integer(name: str, value: Any) -> int:
    """Check `axis` or `blocks`, and return it as a Python integer, which a saved constraint can hold."""
    if not is_whole_number(value):
        raise ValueError(f"{name} must be {'an' if name == 'axis' else 'a positive'} integer; got {value!r}")
    return int(value)


def _checked_axis(shape: torch.Size, axis: int, blocks: int) -> int:
    """Return the axis, counted from the front."""
    count = max(len(shape), 1)
    if not -count <= axis < count:
        raise ValueError(
            f"axis must be an integer from {-count} to {count - 1} for shape {tuple(shape)}; got {axis!r}"
        )
    if blocks < 1:
        raise ValueError(f"blocks must be a positive integer; got {blocks!r}")
    if (length := shape[axis] if shape else 1) % blocks:
        raise ValueError(
            f"blocks={blocks} does not divide the {length} outputs along axis {axis} of shape {tuple(shape)}"
        )
    return axis % count
