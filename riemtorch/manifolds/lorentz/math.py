"""The operations of `Lorentz` as functions of k, under geoopt's names. The curvature is -1/k.

The origin is (√k, 0, …, 0). A tensor k carries gradients. Results have the points' dtype. As in `Lorentz`, the time
coordinates of points and tangent vectors are computed from their other coordinates.
"""

from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg import normalize, safe_sqrt
from riemtorch.manifolds.internals.tunable import Number
from riemtorch.manifolds.lorentz import Lorentz
from riemtorch.manifolds.stereographic import math as stereographic

_UNIT: Any = Lorentz()


def _space(k: Number) -> Any:
    return _UNIT._with_number(k)


def arcosh(x: Tensor) -> Tensor:
    """Return `torch.acosh(x)`, except that the value and the gradient are 0 where x ≤ 1.

    Args:
        x: A tensor of any shape.

    Examples:
        >>> import riemtorch.manifolds.lorentz.math as lmath
        >>> lmath.arcosh(torch.tensor([0.5, 1.25]))  # 0, log 2
        tensor([0.0000, 0.6931])
    """
    return 2 * torch.asinh(safe_sqrt((x - 1) / 2))


def inner(u: Tensor, v: Tensor, *, keepdim: bool = False, dim: int = -1) -> Tensor:
    """Return the Minkowski product -u₀v₀ + u₁v₁ + … of any two vectors.

    Args:
        u: Vectors of shape (…, d + 1), with the time coordinate first.
        v: Vectors that broadcast against `u`.
        keepdim: Whether the result keeps the axis `dim`, with size 1.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.lorentz.math as lmath
        >>> x = torch.tensor([1.25, 0.75])
        >>> lmath.inner(x, x)  # -k, for a point of the hyperboloid
        tensor(-1.)
    """
    return _UNIT.inner(None, u, v, keepdim=keepdim, dim=dim)


def inner0(v: Tensor, *, k: Number, keepdim: bool = False, dim: int = -1) -> Tensor:
    """Return the Minkowski product with the origin, -√k·v₀.

    Args:
        v: Vectors of shape (…, d + 1), with the time coordinate first.
        k: The squared radius, so that the curvature is -1/k: a positive number, or a tensor that broadcasts against
            the points and has size 1 along their coordinates.
        keepdim: Whether the result keeps the axis `dim`, with size 1.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.lorentz.math as lmath
        >>> lmath.inner0(torch.tensor([1.25, 0.75]), k=1.0)
        tensor(-1.2500)
    """
    return _space(k).inner0(v, keepdim=keepdim, dim=dim)


def norm(u: Tensor, *, keepdim: bool = False, dim: int = -1) -> Tensor:
    """Return the length of a tangent vector, or 0 for a vector whose Minkowski square is negative.

    Args:
        u: Vectors of shape (…, d + 1), with the time coordinate first.
        keepdim: Whether the result keeps the axis `dim`, with size 1.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.lorentz.math as lmath
        >>> lmath.norm(torch.tensor([3.0, 5.0]))
        tensor(4.)
    """
    return _UNIT.norm(None, u, keepdim=keepdim, dim=dim)


def dist(x: Tensor, y: Tensor, *, k: Number, keepdim: bool = False, dim: int = -1) -> Tensor:
    """Return the geodesic distance between x and y.

    Args:
        x: Points of shape (…, d + 1), with the time coordinate first.
        y: Points that broadcast against `x`.
        k: The squared radius, so that the curvature is -1/k: a positive number, or a tensor that broadcasts against
            the points and has size 1 along their coordinates.
        keepdim: Whether the result keeps the axis `dim`, with size 1.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.lorentz.math as lmath
        >>> lmath.dist(torch.tensor([1.25, 0.75]), torch.tensor([1.25, -0.75]), k=1.0)  # 2·log 2
        tensor(1.3863)
    """
    return _space(k).dist(x, y, keepdim=keepdim, dim=dim)


