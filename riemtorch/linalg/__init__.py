"""Batched vector and matrix functions with sound gradients."""

from riemtorch.linalg.matrices import cholesky_qr, polar_factor, skew, sym
from riemtorch.linalg.vectors import dot, normalize, safe_sqrt

__all__ = ["cholesky_qr", "dot", "normalize", "polar_factor", "safe_sqrt", "skew", "sym"]
