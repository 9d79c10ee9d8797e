"""Geometry that the manifolds of orthonormal columns share. Nothing here forms an n×n matrix.

A tangent at X is U = XA + K, with A skew-Hermitian and X*K = 0. Its squared length is β|A|² + |K|².
"""

from collections.abc import Callable

import torch
from torch import Tensor

from riemtorch.linalg.angles import matrix_expm1
from riemtorch.linalg.inverses import inverse
from riemtorch.linalg.lu import determinant_sign
from riemtorch.linalg.matrices import (
    add_product,
    adjoint_for_sums,
    identity_like,
    skew_hermitian,
)
from riemtorch.linalg.orthogonal import cholesky_qr, divide_by_adjoint, gram_factor, polar_factor
from riemtorch.manifolds.checks import ROUNDING

RETRACTIONS = ("qr", "polar", "cayley", "exp")
CANONICAL_WEIGHT = 0.5


def shape_problem(shape: torch.Size) -> str | None:
    if len(shape) >= 2 and shape[-2] < shape[-1]:
        return "a point has no more columns than rows; transpose it, or use constrain(), which does"
    return None


def point_defect(x: Tensor) -> tuple[Tensor, Tensor]:
    identity = identity_like(x.real)
    return x.mH @ x - identity, identity


def largest_defect(x: Tensor) -> Tensor:
    """Return the largest entry of |X*X - I|, as (…, 1, 1)."""
    x = x.detach()
    return (x.mH @ x - identity_like(x)).abs().amax((-2, -1), keepdim=True)


def either_is_outside(x: Tensor, y: Tensor) -> Tensor:
    """Whether a pair has columns that are not orthonormal, by more than rounding explains."""
    return torch.maximum(largest_defect(x), largest_defect(y)) > ROUNDING


def is_reflection(x: Tensor) -> Tensor:
    """Return whether each real square matrix has a negative determinant, as (…, 1, 1)."""
    return determinant_sign(x)[..., None, None] < 0


def fill_origin(zeros: Tensor) -> None:
    zeros.diagonal(dim1=-2, dim2=-1).fill_(1)


def project_tangent(x: Tensor, u: Tensor) -> Tensor:
    overlap = x.mH @ u
    return add_product(u, x, overlap + adjoint_for_sums(overlap), alpha=-0.5)


