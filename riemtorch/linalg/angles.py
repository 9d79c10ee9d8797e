"""The matrix exponential, the matrix arctangent and the logarithm of a rotation.

None differentiates an eigenvector, so repeated angles are harmless.
"""

import math

import numpy as np
import torch
from torch import Tensor

from riemtorch.linalg.inverses import definite_inverse
from riemtorch.linalg.lu import lu_inverse
from riemtorch.linalg.masks import may_hold
from riemtorch.linalg.matrices import hermitian, identity_like, real_trace_product, skew_hermitian
from riemtorch.linalg.orthogonal import polar_factor
from riemtorch.linalg.readable import can_branch_on
from riemtorch.linalg.transforms import is_tracked

_TAYLOR_RADIUS = 0.25


def _quadrature(count: int) -> tuple[list[float], list[float]]:
    """Return Gauss-Legendre nodes and weights that integrate an even function over [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(2 * count)
    return nodes[count:].tolist(), weights[count:].tolist()


_SINGLE_RULE, _DOUBLE_RULE = _quadrature(6), _quadrature(12)


def _is_double(a: Tensor) -> bool:
    return torch.finfo(a.dtype).eps < 1e-10


def matrix_expm1(a: Tensor, largest: float) -> Tensor:
    """Return exp(A) - I by scaling and squaring, for a Frobenius norm up to `largest`. Well past it gives NaN.

    `torch.matrix_exp` waits for the device, and errs by 3e-11 in float64 at some small norms.
    """
    shape, most = a.shape, math.ceil(math.log2(largest / _TAYLOR_RADIUS))
    a = a.reshape(math.prod(shape[:-2]), *shape[-2:])
    norm = torch.linalg.matrix_norm(a.detach(), keepdim=True)
    halvings = (norm / _TAYLOR_RADIUS).log2().ceil().clamp_min(0)
    a = a * torch.exp2(-halvings).masked_fill(halvings > most, math.nan)
    degree = 12 if _is_double(a) else 7
    result = a / degree
    for k in range(degree - 1, 0, -1):
        result = torch.baddbmm(a, a, result, beta=1 / k, alpha=1 / k)
    if can_branch_on(halvings):
        most = int(halvings.nan_to_num().max().clamp_max(most))
    for k in range(most):
        result = torch.where(halvings > k, torch.baddbmm(result, result, result, beta=2), result)
    return result.view(shape)


def matrix_atan2(sine: Tensor, cosine: Tensor) -> Tensor:
    """Return WΘV*, given W sin(Θ) V* and V cos(Θ) V*, for angles from 0 to π/2.

    With T for the tangent of the half angle, it is 2T ∫₀¹ (I + t²T*T)⁻¹ dt.
    """
    identity = identity_like(cosine)
    tangent = sine @ definite_inverse(identity + cosine)
    nodes, weights = (
        # Filled in on the device, since a copy from the host would wait for it.
        torch.stack([sine.real.new_full((1, 1), value) for value in values])
        for values in (_DOUBLE_RULE if _is_double(sine) else _SINGLE_RULE)
    )
    damped = nodes**2 * (tangent.mH @ tangent).unsqueeze(-3)
    # I is subtracted from the integrand, so that small angles keep all their digits.
    return 2 * (tangent - tangent @ (weights * (damped @ definite_inverse(identity + damped))).sum(-3))


def rotation_log1p(offset: Tensor) -> Tensor:
    """Return a skew-Hermitian logarithm, of least norm, of the rotation I + offset. It is real if that is real."""
    near = torch.linalg.matrix_norm(offset.detach(), keepdim=True) < 1
    sine, cosine = _half_angles(offset)
    sine = torch.where(near, skew_hermitian(offset), sine)
    cosine = torch.where(near, identity_like(offset) + hermitian(offset), cosine)
    angles = skew_hermitian(matrix_atan2(sine, cosine))
    return torch.where(near, angles, 2 * angles)


def squared_angles(offset: Tensor, angles: Tensor) -> Tensor:
    """Return |A|² with shape (…, 1, 1), given A = `rotation_log1p(offset)`.

    Its gradient is 2RA for R = I + offset, even where R rotates some plane by π.
    """
    square = real_trace_product(angles, angles)
    if not is_tracked(offset):
        return square
    fixed, identity = angles.detach(), identity_like(angles)
    widest = math.pi - torch.finfo(angles.dtype).eps ** 0.25
    half_turn = torch.linalg.cholesky_ex(widest**2 * identity + fixed @ fixed).info[..., None, None] != 0
    if not may_hold(half_turn):
        return square
    # At a rotation by π the derivative of A is rounding error. So integrate the known gradient by the
    # trapezoid rule, which gives the right first and second derivatives.
    turn = (identity + offset.detach()).mH @ (offset - offset.detach())
    return torch.where(half_turn, square.detach() + real_trace_product(fixed + angles, turn), square)


def _half_angles(offset: Tensor) -> tuple[Tensor, Tensor]:
    """Return the skew and Hermitian parts of √R for R = I + offset, from the polar form I + R = √R · 2cos(Θ/2)."""
    bisector = 2 * identity_like(offset) + offset
    root = polar_factor(bisector)
    cosine = hermitian(root.mH @ bisector) / 2
    # Next to a half turn the cosine is still accurate, but the root is not: build it again from its parts.
    root = polar_factor(skew_hermitian(root) + cosine + _tie_break(cosine.detach()))
    return skew_hermitian(root), cosine


def _tie_break(cosine: Tensor) -> Tensor:
    """Return a skew matrix that picks a direction in the planes that rotate by π, and is 0 in the others."""
    size, identity = cosine.shape[-1], identity_like(cosine)
    noise = 2 * math.sqrt(size) * torch.finfo(cosine.dtype).eps
    # Invert by LU, since rounding may leave this matrix indefinite, and its condition is 1/eps.
    half_turns = noise * lu_inverse(cosine + noise * identity)
    if cosine.is_complex():
        return 2j * half_turns @ half_turns.mH
    irregular = torch.arange(size * size, dtype=cosine.dtype, device=cosine.device).pow(1.5).sin()
    return half_turns @ skew_hermitian(irregular.view(size, size)) @ half_turns.mH
