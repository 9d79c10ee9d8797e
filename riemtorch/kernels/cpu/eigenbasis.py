"""The whole step of SOAP, after the first. `optim/soap/rule.py` defines the result.

A thread takes one parameter at a time, whose arrays then stay in its cache. A tensor is handled as a matrix whose
rows are one axis and whose columns are all the others. Transposing that matrix makes the next axis the rows.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from riemtorch.kernels.cpu import householder
from riemtorch.kernels.cpu.compiler import compile_kernel
from riemtorch.kernels.cpu.descent import Descent, read_gradient
from riemtorch.kernels.cpu.lanes import lane_count, load
from riemtorch.kernels.cpu.matrices import combine, dot, mirror, multiply_add, product, put, transpose
from riemtorch.kernels.cpu.primitives import (
    ALIGNMENT,
    Pointer,
    aligned,
    piece,
    pointer,
    routine,
    shift,
    take_ticket,
)
from riemtorch.kernels.cpu.records import Int64s, reader


class SoapParameter(NamedTuple):
    entries: int
    axis_count: int
    """0 if no axis is rotated."""
    # Addresses.
    axes: int
    """The address of one `SoapAxis` for each axis."""
    x: int
    mean: int
    square: int


class SoapAxis(NamedTuple):
    size: int
    # Addresses, which are 0 if it is not rotated.
    statistics: int
    basis: int


class AdamSettings(NamedTuple):
    beta1: float
    beta2: float
    statistics_beta: float
    scale: float
    floor: float
    """The direction is m/(scale·√v + floor)."""


class SoapJob(NamedTuple):
    ticket: int
    parameter_count: int
    most_entries: int
    longest_refreshed: int
    """The longest axis whose basis is refreshed at this step, or 0."""
    parameters: Int64s
    """The address of each `SoapParameter`."""
    gradients: Int64s
    descent: Descent
    moments: AdamSettings


_read_job, _read_parameter, _read_axis = reader(SoapJob), reader(SoapParameter), reader(SoapAxis)
_AXIS_BYTES = 8 * len(SoapAxis._fields)


@functools.cache
def kernel(double: bool) -> Any:
    """Return a C function of a job's address. Any number of threads may run it at once to share the job."""
    real = np.float64 if double else np.float32

    def run(address: int) -> None:
        job, index = _read_job(address, np.float64), take_ticket(pointer(address, np.int64))
        if index >= job.parameter_count:
            return
        room, longest = (job.most_entries // ALIGNMENT + 1) * ALIGNMENT, job.longest_refreshed
        memory = np.empty(2 * room + householder.scratch_size(longest) + ALIGNMENT, real)
        a = aligned(memory, real)
        spare, scratch = shift(a, room), shift(a, 2 * room)
        while index < job.parameter_count:
            param = _read_parameter(job.parameters[index], real)
            x, mean = pointer(param.x, real), pointer(param.mean, real)
            read_gradient(a, job.gradients[index], x, param.entries, job.descent, real)
            _accumulate(a, spare, param, job.moments.statistics_beta, real)
            _rotate(a, spare, param, real)
            _adam(a, param, job.moments, real)
            _rotate_back(a, spare, param, real)
            _hold_idle_rows(a, param, real)
            combine(x, real(job.descent.kept), x, real(-job.descent.lr), a, param.entries)
            if longest:
                _rotate_back(mean, spare, param, real)
                for position in range(param.axis_count):
                    _refresh(_axis(param, position, real), spare, scratch, param, real)
                _rotate(mean, spare, param, real)
            index = take_ticket(pointer(address, np.int64))
        memory[0] = 0  # keeps the array alive while pointers into it are used

    return compile_kernel(run, f"eigenbasis_{real.__name__}")


@piece
def _axis(param: SoapParameter, position: int, real: Any) -> SoapAxis:
    return _read_axis(param.axes + position * _AXIS_BYTES, real)


@piece
def _copy(c: Pointer, a: Pointer, size: int) -> None:
    for i in range(size):
        c[i] = a[i]


@routine
def _accumulate(gradient: Pointer, spare: Pointer, param: SoapParameter, beta: float, real: Any) -> None:
    """Update each rotated axis's running average of the gradient's Gram matrix."""
    a = gradient
    for position in range(param.axis_count):
        axis = _axis(param, position, real)
        statistics, n, k = pointer(axis.statistics, real), axis.size, param.entries // axis.size
        transpose(spare, a, n, k)
        if axis.basis:
            product(statistics, a, spare, n, k, n, (k, 1, n), (beta, 1 - beta), (False, True))
            mirror(statistics, n)
        a, spare = spare, a
    if param.axis_count % 2:
        _copy(gradient, a, param.entries)


@routine
def _rotate(a: Pointer, spare: Pointer, param: SoapParameter, real: Any) -> None:
    """Express `a` in the eigenbases, in place."""
    for position in range(param.axis_count):
        axis = _axis(param, position, real)
        n, k = axis.size, param.entries // axis.size
        if axis.basis:
            multiply_add(spare, 0.0, 1.0, pointer(axis.basis, real), a, n, n, k)
        else:
            _copy(spare, a, n * k)
        transpose(a, spare, n, k)


@routine
def _rotate_back(a: Pointer, spare: Pointer, param: SoapParameter, real: Any) -> None:
    """Undo `_rotate`."""
    for position in range(param.axis_count - 1, -1, -1):
        axis = _axis(param, position, real)
        n, k = axis.size, param.entries // axis.size
        if axis.basis:
            multiply_add(spare, 0.0, 1.0, a, pointer(axis.basis, real), k, n, n)
        else:
            _copy(spare, a, n * k)
        transpose(a, spare, k, n)


@piece
def _adam(a: Pointer, param: SoapParameter, moments: AdamSettings, real: Any) -> None:
    """Update Adam's moments with the gradient `a`, and replace it by the direction."""
    for i in range(0, param.entries, lane_count(a)):
        mean, square = shift(pointer(param.mean, real), i), shift(pointer(param.square, real), i)
        count = param.entries - i
        g = load(shift(a, i), count)
        m = moments.beta1 * load(mean, count) + (1 - moments.beta1) * g
        v = moments.beta2 * load(square, count) + (1 - moments.beta2) * g * g
        put(mean, count, m)
        put(square, count, v)
        put(shift(a, i), count, m / (moments.scale * math.sqrt(v) + moments.floor))


@piece
def _hold_idle_rows(direction: Pointer, param: SoapParameter, real: Any) -> None:
    """Zero the rows that have had no gradient, which the rotations have mixed with the others."""
    if not param.axis_count:
        return
    axis = _axis(param, 0, real)
    if axis.basis:
        statistics, n, k = pointer(axis.statistics, real), axis.size, param.entries // axis.size
        for i in range(n):
            if not statistics[i * n + i] > 0:
                row = shift(direction, i * k)
                combine(row, real(0), row, real(0), row, k)


@routine
def _refresh(axis: SoapAxis, spare: Pointer, image: Pointer, param: SoapParameter, real: Any) -> None:
    """Take one step of subspace iteration. The second moment is reordered with the basis, and left transposed."""
    n, k = axis.size, param.entries // axis.size
    basis, square, values = pointer(axis.basis, real), pointer(param.square, real), shift(image, n * n)
    peak = trace = real(0)
    if axis.basis:
        multiply_add(image, 0.0, 1.0, basis, pointer(axis.statistics, real), n, n, n)
        for i in range(n):
            values[i] = dot(shift(basis, i * n), shift(image, i * n), n)
            peak, trace = max(peak, values[i]), trace + values[i]
    if peak > 0 and math.isfinite(trace):  # not if the statistics are zero or have overflowed
        for i in range(n):
            place = _rank(values, i, n)
            _copy(shift(spare, place * k), shift(square, i * k), k)
            for j in range(n):
                basis[place * n + j] = image[i * n + j] / peak
        householder.orthonormalise(basis, image, n, real)
    else:
        _copy(spare, square, n * k)
    transpose(square, spare, n, k)


@piece
def _rank(values: Pointer, i: int, n: int) -> int:
    """Return the position of an entry after a stable descending sort."""
    place = 0
    for j in range(n):
        place += (values[j] > values[i]) | ((values[j] == values[i]) & (j < i))
    return place
