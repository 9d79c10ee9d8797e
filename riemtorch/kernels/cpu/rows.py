"""How a kernel finds its rows: all of them in order, or those that a sparse gradient lists."""

import numpy as np

from riemtorch.kernels.cpu.job import Job
from riemtorch.kernels.cpu.primitives import Pointer, piece, pointer, take_ticket


@piece
def next_chunk(address: int, job: Job) -> tuple[int, int]:
    """Return the range of work that this thread takes next, which is empty when none is left."""
    # Last chunk first: the end of a gradient that was just written is still in the cache.
    index = (job.work - 1) // job.chunk - take_ticket(pointer(address, np.int64))
    start = index * job.chunk if index >= 0 else job.work
    return start, min(start + job.chunk, job.work)


@piece
def locate(i: int, job: Job) -> tuple[int, int]:
    """Return the i-th distinct row's index in the table, and its first entry in the gradient."""
    if job.indices == 0:
        return i, i
    entry = pointer(job.heads, np.int64)[i]
    return pointer(job.indices, np.int64)[entry], entry


@piece
def next_duplicate(entry: int, job: Job) -> int:
    """Return the gradient's next entry for the same row, or -1."""
    following: Pointer = pointer(job.following, np.int64)
    return -1 if job.indices == 0 else following[entry]
