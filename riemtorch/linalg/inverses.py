"""Inverses that never wait for the device. On CUDA an LU factorisation does, at all but the smallest sizes."""

import torch
from torch import Tensor

from riemtorch.linalg.lu import lu_inverse
from riemtorch.linalg.matrices import identity_like
from riemtorch.linalg.orthogonal import divide_by_adjoint, gram_factor
from riemtorch.linalg.readable import can_branch_on
from riemtorch.linalg.triangular import cholesky_solve, solve_triangular


def inverse(a: Tensor) -> Tensor:
    """Return the inverse, to a relative error of about eps·cond(A), as by LU. The squared norm must be finite.

    The normal equations would square the condition number. A shifted pass of Cholesky-QR first
    lowers it by a factor of about √eps, which leaves them harmless while |A|·|A⁻¹| is below 0.1/eps.
    """
    if can_branch_on(a):
        return lu_inverse(a)
    lower = gram_factor(a, shift=8 * torch.finfo(a.dtype).eps)
    conditioned = divide_by_adjoint(a, lower)
    return solve_triangular(
        lower.mH, cholesky_solve(gram_factor(conditioned, shift=0), conditioned.mH), upper=True
    )


def definite_inverse(a: Tensor) -> Tensor:
    """Return the inverse of a Hermitian positive definite matrix."""
    if can_branch_on(a):
        return lu_inverse(a)
    return inverse_from_cholesky(torch.linalg.cholesky_ex(a).L)


def inverse_from_cholesky(lower: Tensor) -> Tensor:
    """Return the inverse of LL* from its lower triangular factor L."""
    half = solve_triangular(lower, identity_like(lower), upper=False)
    return half.mH @ half
