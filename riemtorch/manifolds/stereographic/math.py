"""The operations of `Stereographic` as functions of the curvature k, under geoopt's names.

k is a number, or a tensor that broadcasts against the points and has size 1 along `dim`. It carries gradients, and
may hold both signs and zero. Results have the points' dtype, and may round onto the rim: `project` keeps them inside.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg.matrices import at_least_float32
from riemtorch.manifolds.internals.tunable import Number, plain_number
from riemtorch.manifolds.stereographic.curvature import LANDING_MARGINS, Curvature, boundary_margin
from riemtorch.manifolds.stereographic.manifold import Stereographic

_SPACE: Any = Stereographic()


def _space(k: Number) -> Any:
    return _SPACE._with_number(k)


def project(x: Tensor, *, k: Number, dim: int = -1, eps: float = -1) -> Tensor:
    """Where k < 0, shorten x to at most (1 - eps)/√-k. By default eps is 4e-3, or 1e-5 in float64."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    inside = 1 - (LANDING_MARGINS[dtype] if eps < 0 else eps)
    # A retraction stops at the rim of its ball, so take it in a ball of that size.
    smaller = _space(_widened(k) * ((1 - boundary_margin(dtype)) / inside) ** 2)
    return smaller.retr(torch.zeros_like(x), x, dim=dim)


def lambda_x(x: Tensor, *, k: Number, keepdim: bool = False, dim: int = -1) -> Tensor:
    """The conformal factor 2/(1 + k|x|²)."""
    return _space(k).lambda_x(x, keepdim=keepdim, dim=dim)


def inner(x: Tensor, u: Tensor, v: Tensor, *, k: Number, keepdim: bool = False, dim: int = -1) -> Tensor:
    """The metric at x."""
    return _space(k).inner(x, u, v, keepdim=keepdim, dim=dim)


def norm(x: Tensor, u: Tensor, *, k: Number, keepdim: bool = False, dim: int = -1) -> Tensor:
    """The length of the tangent u at x."""
    return _space(k).norm(x, u, keepdim=keepdim, dim=dim)


