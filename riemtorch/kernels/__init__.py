"""Fused kernels: `cpu/` is compiled by numba and `triton/` by Triton, each imported when it is first needed.

Both compile the update in `equations.py` and the formulas in `geometry/`.
"""

from riemtorch.kernels.cpu import threads  # noqa: F401  # it must see every fork, also those before the first kernel
from riemtorch.kernels.registry import Constants, KernelGeometry, MatrixFormulas, RowFormulas, register_kernel

__all__ = ["Constants", "KernelGeometry", "MatrixFormulas", "RowFormulas", "register_kernel"]
