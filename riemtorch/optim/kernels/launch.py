"""Describe a step to a kernel, and run it."""

import ctypes
import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from riemtorch.optim.kernels import RowRule, RowSpace, curved, duplicates, flat, threads
from riemtorch.optim.kernels.job import PACKER

# Entries that a thread takes at a time: enough to be worth waking it, and few enough to even out the end.
_LEAST_CHUNK, _MOST_CHUNK = 2**13, 2**17
_COST_OF_A_SCATTERED_ROW = 48  # in entries: it waits for memory
_FLAT_ROW = 4096
_TILE_ROWS = 16


class Launch:
    """One kernel call. Making it changes nothing, and raises IndexError for a sparse index out of range.

    Kernels work on raw memory: the caller vouches that all tensors are contiguous, on the CPU, of
    one dtype and of the right shapes.
    """

    __slots__ = ("_address", "_chunks", "_keep_alive", "_kernel")

    def __init__(
        self,
        space: RowSpace,
        rule: RowRule,
        options: Mapping[str, Any],
        points: Tensor,
        gradient: Tensor,
        indices: Tensor | None,
        state: Mapping[str, Any],
    ) -> None:
        piece, width, double, curvature, radius = space
        size, entries, per_row = points.numel(), 0, 1
        if indices is None:
            cost = width = width or _FLAT_ROW
            count = -(-size // width)
        else:
            entries = indices.numel()
            row_size = gradient.numel() // entries
            width = width or row_size
            per_row, cost = row_size // width, width + _COST_OF_A_SCATTERED_ROW
            count = entries * per_row
        chunk = min(max(count * cost // 16, _LEAST_CHUNK), _MOST_CHUNK) // cost or 1
        if chunk > _TILE_ROWS:
            chunk -= chunk % _TILE_ROWS

        memory = _buffer_type(entries.bit_length())()
        self._address = address = ctypes.addressof(memory)
        self._chunks, self._keep_alive = -(-count // chunk), (memory, gradient, indices)
        slots = [0, 0, 0]
        for i, name in enumerate(rule.slots):
            slots[i] = state[name].data_ptr()
        lr, decay = options["lr"], options["weight_decay"]
        decay, pull = (0.0, lr * decay) if options["decoupled_weight_decay"] else (decay, 0.0)
        heads = address + PACKER.size
        PACKER.pack_into(
            memory, 0, 0, count, chunk, width, per_row, size, points.data_ptr(), gradient.data_ptr(), *slots,
            0 if indices is None else indices.data_ptr(), heads, heads + 8 * entries,
            curvature, radius, lr, -1.0 if options["maximize"] else 1.0, decay, pull, 1 - pull, *rule[1:],
        )  # fmt: skip
        if indices is not None and not duplicates.linker().ctypes(address):
            raise IndexError
        if piece == "flat":
            self._kernel = flat.kernel(len(rule.slots), double)
        else:
            self._kernel = curved.kernel(piece, width, len(rule.slots), double)

    def run(self) -> None:
        threads.run(self._kernel, self._address, self._chunks)


@functools.cache
def _buffer_type(entry_bits: int) -> Any:
    """Room for a `Job`, then its `heads` and `following`."""
    return ctypes.c_int64 * (PACKER.size // 8 + (2 << entry_bits))
