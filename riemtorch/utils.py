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
    """The manifold without `Scaled`, and without the reshaping that `constrain` may have added."""
    while isinstance(manifold, Scaled | View):
        manifold = manifold.base
    return manifold


def ismanifold(instance: object, cls: type[Manifold]) -> bool:
    """Whether `instance` is a manifold of this class, possibly wrapped."""
    if not (isinstance(cls, type) and issubclass(cls, Manifold)):
        raise TypeError(f"cls must be a subclass of riemtorch.Manifold; got {cls!r}")
    return isinstance(instance, Manifold) and (
        isinstance(instance, cls) or isinstance(canonical_manifold(instance), cls)
    )


def size2shape(*size: Size) -> tuple[int, ...]:
    """The shape that both `f(2, 3)` and `f((2, 3))` mean."""
    return tuple(as_shape(size))


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """The shape to which all of them broadcast. It raises `ValueError` if there is none."""
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        raise ValueError(f"the shapes {shapes} do not broadcast") from None


def make_tuple(obj: Any) -> tuple[Any, ...]:
    """A tuple as it is, a list's items, or else a tuple of one."""
    return obj if isinstance(obj, tuple) else tuple(obj) if isinstance(obj, list) else (obj,)


def strip_tuple(tup: tuple[Any, ...]) -> Any:
    """The item of a tuple of one, and any other tuple as it is."""
    return tup[0] if len(tup) == 1 else tup


def prod(items: Iterable[Any]) -> Any:
    """The product of the items."""
    return math.prod(items)


def idx2sign(idx: int, dim: int, neg: bool = True) -> int:
    """The same axis among `dim`, counted from the end if `neg`, and otherwise from the start."""
    return idx % dim - dim if neg else idx % dim


def canonical_dims(dims: list[int], maxdim: int) -> list[int]:
    """The same axes among `maxdim`, counted from the start."""
    return [idx2sign(dim, maxdim, neg=False) for dim in dims]
