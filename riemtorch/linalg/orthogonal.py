"""The orthonormal factor of a matrix, by the polar decomposition or by Cholesky-QR."""

from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg.banded import BAND, qr_if_near
from riemtorch.linalg.lu import determinant_sign
from riemtorch.linalg.matrices import at_least_float32, hermitian, identity_like, require_tall
from riemtorch.linalg.newton_schulz import iterate_to_polar, nearest_rotation
from riemtorch.linalg.precision import in_full_precision
from riemtorch.linalg.readable import can_branch_on, can_read, holds_plain_numbers
from riemtorch.linalg.spectral import finite_part
from riemtorch.linalg.transforms import is_tracked, map_as_batch, saved_primals
from riemtorch.linalg.triangular import solve_triangular

_LARGEST_BATCHED_SVD = 32  # on CUDA, torch decomposes larger matrices one at a time


class _Lyapunov(torch.autograd.Function):
    """Solves HX + XH = C, given the eigenpairs of H. X is 0 along directions in which the equation is singular."""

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
        dual = _lyapunov(h, gradient, values, vectors)
        return -(dual @ x.mH + x.mH @ dual), dual, None, None


class _EagerLyapunov(_Lyapunov):
    generate_vmap_rule = False

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        _Lyapunov.setup_context(ctx, inputs, output)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *arguments: Tensor) -> tuple[Tensor, int]:
        return map_as_batch(_lyapunov, info.batch_size, axes, arguments, vectors=(2,))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        with saved_primals(ctx) as (h, c, values, vectors):
            x = _lyapunov(h, c, values, vectors)
            return _lyapunov(h, tangents[1] - tangents[0] @ x - x @ tangents[0], values, vectors)


def _lyapunov(h: Tensor, c: Tensor, values: Tensor, vectors: Tensor) -> Tensor:
    return (_Lyapunov if torch.compiler.is_compiling() else _EagerLyapunov).apply(h, c, values, vectors)


