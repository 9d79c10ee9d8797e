"""Solves with the Gram matrix of a tall factor. They use no eigenvectors, so repeated eigenvalues are harmless."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from riemtorch.linalg.inverses import definite_inverse
from riemtorch.linalg.matrices import identity_like
from riemtorch.linalg.triangular import solve_triangular


def frobenius(a: Tensor) -> Tensor:
    """Return the detached Frobenius norm of each matrix, clamped so that its square is a safe divisor."""
    return torch.linalg.matrix_norm(a.detach(), keepdim=True).clamp_min(torch.finfo(a.dtype).tiny ** 0.5)


def basis_and_root(a: Tensor) -> tuple[Tensor, Tensor]:
    """Return Q and a lower triangular C with A = QC', by two shifted passes of Cholesky-QR.

    Q is orthonormal up to condition numbers of about eps^(-1/2). It shrinks along weaker
    directions, so that C stays invertible when A loses rank.
    """
    eps, scale = torch.finfo(a.dtype).eps, frobenius(a)
    basis, root = a / scale, scale * identity_like(a)
    for shift in (8 * eps, 2 * math.sqrt(a.shape[-1]) * eps):
        lower = torch.linalg.cholesky_ex(_shifted(basis.mT @ basis, shift)).L
        basis, root = solve_triangular(lower.mT, basis, upper=True, left=False), root @ lower
    return basis, root


def lyapunov_solver(a: Tensor, bound: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function from C to the X with AX + XA = C, for symmetric A with eigenvalues in [0, bound].

    A is shifted by 4·eps·bound, so refine the solution where A is ill-conditioned. Newton's iteration
    for the sign of [[A, C], [0, -A]] is scaled for the worst spectrum, which fixes its number of steps:
    unlike `eigh`, it never waits for the device.
    """
    eps = torch.finfo(a.dtype).eps
    low, high, gain, inverses = 2 * eps, 1.0, 0.5, []
    a = _shifted(a / bound, 2 * low)
    while high - low > eps:
        scale = (low * high) ** -0.5
        a = scale * a
        inverses.append(definite_inverse(a))
        a, low, high, gain = a.lerp(inverses[-1], 0.5), 1.0, scale * (low + high) / 2, gain * scale / 2

    def solve(c: Tensor) -> Tensor:
        c = c / bound
        for inverse in inverses:
            c = c + inverse @ c @ inverse
        return gain * c

    return solve


def _shifted(gram: Tensor, shift: float) -> Tensor:
    """Add shift·I to a matrix of norm at most 1, or more if rounding in a long sum has undone half of that."""
    identity = identity_like(gram)
    failed = torch.linalg.cholesky_ex(gram.detach() + shift / 2 * identity).info[..., None, None] > 0
    return gram + torch.where(failed, torch.finfo(gram.dtype).eps ** 0.5 * identity, shift * identity)
