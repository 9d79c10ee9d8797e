"""The metric tr(X⁻¹UX⁻¹V) on positive definite matrices. With X = LL', the frame of U is W = L⁻¹UL⁻ᵀ."""

import torch
from torch import Tensor

from riemtorch.linalg import sym
from riemtorch.linalg.definite import cholesky, congruence, refined_cholesky, solve_lower, whiten
from riemtorch.linalg.differences import EXP, LOG, SQRT
from riemtorch.linalg.matrices import add_product, identity_like
from riemtorch.linalg.spectral import Spectrum, eigenpairs, gram_spectrum, singular_triplets, spectrum
from riemtorch.manifolds.base import Hessian
from riemtorch.manifolds.formulas.symmetric_matrices import saturation


def to_frames(x: Tensor, *tangents: Tensor) -> list[Tensor]:
    lower = cholesky(x)
    return [whiten(lower, u) for u in tangents]


def from_frame(x: Tensor, z: Tensor) -> Tensor:
    return congruence(cholesky(x), z)


def egrad2frame(x: Tensor, u: Tensor) -> Tensor:
    return congruence(cholesky(x).mT, u)


def egrad2rgrad(x: Tensor, u: Tensor) -> Tensor:
    return congruence(x, u)


def acc(x: Tensor, u: Tensor) -> Tensor:
    half = solve_lower(cholesky(x), u)
    return half.mT @ half


def polynomial_step(x: Tensor, u: Tensor, *carried: Tensor) -> list[Tensor]:
    """Return L·P²·L' for P = I + W/2 + W²/8, and the tangents carried to it by the congruence with LPL⁻¹."""
    lower = cholesky(x)
    inverse = solve_lower(lower, identity_like(x))  # products are far cheaper than further solves
    w = congruence(inverse, u)
    square = w @ w
    scale = saturation(square, 2)  # P turns back at W = -2
    change = lower @ (scale / 2 * w + scale.square() / 8 * square)
    moved = lower + change
    return [_moved(x, lower, change), *(congruence(moved, inverse @ v @ inverse.mT) for v in carried)]


def expmap(x: Tensor, u: Tensor) -> Tensor:
    lower = cholesky(x)
    half = spectrum(whiten(lower, u) / 2)
    # A sum keeps the digits of a short step, and a product those of one that shrinks x.
    shrinks = half.values[..., :1] < -0.5
    factor = lower @ half.map(EXP, torch.where(shrinks, half.values.exp(), half.values.expm1()))
    return torch.where(shrinks[..., None], sym(factor @ factor.mT), _moved(x, lower, factor))


def frame_step(x: Tensor, w: Tensor, carried: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Step to Y = FF' for F = L·exp(W/2). F is a parallel frame, a rotation away from Y's Cholesky factor."""
    values, vectors = eigenpairs(w)
    turned = cholesky(x) @ (vectors * values.mul(0.5).exp_().unsqueeze(-2))  # F times the eigenvectors
    y = sym(turned @ turned.mT)
    lower = cholesky(y)
    y = y.add(lower, alpha=0)  # NaN if rounding has made it singular
    if carried is None:
        return y, None
    rotation = solve_lower(lower, turned) @ vectors.mT
    return y, rotation @ carried @ rotation.mT


def hessian_at(x: Tensor, egrad: Tensor) -> Hessian:
    lower = cholesky(x)
    gradient = congruence(lower.mT, egrad)
    return lambda w, response: sym(add_product(lower.mT @ response @ lower, gradient, w))


def separation(x: Tensor, y: Tensor) -> Tensor:
    """Return a matrix whose norm is the distance."""
    return _logarithm(x, y)[1]


def logmap(x: Tensor, y: Tensor) -> Tensor:
    return congruence(*_logarithm(x, y))


def transp(x: Tensor, y: Tensor, v: Tensor) -> Tensor:
    lower = refined_cholesky(x)
    root = gram_spectrum(solve_lower(lower, refined_cholesky(y))).map(SQRT)
    return congruence(lower @ root, whiten(lower, v))


def _logarithm(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return F and log(F⁻¹YF⁻ᵀ), for an F with X = FF'.

    Derivatives are taken in a fixed basis in which x is I and y is diagonal. In any other, they
    would lose digits in proportion to cond(x)·cond(y).
    """
    fixed_x, fixed_y, identity = x.detach(), y.detach(), identity_like(x)
    lower = refined_cholesky(fixed_x)
    logs, values, vectors = _relative_eigenpairs(lower, fixed_x, fixed_y)
    inverse = vectors.mT @ solve_lower(lower, identity)
    drift = cholesky(identity + congruence(inverse, x - fixed_x))  # I, with the derivatives in x
    ratio = whiten(drift, torch.diag_embed(values) + congruence(inverse, y - fixed_y))
    return lower @ vectors @ drift, Spectrum(ratio, values, identity).map(LOG, logs)


def _relative_eigenpairs(lower: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return log Λ, Λ and Q for L⁻¹YL⁻ᵀ: from Y - X if the points are near, and else from Cholesky factors."""
    other = refined_cholesky(y)
    left, singular, _ = singular_triplets(solve_lower(lower, other))
    # The SVD errs by eps times the largest value, so the small ones are measured on the inverse.
    of_inverse = torch.linalg.vector_norm(solve_lower(other, lower @ left), dim=-2)
    is_small = singular / singular[..., :1] < singular[..., -1:] / singular
    singular = torch.where(is_small, 1 / of_inverse, singular)
    _, excess, vectors = spectrum(whiten(lower, y - x))
    near = (excess[..., :1] > -0.5) & (excess[..., -1:] < 1)
    return (
        torch.where(near, excess.log1p(), 2 * singular.log()),
        torch.where(near, 1 + excess, singular.square()),
        torch.where(near[..., None], vectors, left),
    )


def _moved(x: Tensor, lower: Tensor, change: Tensor) -> Tensor:
    """Return (L + D)(L + D)', as a sum that leaves x as it is for D = 0."""
    return sym(x + change @ (2 * lower + change).mT)