class _Polar(torch.autograd.Function):
    """Computes Q of A = QH from the SVD of A, with derivatives of every order.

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
        return _polar_derivative(a, q, values, right, gradient), None, None, None


class _EagerPolar(_Polar):
    generate_vmap_rule = False

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        _Polar.setup_context(ctx, inputs, output)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *arguments: Tensor) -> tuple[Tensor, int]:
        return map_as_batch(_polar, info.batch_size, axes, arguments, vectors=(2,))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        with saved_primals(ctx) as (a, left, values, right):
            return _polar_derivative(a, _polar(a, left, values, right), values, right, tangents[0])


def _polar(a: Tensor, left: Tensor, values: Tensor, right: Tensor) -> Tensor:
    return (_Polar if torch.compiler.is_compiling() else _EagerPolar).apply(a, left, values, right)


def _polar_derivative(a: Tensor, q: Tensor, values: Tensor, right: Tensor, direction: Tensor) -> Tensor:
    """Return the derivative of Q along a direction. The map is self-adjoint, so it is also the backward pass."""
    h, inside = hermitian(q.mH @ a), q.mH @ direction
    result = q @ _lyapunov(h, inside - inside.mH, values, right.mH)
    if a.shape[-2] == a.shape[-1]:
        return result
    return result + (direction - q @ inside) @ _lyapunov(
        h, 2 * identity_like(h).expand_as(h), values, right.mH
    )


@in_full_precision
def polar_factor(a: Tensor, *, special: bool = False, noise: float = 0.0) -> Tensor:
    """Return the matrix with orthonormal columns that is nearest to A: Q of the polar decomposition A = QH.

    If A lacks full rank, it is one of the nearest. The derivatives are accurate at repeated singular values, and so
    at orthonormal matrices, where those of `torch.linalg.svd` are not.

    Args:
        a: Real or complex matrices of shape (…, n, p), with n ≥ p.
        special: Whether to return the nearest matrix of determinant 1. A must then be real and square.
        noise: Derivatives treat singular values below this as 0, and hold fixed the choice among their singular
            vectors.

    Examples:
        >>> rotation = torch.tensor([[0.6, -0.8], [0.8, 0.6]])
        >>> stretch = torch.tensor([[2.0, 1.0], [1.0, 3.0]])
        >>> torch.allclose(rt.linalg.polar_factor(rotation @ stretch), rotation, atol=1e-5)
        True
    """
    require_tall(a)
    wide = at_least_float32(a)
    svd_loops = not a.is_cpu and a.shape[:-2].numel() > 1 and max(a.shape[-2:]) > _LARGEST_BATCHED_SVD
    q = (_polar_by_products if svd_loops and can_read(a) else _polar_by_svd)(wide, special, noise)
    # A float32 SVD of a large matrix leaves a defect that one more pass removes.
    return _cholesky_pass(q, shift=0).to(a.dtype)


def _polar_by_svd(a: Tensor, special: bool, noise: float = 0.0) -> Tensor:
    finite, nan_marks = finite_part(a.detach())
    left, values, right = torch.linalg.svd(finite, full_matrices=False)
    if isinstance(nan_marks, Tensor):
        left = left + nan_marks[..., None]
    if noise:
        values = values.masked_fill(values < noise, 0)
    if special:
        is_least = torch.arange(a.shape[-1], device=a.device) == a.shape[-1] - 1
        signs = torch.where(is_least, determinant_sign(left @ right)[..., None], 1)
        left, values = left * signs[..., None, :], values * signs
    return _polar(a, left, values, right) if is_tracked(a) else left @ right


def _polar_by_products(a: Tensor, special: bool, noise: float = 0.0) -> Tensor:
    """Return the polar factor by the Newton-Schulz iteration, and by an SVD for nearly singular matrices."""
    q, reached = iterate_to_polar(a)
    if not reached.all():
        q = q.index_put((~reached,), _polar_by_svd(a[~reached], special, noise))
    return nearest_rotation(a, q) if special else q


@in_full_precision
def cholesky_qr(a: Tensor, *, overwrite: bool = False) -> Tensor:
    """Return Q of A = QR with diag(R) > 0, in O(np²), for condition numbers up to about eps^(-1/2).

    One pass loses orthogonality as cond(A)², so there are two. The first is shifted so that its factorisation
    cannot fail (Fukaya et al., arXiv:1809.11085); a shift changes R, and not Q.

    Args:
        a: Real or complex matrices of shape (…, n, p), with n ≥ p.
        overwrite: Whether the result may reuse the memory of `a`, which is then destroyed.

    Examples:
        >>> rt.linalg.cholesky_qr(torch.tensor([[3.0, 0.0], [4.0, 5.0]]))
        tensor([[ 0.6000, -0.8000],
                [ 0.8000,  0.6000]])
    """
    require_tall(a)
    wide = at_least_float32(a)
    in_bands = wide.shape[-1] >= BAND and wide.is_cpu and holds_plain_numbers(wide) and not wide.requires_grad
    if in_bands:
        if (q := qr_if_near(wide, overwrite)) is not None:
            return q.to(a.dtype)
    elif can_branch_on(wide):
        gram, identity = wide.mH @ wide, identity_like(a).to(wide)
        # Near the identity one pass is enough, and a product with the inverse as good as a solve, and faster.
        if torch.linalg.matrix_norm(gram.detach() - identity).max() <= 0.5:
            return (wide @ divide_by_adjoint(identity, torch.linalg.cholesky_ex(gram).L)).to(a.dtype)
    rough = _cholesky_pass(wide, shift=8 * torch.finfo(wide.dtype).eps)
    q = qr_if_near(rough, overwrite=True) if in_bands else None
    return (_cholesky_pass(rough, shift=0) if q is None else q).to(a.dtype)


def gram_factor(a: Tensor, shift: float, floor: float = 0.0) -> Tensor:
    """Return the lower Cholesky factor of A*A + (shift·|A|² + floor)·I. `floor` is ignored if `shift` is 0."""
    gram = a.mH @ a
    if shift:
        diagonal = gram.diagonal(dim1=-2, dim2=-1)
        trace = diagonal.detach().real.sum(-1, keepdim=True)
        diagonal.add_(trace + floor / shift if floor else trace, alpha=shift)
    # cholesky_ex, unlike cholesky, does not wait for the device to report success.
    return torch.linalg.cholesky_ex(gram).L


def divide_by_adjoint(a: Tensor, lower: Tensor) -> Tensor:
    """Return A(L*)⁻¹, for a lower triangular L."""
    return solve_triangular(lower.conj(), a.mT, upper=False).mT


def _cholesky_pass(a: Tensor, shift: float) -> Tensor:
    return divide_by_adjoint(a, gram_factor(a, shift))
