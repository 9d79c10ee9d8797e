"""Batched vector and matrix functions whose gradients stay finite and accurate at repeated eigenvalues and at zero."""

from torch.linalg import matrix_rank, qr, svd

from riemtorch.linalg.matrices import block_matrix, expm, extract_diag, skew, sym, trace
from riemtorch.linalg.orthogonal import cholesky_qr, polar_factor
from riemtorch.linalg.symmetric import (
    sym_expm,
    sym_funcm,
    sym_inv_sqrtm1,
    sym_inv_sqrtm2,
    sym_invm,
    sym_logm,
    sym_sqrtm,
)
from riemtorch.linalg.vectors import dot, normalize, safe_sqrt

__all__ = [
    "block_matrix",
    "cholesky_qr",
    "dot",
    "expm",
    "extract_diag",
    "matrix_rank",
    "normalize",
    "polar_factor",
    "qr",
    "safe_sqrt",
    "skew",
    "svd",
    "sym",
    "sym_expm",
    "sym_funcm",
    "sym_inv_sqrtm1",
    "sym_inv_sqrtm2",
    "sym_invm",
    "sym_logm",
    "sym_sqrtm",
    "trace",
]
