"""Describe a step to the CPU kernels, and run it.

Kernels work on raw memory: the caller vouches that all tensors are contiguous, on the CPU, of one
dtype and of the right shapes, and keeps them alive.
"""

import ctypes
import importlib
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from riemtorch.kernels.cpu import curved, duplicates, flat, matrix, sequence, threads, trust
from riemtorch.kernels.cpu.job import Job
from riemtorch.kernels.cpu.records import pack, structure, word_of
from riemtorch.kernels.registry import MatrixFormulas
from riemtorch.kernels.rule import Coefficients
from riemtorch.kernels.target import Target

# Entries that a thread takes at a time: enough to be worth waking it, and few enough to even out the end.
_LEAST_CHUNK, _MOST_CHUNK = 2**13, 2**17
_COST_OF_A_SCATTERED_ROW = 48  # in entries: it waits for memory
_FLAT_ROW = 4096
_TILE_ROWS = 16
_COEFFICIENTS, _STEP_AT = struct.Struct("d" * len(Coefficients._fields)), 8 * word_of(Job, "step")


class DenseJobs:
    """The jobs of many parameters, which run in one parallel region."""

    def __init__(self, targets: Sequence[Target], whole: bool) -> None:
        """With `whole`, the rule has a trust ratio, which needs each tensor in one piece."""
        self._memory = (structure(Job) * len(targets))()
        calls, total = [], 0
        for index, target in enumerate(targets):
            size, space = target.points.numel(), target.geometry.constants
            width = size if whole else space.width or _FLAT_ROW
            count, cost = -(-size // width), width * (space.columns or 1)
            self._memory[index] = _job(target, width)._replace(work=count, chunk=_chunk(count, cost))
            kernel = trust.kernel(target.points.dtype is torch.float64) if whole else _kernel(target)
            calls += [kernel.address, ctypes.addressof(self._memory[index])]
            total += count * cost
        words = np.frombuffer(self._memory, np.int64).reshape(len(targets), -1)
        self._tickets, self._skipped, self._gradients = (
            words[:, word_of(Job, name)] for name in ("ticket", "skipped", "gradient")
        )
        self._steps = words[:, word_of(Job, "step") :].view(np.float64)
        self._calls = np.array([*calls, 0], np.int64)
        self._address = self._calls.ctypes.data
        self._chunks = -(-total // max(_LEAST_CHUNK, min(total // 16, _MOST_CHUNK)))

    def run(self, step: Coefficients, gradients: Sequence[Tensor]) -> list[int]:
        """Return the positions of the targets that had points skipped."""
        self._tickets[:] = self._skipped[:] = 0
        self._gradients[:] = list(map(Tensor.data_ptr, gradients))
        self._steps[:] = step
        threads.run(sequence.kernel(), self._address, self._chunks)
        return self._skipped.nonzero()[0].tolist()


class SparseJob:
    """One table's job, which is bound to each gradient in turn."""

    def __init__(self, target: Target) -> None:
        row_size = target.points.numel() // len(target.points)
        width = target.geometry.constants.width or row_size
        self._per_row, self._cost = row_size // width, width + _COST_OF_A_SCATTERED_ROW
        self._job = pack(_job(target, width)._replace(per_row=self._per_row))
        self._address = ctypes.addressof(self._job)
        self._kernel, self._link = _kernel(target), duplicates.linker().ctypes
        self._capacity = self._chunks = 0

    def bind(self, values: Tensor, indices: Tensor) -> bool:
        """Take up a gradient, and change no tensor. Return False if an index is out of range."""
        job, entries = self._job, indices.numel()
        if entries > self._capacity:
            self._capacity = 2 * entries
            self._links = np.empty((2, self._capacity), np.int64)
            job.heads, job.following = (links.ctypes.data for links in self._links)
        job.work = count = entries * self._per_row
        job.chunk = chunk = _chunk(count, self._cost)
        job.gradient, job.indices = values.data_ptr(), indices.data_ptr()
        job.ticket = job.skipped = 0
        self._chunks, self._gradient = -(-count // chunk), (values, indices)
        return bool(self._link(self._address))

    def run(self, step: Coefficients) -> bool:
        """Return whether points were skipped."""
        _COEFFICIENTS.pack_into(self._job, _STEP_AT, *step)  # several times as fast as assigning the field
        threads.run(self._kernel, self._address, self._chunks)
        del self._gradient
        return bool(self._job.skipped)


def _chunk(count: int, cost: int) -> int:
    chunk = min(max(count * cost // 16, _LEAST_CHUNK), _MOST_CHUNK) // cost or 1
    return chunk - chunk % _TILE_ROWS if chunk > _TILE_ROWS else chunk


def _job(target: Target, width: int) -> Job:
    state = zip(("momentum", "square", "peak"), map(Tensor.data_ptr, target.slots), strict=False)
    return Job(
        size=target.points.numel(),
        guarded=target.guarded,
        transposed=target.geometry.transposed,
        x=target.points.data_ptr(),
        space=target.geometry.constants._replace(width=width),
        **dict[str, Any](state),
    )


def _kernel(target: Target) -> Any:
    formulas, slot_count, double = (
        target.geometry.formulas,
        len(target.slots),
        target.points.dtype is torch.float64,
    )
    if formulas is None:
        return flat.kernel(slot_count, double)
    if isinstance(formulas, MatrixFormulas):
        return matrix.kernel(importlib.import_module(formulas.cpu), double)
    return curved.kernel(formulas, target.geometry.constants.width, slot_count > 0, double)
