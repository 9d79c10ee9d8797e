"""Small helpers for those who write manifolds and layers, under geoopt's names."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from riemtorch.manifolds import Manifold, Scaled
from riemtorch.manifolds.internals.arguments import Size, as_shape
from riemtorch.manifolds.stereographic.math import clamp_abs, drop_dims, list_range, sabs, sign  # noqa: F401
from riemtorch.manifolds.views import View

COMPLEX_DTYPES = frozenset({torch.complex32, torch.complex64, torch.complex128})


def canonical_manifold(manifold: Manifold) -> Manifold:
    """Return the manifold inside any `Scaled` wrappers, and inside the reshaping that `constrain` may add.

    Args:
        manifold: A manifold, wrapped or not.

    Examples:
        >>> rt.utils.canonical_manifold(rt.Scaled(rt.Sphere(), 2.0))
        Sphere(retraction='normalize')
    """
    while isinstance(manifold, (Scaled, View)):
        manifold = manifold.base
    return manifold


def ismanifold(instance: object, cls: type[Manifold]) -> bool:
    """Return whether an object is a manifold of the given class, looking inside wrappers such as `Scaled`.

    Args:
        instance: Any object.
        cls: A subclass of `Manifold`.

    Examples:
        >>> scaled = rt.Scaled(rt.Sphere(), 2.0)
        >>> rt.ismanifold(scaled, rt.Sphere), rt.ismanifold(scaled, rt.Stiefel)
        (True, False)
    """
    if not (isinstance(cls, type) and issubclass(cls, Manifold)):
        raise TypeError(f"cls must be a subclass of riemtorch.Manifold; got {cls!r}")
    return isinstance(instance, Manifold) and (
        isinstance(instance, cls) or isinstance(canonical_manifold(instance), cls)
    )


def size2shape(*size: Size) -> tuple[int, ...]:
    """Return sizes as one tuple, so that a function can accept both `f(2, 3)` and `f((2, 3))`.

    Args:
        *size: Integers, or one sequence of them.

    Examples:
        >>> rt.utils.size2shape(2, 3), rt.utils.size2shape((2, 3))
        ((2, 3), (2, 3))
    """
    return tuple(as_shape(size))


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """Return the shape to which all the shapes broadcast, or raise `ValueError` if there is none.

    Args:
        *shapes: Sequences of integers.

    Examples:
        >>> rt.utils.broadcast_shapes((4, 1), (3,))
        (4, 3)
    """
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        raise ValueError(f"the shapes {shapes} do not broadcast") from None


def make_tuple(obj: Any) -> tuple[Any, ...]:
    """Return an object as a tuple.

    Args:
        obj: A tuple or a list, whose items are kept, or any other object, which becomes the only item.

    Examples:
        >>> rt.utils.make_tuple([2, 3]), rt.utils.make_tuple(5)
        ((2, 3), (5,))
    """
    return obj if isinstance(obj, tuple) else tuple(obj) if isinstance(obj, list) else (obj,)


def strip_tuple(tup: tuple[Any, ...]) -> Any:
    """Return the item of a tuple that has only one, and any other tuple unchanged.

    Args:
        tup: The tuple.

    Examples:
        >>> rt.utils.strip_tuple((5,)), rt.utils.strip_tuple((2, 3))
        (5, (2, 3))
    """
    return tup[0] if len(tup) == 1 else tup


def prod(items: Iterable[Any]) -> Any:
    """Return the product of the items, which is 1 if there are none.

    Args:
        items: Numbers, such as the sizes of a shape.

    Examples:
        >>> rt.utils.prod((2, 3, 4))
        24
    """
    return math.prod(items)


def idx2sign(idx: int, dim: int, neg: bool = True) -> int:
    """Return the index of an axis as a negative number, or as a non-negative one.

    Args:
        idx: The index, of either sign.
        dim: The number of axes.
        neg: Whether to count from the end.

    Examples:
        >>> rt.utils.idx2sign(1, 4), rt.utils.idx2sign(-1, 4, neg=False)
        (-3, 3)
    """
    return idx % dim - dim if neg else idx % dim


def canonical_dims(dims: list[int], maxdim: int) -> list[int]:
    """Return the indices of axes as non-negative numbers.

    Args:
        dims: The indices, of either sign.
        maxdim: The number of axes.

    Examples:
        >>> rt.utils.canonical_dims([0, -1], 3)
        [0, 2]
    """
    return [idx2sign(dim, maxdim, neg=False) for dim in dims]
