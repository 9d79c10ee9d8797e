"""The operations of `Lorentz` as functions of k, under geoopt's names. The curvature is -1/k.

k is a positive number, or a tensor that broadcasts against the points, has size 1 along `dim`, and carries gradients.
Results have the points' dtype. As in `Lorentz`, the time coordinates of points and tangents follow from the others.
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
    """`torch.acosh`, except that its value and slope are 0 at 1 and below."""
    return 2 * torch.asinh(safe_sqrt((x - 1) / 2))


def inner(u: Tensor, v: Tensor, *, keepdim: bool = False, dim: int = -1) -> Tensor:
    """The Minkowski product of any two vectors."""
    return _UNIT.inner(None, u, v, keepdim=keepdim, dim=dim)


def inner0(v: Tensor, *, k: Number, keepdim: bool = False, dim: int = -1) -> Tensor:
    """The Minkowski product with the origin."""
    return _space(k).inner0(v, keepdim=keepdim, dim=dim)


def norm(u: Tensor, *, keepdim: bool = False, dim: int = -1) -> Tensor:
    """The length of a tangent, or 0 for a vector whose Minkowski square is negative."""
    return _UNIT.norm(None, u, keepdim=keepdim, dim=dim)


def dist(x: Tensor, y: Tensor, *, k: Number, keepdim: bool = False, dim: int = -1) -> Tensor:
    """The geodesic distance."""
    return _space(k).dist(x, y, keepdim=keepdim, dim=dim)


def dist0(x: Tensor, *, k: Number, keepdim: bool = False, dim: int = -1) -> Tensor:
    """The distance from the origin."""
    return _space(k).dist0(x, keepdim=keepdim, dim=dim)


def project(x: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """The point with the spatial coordinates of x."""
    return _space(k).projx(x, dim=dim)


def project_polar(x: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """The point at distance r from the origin in the direction d, where x holds d and then r."""
    d, r = x.split([x.shape[dim] - 1, 1], dim)
    u = torch.cat([torch.zeros_like(r), r * normalize(d.movedim(dim, -1)).movedim(-1, dim)], dim)
    return expmap0(u, k=k, dim=dim if dim < 0 else dim - x.ndim)


def project_u(x: Tensor, v: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Project v onto the tangent space at x, orthogonally in the Minkowski product."""
    return _space(k).proju(x, v, dim=dim)


def egrad2rgrad(x: Tensor, grad: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """The Riemannian gradient at x, from the Euclidean one."""
    return _space(k).egrad2rgrad(x, grad, dim=dim)


def expmap(x: Tensor, u: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """The end of the geodesic that leaves x with the tangent u as its velocity."""
    return _space(k).expmap(x, u, norm_tan=False, dim=dim)


def expmap0(u: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """`expmap` at the origin. Tangents there have u₀ = 0, so it is not read."""
    return _space(k).expmap0(u, dim=dim)


def logmap(x: Tensor, y: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """The u with expmap(x, u) = y."""
    return _space(k).logmap(x, y, dim=dim)


def logmap0(y: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """`logmap` from the origin to y."""
    return _space(k).logmap0(y, dim=dim)


def logmap0back(x: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """`logmap` from x to the origin."""
    return _space(k).logmap0back(x, dim=dim)


def geodesic_unit(t: Number, x: Tensor, u: Tensor, *, k: Number) -> Tensor:
    """The point at distance t from x in the direction of u."""
    return _space(k).geodesic_unit(t, x, u)


def parallel_transport(x: Tensor, y: Tensor, v: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Carry the tangent v from x to y."""
    return _space(k).transp(x, y, v, dim=dim)


def parallel_transport0(y: Tensor, v: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Carry the tangent v from the origin to y."""
    return _space(k).transp0(y, v, dim=dim)


def parallel_transport0back(x: Tensor, v: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Carry the tangent v from x to the origin."""
    return _space(k).transp0back(x, v, dim=dim)


def lorentz_to_poincare(x: Tensor, k: Number, dim: int = -1) -> Tensor:
    """Map to the ball of radius 1, which divides distances by √k. `Lorentz.to_poincare` keeps them."""
    return _UNIT.to_poincare(x / _radius(k, x), dim=dim)


def poincare_to_lorentz(x: Tensor, k: Number, dim: int = -1, eps: float = 1e-6) -> Tensor:
    """The inverse of `lorentz_to_poincare`. x is first shortened, if need be, until 1 - |x|² is about eps."""
    inside = stereographic.project(x, k=-1.0, dim=dim, eps=eps / 2)
    return _radius(k, x) * _UNIT.from_poincare(inside, dim=dim)


def _radius(k: Number, like: Tensor) -> Number:
    return k.to(like) ** 0.5 if isinstance(k, Tensor) else k**0.5
