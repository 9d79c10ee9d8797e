"""Find the entries of a sparse gradient that share a row, in linear time and with no sort."""

import functools
from typing import Any

import numpy as np
from numba import types

from riemtorch.kernels.cpu.compiler import compile_kernel
from riemtorch.kernels.cpu.job import Job, read_job
from riemtorch.kernels.cpu.primitives import pointer
from riemtorch.kernels.cpu.records import word_of

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_WORK = word_of(Job, "work")


def _link(address: int) -> int:
    """Fill a job's `heads` and `following`, and count its distinct rows. Return 0 for an index out of range.

    `heads` lists each distinct row's first entry, and `following` each entry's next one, or -1.
    """
    job = read_job(address, np.float64)
    indices = pointer(job.indices, np.int64)
    heads, following = pointer(job.heads, np.int64), pointer(job.following, np.int64)
    entries, table_rows = job.work // job.per_row, job.size // (job.per_row * job.space.width)
    slots = 16
    while slots < 4 * entries:  # few collisions, since each is a mispredicted branch
        slots *= 2
    latest, distinct = np.full(slots, -1, np.int64), 0
    for entry in range(entries):
        row = indices[entry]
        if not 0 <= row < table_rows:
            return 0
        slot = ((np.uint64(row) * _GOLDEN) >> np.uint64(32)) & np.uint64(slots - 1)
        while latest[slot] >= 0 and indices[latest[slot]] != row:
            slot = (slot + np.uint64(1)) & np.uint64(slots - 1)
        if latest[slot] < 0:
            heads[distinct] = entry
            distinct += 1
        else:
            following[latest[slot]] = entry
        following[entry], latest[slot] = -1, entry
    pointer(address, np.int64)[_WORK] = distinct * job.per_row
    return 1


@functools.cache
def linker() -> Any:
    return compile_kernel(_link, "link", result=types.int64)