def dist0(x: Tensor, *, k: Number, keepdim: bool = False, dim: int = -1) -> Tensor:
    """Return the geodesic distance from the origin to x.

    Args:
        x: Points of shape (…, d + 1), with the time coordinate first.
        k: The squared radius, so that the curvature is -1/k: a positive number, or a tensor that broadcasts against
            the points and has size 1 along their coordinates.
        keepdim: Whether the result keeps the axis `dim`, with size 1.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.lorentz.math as lmath
        >>> lmath.dist0(torch.tensor([1.25, 0.75]), k=1.0)  # log 2
        tensor(0.6931)
    """
    return _space(k).dist0(x, keepdim=keepdim, dim=dim)


def project(x: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Return the point of the hyperboloid that has the spatial coordinates of x.

    Args:
        x: Vectors of shape (…, d + 1). Their first coordinate is replaced.
        k: The squared radius, so that the curvature is -1/k: a positive number, or a tensor that broadcasts against
            the points and has size 1 along their coordinates.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.lorentz.math as lmath
        >>> lmath.project(torch.tensor([0.0, 0.75]), k=1.0)
        tensor([1.2500, 0.7500])
    """
    return _space(k).projx(x, dim=dim)


def project_polar(x: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Convert polar coordinates, a direction and a distance from the origin, to a point of the hyperboloid.

    Args:
        x: Vectors of shape (…, d + 1): a direction of any length in the first d coordinates, and then the distance.
        k: The squared radius, so that the curvature is -1/k: a positive number, or a tensor that broadcasts against
            the points and has size 1 along their coordinates.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.lorentz.math as lmath
        >>> lmath.project_polar(torch.tensor([5.0, 0.0, 1.0]), k=1.0)  # cosh 1, sinh 1, 0
        tensor([1.5431, 1.1752, 0.0000])
    """
    d, r = x.split([x.shape[dim] - 1, 1], dim)
    u = torch.cat([torch.zeros_like(r), r * normalize(d.movedim(dim, -1)).movedim(-1, dim)], dim)
    return expmap0(u, k=k, dim=dim if dim < 0 else dim - x.ndim)


def project_u(x: Tensor, v: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Project v onto the tangent space at x, orthogonally in the Minkowski product.

    Args:
        x: Points of shape (…, d + 1), with the time coordinate first.
        v: Any vectors that broadcast against `x`.
        k: The squared radius, so that the curvature is -1/k: a positive number, or a tensor that broadcasts against
            the points and has size 1 along their coordinates.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.lorentz.math as lmath
        >>> lmath.project_u(torch.tensor([1.25, 0.75]), torch.tensor([0.0, 0.8]), k=1.0)
        tensor([0.7500, 1.2500])
    """
    return _space(k).proju(x, v, dim=dim)


def egrad2rgrad(x: Tensor, grad: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Return the Riemannian gradient at x, given the Euclidean one.

    Args:
        x: Points of shape (…, d + 1), with the time coordinate first.
        grad: The Euclidean gradient.
        k: The squared radius, so that the curvature is -1/k: a positive number, or a tensor that broadcasts against
            the points and has size 1 along their coordinates.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.lorentz.math as lmath
        >>> x, grad = torch.tensor([1.25, 0.75]), torch.tensor([1.0, 0.0])  # of x₀ = cosh(distance)
        >>> lmath.norm(lmath.egrad2rgrad(x, grad, k=1.0))  # sinh(distance)
        tensor(0.7500)
    """
    return _space(k).egrad2rgrad(x, grad, dim=dim)


def expmap(x: Tensor, u: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Return the end of the geodesic that leaves x with velocity u.

    Args:
        x: Points of shape (…, d + 1), with the time coordinate first.
        u: Tangent vectors at `x`.
        k: The squared radius, so that the curvature is -1/k: a positive number, or a tensor that broadcasts against
            the points and has size 1 along their coordinates.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.lorentz.math as lmath
        >>> x, u = torch.tensor([1.25, 0.75]), torch.tensor([0.75, 1.25])
        >>> lmath.dist0(lmath.expmap(x, u, k=1.0), k=1.0)  # log 2 + 1
        tensor(1.6931)
    """
    return _space(k).expmap(x, u, norm_tan=False, dim=dim)


def expmap0(u: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Return the end of the geodesic that leaves the origin with velocity u.

    Args:
        u: Tangent vectors at the origin, of shape (…, d + 1). Their time coordinate is taken to be 0.
        k: The squared radius, so that the curvature is -1/k: a positive number, or a tensor that broadcasts against
            the points and has size 1 along their coordinates.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.lorentz.math as lmath
        >>> lmath.expmap0(torch.tensor([0.0, 1.0]), k=1.0)  # cosh 1, sinh 1
        tensor([1.5431, 1.1752])
    """
    return _space(k).expmap0(u, dim=dim)


def logmap(x: Tensor, y: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Return the tangent vector u at x for which `expmap(x, u)` is y.

    Args:
        x: Points of shape (…, d + 1), with the time coordinate first.
        y: Points that broadcast against `x`.
        k: The squared radius, so that the curvature is -1/k: a positive number, or a tensor that broadcasts against
            the points and has size 1 along their coordinates.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.lorentz.math as lmath
        >>> x, y = torch.tensor([1.25, 0.75]), torch.tensor([1.25, -0.75])
        >>> lmath.expmap(x, lmath.logmap(x, y, k=1.0), k=1.0)
        tensor([ 1.2500, -0.7500])
    """
    return _space(k).logmap(x, y, dim=dim)


def logmap0(y: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Return the tangent vector u at the origin for which `expmap0(u)` is y.

    Args:
        y: Points of shape (…, d + 1), with the time coordinate first.
        k: The squared radius, so that the curvature is -1/k: a positive number, or a tensor that broadcasts against
            the points and has size 1 along their coordinates.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.lorentz.math as lmath
        >>> lmath.logmap0(torch.tensor([1.25, 0.75]), k=1.0)  # 0, log 2
        tensor([0.0000, 0.6931])
    """
    return _space(k).logmap0(y, dim=dim)


def logmap0back(x: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Return the tangent vector u at x for which `expmap(x, u)` is the origin.

    Args:
        x: Points of shape (…, d + 1), with the time coordinate first.
        k: The squared radius, so that the curvature is -1/k: a positive number, or a tensor that broadcasts against
            the points and has size 1 along their coordinates.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.lorentz.math as lmath
        >>> x = torch.tensor([1.25, 0.75])
        >>> torch.allclose(lmath.logmap0back(x, k=1.0), lmath.logmap(x, torch.tensor([1.0, 0.0]), k=1.0))
        True
    """
    return _space(k).logmap0back(x, dim=dim)


def geodesic_unit(t: Number, x: Tensor, u: Tensor, *, k: Number) -> Tensor:
    """Return the point at distance t from x in the direction of u.

    Args:
        t: A number, or a tensor that broadcasts against the points and has size 1 along the last axis.
        x: Points of shape (…, d + 1), with the time coordinate first.
        u: Tangent vectors at `x`, of any length.
        k: The squared radius, so that the curvature is -1/k: a positive number, or a tensor that broadcasts against
            the points and has size 1 along their coordinates.

    Examples:
        >>> import riemtorch.manifolds.lorentz.math as lmath
        >>> lmath.geodesic_unit(1.0, torch.tensor([1.0, 0.0]), torch.tensor([0.0, 7.0]), k=1.0)  # cosh 1, sinh 1
        tensor([1.5431, 1.1752])
    """
    return _space(k).geodesic_unit(t, x, u)


def parallel_transport(x: Tensor, y: Tensor, v: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Move the tangent vector v from x to y by parallel transport along their geodesic.

    Args:
        x: Points of shape (…, d + 1), with the time coordinate first.
        y: Points that broadcast against `x`.
        v: Tangent vectors at `x`.
        k: The squared radius, so that the curvature is -1/k: a positive number, or a tensor that broadcasts against
            the points and has size 1 along their coordinates.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.lorentz.math as lmath
        >>> x, y = torch.tensor([1.25, 0.75]), torch.tensor([1.25, -0.75])
        >>> lmath.parallel_transport(x, y, torch.tensor([0.75, 1.25]), k=1.0)
        tensor([-0.7500,  1.2500])
    """
    return _space(k).transp(x, y, v, dim=dim)


def parallel_transport0(y: Tensor, v: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Move the tangent vector v from the origin to y by parallel transport.

    Args:
        y: Points of shape (…, d + 1), with the time coordinate first.
        v: Tangent vectors at the origin.
        k: The squared radius, so that the curvature is -1/k: a positive number, or a tensor that broadcasts against
            the points and has size 1 along their coordinates.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.lorentz.math as lmath
        >>> lmath.parallel_transport0(torch.tensor([1.25, 0.75]), torch.tensor([0.0, 1.0]), k=1.0)
        tensor([0.7500, 1.2500])
    """
    return _space(k).transp0(y, v, dim=dim)


def parallel_transport0back(x: Tensor, v: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Move the tangent vector v from x to the origin by parallel transport.

    Args:
        x: Points of shape (…, d + 1), with the time coordinate first.
        v: Tangent vectors at `x`.
        k: The squared radius, so that the curvature is -1/k: a positive number, or a tensor that broadcasts against
            the points and has size 1 along their coordinates.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.lorentz.math as lmath
        >>> lmath.parallel_transport0back(torch.tensor([1.25, 0.75]), torch.tensor([0.375, 0.625]), k=1.0)
        tensor([0.0000, 0.5000])
    """
    return _space(k).transp0back(x, v, dim=dim)


def lorentz_to_poincare(x: Tensor, k: Number, dim: int = -1) -> Tensor:
    """Map points of the hyperboloid to the Poincaré ball of radius 1.

    That divides distances by √k. `Lorentz.to_poincare` maps to the ball of radius √k, and keeps them.

    Args:
        x: Points of shape (…, d + 1), with the time coordinate first.
        k: The squared radius, so that the curvature is -1/k: a positive number, or a tensor that broadcasts against
            the points and has size 1 along their coordinates.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.lorentz.math as lmath
        >>> lmath.lorentz_to_poincare(torch.tensor([2.6, 2.4]), k=1.0)  # x₁/(1 + x₀)
        tensor([0.6667])
    """
    return _UNIT.to_poincare(x / _radius(k, x), dim=dim)


def poincare_to_lorentz(x: Tensor, k: Number, dim: int = -1, eps: float = 1e-6) -> Tensor:
    """Map points of the Poincaré ball of radius 1 to the hyperboloid. It undoes `lorentz_to_poincare`.

    Args:
        x: Points of shape (…, d).
        k: The squared radius, so that the curvature is -1/k: a positive number, or a tensor that broadcasts against
            the points and has size 1 along their coordinates.
        dim: The axis of the coordinates.
        eps: A point nearer to the boundary is first shortened, until 1 - |x|² is about this.

    Examples:
        >>> import riemtorch.manifolds.lorentz.math as lmath
        >>> lmath.poincare_to_lorentz(torch.tensor([1 / 3]), k=1.0)
        tensor([1.2500, 0.7500])
    """
    inside = stereographic.project(x, k=-1.0, dim=dim, eps=eps / 2)
    return _radius(k, x) * _UNIT.from_poincare(inside, dim=dim)


def _radius(k: Number, like: Tensor) -> Number:
    return k.to(like) ** 0.5 if isinstance(k, Tensor) else k**0.5
