"""Eigenpairs of many small symmetric matrices by cyclic Jacobi rotations, with one matrix in each lane.

A lane is rotated only while its own matrix needs it, so no result depends on the rest of the batch.
"""

import ctypes
import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from riemtorch.kernels.cpu import threads
from riemtorch.kernels.cpu.compiler import compile_kernel
from riemtorch.kernels.cpu.lanes import REGISTER_BYTES, if_below, lane_count, registers, total, zeros
from riemtorch.kernels.cpu.primitives import ALIGNMENT, Pointer, aligned, piece, pointer, shift, take_ticket
from riemtorch.kernels.cpu.records import pack, reader

_MOST_SWEEPS = 60  # they converge quadratically, and take about 7


class JacobiJob(NamedTuple):
    ticket: int
    batch: int
    size: int
    eps: float
    tiny: float
    # Addresses.
    matrices: int
    values: int
    vectors: int


_read_job = reader(JacobiJob)


def outruns_lapack(count: int, size: int, itemsize: int) -> bool:
    """Return whether this beats LAPACK. It does more arithmetic, so larger matrices need wide, full registers."""
    lanes = REGISTER_BYTES // itemsize
    return size <= max(16, 3 * lanes) and (size <= 24 or count >= 2 * lanes)


def eigenpairs(a: Tensor) -> tuple[Tensor, Tensor]:
    """As `linalg.spectral.eigenpairs`: ascending values, which are NaN for a matrix that is not finite."""
    a, size, info = a.resolve_neg().contiguous(), a.shape[-1], torch.finfo(a.dtype)
    values, vectors = a.new_empty(a.shape[:-1]), torch.empty_like(a)
    count = a.numel() // size**2
    job = pack(
        JacobiJob(0, count, size, info.eps, info.tiny, a.data_ptr(), values.data_ptr(), vectors.data_ptr())
    )
    tiles = -(-count * a.itemsize // REGISTER_BYTES)
    threads.run(_kernel(info.bits), ctypes.addressof(job), tiles)
    return values, vectors


@piece
def _abs(x: Any) -> Any:
    return max(x, 0 - x)


@piece
def _enlarge(a: Pointer, n: int, eps: Any, tiny: Any) -> Any:
    """Scale matrices whose rounding errors would underflow by a power of two, and return the factors."""
    largest = zeros(a)
    for i in range(n * n):
        largest = max(largest, _abs(a[i]))
    factor = if_below(largest, tiny / (eps * eps), 1 / (eps * eps * eps), 1)
    for i in range(n * n):
        a[i] = a[i] * factor
    return factor


@piece
def _sweep(a: Pointer, v: Pointer, n: int, eps: Any, tiny: Any) -> bool:
    """Zero each entry off the diagonal in turn, and return whether any was above rounding."""
    turned, zero = False, zeros(a)
    for p in range(n - 1):
        for q in range(p + 1, n):
            app, aqq, apq = a[p * n + p], a[q * n + q], a[p * n + q]
            limit = max(eps / 2 * min(_abs(app), _abs(aqq)), tiny)
            active = if_below(limit, _abs(apq), 1, 0)
            if total(active) == 0:
                continue
            turned = True
            gap = 0.5 * aqq - 0.5 * app
            scale = 1 / max(max(_abs(gap), _abs(apq)), tiny)  # so that no square overflows or vanishes
            d, b = gap * scale, apq * scale
            root = math.sqrt(d * d + b * b)
            t = if_below(zero, active, b / (d + if_below(d, 0, 0 - root, root)), 0)
            # The sine, and 1 - cosine. A cosine that rounds to 1 would lengthen the vectors at each turn.
            secant = math.sqrt(1 + t * t)
            share = t / (secant * (1 + secant))
            s, less = share * (1 + secant), share * t
            for k in range(n):
                x, y = a[p * n + k], a[q * n + k]
                a[p * n + k] = a[k * n + p] = x - (less * x + s * y)
                a[q * n + k] = a[k * n + q] = y - (less * y - s * x)
                x, y = v[p * n + k], v[q * n + k]
                v[p * n + k], v[q * n + k] = x - (less * x + s * y), y - (less * y - s * x)
            a[p * n + p], a[q * n + q] = app - t * apq, aqq + t * apq
            a[p * n + q] = a[q * n + p] = apq - active * apq
    return turned


@piece
def _write(a: Pointer, v: Pointer, n: int, lanes: int, values: Pointer, vectors: Pointer) -> None:
    """Sort one lane's eigenpairs. Its entries are `lanes` apart, and v holds the vectors as rows."""
    for i in range(n):
        own, rank = a[i * (n + 1) * lanes], 0
        for j in range(n):
            other = a[j * (n + 1) * lanes]
            rank += (other < own) | ((other == own) & (j < i))
        values[rank] = own
        for k in range(n):
            vectors[k * n + rank] = v[(i * n + k) * lanes]


@functools.cache
def _kernel(bits: int) -> Any:
    real = np.float32 if bits == 32 else np.float64

    def run(address: int) -> None:
        job = _read_job(address, real)
        n, matrices = job.size, pointer(job.matrices, real)
        lanes, entries = lane_count(matrices), n * n
        scratch = np.empty(2 * entries * lanes + ALIGNMENT, real)
        a = aligned(scratch, real)
        v = shift(a, entries * lanes)
        for _ in range(job.batch):
            first = take_ticket(pointer(address, np.int64)) * lanes
            if first >= job.batch:
                break
            used = min(lanes, job.batch - first)
            for i in range(2 * entries * lanes):
                a[i] = 0
            for lane in range(used):
                for i in range(entries):
                    a[i * lanes + lane] = matrices[(first + lane) * entries + i]
                for i in range(n):
                    v[i * (n + 1) * lanes + lane] = 1
            tile = registers(a)
            factor = _enlarge(tile, n, job.eps, job.tiny)
            for _ in range(_MOST_SWEEPS):
                if not _sweep(tile, registers(v), n, job.eps, job.tiny):
                    break
            for i in range(n):
                tile[i * (n + 1)] = tile[i * (n + 1)] / factor
            for lane in range(used):
                values = shift(pointer(job.values, real), (first + lane) * n)
                vectors = shift(pointer(job.vectors, real), (first + lane) * entries)
                finite = True
                for i in range(entries):
                    finite &= math.isfinite(a[i * lanes + lane])
                if finite:
                    _write(shift(a, lane), shift(v, lane), n, lanes, values, vectors)
                else:
                    for i in range(entries):
                        values[i // n] = vectors[i] = math.nan
        scratch[0] = 0  # keeps the array alive while pointers into it are used

    return compile_kernel(run, f"jacobi_{bits}")
