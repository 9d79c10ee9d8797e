"""Cholesky factors, tests of positive definiteness, and projection onto the positive definite matrices."""

import math

import torch
from torch import Tensor

from riemtorch.linalg.differences import ScalarFunction
from riemtorch.linalg.matrices import at_least_float32, identity_like, sym
from riemtorch.linalg.readable import can_branch_on
from riemtorch.linalg.spectral import spectrum
from riemtorch.linalg.triangular import solve_triangular

_ABS = ScalarFunction(torch.abs)
# The least eigenvalue of a projected matrix, relative to its largest. A step of 1e-4 is then not lost to rounding.
_LEAST_EIGENVALUE = {torch.float32: 4e-3, torch.float64: 1e-5}
SOUND = 0.75
"""The fraction of `margin` by which a valid point must clear the boundary. A step clears it by all of `margin`."""


def cholesky(a: Tensor) -> Tensor:
    """Return the lower Cholesky factor, or NaN for a matrix that is not positive definite."""
    lower, failure = torch.linalg.cholesky_ex(a)
    if can_branch_on(a) and not (failure.any() if failure.ndim else failure):
        return lower
    return lower.masked_fill(failure[..., None, None] != 0, math.nan)


def refined_cholesky(a: Tensor) -> Tensor:
    """Return `cholesky` of a real matrix, after a Newton step that restores the digits of small eigenvalues."""
    lower = cholesky(a)
    fixed = lower.detach()
    # Split off the leading bits of each row: so few that their products, and so the residual, are exact.
    bits = math.floor(-math.log2(torch.finfo(a.dtype).eps) / 2) - 1
    unit = (torch.linalg.vector_norm(fixed, dim=-1, keepdim=True).log2().ceil() - bits).exp2()
    head = (fixed / unit).round() * unit
    residual = (a.detach() - head @ head.mT) - (fixed - head) @ (fixed + head).mT
    error = whiten(fixed, residual)
    # Skip the step for a matrix that is too near to singular for it to converge.
    error = error.masked_fill(torch.linalg.matrix_norm(error, keepdim=True) > 0.5, 0)
    return lower + fixed @ (error.tril() - error * identity_like(a) / 2)


def solve_lower(lower: Tensor, b: Tensor) -> Tensor:
    return solve_triangular(lower, b, upper=False)


def whiten(lower: Tensor, u: Tensor) -> Tensor:
    """Return L⁻¹·sym(U)·L⁻ᵀ. The transpose is not conjugated, even for complex matrices."""
    return sym(solve_lower(lower, solve_lower(lower, u).mT))


def congruence(factor: Tensor, u: Tensor) -> Tensor:
    """Return F·sym(U)·Fᵀ."""
    return sym(factor @ u @ factor.mT)


def is_definite(a: Tensor) -> Tensor:
    """Return whether each matrix has a Cholesky factor, with shape (…, 1, 1)."""
    return torch.linalg.cholesky_ex(at_least_float32(a.detach())).info[..., None, None] == 0


def margin(size: int, dtype: torch.dtype) -> float:
    """Return how far rounding can move the eigenvalues of a matrix with a unit diagonal."""
    return 2 * math.sqrt(size) * torch.finfo(dtype).eps


def is_soundly_definite(a: Tensor, share: float = SOUND) -> Tensor:
    """Return whether each matrix stays positive definite when its diagonal shrinks by `share`·`margin`.

    Many singular matrices pass `is_definite`, because of rounding error.
    """
    a = at_least_float32(a.detach())
    return is_definite(a * (1 - share * margin(a.shape[-1], a.dtype) * identity_like(a)))


def keep_definite(a: Tensor, dtype: torch.dtype) -> Tensor:
    """Round a semidefinite matrix to dtype, raising its diagonal if it is within rounding of singular."""
    safe = is_soundly_definite(a.to(dtype), share=1)
    if can_branch_on(a) and safe.all():
        return a.to(dtype)
    return torch.where(safe, a, a * (1 + 2 * margin(a.shape[-1], dtype) * identity_like(a))).to(dtype)


def make_definite(a: Tensor, *, barely: bool = False) -> Tensor:
    """Return sym(A) if it passes `is_soundly_definite`, and otherwise a positive definite replacement.

    The replacement has the absolute values of the eigenvalues. Small ones are raised until short steps can move
    them, or with `barely` until they are just above rounding error.
    """
    at = spectrum(at_least_float32(a))
    largest = at.values.abs().amax(-1, keepdim=True)
    least = 4 * margin(a.shape[-1], largest.dtype) if barely else _LEAST_EIGENVALUE[largest.dtype]
    floor = (least * largest).masked_fill(largest == 0, 1)
    reflected = keep_definite(sym(at.map(_ABS, torch.maximum(at.values.abs(), floor))), a.dtype)
    symmetric = at.matrix.to(a.dtype)
    return torch.where(is_soundly_definite(symmetric), symmetric, reflected)