def scale_rotation(x: Tensor, u: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return the tangent part of U with its A multiplied by `scale`, and twice the old A."""
    overlap = x.mH @ u
    twice = overlap - adjoint_for_sums(overlap)
    return add_product(u, x, torch.add(overlap, twice, alpha=-scale / 2), alpha=-1), twice


def per_point(value: Tensor, x: Tensor, keepdim: bool) -> Tensor:
    """Finish a reduction over both axes that was computed with them kept."""
    value, _ = torch.broadcast_tensors(value, x[..., :1, :1])
    return value if keepdim else value[..., 0, 0]


def retract(retraction: str, x: Tensor, u: Tensor) -> Tensor:
    """Retract by "qr", "polar" or "cayley"."""
    if retraction == "cayley":
        return cholesky_qr(_cayley_rotation(x, u)(x))
    moved = torch.addcmul(x, u, _shortening(u, _longest_retraction(x)))
    return cholesky_qr(moved, overwrite=True) if retraction == "qr" else polar_factor(moved)


def cayley_transport(x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Return the Cayley retraction, and v turned by the same rotation, which keeps its length."""
    rotate = _cayley_rotation(x, u)
    return cholesky_qr(rotate(x)), rotate(v)


def geodesic_end(x: Tensor, u: Tensor, weight: float) -> Tensor:
    """Return the exponential map for β = `weight`."""
    u = u * _shortening(u, _longest_geodesic(u))
    return cholesky_qr(x + geodesic_chord(x, u, weight))


def geodesic_end_tangent(x: Tensor, u: Tensor, y: Tensor, weight: float) -> Tensor:
    """Return the derivative at its end Y of the geodesic exp(tW) X exp(t(1 - 2β)A), W = 2βXAX* + KX* - XK*."""
    a, k = _split(x, u)
    overlap = x.mH @ y
    return x @ (2 * weight * a @ overlap - k.mH @ y) + k @ overlap + (1 - 2 * weight) * y @ a


def geodesic_chord(x: Tensor, u: Tensor, weight: float) -> Tensor:
    """Return expmap(x, u) - x, to full relative accuracy. For any factors K = QR, the end of the geodesic is

    [X Q] exp([[2βA, -K*Q], [R, 0]]) [I; 0] exp((1 - 2β)A).
    """
    (a, k), (n, p), largest = _split(x, u), x.shape[-2:], 2 * _longest_geodesic(u)
    if n == p:
        return x @ matrix_expm1(a, largest)
    # This R makes the exponent all but skew. It is regular even if K is not, and may be held constant.
    lower = gram_factor(k.detach(), shift=8 * torch.finfo(k.dtype).eps, floor=2**-8 / p)
    q = divide_by_adjoint(k, lower)
    top, bottom = torch.cat([2 * weight * a, -k.mH @ q], -1), torch.cat([lower.mH, torch.zeros_like(a)], -1)
    flow = matrix_expm1(torch.cat([top, bottom], -2), largest)[..., :p]
    chord = x @ flow[..., :p, :] + q @ flow[..., p:, :]
    if weight == CANONICAL_WEIGHT:
        return chord
    return chord + (x + chord) @ matrix_expm1((1 - 2 * weight) * a, largest)


def geodesic_bend(x: Tensor, u: Tensor, v: Tensor, weight: float) -> Tensor:
    """Return the tangent part of a geodesic's acceleration, as a symmetric bilinear form."""
    (a, k), (other_a, other_k) = _split(x, u), _split(x, v)
    return (1 - weight) * (k @ other_a + other_k @ a)


def bending(x: Tensor, egrad: Tensor, weight: float) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a function of (u, base) that adds the connection's term of a Hessian product to `base`.

    That is half the gradient in u of <egrad, the geodesic's acceleration>, up to a normal part.
    """
    overlap = x.mH @ egrad
    twice_normal = overlap + overlap.mH
    if weight == 1:
        return lambda u, base: add_product(base, u, twice_normal, alpha=-0.5)
    outside = egrad - x @ overlap

    def add(u: Tensor, base: Tensor) -> Tensor:
        a, k = _split(x, u)
        turning = x @ skew_hermitian(k.mH @ egrad) - outside @ a
        return add_product(base, u, twice_normal, alpha=-0.5).add(turning, alpha=1 - weight)

    return add


def _split(x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    """Return A and K of the tangent U = XA + K."""
    overlap = x.mH @ u
    return skew_hermitian(overlap), u - x @ overlap


def _cayley_rotation(x: Tensor, u: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the map V ↦ (I - W/2)⁻¹(I + W/2)V for W = XAX* + KX* - XK*, made with one p×p inverse.

    This W has WX = U. The better known UX* - XU* would turn twice as fast within the span of X.
    """
    a, k = _split(x, u * _shortening(u, _longest_retraction(x)))
    lift = (2 * x + k) @ inverse(identity_like(a) - a / 2 + k.mH @ k / 4)

    def rotate(v: Tensor) -> Tensor:
        inside = x.mH @ v
        return v - 2 * x @ inside + lift @ (inside - k.mH @ v / 2)

    return rotate


def _longest_retraction(like: Tensor) -> float:
    """Return the length past which I + U*U is singular to rounding, and a retraction is all but at its limit."""
    return 0.5 * torch.finfo(like.dtype).eps ** -0.5


def _longest_geodesic(like: Tensor) -> float:
    """Return the length past which rounding has taken two thirds of the digits of the end point."""
    return torch.finfo(like.dtype).eps ** (-2 / 3)


def _shortening(u: Tensor, longest: float) -> Tensor:
    """Return the factor, at most 1, that cuts u to this length."""
    return (longest / torch.linalg.matrix_norm(u.detach(), keepdim=True)).clamp_max(1)
