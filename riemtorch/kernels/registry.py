"""Which manifolds have kernels, and what a kernel needs to know of one."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch

from riemtorch.kernels.spread import Spread

Numbers: TypeAlias = Any  # one number, or a vector with one for each row of a tile


class Constants(NamedTuple):
    """The numbers that a manifold's formulas may read, which they get as their last argument.

    Args:
        curvature: The manifold's scale, such as the ball's c or the hyperboloid's k.
        radius: The largest norm that a point may have, where there is one.
        rotation_weight: The β of a Stiefel metric.
        width: The number of entries of a point. The registry fills it in.
        columns: The number of columns of a point that is a matrix. The registry fills it in.
        norm: The norm of a point or of each of its columns, where that is fixed.

    Examples:
        >>> from riemtorch.kernels import Constants
        >>> from riemtorch.kernels.geometry import ball
        >>> ball.FORMULAS.gradient(0.25, 0.0, 1.0, 0.0, Constants(curvature=2.0))[1]  # (1 - c|x|²)²/4
        0.0625
    """

    curvature: float = 0.0
    radius: float = 0.0
    rotation_weight: float = 0.0
    width: int = 0
    columns: int = 0
    norm: float = 1.0


class RowFormulas(NamedTuple):
    """The geometry of a manifold on which a step stays in the span of the point, the gradient and the momentum.

    Call these x, g and m, and the step u. A tangent is a multiple of x (along) plus a part orthogonal to x (⊥), so
    the geometry is arithmetic on inner products. Each function takes the manifold's `Constants` last. It may use
    +, -, *, /, `min`, `max`, `sqrt` imported from `math`, global numbers and other such functions, and no branch.

    Args:
        gradient: Maps (x·x, g along, g⊥·g⊥, g's time coordinate) to (a, b, squared length) of the Riemannian
            gradient a·x + b·g⊥.
        pull: Maps x·x to the a with logmap(x, origin) = a·x, for decoupled weight decay. It may also use `asinh`
            and `atanh`.
        move: Maps (x·x, u along, m along, u⊥·u⊥, u⊥·m⊥) to (a, b, c, d, e) such that the retraction is
            y = x + a·x + b·u⊥ and the transported momentum is c·m⊥ + d·x + e·u⊥.
        settle: Maps (y·y, y·m) to the time coordinates of y and m. Without time it gives (a, b) such that a·y and
            m - b·y are rid of the rounding error that took them off the manifold.
        has_time: Whether the first coordinate is left out of the inner products, as on the hyperboloid.

    Examples:
        >>> from riemtorch.kernels import Constants, RowFormulas
        >>> from riemtorch.kernels.geometry import sphere
        >>> formulas = RowFormulas(sphere.gradient, sphere.pull, sphere.move, sphere.settle)
        >>> a, b, *_ = formulas.move(1.0, 0.0, 0.0, 0.75**2, 0.0, Constants())  # a tangent step of length 0.75
        >>> round(1 + a, 6), round(0.75 * b, 6)
        (0.8, 0.6)
    """

    gradient: Callable[..., Any]
    pull: Callable[..., Any]
    move: Callable[..., Any]
    settle: Callable[..., Any] | None = None
    has_time: bool = False


class MatrixFormulas(NamedTuple):
    """The modules that hold the kernels' code for a manifold of matrices. Each is imported on first use.

    Args:
        cpu: The name of a module with `to_gradient` and `move`, as `riemtorch.kernels.cpu.geometry` describes.
        triton: The name of a module like `riemtorch.kernels.triton.stiefel`, or None if there is no GPU kernel.
        decay_needs: What the kernels lack for decoupled weight decay, in words for an error message. If it is
            empty, that decay is zero on this manifold.

    Examples:
        >>> from riemtorch.kernels import MatrixFormulas
        >>> from riemtorch.kernels.registry import kernel_geometry
        >>> formulas = kernel_geometry(rt.Stiefel(), torch.Size([5, 3]), torch.float32).formulas
        >>> isinstance(formulas, MatrixFormulas), formulas.cpu
        (True, 'riemtorch.kernels.cpu.geometry.stiefel')
    """

    cpu: str
    triton: str | None = None
    decay_needs: str = ""


class KernelGeometry(NamedTuple):
    """All that a kernel needs to know of a manifold, for points of one shape and dtype.

    Args:
        formulas: The manifold's geometry, or None on flat space, where every entry is a point.
        constants: The numbers that the formulas read.
        transposed: Whether a matrix is stored column by column.
        spread: Set by a reshaped manifold if a stored point is several of the kernel's, or has its entries in
            another order.

    Examples:
        >>> from riemtorch.kernels import Constants, KernelGeometry
        >>> from riemtorch.kernels.geometry import sphere
        >>> geometry = KernelGeometry(sphere.FORMULAS, Constants(norm=2.0))  # the sphere of radius 2
        >>> geometry.formulas.settle(16.0, 0.0, geometry.constants)  # a point of norm 4 is halved
        (0.5, 0.0)
    """

    formulas: RowFormulas | MatrixFormulas | None
    constants: Constants = Constants()
    transposed: bool = False
    spread: Spread | None = None


Describe = TypeVar("Describe", bound=Callable[[Any, torch.Size, torch.dtype], KernelGeometry | None])
_DESCRIPTIONS: dict[type, Callable[..., KernelGeometry | None]] = {}
_FLAT = KernelGeometry(None)


def register_kernel(*manifold_types: type) -> Callable[[Describe], Describe]:
    """Return a decorator that gives manifolds the fused kernels of SGD and Adam.

    The decorated function takes a manifold, a point's shape and its dtype. It returns a `KernelGeometry`, or None
    to leave such points to torch operations.

    Args:
        *manifold_types: The manifold classes. They match exactly, since a subclass may change the geometry.

    Examples:
        >>> from riemtorch.kernels import KernelGeometry, register_kernel
        >>> from riemtorch.kernels.geometry import sphere
        >>> class Directions(rt.Sphere):
        ...     pass
        >>> @register_kernel(Directions)
        ... def describe(manifold, shape, dtype):
        ...     return KernelGeometry(sphere.FORMULAS)
        >>> x = rt.ManifoldParameter(torch.tensor([1.0, 0.0]), Directions())
        >>> x.grad = torch.tensor([0.0, -0.75])
        >>> rt.optim.RiemannianSGD([x], lr=1.0, fused=True).step()
        >>> torch.allclose(x, torch.tensor([0.8, 0.6]))
        True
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
    """Return the Python functions that a formula calls."""
    return [value for value in globals_used(function).values() if isinstance(value, FunctionType)]
