"""Operations on the last two axes."""

from collections.abc import Sequence

import torch
from torch import Tensor

_WIDE = (torch.float32, torch.float64)


def sym(x: Tensor) -> Tensor:
    """Return the symmetric part (X + Xᵀ)/2. Complex entries are not conjugated.

    Args:
        x: Square matrices of shape (…, n, n).

    Examples:
        >>> rt.linalg.sym(torch.tensor([[1.0, 4.0], [0.0, 3.0]])).tolist()
        [[1.0, 2.0], [2.0, 3.0]]
    """
    return (x + x.mT) / 2


def skew(a: Tensor) -> Tensor:
    """Return the skew-symmetric part (A - Aᵀ)/2. Complex entries are not conjugated.

    Args:
        a: Square matrices of shape (…, n, n).

    Examples:
        >>> rt.linalg.skew(torch.tensor([[1.0, 4.0], [0.0, 3.0]])).tolist()
        [[0.0, 2.0], [-2.0, 0.0]]
    """
    return (a - a.mT) / 2


def hermitian(a: Tensor) -> Tensor:
    """Return (A + A*)/2, where A* is the conjugate transpose."""
    return (a + a.mH) / 2


def skew_hermitian(a: Tensor) -> Tensor:
    """Return (A - A*)/2."""
    return (a - a.mH) / 2


def adjoint_for_sums(a: Tensor) -> Tensor:
    """Return A* in a memory layout that suits elementwise operations.

    Large matrices on a CPU are padded first, since rows that lie a power of two apart evict each other from the
    cache.
    """
    size = a.shape[-1]
    return torch.nn.functional.pad(a, (0, 16))[..., :size].mH if a.is_cpu and size >= 256 else a.mH


def identity_like(a: Tensor) -> Tensor:
    """Return the identity matrix with as many columns as A, in its dtype and on its device."""
    return torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)


def real_trace_product(a: Tensor, b: Tensor, keepdim: bool = True) -> Tensor:
    """Return Re tr(A*B), the Frobenius inner product."""
    return (a.conj() * b).real.sum((-2, -1), keepdim=keepdim)


def add_product(base: Tensor, a: Tensor, b: Tensor, alpha: float = 1) -> Tensor:
    """Return base + alpha·AB, in one operation where the shapes allow."""
    if base.shape == a.shape and base.dtype is a.dtype:
        if b.ndim == a.ndim == 2:
            return torch.addmm(base, a, b, alpha=alpha)
        if b.ndim == a.ndim == 3 and a.shape[0] == b.shape[0]:
            return torch.baddbmm(base, a, b, alpha=alpha)
        if b.ndim == a.ndim > 3 and a.shape[:-2] == b.shape[:-2] and base.is_contiguous():
            stacks = (matrices.flatten(0, -3) for matrices in (base, a, b))
            return torch.baddbmm(*stacks, alpha=alpha).view(base.shape)
    return torch.add(base, a @ b, alpha=alpha)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which to compute with values of this one: float32 at least, or complex64."""
    return torch.promote_types(dtype, torch.float32)


def at_least_float32(a: Tensor) -> Tensor:
    """Cast half precision, in which torch has no factorisations, to float32. Wider dtypes are kept."""
    return a if a.dtype in _WIDE else a.to(working_dtype(a.dtype))


def require_square(x: Tensor) -> None:
    if x.ndim < 2 or x.shape[-2] != x.shape[-1]:
        raise ValueError(f"expected square matrices in the last two axes; got shape {tuple(x.shape)}")
    _require_inexact(x)


def require_tall(x: Tensor) -> None:
    if x.ndim < 2 or x.shape[-2] < x.shape[-1]:
        raise ValueError(f"expected n×p matrices with n ≥ p in the last two axes; got shape {tuple(x.shape)}")
    _require_inexact(x)


def _require_inexact(x: Tensor) -> None:
    if not (x.is_floating_point() or x.is_complex()):
        raise TypeError(f"expected floating-point or complex matrices; got {x.dtype}: convert with .float()")


def extract_diag(x: Tensor) -> Tensor:
    """Return a copy of the main diagonal of each matrix.

    Args:
        x: Matrices of shape (…, m, n).

    Examples:
        >>> rt.linalg.extract_diag(torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
        tensor([1., 4.])
    """
    return x.diagonal(dim1=-2, dim2=-1).clone()


def trace(x: Tensor, keepdim: bool = False) -> Tensor:
    """Return the sum of the main diagonal of each matrix.

    Args:
        x: Matrices of shape (…, m, n).
        keepdim: Whether the result has shape (…, 1), and not (…).

    Examples:
        >>> rt.linalg.trace(torch.eye(3).expand(2, 3, 3))
        tensor([3., 3.])
    """
    return x.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=keepdim)


def block_matrix(blocks: Sequence[Sequence[Tensor]], dim0: int = -2, dim1: int = -1) -> Tensor:
    """Assemble a matrix from a grid of blocks.

    Args:
        blocks: A list of rows, each a list of tensors.
        dim0: The axis along which the rows are joined.
        dim1: The axis along which the blocks of one row are joined.

    Examples:
        >>> one, zero = torch.eye(2), torch.zeros(2, 2)
        >>> torch.equal(rt.linalg.block_matrix([[one, zero], [zero, one]]), torch.eye(4))
        True
    """
    return torch.cat([torch.cat(list(row), dim1) for row in blocks], dim0)


def expm(x: Tensor) -> Tensor:
    """Return the matrix exponential.

    Args:
        x: Real or complex matrices of shape (…, n, n), which need not be symmetric.

    Examples:
        >>> half_turn = torch.tensor([[0.0, -torch.pi], [torch.pi, 0.0]])
        >>> torch.allclose(rt.linalg.expm(half_turn), -torch.eye(2), atol=1e-5)
        True
    """
    require_square(x)
    wide = at_least_float32(x)
    # torch's short series for small norms loses five digits in float64, so those are shifted out of its range.
    norm = wide.detach().abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    shift = ((norm > 0) & (norm < 0.25)).to(norm.dtype)
    return (torch.matrix_exp(wide + shift * identity_like(wide)) / shift.exp()).to(x.dtype)
