"""Cholesky-QR of large, nearly orthonormal matrices on the CPU.

torch has no symmetric or triangular product, and its triangular solve is slower than a full product. Here both work
on a band of columns at a time, which skips the redundant triangle. No function here is differentiable.
"""

import torch
from torch import Tensor

from riemtorch.linalg.matrices import identity_like
from riemtorch.linalg.triangular import solve_triangular

BAND = 128
_PROBES = 32
_ROUNDING = 12  # in eps: a column of A*A - I has about a third of that from rounding alone


def qr_if_near(a: Tensor, overwrite: bool) -> Tensor | None:
    """Return Q of A = QR with diag(R) > 0, or None if E = A*A - I has a Frobenius norm above 1/2.

    With `overwrite`, Q may reuse the memory of A.
    """
    stack, eps = a.reshape(-1, *a.shape[-2:]), torch.finfo(a.dtype).eps
    lengths = (stack.conj() * stack).real.sum(-2)
    excess = lengths - 1
    if excess.abs().max() <= 10 * _ROUNDING * eps and _off_diagonal_norm(stack, lengths) <= _ROUNDING * eps:
        return (stack if overwrite else stack.clone()).mul_(lengths.rsqrt()[:, None]).reshape(a.shape)
    upper = _upper_gram(stack)
    squares = (upper.conj() * upper).real
    columns = squares.sum(-1) + squares.sum(-2) + excess.square()
    total = columns.sum(-1).max()
    if not total <= 0.25:
        return None
    if total * columns.max() <= eps**2:  # R to first order in E: the rest is below rounding
        upper.diagonal(dim1=-2, dim2=-1).copy_(1 + excess / 2)
    else:
        upper.diagonal(dim1=-2, dim2=-1).copy_(lengths)
        upper = torch.linalg.cholesky_ex(upper.mH).L.mH  # it reads one triangle
    return _divide_by_upper(stack if overwrite else stack.clone(), upper).reshape(a.shape)


def _off_diagonal_norm(a: Tensor, lengths: Tensor) -> Tensor:
    """Estimate the largest column norm of A*A without its diagonal, from products with random signs.

    It is exact for a column with one entry. Two entries, the worst case, cancel under every probe with probability
    2⁻³². An error that is too small to be corrected stays in the matrix, so the next call sees the accumulated
    error.
    """
    bits = torch.randint(2, (a.shape[-1], _PROBES), generator=torch.Generator().manual_seed(0), device="cpu")
    signs = (2 * bits - 1).to(a.dtype)
    mixed = a.mH @ (a @ signs) - lengths[..., None] * signs
    return torch.linalg.vector_norm(mixed, dim=-1).max() / _PROBES**0.5


def _upper_gram(a: Tensor) -> Tensor:
    """Return the part of A*A above its diagonal."""
    gram = a.new_empty(len(a), a.shape[-1], a.shape[-1])
    for start in range(0, a.shape[-1], BAND):
        band = slice(start, start + BAND)
        gram[:, band, start:] = a[..., band].mH @ a[..., start:]
    return gram.triu_(1)


def _divide_by_upper(a: Tensor, upper: Tensor) -> Tensor:
    """Replace A with AR⁻¹ by block substitution. R is near I, so inverting its diagonal blocks is accurate."""
    for start in range(0, a.shape[-1], BAND):
        band, rest = slice(start, start + BAND), slice(start + BAND, None)
        block = upper[:, band, band]
        a[..., band] = solved = a[..., band] @ solve_triangular(block, identity_like(block), upper=True)
        a[..., rest].baddbmm_(solved, upper[:, band, rest], alpha=-1)
    return a
