"""Compile a function of arrays on its first call."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numba
import numpy as np

from riemtorch.kernels.cpu.compiler import use_cache
from riemtorch.kernels.cpu.primitives import COMPILER_OPTIONS

Lists: TypeAlias = tuple[np.ndarray, np.ndarray]
"""A list for each node: where each one starts, and all of them end to end."""


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that releases the GIL.

    Its cache watches its own folder and `kernels/`, so it must call nothing from elsewhere.
    """
    compiled = numba.njit(nogil=True, **COMPILER_OPTIONS)(function)
    use_cache(compiled, function, function.__name__)
    return compiled


def lists_of(matrix: Any) -> Lists:
    return matrix.indptr, matrix.indices
