"""Share a range of work among threads, for the kernels of layers and distances.

Their jobs begin with two fields: `ticket`, which counts the chunks taken so far, and `declined`, which a
kernel sets if an input is beyond its range, so that the caller uses torch operations instead.
"""

import ctypes
from typing import Any

import numpy as np

from riemtorch.kernels.cpu import threads
from riemtorch.kernels.cpu.primitives import piece, pointer, take_ticket

CHUNK_ENTRIES = 2**14  # that a thread takes at a time
_LEAST_ROWS = 16


def run_in_chunks(kernel: Any, job: Any, count: int, chunk: int) -> bool:
    """Run a packed job of `count` items, `chunk` at a time. Return whether the kernel declined it."""
    job.ticket = 0
    threads.run(kernel, ctypes.addressof(job), -(-count // chunk))
    return bool(job.declined)


@piece
def rows_per_chunk(width: int) -> int:
    """Return the size of a chunk that has its own row of partial sums, which must not outweigh it."""
    return max(CHUNK_ENTRIES // width, _LEAST_ROWS)


@piece
def next_range(address: int, count: int, chunk: int) -> tuple[int, int]:
    """Return the start and stop of the items that this thread takes next. They are equal when none is left."""
    start = min(take_ticket(pointer(address, np.int64)) * chunk, count)
    return start, min(start + chunk, count)


@piece
def decline(address: int) -> None:
    pointer(address, np.int64)[1] = 1
