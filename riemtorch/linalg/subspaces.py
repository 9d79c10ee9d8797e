"""Orthogonal projectors onto subspaces."""

import torch
from torch import Tensor

from riemtorch.linalg.matrices import hermitian
from riemtorch.linalg.precision import in_full_precision


def projector_onto(columns: Tensor, complement: bool = False) -> Tensor:
    """Return the projector onto the span of a matrix's columns, which may be dependent, or onto its complement."""
    wide = columns.cpu().to(torch.promote_types(columns.dtype, torch.float64))
    # Normalise the columns, so that a short one does not count as zero in the rank.
    lengths = torch.linalg.vector_norm(wide, dim=0)
    basis, values, _ = torch.linalg.svd(wide / lengths.masked_fill(lengths == 0, 1))
    rank = int((values > torch.finfo(columns.dtype).eps * 4 * columns.shape[1] ** 0.5).sum())
    basis = basis[:, rank:] if complement else basis[:, :rank]
    return hermitian(basis @ basis.mH).to(columns)


@in_full_precision
def project_rows(projector: Tensor, rows: Tensor) -> Tensor:
    """Apply a projector to vectors along the last axis, in their precision even if it was rounded to float32."""
    transposed = projector.to(rows).mT
    once = rows @ transposed
    if rows.real.dtype != torch.float64:
        return once
    twice = once @ transposed
    return 3 * twice - 2 * twice @ transposed  # 3P² - 2P³ squares the errors of the eigenvalues 0 and 1
