"""The operations of `Stereographic` as functions of the curvature k, under geoopt's names.

k < 0 is the Poincaré ball of radius 1/√-k, and k > 0 a sphere. A tensor k carries gradients, and may hold both
signs and zero. Results have the points' dtype, and may round onto the ball's boundary: `project` moves them inside.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg.matrices import at_least_float32, working_dtype
from riemtorch.manifolds.internals.tunable import Number, plain_number
from riemtorch.manifolds.stereographic.curvature import LANDING_MARGINS, Curvature, boundary_margin
from riemtorch.manifolds.stereographic.manifold import Stereographic

_SPACE: Any = Stereographic()


def _space(k: Number) -> Any:
    return _SPACE._with_number(k)


def project(x: Tensor, *, k: Number, dim: int = -1, eps: float = -1) -> Tensor:
    """Where k < 0, shorten x to a length of at most (1 - eps)/√-k, so that it lies inside the ball.

    Args:
        x: Vectors of shape (…, d).
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.
        eps: The margin to the boundary, as a fraction of the radius. A negative value means 4e-3, or 1e-5 in
            float64.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.project(torch.tensor([3.0, 4.0]), k=-1.0, eps=0.1)
        tensor([0.5400, 0.7200])
    """
    dtype = working_dtype(x.dtype)
    inside = 1 - (LANDING_MARGINS[dtype] if eps < 0 else eps)
    # A retraction stops at the rim of its ball, so take it in a ball of that size.
    smaller = _space(_widened(k) * ((1 - boundary_margin(dtype)) / inside) ** 2)
    return smaller.retr(torch.zeros_like(x), x, dim=dim)


def lambda_x(x: Tensor, *, k: Number, keepdim: bool = False, dim: int = -1) -> Tensor:
    """Return the conformal factor λ = 2/(1 + k|x|²), by which the metric scales Euclidean lengths at x.

    Args:
        x: Points of shape (…, d).
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        keepdim: Whether the result keeps the axis `dim`, with size 1.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.lambda_x(torch.tensor([0.5, 0.5]), k=-1.0)
        tensor(4.)
    """
    return _space(k).lambda_x(x, keepdim=keepdim, dim=dim)


def inner(x: Tensor, u: Tensor, v: Tensor, *, k: Number, keepdim: bool = False, dim: int = -1) -> Tensor:
    """Return the inner product λ²·u·v of two tangent vectors at x.

    Args:
        x: Points of shape (…, d).
        u: Tangent vectors at `x`.
        v: Tangent vectors at `x`.
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        keepdim: Whether the result keeps the axis `dim`, with size 1.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> x, u = torch.tensor([0.5, 0.5]), torch.tensor([1.0, 0.0])
        >>> smath.inner(x, u, u, k=-1.0)
        tensor(16.)
    """
    return _space(k).inner(x, u, v, keepdim=keepdim, dim=dim)


def norm(x: Tensor, u: Tensor, *, k: Number, keepdim: bool = False, dim: int = -1) -> Tensor:
    """Return the length λ·|u| of a tangent vector at x.

    Args:
        x: Points of shape (…, d).
        u: Tangent vectors at `x`.
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        keepdim: Whether the result keeps the axis `dim`, with size 1.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.norm(torch.tensor([0.5, 0.5]), torch.tensor([3.0, 4.0]), k=-1.0)
        tensor(20.)
    """
    return _space(k).norm(x, u, keepdim=keepdim, dim=dim)


def egrad2rgrad(x: Tensor, grad: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Return the Riemannian gradient at x, which is the Euclidean one divided by λ².

    Args:
        x: Points of shape (…, d).
        grad: The Euclidean gradient.
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.egrad2rgrad(torch.tensor([0.5, 0.5]), torch.tensor([16.0, 32.0]), k=-1.0)
        tensor([1., 2.])
    """
    return _space(k).egrad2rgrad(x, grad, dim=dim)


def dist(x: Tensor, y: Tensor, *, k: Number, keepdim: bool = False, dim: int = -1) -> Tensor:
    """Return the geodesic distance between x and y.

    Args:
        x: Points of shape (…, d).
        y: Points that broadcast against `x`.
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        keepdim: Whether the result keeps the axis `dim`, with size 1.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.dist(torch.tensor([1.0, 0.0]), torch.tensor([0.0, 1.0]), k=1.0)  # π/2, along the equator
        tensor(1.5708)
    """
    return _space(k).dist(x, y, keepdim=keepdim, dim=dim)


