"""Compile a kernel, through numba's disk cache where that can be used."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from riemtorch.simd.primitives import COMPILER_OPTIONS


def compile_cached(function: Callable[..., Any], name: str, signature: Any) -> Any:
    # The name picks the cache file. numba watches only the function's own source file, so the name
    # covers the pieces too. One file for each kernel also keeps concurrent processes from mixing them up.
    function.__name__ = function.__qualname__ = (
        f"{name}_{_source_digest(Path(function.__code__.co_filename).parent)}"
    )
    try:
        return numba.cfunc(signature, cache=True, **COMPILER_OPTIONS)(function)
    except Exception:
        # No writable folder, or a damaged cache file. A fault of the kernel itself is raised again.
        return numba.cfunc(signature, **COMPILER_OPTIONS)(function)


@functools.cache
def _source_digest(folder: Path) -> str:
    sources = b"".join(
        path.read_bytes() for path in sorted([*Path(__file__).parent.glob("*.py"), *folder.glob("*.py")])
    )
    return hashlib.sha256(sources).hexdigest()[:12]
