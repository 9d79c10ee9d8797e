"""Operations on the last two axes."""

from typing import Any

import torch
from torch import Tensor


def sym(a: Tensor) -> Tensor:
    """(A + A') / 2."""
    return (a + a.mT) / 2


def skew(a: Tensor) -> Tensor:
    """(A - A') / 2."""
    return (a - a.mT) / 2


def at_least_float32(a: Tensor) -> Tensor:
    """Widen half precision, in which torch has no factorisations."""
    return a.to(torch.promote_types(a.dtype, torch.float32))


class _Polar(torch.autograd.Function):
    """The SVD's own backward divides by sᵢ² - sⱼ², which is 0 at every orthonormal matrix."""

    @staticmethod
    def forward(ctx: Any, a: Tensor) -> Tensor:
        left, values, right = torch.linalg.svd(a, full_matrices=False)
        ctx.save_for_backward(left, values[..., None, :], right)
        return left @ right

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        left, values, right = ctx.saved_tensors
        turned = gradient @ right.mT
        inside = left.mT @ turned
        return (
            left @ ((inside - inside.mT) / (values + values.mT)) + (turned - left @ inside) / values
        ) @ right


def polar_factor(a: Tensor) -> Tensor:
    """The nearest matrix with orthonormal columns; one of the nearest if A lacks full rank."""
    # A float32 SVD of a large matrix leaves a defect that one more pass removes.
    return _cholesky_pass(_Polar.apply(at_least_float32(a)), shift=0).to(a.dtype)


def cholesky_qr(a: Tensor) -> Tensor:
    """Q of A = QR with diag(R) > 0, in O(np²), for condition numbers up to about eps^(-1/2).

    One pass loses orthogonality as cond(A)², so there are two. The first is shifted so that its
    factorisation cannot fail (Fukaya et al., arXiv:1809.11085); a shift changes R, and not Q.
    """
    wide = at_least_float32(a)
    return _cholesky_pass(_cholesky_pass(wide, shift=8 * torch.finfo(wide.dtype).eps), shift=0).to(a.dtype)


def _cholesky_pass(a: Tensor, shift: float) -> Tensor:
    gram = a.mT @ a
    if shift:
        trace = gram.detach().diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
        gram = gram + shift * trace * torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    # cholesky_ex, unlike cholesky, does not wait for the device to report success.
    lower = torch.linalg.cholesky_ex(gram).L
    return torch.linalg.solve_triangular(lower, a.mT, upper=False).mT