def dist0(x: Tensor, *, k: Number, keepdim: bool = False, dim: int = -1) -> Tensor:
    """Return the geodesic distance from the origin to x.

    Args:
        x: Points of shape (…, d).
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        keepdim: Whether the result keeps the axis `dim`, with size 1.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.dist0(torch.tensor([0.5, 0.0]), k=-1.0)  # 2·artanh(1/2) = log 3
        tensor(1.0986)
    """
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
    """Return the distance from x to the geodesic hyperplane through p with normal a.

    Args:
        x: Points of shape (…, d).
        p: A point of the hyperplane.
        a: The normal vector at `p`, of any length.
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        keepdim: Whether the result keeps the axis `dim`, with size 1.
        signed: Whether the distance is negative on the side that `a` points away from.
        scaled: Whether to multiply the distance by the Euclidean length of `a`.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> x, a = torch.tensor([-0.5, 0.0]), torch.tensor([1.0, 0.0])
        >>> smath.dist2plane(x, torch.zeros(2), a, k=-1.0, signed=True)  # -log 3
        tensor(-1.0986)
    """
    return _space(k).dist2plane(x, p, a, keepdim=keepdim, signed=signed, scaled=scaled, dim=dim)


def expmap(x: Tensor, u: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Return the end of the geodesic that leaves x with velocity u.

    Args:
        x: Points of shape (…, d).
        u: Tangent vectors at `x`.
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> x, u = torch.tensor([0.5, 0.5]), torch.tensor([-0.3, 0.4])
        >>> smath.dist(x, smath.expmap(x, u, k=-1.0), k=-1.0).round(decimals=3)  # the length of u
        tensor(2.)
    """
    return _space(k).expmap(x, u, project=False, dim=dim)


def expmap0(u: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Return the end of the geodesic that leaves the origin with velocity u.

    Args:
        u: Tangent vectors at the origin, of shape (…, d). Their length in the metric is 2|u|.
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.expmap0(torch.tensor([1.0, 0.0]), k=-1.0)  # tanh 1
        tensor([0.7616, 0.0000])
    """
    return _space(k).expmap0(u, project=False, dim=dim)


def logmap(x: Tensor, y: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Return the shortest tangent vector u at x for which `expmap(x, u)` is y.

    Args:
        x: Points of shape (…, d).
        y: Points that broadcast against `x`.
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> x, y = torch.tensor([0.5, 0.0]), torch.tensor([0.1, 0.2])
        >>> smath.expmap(x, smath.logmap(x, y, k=-1.0), k=-1.0)
        tensor([0.1000, 0.2000])
    """
    return _space(k).logmap(x, y, dim=dim)


def logmap0(y: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Return the shortest tangent vector u at the origin for which `expmap0(u)` is y.

    Args:
        y: Points of shape (…, d).
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.logmap0(torch.tensor([1.0, 0.0]), k=1.0)  # π/4
        tensor([0.7854, 0.0000])
    """
    return _space(k).logmap0(y, dim=dim)


def geodesic(t: Number, x: Tensor, y: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Return the point at time t of the shortest geodesic that is at x when t = 0, and at y when t = 1.

    Args:
        t: A number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        x: Points of shape (…, d).
        y: Points that broadcast against `x`.
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.geodesic(0.5, torch.zeros(2), torch.tensor([0.8, 0.0]), k=-1.0)
        tensor([0.5000, 0.0000])
    """
    return _space(k).geodesic(t, x, y, dim=dim)


def geodesic_unit(t: Number, x: Tensor, u: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Return the point at distance t from x in the direction of u.

    Args:
        t: A number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        x: Points of shape (…, d).
        u: Tangent vectors at `x`, of any length.
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> x, u = torch.tensor([0.5, 0.0]), torch.tensor([0.0, 7.0])
        >>> smath.dist(x, smath.geodesic_unit(1.5, x, u, k=-1.0), k=-1.0)
        tensor(1.5000)
    """
    return _space(k).geodesic_unit(t, x, u, project=False, dim=dim)


def parallel_transport(x: Tensor, y: Tensor, v: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Move the tangent vector v from x to y by parallel transport along their geodesic.

    Args:
        x: Points of shape (…, d).
        y: Points that broadcast against `x`.
        v: Tangent vectors at `x`.
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> x, y, v = torch.tensor([0.5, 0.5]), torch.tensor([0.1, -0.2]), torch.tensor([0.3, 0.0])
        >>> smath.norm(x, v, k=-1.0), smath.norm(y, smath.parallel_transport(x, y, v, k=-1.0), k=-1.0)
        (tensor(1.2000), tensor(1.2000))
    """
    return _space(k).transp(x, y, v, dim=dim)


def parallel_transport0(y: Tensor, v: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Move the tangent vector v from the origin to y by parallel transport.

    Args:
        y: Points of shape (…, d).
        v: Tangent vectors at the origin.
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.parallel_transport0(torch.tensor([0.5, 0.5]), torch.tensor([2.0, 4.0]), k=-1.0)
        tensor([1., 2.])
    """
    return _space(k).transp0(y, v, dim=dim)


def parallel_transport0back(x: Tensor, v: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Move the tangent vector v from x to the origin by parallel transport.

    Args:
        x: Points of shape (…, d).
        v: Tangent vectors at `x`.
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.parallel_transport0back(torch.tensor([0.5, 0.5]), torch.tensor([1.0, 2.0]), k=-1.0)
        tensor([2., 4.])
    """
    return _space(k).transp0back(x, v, dim=dim)


def mobius_add(x: Tensor, y: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Return the Möbius sum x ⊕ y: the image of y under the translation that takes the origin to x.

    Args:
        x: Points of shape (…, d).
        y: Points that broadcast against `x`.
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> x = torch.tensor([0.5, 0.0])
        >>> smath.mobius_add(x, x, k=-1.0)  # as velocities add in relativity
        tensor([0.8000, 0.0000])
    """
    return _space(k).mobius_add(x, y, project=False, dim=dim)


def mobius_sub(x: Tensor, y: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Return the Möbius difference x ⊕ -y.

    Args:
        x: Points of shape (…, d).
        y: Points that broadcast against `x`.
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.mobius_sub(torch.tensor([0.8, 0.0]), torch.tensor([0.5, 0.0]), k=-1.0)
        tensor([0.5000, 0.0000])
    """
    return _space(k).mobius_sub(x, y, project=False, dim=dim)


def mobius_coadd(x: Tensor, y: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Return the Möbius cosum x ⊞ y = x ⊕ gyr[x, -y]y. It is commutative, and `mobius_sub` undoes it.

    Args:
        x: Points of shape (…, d).
        y: Points that broadcast against `x`.
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> x, y = torch.tensor([0.1, 0.2]), torch.tensor([0.5, 0.0])
        >>> smath.mobius_sub(smath.mobius_coadd(x, y, k=-1.0), y, k=-1.0)
        tensor([0.1000, 0.2000])
    """
    return _space(k).mobius_coadd(x, y, project=False, dim=dim)


def mobius_cosub(x: Tensor, y: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Return the Möbius codifference x ⊞ -y, which undoes `mobius_add`.

    Args:
        x: Points of shape (…, d).
        y: Points that broadcast against `x`.
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> x, y = torch.tensor([0.1, 0.2]), torch.tensor([0.5, 0.0])
        >>> smath.mobius_cosub(smath.mobius_add(x, y, k=-1.0), y, k=-1.0)
        tensor([0.1000, 0.2000])
    """
    return _space(k).mobius_cosub(x, y, project=False, dim=dim)


def gyration(a: Tensor, b: Tensor, u: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Return gyr[a, b]u, where gyr[a, b] is the rotation with a ⊕ (b ⊕ u) = (a ⊕ b) ⊕ gyr[a, b]u.

    Args:
        a: Points of shape (…, d).
        b: Points that broadcast against `a`.
        u: The vectors to rotate.
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> a, b = torch.tensor([0.5, 0.0]), torch.tensor([0.0, 0.5])
        >>> turned = smath.gyration(a, b, smath.mobius_add(b, a, k=-1.0), k=-1.0)
        >>> torch.allclose(turned, smath.mobius_add(a, b, k=-1.0))
        True
    """
    return _space(k).gyration(a, b, u, dim=dim)


def mobius_scalar_mul(r: Number, x: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Return r ⊗ x: the point on the ray through x that is r times as far from the origin.

    Args:
        r: A number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        x: Points of shape (…, d).
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.mobius_scalar_mul(2.0, torch.tensor([0.5, 0.0]), k=-1.0)
        tensor([0.8000, 0.0000])
    """
    return _space(k).mobius_scalar_mul(r, x, project=False, dim=dim)


def mobius_pointwise_mul(w: Tensor, x: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Multiply each coordinate by a factor in the tangent space at the origin: `expmap0(w * logmap0(x))`.

    Args:
        w: The factors, which broadcast against `x`.
        x: Points of shape (…, d).
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.mobius_pointwise_mul(torch.tensor([2.0, 3.0]), torch.tensor([0.5, 0.0]), k=-1.0)
        tensor([0.8000, 0.0000])
    """
    return _space(k).mobius_pointwise_mul(w, x, project=False, dim=dim)


def mobius_matvec(m: Tensor, x: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Multiply by a matrix in the tangent space at the origin: `expmap0(m @ logmap0(x))`.

    Args:
        m: A matrix of shape (out, d), or if `dim` is the last axis a batch of them.
        x: Points of shape (…, d).
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> m = torch.tensor([[0.0, 0.0], [2.0, 0.0]])
        >>> smath.mobius_matvec(m, torch.tensor([0.5, 0.0]), k=-1.0)
        tensor([0.0000, 0.8000])
    """
    return _space(k).mobius_matvec(m, x, project=False, dim=dim)


def mobius_fn_apply(
    fn: Callable[..., Tensor], x: Tensor, *args: Any, k: Number, dim: int = -1, **kwargs: Any
) -> Tensor:
    """Apply a function in the tangent space at the origin: `expmap0(fn(logmap0(x), *args, **kwargs))`.

    Args:
        fn: A function from tangent vectors to tangent vectors.
        x: Points of shape (…, d).
        *args: Further arguments of `fn`.
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.
        **kwargs: Keyword arguments of `fn`.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.mobius_fn_apply(torch.mul, torch.tensor([0.5, 0.0]), 2.0, k=-1.0)
        tensor([0.8000, 0.0000])
    """
    return mobius_fn_apply_chain(x, lambda u: fn(u, *args, **kwargs), k=k, dim=dim)


def mobius_fn_apply_chain(x: Tensor, *fns: Callable[[Tensor], Tensor], k: Number, dim: int = -1) -> Tensor:
    """Apply several functions in turn, between one `logmap0` and one `expmap0`.

    Args:
        x: Points of shape (…, d).
        *fns: Functions from tangent vectors to tangent vectors.
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.mobius_fn_apply_chain(torch.tensor([-0.5, 0.0]), torch.abs, lambda u: 2 * u, k=-1.0)
        tensor([0.8000, 0.0000])
    """
    return _space(k).mobius_fn_apply_chain(x, *fns, project=False, dim=dim)


def mobiusify(fn: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Turn a function of vectors into one of points, which calls it through `mobius_fn_apply`.

    Args:
        fn: A function from tangent vectors to tangent vectors. The result also takes the keywords `k` and `dim`.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> double = smath.mobiusify(lambda u: 2 * u)
        >>> double(torch.tensor([0.5, 0.0]), k=-1.0)
        tensor([0.8000, 0.0000])
    """

    @functools.wraps(fn)
    def on_points(x: Tensor, *args: Any, k: Number, dim: int = -1, **kwargs: Any) -> Tensor:
        return mobius_fn_apply(fn, x, *args, k=k, dim=dim, **kwargs)

    return on_points


def antipode(x: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Return the point that is farthest from x if k > 0, and -x otherwise.

    Args:
        x: Points of shape (…, d).
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.antipode(torch.tensor([0.3, 0.4]), k=1.0)
        tensor([-1.2000, -1.6000])
    """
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
    """Return the weighted gyromidpoint of points, an average that has a closed form.

    Args:
        xs: The points, of shape (…, d).
        weights: Weights that broadcast against `xs` without its axis `dim`. None means equal weights.
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        reducedim: The axes to average over, along which k must not vary. None means all but `dim`.
        dim: The axis of the coordinates.
        keepdim: Whether the result keeps the axes `reducedim`, with size 1.
        lincomb: Whether to multiply the midpoint by the sum of the weights, with `mobius_scalar_mul`.
        posweight: Whether to read a negative weight as a positive one on the antipode.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.weighted_midpoint(torch.tensor([[0.0, 0.0], [0.8, 0.0]]), k=-1.0)
        tensor([0.5000, 0.0000])
    """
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
    """Project a point of the sphere or hyperboloid of radius 1/√|k| to its stereographic coordinates.

    Args:
        x: Points of shape (…, d + 1). The last coordinate is along the axis of projection.
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.sproj(torch.tensor([0.8, 0.0, 0.6]), k=1.0)
        tensor([0.5000, 0.0000])
    """
    return _space(k).sproj(x, dim=dim)


def inv_sproj(x: Tensor, *, k: Number, dim: int = -1) -> Tensor:
    """Map stereographic coordinates to the sphere or hyperboloid in d + 1 dimensions. It undoes `sproj`.

    Args:
        x: Points of shape (…, d).
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along `dim`.
        dim: The axis of the coordinates.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.inv_sproj(torch.tensor([0.5, 0.0]), k=1.0)
        tensor([0.8000, 0.0000, 0.6000])
    """
    return _space(k).inv_sproj(x, dim=dim)


# The functions below act on each entry by itself, and k may have any shape that broadcasts against x.


def tan_k(x: Tensor, k: Number) -> Tensor:
    """Return tan(√k·x)/√k, which is x for k = 0, and tanh(√-k·x)/√-k for k < 0.

    Args:
        x: A tensor of any shape.
        k: The curvature: a number, or a tensor that broadcasts against `x`.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.tan_k(torch.tensor(1.0), torch.tensor([-1.0, 0.0, 1.0]))  # tanh 1, 1, tan 1
        tensor([0.7616, 1.0000, 1.5574])
    """
    return _odd(Curvature.tan_ratio, x, k)


def artan_k(x: Tensor, k: Number) -> Tensor:
    """Return the inverse of `tan_k`. For k < 0 it is finite at |x| = 1/√-k, and NaN well beyond that.

    Args:
        x: A tensor of any shape.
        k: The curvature: a number, or a tensor that broadcasts against `x`.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.artan_k(torch.tensor(1.0), 1.0)  # π/4
        tensor(0.7854)
    """
    return _odd(Curvature.arctan_ratio, x, k)


def sin_k(x: Tensor, k: Number) -> Tensor:
    """Return sin(√k·x)/√k, which is x for k = 0, and sinh(√-k·x)/√-k for k < 0.

    Args:
        x: A tensor of any shape.
        k: The curvature: a number, or a tensor that broadcasts against `x`.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.sin_k(torch.tensor(1.0), torch.tensor([-1.0, 0.0, 1.0]))  # sinh 1, 1, sin 1
        tensor([1.1752, 1.0000, 0.8415])
    """
    return _odd(Curvature.sin_ratio, x, k)


def arsin_k(x: Tensor, k: Number) -> Tensor:
    """Return the inverse of `sin_k`. For k > 0, an |x| above 1/√k counts as 1/√k.

    Args:
        x: A tensor of any shape.
        k: The curvature: a number, or a tensor that broadcasts against `x`.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.arsin_k(torch.tensor(0.5), 1.0)  # π/6
        tensor(0.5236)
    """
    return _odd(lambda curvature, square: curvature.arc_ratio(square, lambda: 1 - curvature.k * square), x, k)


def tan_k_zero_taylor(x: Tensor, k: Number, order: int = -1) -> Tensor:
    """Return the Taylor polynomial of `tan_k` in k about 0.

    Args:
        x: A tensor of any shape.
        k: The curvature: a number, or a tensor that broadcasts against `x`.
        order: The highest power of k, from 0 to 5. -1 means 5.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.tan_k_zero_taylor(torch.tensor(1.0), 0.3, order=1)  # x + kx³/3
        tensor(1.1000)
    """
    return _taylor(x, k, order, (1 / 3, 2 / 15, 17 / 315, 62 / 2835, 1382 / 155925))


def artan_k_zero_taylor(x: Tensor, k: Number, order: int = -1) -> Tensor:
    """Return the Taylor polynomial of `artan_k` in k about 0.

    Args:
        x: A tensor of any shape.
        k: The curvature: a number, or a tensor that broadcasts against `x`.
        order: The highest power of k, from 0 to 5. -1 means 5.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.artan_k_zero_taylor(torch.tensor(1.0), 0.3, order=1)  # x - kx³/3
        tensor(0.9000)
    """
    return _taylor(x, k, order, (-1 / 3, 1 / 5, -1 / 7, 1 / 9, -1 / 11))


def sin_k_zero_taylor(x: Tensor, k: Number, order: int = -1) -> Tensor:
    """Return the Taylor polynomial of `sin_k` in k about 0.

    Args:
        x: A tensor of any shape.
        k: The curvature: a number, or a tensor that broadcasts against `x`.
        order: The highest power of k, from 0 to 5. -1 means 5.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.sin_k_zero_taylor(torch.tensor(1.0), 0.3, order=1)  # x - kx³/6
        tensor(0.9500)
    """
    return _taylor(x, k, order, (-1 / 6, 1 / 120, -1 / 5040, 1 / 362880, -1 / 39916800))


def arsin_k_zero_taylor(x: Tensor, k: Number, order: int = -1) -> Tensor:
    """Return the Taylor polynomial of `arsin_k` in k about 0.

    Args:
        x: A tensor of any shape.
        k: The curvature: a number, or a tensor that broadcasts against `x`.
        order: The highest power of k, from 0 to 5. -1 means 5.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.arsin_k_zero_taylor(torch.tensor(1.0), 0.3, order=1)  # x + kx³/6
        tensor(1.0500)
    """
    return _taylor(x, k, order, (1 / 6, 3 / 40, 5 / 112, 35 / 1152, 63 / 2816))


def tanh(x: Tensor) -> Tensor:
    """Return `torch.tanh(x)`.

    Args:
        x: A tensor of any shape.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.tanh(torch.tensor(1.0))
        tensor(0.7616)
    """
    return torch.tanh(x)


def artanh(x: Tensor) -> Tensor:
    """Return `torch.atanh` of x, which is first clamped to ±(1 - eps) so that the result is finite.

    Args:
        x: A floating-point tensor of any shape.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.artanh(torch.tensor([0.5, 1.0]))
        tensor([0.5493, 8.3178])
    """
    largest = 1 - torch.finfo(x.dtype).eps
    return torch.atanh(x.clamp(-largest, largest))


def arsinh(x: Tensor) -> Tensor:
    """Return `torch.asinh(x)`.

    Args:
        x: A tensor of any shape.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.arsinh(torch.tensor(0.75))  # log 2
        tensor(0.6931)
    """
    return torch.asinh(x)


def sign(x: Tensor) -> Tensor:
    """Return -1 where x is negative, and 1 elsewhere, 0 included.

    Args:
        x: A tensor of any shape.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.sign(torch.tensor([-2.0, 0.0, 3.0]))
        tensor([-1.,  1.,  1.])
    """
    return torch.ones_like(x).masked_fill(x < 0, -1)


def abs_zero_grad(x: Tensor) -> Tensor:
    """Return |x|, with a gradient of 1 at 0.

    Args:
        x: A tensor of any shape.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> torch.func.grad(smath.abs_zero_grad)(torch.tensor(0.0))
        tensor(1.)
    """
    return sign(x) * x


def sabs(x: Tensor, eps: float = 1e-15) -> Tensor:
    """Return |x| + eps, which is a safe divisor.

    Args:
        x: A tensor of any shape.
        eps: The amount to add.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.sabs(torch.tensor([-1.0, 0.0]), eps=0.5).tolist()
        [1.5, 0.5]
    """
    return x.abs() + eps


def clamp_abs(x: Tensor, eps: float = 1e-15) -> Tensor:
    """Move each entry away from 0 by eps. Zero becomes eps.

    Args:
        x: A tensor of any shape.
        eps: The amount to add to the absolute value.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.clamp_abs(torch.tensor([-1.0, 0.0]), eps=0.5).tolist()
        [-1.5, 0.5]
    """
    return sign(x) * sabs(x, eps)


def list_range(end: int) -> list[int]:
    """Return `list(range(end))`.

    Args:
        end: The number of items.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.list_range(3)
        [0, 1, 2]
    """
    return list(range(end))


def drop_dims(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    """Return the tensor without the given axes of size 1.

    Args:
        tensor: Any tensor.
        dims: The axes to remove. One whose size is not 1 is kept.

    Examples:
        >>> import riemtorch.manifolds.stereographic.math as smath
        >>> smath.drop_dims(torch.zeros(1, 3, 1), [0, 2]).shape
        torch.Size([3])
    """
    return tensor.squeeze(tuple(dims))


def _widened(k: Number) -> Number:
    return at_least_float32(k) if isinstance(k, Tensor) else k


def _odd(ratio: Callable[[Curvature, Tensor], Tensor], x: Tensor, k: Number) -> Tensor:
    """Return x·ratio(x²), computed in at least float32."""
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
