"""Compile a function of arrays on its first call."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numba
import numpy as np

from riemtorch.kernels.cpu.compiler import cached

Lists: TypeAlias = tuple[np.ndarray, np.ndarray]
"""A list for each node: where each one starts, and all of them end to end."""


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that releases the GIL.

    Its cache watches one source file, so it must call nothing in another.
    """
    return cached(functools.partial(numba.njit, nogil=True), function, function.__name__)


def lists_of(matrix: Any) -> Lists:
    return matrix.indptr, matrix.indices
