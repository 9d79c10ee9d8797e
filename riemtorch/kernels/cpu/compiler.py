"""Compile with numba, through its disk cache where that can be used."""

import functools
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.misc.appdirs import user_cache_dir

from riemtorch.kernels.cpu.lanes import CPU_FEATURES
from riemtorch.kernels.cpu.primitives import COMPILER_OPTIONS

_KERNELS = Path(__file__).parent.parent


class _Cache(FunctionCache):
    """numba's cache, except that a damaged file or a full disk only costs a compilation."""

    def _guard_against_spurious_io_errors(self) -> Any:
        return suppress(Exception)


def use_cache(compiled: Any, function: Callable[..., Any], name: str) -> None:
    """Cache numba's compiled form of a function, in NUMBA_CACHE_DIR or else in numba's folder for this user.

    Left to itself, numba would write into the package, where files outlive `pip uninstall`. `name` picks the
    cache file. Each kind of processor gets its own, since machines that share a folder would race for it.
    """
    # numba notices edits only in the function's own file, so the name covers all that it may call.
    sources = _source_digest(_KERNELS, Path(function.__code__.co_filename).parent)
    function.__qualname__ = f"{name}_{sources}_{_digest(f'{numba.config.CPU_NAME} {CPU_FEATURES}'.encode())}"
    folder = numba.config.CACHE_DIR or user_cache_dir("numba", appauthor=False)
    # numba raises RuntimeError if it finds no folder that it can write to.
    with suppress(OSError, RuntimeError), _setting("CACHE_DIR", folder):
        if not folder.startswith("~"):  # as it does for a user with no home
            os.makedirs(folder, exist_ok=True)
        if os.access(folder, os.W_OK):
            compiled._cache = _Cache(function)


def compile_kernel(function: Callable[..., Any], name: str, *formulas: Any, result: Any = types.void) -> Any:
    """Compile a function of a job's address to a C function. `name` must differ between its variants.

    `formulas` are the functions that a manifold gave it. It is not cached if one is from outside the package.
    """
    with _setting("DISABLE_JIT", 0):  # a kernel works on raw memory, so it cannot run as Python
        kernel = CFunc(function, ((types.int64,), result), {}, dict(COMPILER_OPTIONS))
        if all(formula.__module__.startswith("riemtorch.") for formula in formulas):
            use_cache(kernel, function, name)
        kernel.compile()
    return kernel


@contextmanager
def _setting(name: str, value: Any) -> Iterator[None]:
    """Change one of numba's settings for our own functions, and not for the user's."""
    given = getattr(numba.config, name)
    setattr(numba.config, name, value)
    try:
        yield
    finally:
        setattr(numba.config, name, given)


@functools.cache
def _source_digest(*folders: Path) -> str:
    return _digest(b"".join(path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py"))))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
