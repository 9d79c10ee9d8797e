"""Compile a function of arrays on its first call."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numba
import numpy as np

from riemtorch.kernels.cpu.compiler import users_cache
from riemtorch.kernels.cpu.primitives import COMPILER_OPTIONS

Lists: TypeAlias = tuple[np.ndarray, np.ndarray]
"""A list for each node: where each one starts, and all of them end to end."""


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """It releases the GIL. The cache watches one source file, so it must call nothing in another."""
    with users_cache() as writable:
        return numba.njit(cache=writable, nogil=True, **COMPILER_OPTIONS)(function)


def lists_of(matrix: Any) -> Lists:
    return matrix.indptr, matrix.indices