def egrad2rgrad(x: Tensor, grad: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """The Riemannian gradient at x, from the Euclidean one."""
    return _space(k).egrad2rgrad(x, grad, dim=dim)


def dist(x: Tensor, y: Tensor, *, k: Number, keepdim: bool = False, dim: int = -1) -> Tensor:
    """The geodesic distance."""
    return _space(k).dist(x, y, keepdim=keepdim, dim=dim)


def dist0(x: Tensor, *, k: Number, keepdim: bool = False, dim: int = -1) -> Tensor:
    """The distance from the origin."""
    return _space(k).dist0(x, keepdim=keepdim, dim=dim)


def dist2plane(
    x: Tensor,
    p: Tensor,
    a: Tensor,
    *,
    k: Number,
    keepdim: bool = False,
    signed: bool = False,
    scaled: bool = False,
    dim: int = -1,
) -> Tensor:
    """The distance from x to the geodesic hyperplane through p with normal a."""
    return _space(k).dist2plane(x, p, a, keepdim=keepdim, signed=signed, scaled=scaled, dim=dim)


def expmap(x: Tensor, u: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """The end of the geodesic that leaves x with velocity u."""
    return _space(k).expmap(x, u, project=False, dim=dim)


def expmap0(u: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """`expmap` at the origin."""
    return _space(k).expmap0(u, project=False, dim=dim)


def logmap(x: Tensor, y: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """The shortest u with expmap(x, u) = y."""
    return _space(k).logmap(x, y, dim=dim)


def logmap0(y: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """`logmap` from the origin."""
    return _space(k).logmap0(y, dim=dim)


def geodesic(t: Number, x: Tensor, y: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """The shortest geodesic that is at x when t = 0, and at y when t = 1."""
    return _space(k).geodesic(t, x, y, dim=dim)


def geodesic_unit(t: Number, x: Tensor, u: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """The point at distance t from x in the direction of u."""
    return _space(k).geodesic_unit(t, x, u, project=False, dim=dim)


def parallel_transport(x: Tensor, y: Tensor, v: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Carry the tangent v from x to y."""
    return _space(k).transp(x, y, v, dim=dim)


def parallel_transport0(y: Tensor, v: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Carry the tangent v from the origin to y."""
    return _space(k).transp0(y, v, dim=dim)


def parallel_transport0back(x: Tensor, v: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Carry the tangent v from x to the origin."""
    return _space(k).transp0back(x, v, dim=dim)


def mobius_add(x: Tensor, y: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """x ⊕ y."""
    return _space(k).mobius_add(x, y, project=False, dim=dim)


def mobius_sub(x: Tensor, y: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """x ⊕ -y."""
    return _space(k).mobius_sub(x, y, project=False, dim=dim)


def mobius_coadd(x: Tensor, y: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """x ⊞ y = x ⊕ gyr[x, -y]y."""
    return _space(k).mobius_coadd(x, y, project=False, dim=dim)


def mobius_cosub(x: Tensor, y: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """x ⊞ -y."""
    return _space(k).mobius_cosub(x, y, project=False, dim=dim)


def gyration(a: Tensor, b: Tensor, u: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """gyr[a, b]u."""
    return _space(k).gyration(a, b, u, dim=dim)


def mobius_scalar_mul(r: Number, x: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """r ⊗ x: the point r times as far from the origin."""
    return _space(k).mobius_scalar_mul(r, x, project=False, dim=dim)


def mobius_pointwise_mul(w: Tensor, x: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """`mobius_matvec` with the diagonal matrix of w."""
    return _space(k).mobius_pointwise_mul(w, x, project=False, dim=dim)


def mobius_matvec(m: Tensor, x: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Apply an (out, in) matrix, or a batch of them, in the tangent space at the origin."""
    return _space(k).mobius_matvec(m, x, project=False, dim=dim)


def mobius_fn_apply(
    fn: Callable[..., Tensor], x: Tensor, *args: Any, k: Number, dim: int = -1, **kwargs: Any
) -> Tensor:
    """Apply `fn(·, *args, **kwargs)` in the tangent space at the origin."""
    return mobius_fn_apply_chain(x, lambda u: fn(u, *args, **kwargs), k=k, dim=dim)


def mobius_fn_apply_chain(x: Tensor, *fns: Callable[[Tensor], Tensor], k: Number, dim: int = -1) -> Tensor:
    """Apply the functions in turn, on one visit to the tangent space at the origin."""
    return _space(k).mobius_fn_apply_chain(x, *fns, project=False, dim=dim)


def mobiusify(fn: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return fn as `mobius_fn_apply` calls it, with the further keywords `k` and `dim`."""

    @functools.wraps(fn)
    def on_points(x: Tensor, *args: Any, k: Number, dim: int = -1, **kwargs: Any) -> Tensor:
        return mobius_fn_apply(fn, x, *args, k=k, dim=dim, **kwargs)

    return on_points


def antipode(x: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """The farthest point on a sphere, and -x if k ≤ 0."""
    return _space(k).antipode(x, dim=dim)


def weighted_midpoint(
    xs: Tensor,
    weights: Tensor | None = None,
    *,
    k: Number,
    reducedim: Sequence[int] | None = None,
    dim: int = -1,
    keepdim: bool = False,
    lincomb: bool = False,
    posweight: bool = False,
) -> Tensor:
    """The gyromidpoint over the axes `reducedim`, along which k must not vary."""
    return _space(k).weighted_midpoint(
        xs,
        weights,
        reducedim=reducedim,
        dim=dim,
        keepdim=keepdim,
        lincomb=lincomb,
        posweight=posweight,
        project=False,
    )


def sproj(x: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """The point for x on the sphere or hyperboloid of radius 1/√|k|, with x's last coordinate along the axis."""
    return _space(k).sproj(x, dim=dim)


def inv_sproj(x: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """The inverse of `sproj`, with one coordinate more."""
    return _space(k).inv_sproj(x, dim=dim)


# The functions below act on each entry by itself, and k may have any shape that broadcasts against x.


def tan_k(x: Tensor, k: Number) -> Tensor:
    """tan(√k·x)/√k, which is x at k = 0, and tanh(√-k·x)/√-k below."""
    return _odd(Curvature.tan_ratio, x, k)


def artan_k(x: Tensor, k: Number) -> Tensor:
    """The inverse of `tan_k`. It is finite at the ball's rim, and NaN well outside."""
    return _odd(Curvature.arctan_ratio, x, k)


def sin_k(x: Tensor, k: Number) -> Tensor:
    """sin(√k·x)/√k, which is x at k = 0, and sinh(√-k·x)/√-k below."""
    return _odd(Curvature.sin_ratio, x, k)


def arsin_k(x: Tensor, k: Number) -> Tensor:
    """The inverse of `sin_k`. On a sphere, a sine that is too large counts as the largest."""
    return _odd(lambda curvature, square: curvature.arc_ratio(square, lambda: 1 - curvature.k * square), x, k)


def tan_k_zero_taylor(x: Tensor, k: Number, order: int = -1) -> Tensor:
    """The Taylor polynomial of `tan_k` in k about 0. Its `order` is at most 5, for which -1 stands."""
    return _taylor(x, k, order, (1 / 3, 2 / 15, 17 / 315, 62 / 2835, 1382 / 155925))


def artan_k_zero_taylor(x: Tensor, k: Number, order: int = -1) -> Tensor:
    """The same for `artan_k`."""
    return _taylor(x, k, order, (-1 / 3, 1 / 5, -1 / 7, 1 / 9, -1 / 11))


def sin_k_zero_taylor(x: Tensor, k: Number, order: int = -1) -> Tensor:
    """The same for `sin_k`."""
    return _taylor(x, k, order, (-1 / 6, 1 / 120, -1 / 5040, 1 / 362880, -1 / 39916800))


def arsin_k_zero_taylor(x: Tensor, k: Number, order: int = -1) -> Tensor:
    """The same for `arsin_k`."""
    return _taylor(x, k, order, (1 / 6, 3 / 40, 5 / 112, 35 / 1152, 63 / 2816))


def tanh(x: Tensor) -> Tensor:
    """`torch.tanh`."""
    return torch.tanh(x)


def artanh(x: Tensor) -> Tensor:
    """`torch.atanh` of x clamped to one rounding inside ±1, so that it is finite."""
    largest = 1 - torch.finfo(x.dtype).eps
    return torch.atanh(x.clamp(-largest, largest))


def arsinh(x: Tensor) -> Tensor:
    """`torch.asinh`."""
    return torch.asinh(x)


def sign(x: Tensor) -> Tensor:
    """-1 where x is negative, and otherwise 1."""
    return torch.ones_like(x).masked_fill(x < 0, -1)


def abs_zero_grad(x: Tensor) -> Tensor:
    """|x|, with slope 1 at 0."""
    return sign(x) * x


def sabs(x: Tensor, eps: float = 1e-15) -> Tensor:
    """|x| + eps."""
    return x.abs() + eps


def clamp_abs(x: Tensor, eps: float = 1e-15) -> Tensor:
    """x moved away from 0 by eps."""
    return sign(x) * sabs(x, eps)


def list_range(end: int) -> list[int]:
    """0, 1, …, end - 1."""
    return list(range(end))


def drop_dims(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    """Remove these axes of size 1."""
    return tensor.squeeze(tuple(dims))


def _widened(k: Number) -> Number:
    return at_least_float32(k) if isinstance(k, Tensor) else k


def _odd(ratio: Callable[[Curvature, Tensor], Tensor], x: Tensor, k: Number) -> Tensor:
    """x times a function of x², computed in float32 at least."""
    dtype, k = x.dtype if x.is_floating_point() else torch.get_default_dtype(), plain_number(k)
    x = at_least_float32(x.to(dtype))
    return (x * ratio(Curvature.of(k.to(x) if isinstance(k, Tensor) else k), x.square())).to(dtype)


def _taylor(x: Tensor, k: Number, order: int, coefficients: tuple[float, ...]) -> Tensor:
    if not -1 <= order <= len(coefficients):
        raise ValueError(f"order must be from 0 to {len(coefficients)}, or -1 for the highest; got {order}")
    z = k * x.square()
    tail = torch.zeros_like(z)
    for coefficient in reversed(coefficients if order == -1 else coefficients[:order]):
        tail = (tail + coefficient) * z
    return x + x * tail
