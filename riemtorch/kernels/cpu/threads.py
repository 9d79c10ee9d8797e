"""Run a kernel on torch's own threads.

After an operation torch's OpenMP workers spin for a while. A second pool, such as numba's, would
compete with them for the cores, and numba's aborts a forked child.
"""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from riemtorch.torch_private import EXTENSION_PATH


def _find_openmp() -> Any:
    """Return the entry point of a parallel region, which GNU's, LLVM's and Intel's runtimes export on Unix, or None."""
    try:
        start = ctypes.CDLL(EXTENSION_PATH).GOMP_parallel
    except (OSError, AttributeError):
        return None
    start.argtypes, start.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return start


_openmp = _find_openmp()
_forked = False
# Starting threads of our own costs about as much as a kernel does on this many chunks.
_CHUNKS_FOR_OWN_THREADS = 64


def _note_fork() -> None:
    global _forked
    _forked = True  # OpenMP would wait for the parent's threads, which a child does not have


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def run(kernel: Any, job_address: int, chunks: int) -> None:
    """Call the kernel with the job's address on each thread, or on one if the job has too few chunks."""
    count = min(torch.get_num_threads(), chunks) if chunks > 1 else 1
    if count > 1 and _openmp is not None and not _forked:
        # Always the full team: OpenMP stops and restarts threads whenever the size changes.
        _openmp(kernel.address, job_address, torch.get_num_threads(), 0)
    elif count > 1 and chunks >= _CHUNKS_FOR_OWN_THREADS:
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(kernel.ctypes, [job_address] * count))
    else:
        kernel.ctypes(job_address)
