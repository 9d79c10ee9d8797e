"""The orthonormal factor of a matrix, by the polar decomposition or by Cholesky-QR."""

from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg.matrices import at_least_float32, hermitian, identity_like
from riemtorch.linalg.newton_schulz import iterate_to_polar, nearest_rotation
from riemtorch.linalg.precision import can_branch_on, can_read, in_full_precision
from riemtorch.linalg.triangular import solve_triangular

_LARGEST_BATCHED_SVD = 32  # on CUDA, torch decomposes larger matrices one at a time


class _Lyapunov(torch.autograd.Function):
    """X with HX + XH = C, given the eigenpairs of H. It is 0 along directions in which there is none."""

    generate_vmap_rule = True

    @staticmethod
    def forward(h: Tensor, c: Tensor, values: Tensor, vectors: Tensor) -> Tensor:
        sums = values[..., None] + values[..., None, :]
        singular = sums.abs() <= torch.finfo(sums.dtype).eps ** 2 * values[..., :1, None]
        return (
            vectors @ ((vectors.mH @ c @ vectors) * sums.reciprocal().masked_fill(singular, 0)) @ vectors.mH
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output, *inputs[2:])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        h, x, values, vectors = ctx.saved_tensors
        dual = _Lyapunov.apply(h, gradient, values, vectors)
        return -(dual @ x.mH + x.mH @ dual), dual, None, None


class _Polar(torch.autograd.Function):
    """Q of A = QH, given the SVD, with derivatives of every order.

    The SVD's own backward divides by sᵢ² - sⱼ², which is 0 at every orthonormal matrix.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, left: Tensor, values: Tensor, right: Tensor) -> Tensor:
        return left @ right

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output, *inputs[2:])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        a, q, values, right = ctx.saved_tensors
        h, inside = hermitian(q.mH @ a), q.mH @ gradient
        result = q @ _Lyapunov.apply(h, inside - inside.mH, values, right.mH)
        if a.shape[-2] > a.shape[-1]:
            h_inverse = _Lyapunov.apply(h, 2 * identity_like(h).expand_as(h), values, right.mH)
            result = result + (gradient - q @ inside) @ h_inverse
        return result, None, None, None


@in_full_precision
def polar_factor(a: Tensor, *, special: bool = False) -> Tensor:
    """The nearest matrix with orthonormal columns; one of the nearest if A lacks full rank.

    With `special`, the nearest to a real square A among those of determinant 1.
    """
    wide = at_least_float32(a)
    svd_loops = not a.is_cpu and a.shape[:-2].numel() > 1 and max(a.shape[-2:]) > _LARGEST_BATCHED_SVD
    q = (_polar_by_products if svd_loops and can_read(a) else _polar_by_svd)(wide, special)
    # A float32 SVD of a large matrix leaves a defect that one more pass removes.
    return _cholesky_pass(q, shift=0).to(a.dtype)


def _polar_by_svd(a: Tensor, special: bool) -> Tensor:
    left, values, right = torch.linalg.svd(a.detach(), full_matrices=False)
    if special:
        is_least = torch.arange(a.shape[-1], device=a.device) == a.shape[-1] - 1
        signs = torch.where(is_least, torch.linalg.slogdet(left @ right).sign[..., None], 1)
        left, values = left * signs[..., None, :], values * signs
    return _Polar.apply(a, left, values, right)


def _polar_by_products(a: Tensor, special: bool) -> Tensor:
    """Only the matrices that are singular, or nearly, take an SVD."""
    q, reached = iterate_to_polar(a)
    if not reached.all():
        q = q.index_put((~reached,), _polar_by_svd(a[~reached], special))
    return nearest_rotation(a, q) if special else q


@in_full_precision
def cholesky_qr(a: Tensor) -> Tensor:
    """Q of A = QR with diag(R) > 0, in O(np²), for condition numbers up to about eps^(-1/2).

    One pass loses orthogonality as cond(A)², so there are two. The first is shifted so that its
    factorisation cannot fail (Fukaya et al., arXiv:1809.11085); a shift changes R, and not Q.
    """
    wide = at_least_float32(a)
    if can_branch_on(wide):
        gram, identity = wide.mH @ wide, identity_like(a).to(wide)
        # Near the identity one pass is enough, and a product with the inverse as good as a solve, and faster.
        if torch.linalg.matrix_norm(gram.detach() - identity).max() <= 0.5:
            return (wide @ divide_by_adjoint(identity, torch.linalg.cholesky_ex(gram).L)).to(a.dtype)
    return _cholesky_pass(_cholesky_pass(wide, shift=8 * torch.finfo(wide.dtype).eps), shift=0).to(a.dtype)


def gram_factor(a: Tensor, shift: float, floor: float = 0.0) -> Tensor:
    """The lower Cholesky factor of A*A + (shift·|A|² + floor)·I."""
    gram = a.mH @ a
    if shift:
        diagonal = gram.diagonal(dim1=-2, dim2=-1)
        trace = diagonal.detach().real.sum(-1, keepdim=True)
        diagonal.add_(trace + floor / shift if floor else trace, alpha=shift)
    # cholesky_ex, unlike cholesky, does not wait for the device to report success.
    return torch.linalg.cholesky_ex(gram).L


def divide_by_adjoint(a: Tensor, lower: Tensor) -> Tensor:
    """A(L*)⁻¹, for a lower triangular L."""
    return solve_triangular(lower.conj(), a.mT, upper=False).mT


def _cholesky_pass(a: Tensor, shift: float) -> Tensor:
    return divide_by_adjoint(a, gram_factor(a, shift))
