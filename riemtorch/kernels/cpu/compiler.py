"""Compile a kernel, through numba's disk cache where that can be used."""

import functools
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numba

from riemtorch.kernels.cpu.lanes import CPU_FEATURES
from riemtorch.kernels.cpu.primitives import COMPILER_OPTIONS

_KERNELS = Path(__file__).parent.parent


@contextmanager
def users_cache() -> Iterator[bool]:
    """Point numba's cache at a folder of the user's, and yield whether that can be written.

    If it cannot, numba must not cache: it would write into the package, where files outlive `pip uninstall`.
    Each kind of processor has its own folder, since machines that share one would race for a kernel's file.
    """
    given = numba.config.CACHE_DIR
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "riemtorch")
    folder = Path(given or home, _digest(f"{numba.config.CPU_NAME} {CPU_FEATURES}".encode()))
    if located := bool(given) or home.is_absolute():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
    numba.config.CACHE_DIR = str(folder)
    try:
        yield located and os.access(folder, os.W_OK)
    finally:
        numba.config.CACHE_DIR = given


@contextmanager
def _compiling() -> Iterator[None]:
    """NUMBA_DISABLE_JIT lets users debug their own functions as Python. A kernel on raw memory cannot run so."""
    disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, 0
    try:
        yield
    finally:
        numba.config.DISABLE_JIT = disabled


@_compiling()
def compile_cached(function: Callable[..., Any], name: str, signature: Any, *pieces: Any) -> Any:
    """`pieces` are the functions that a manifold gave it. It is not cached if one is from outside the package."""
    # The name picks the cache file. numba watches only the function's own source file, so the name
    # covers all others. One file for each kernel also keeps concurrent processes from mixing them up.
    folders = _KERNELS, Path(function.__code__.co_filename).parent
    function.__name__ = function.__qualname__ = f"{name}_{_source_digest(*folders)}"
    if all(piece.__module__.startswith("riemtorch.") for piece in pieces):
        # A cache file may be damaged. A fault of the kernel itself is raised again below.
        with suppress(Exception), users_cache() as writable:
            return numba.cfunc(signature, cache=writable, **COMPILER_OPTIONS)(function)
    return numba.cfunc(signature, **COMPILER_OPTIONS)(function)


@functools.cache
def _source_digest(*folders: Path) -> str:
    return _digest(b"".join(path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py"))))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
