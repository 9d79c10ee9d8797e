"""Which manifolds have kernels, and what a kernel needs to know of one."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch

from riemtorch.kernels.spread import Spread

Numbers: TypeAlias = Any  # one number, or a vector with one for each row of a tile


class Constants(NamedTuple):
    """The numbers that a manifold's formulas may read. The registry fills in `width` and `columns`."""

    curvature: float = 0.0
    radius: float = 0.0
    """The largest norm that a point may have, where there is one."""
    rotation_weight: float = 0.0
    """The β of a Stiefel metric."""
    width: int = 0
    """The entries of a point."""
    columns: int = 0
    """The columns of a point that is a matrix."""
    norm: float = 1.0
    """The norm of a point or of each of its columns, where that is fixed."""


class RowFormulas(NamedTuple):
    """A manifold on which a step stays in the span of the point x, the gradient g and the momentum m.

    A tangent is a multiple of x (along) plus a part orthogonal to x (⊥), so the geometry is arithmetic
    on inner products. Each function takes the manifold's `Constants` last. It may use +, -, *, /, `min`,
    `max`, `sqrt` imported from `math`, global numbers and other such functions, and no branch.
    """

    gradient: Callable[..., Any]
    """(x·x, along, g⊥·g⊥, time) ↦ (a, b, squared length) of the Riemannian gradient a·x + b·g⊥."""
    pull: Callable[..., Any]
    """x·x ↦ the a with logmap(x, origin) = a·x. It may also use `asinh` and `atanh`."""
    move: Callable[..., Any]
    """(x·x, u along, m along, u⊥·u⊥, u⊥·m⊥) ↦ (a, b, c, d, e) such that the retraction is
    y = x + a·x + b·u⊥ and the transported momentum is c·m⊥ + d·x + e·u⊥."""
    settle: Callable[..., Any] | None = None
    """(y·y, y·m) ↦ the time coordinates of y and m. Without time it gives (a, b) such that a·y and m - b·y
    are rid of the rounding error that took them off the manifold."""
    has_time: bool = False
    """Whether the first coordinate stands apart from the inner products."""


class MatrixFormulas(NamedTuple):
    """A manifold of matrices. Each compiler has its own module for it, which is imported on first use."""

    cpu: str
    triton: str | None = None
    decay_needs: str = ""
    """What the kernels lack for decoupled weight decay. If it is empty, the decay is zero."""


class KernelGeometry(NamedTuple):
    """A manifold in the kernels' terms."""

    formulas: RowFormulas | MatrixFormulas | None
    """None on flat space, where every entry is a point."""
    constants: Constants = Constants()
    transposed: bool = False
    """Whether a matrix is stored column by column."""
    spread: Spread | None = None
    """Set if a stored point is several of the kernel's, or has its entries in another order."""


Describe = TypeVar("Describe", bound=Callable[[Any, torch.Size, torch.dtype], KernelGeometry | None])
_DESCRIPTIONS: dict[type, Callable[..., KernelGeometry | None]] = {}
_FLAT = KernelGeometry(None)


def register_kernel(*manifold_types: type) -> Callable[[Describe], Describe]:
    """Decorate a function of a manifold, a point's shape and its dtype that gives a `KernelGeometry`, or None.

    Types match exactly, since a subclass may change the geometry.
    """
    if not manifold_types or not all(isinstance(kind, type) for kind in manifold_types):
        raise TypeError(f"register_kernel takes one or more manifold classes; got {manifold_types!r}")

    def register(describe: Describe) -> Describe:
        _DESCRIPTIONS.update(dict.fromkeys(manifold_types, describe))
        return describe

    return register


def kernel_geometry(manifold: Any, shape: torch.Size, dtype: torch.dtype) -> KernelGeometry | None:
    """Return the geometry for a tensor of points, or None if the manifold has no kernel."""
    if manifold._is_flat:
        return _FLAT
    describe, point = _DESCRIPTIONS.get(type(manifold)), shape[len(shape) - manifold.ndim :]
    geometry = describe(manifold, point, dtype) if describe else None
    if geometry is None or geometry.constants.width:  # a view has passed on that of its base
        return geometry
    columns = point[-1] if isinstance(geometry.formulas, MatrixFormulas) else 0
    return geometry._replace(constants=geometry.constants._replace(width=point.numel(), columns=columns))


def globals_used(function: Any) -> dict[str, Any]:
    """Return the global names that a formula reads, with their values, for a compiler to translate."""
    return {
        name: function.__globals__[name]
        for name in function.__code__.co_names
        if name in function.__globals__
    }


def helpers_of(function: Any) -> list[FunctionType]:
    return [value for value in globals_used(function).values() if isinstance(value, FunctionType)]
