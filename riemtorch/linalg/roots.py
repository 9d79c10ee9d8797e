"""Inverse roots of positive semidefinite matrices, for preconditioners. A failure gives NaN, not an exception.

Eigenvalues below eps times the largest are rounding error, so they are clamped to that level.
"""

import math

import torch
from torch import Tensor

from riemtorch.linalg.matrices import identity_like
from riemtorch.linalg.precision import float64_device

_NEWTON_STEPS = 100
_NEWTON_TOLERANCE = 1e-6
_NEWTON_RIDGE = 4  # in eps times the norm: the iteration diverges on a negative eigenvalue


def eigh_or_nan(a: Tensor) -> tuple[Tensor, Tensor]:
    """Return `torch.linalg.eigh`, with NaN for a matrix that it cannot decompose."""
    # LAPACK's behaviour on NaN is undefined, and it can fail on very large or small entries.
    peak = a.abs().amax((-2, -1), keepdim=True).clamp_min(torch.finfo(a.dtype).tiny)
    scaled = (a / peak).nan_to_num_(0, 0, 0)
    try:
        values, vectors = torch.linalg.eigh(scaled)
    except torch.linalg.LinAlgError:
        if a.shape[:-2].numel() == 1:
            return torch.full_like(a[..., 0], math.nan), torch.full_like(a, math.nan)
        values, vectors = map(torch.stack, zip(*map(eigh_or_nan, a.flatten(0, -3)), strict=True))
        return values.view(a.shape[:-1]), vectors.view(a.shape)
    return values * peak[..., 0], vectors + 0 * peak


def eigen_inverse_root(a: Tensor, degree: float, ridge: float, eps: float) -> Tensor:
    """Return (A + ridge·I)^(-1/degree), for A known to a relative accuracy of eps, or NaN where that fails."""
    values, vectors = eigh_or_nan(a)
    values = torch.maximum(values.clamp_min(0) + ridge, eps * values[..., -1:])
    return vectors * values[..., None, :] ** (-1 / degree) @ vectors.mT


def newton_inverse_root(a: Tensor, degree: float, ridge: float, eps: float) -> Tensor:
    """Return `eigen_inverse_root` for an integer degree, by the coupled Newton iteration (Guo and Higham 2006)."""
    identity, power = identity_like(a), round(degree)
    peak = a.abs().amax((-2, -1), keepdim=True).clamp_min(ridge)
    a = a / peak
    a = (
        a
        + (_NEWTON_RIDGE * eps * torch.linalg.matrix_norm(a, keepdim=True)).clamp_min(ridge / peak) * identity
    )
    scale = (degree + 1) / (2 * torch.linalg.matrix_norm(a, keepdim=True))
    root, residue = scale ** (1 / degree) * identity, scale * a
    tolerance = min(_NEWTON_TOLERANCE, 64 * torch.finfo(a.dtype).eps)
    for _ in range(_NEWTON_STEPS):
        defect = identity - residue
        if not (defect.abs() > tolerance).any():
            break
        turn = identity + defect / degree
        root, residue = root @ turn, torch.linalg.matrix_power(turn, power) @ residue
    converged = (identity - residue).abs().amax((-2, -1), keepdim=True) <= tolerance
    return torch.where(converged, root * peak ** (-1 / degree), math.nan)


ROOT_METHODS = {"eigh": eigen_inverse_root, "newton": newton_inverse_root}


def inverse_root(a: Tensor, degree: float, ridge: float, method: str = "eigh", wide: bool = False) -> Tensor:
    """Return (A + ridge·I)^(-1/degree) by one of `ROOT_METHODS`, computed in float64 if `wide`.

    Matrices on which that fails are tried again by `eigh`, in float64 on the CPU.
    """
    eps = torch.finfo(a.dtype).eps
    working = a.to(float64_device(a.device)).double() if wide else a
    root = ROOT_METHODS[method](working, degree, ridge, eps).to(a.dtype).to(a.device)
    failed = ~is_finite(root)
    if failed.any():
        root[failed] = (
            eigen_inverse_root(a[failed].cpu().double(), degree, ridge, eps).to(a.dtype).to(a.device)
        )
    return root


def is_finite(a: Tensor) -> Tensor:
    """Return whether all entries of each matrix are finite."""
    return (0 * a).sum((-2, -1)) == 0
