"""Products along one axis of a stack of arrays. `axis` does not count the leading axis of the stack."""

from collections.abc import Sequence

from torch import Tensor


def per_array(values: Tensor, ndim: int) -> Tensor:
    """Reshape one number for each array, so that it broadcasts against a stack with `ndim` axes."""
    return values.view(-1, *[1] * (ndim - 1))


def fibres(array: Tensor, axis: int) -> Tensor:
    """Return the vectors along an axis of each array as the rows of a matrix."""
    if array.ndim == 3:
        return array if axis else array.mT
    return array.movedim(axis + 1, -1).reshape(len(array), -1, array.shape[axis + 1])


def from_fibres(rows: Tensor, like: Tensor, axis: int) -> Tensor:
    """Undo `fibres`, for a stack with the shape of `like`."""
    return rows.reshape(like.movedim(axis + 1, -1).shape).movedim(-1, axis + 1)


def gram(array: Tensor, axis: int) -> Tensor:
    """Return the Gram matrix along an axis: the array contracted with itself over every other axis."""
    rows = fibres(array, axis)
    return rows.mT @ rows


def add_gram_(total: Tensor, array: Tensor, axis: int, keep: float, intake: float) -> Tensor:
    """total ← keep·total + intake·gram(array, axis), in place."""
    rows = fibres(array, axis)
    return total.baddbmm_(rows.mT, rows, beta=keep, alpha=intake)


def multiply(factor: Tensor, array: Tensor, axis: int) -> Tensor:
    """Multiply each vector along the axis by a matrix, or by a diagonal one given as a vector."""
    if factor.ndim == 2:
        return array * factor.reshape(len(array), *[1] * axis, -1, *[1] * (array.ndim - axis - 2))
    if array.ndim == 3:
        return array.bmm(factor.mT) if axis else factor.bmm(array)
    if axis == 0:  # as a product from the left, the result is contiguous
        return (factor @ array.reshape(*array.shape[:2], -1)).view(array.shape)
    return from_fibres(fibres(array, axis) @ factor.mT, array, axis)


def expands_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Return whether the first shape broadcasts to the second."""
    extra = len(target) - len(shape)
    return extra >= 0 and not [i for i, size in enumerate(shape) if size not in (1, target[extra + i])]
