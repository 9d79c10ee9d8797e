"""The whole step of whitening PSGD with Kronecker factors and the bounded update.

`optim/psgd/` defines the result. There a parameter takes about a hundred torch operations, which for a small network
cost several times the arithmetic. A thread takes one parameter at a time. A tensor is handled as a matrix whose
rows are one axis and whose columns are all the others. Transposing that matrix makes the next axis the rows.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from riemtorch.kernels.cpu.compiler import compile_kernel
from riemtorch.kernels.cpu.descent import Descent, read_gradient
from riemtorch.kernels.cpu.lanes import lane_count, load, total
from riemtorch.kernels.cpu.matrices import (
    combine,
    dot,
    gram_matrix,
    mirror,
    multiply_add,
    product,
    put,
    transpose,
)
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


class KroneckerParameter(NamedTuple):
    entries: int
    rows: int
    axes: int
    # Addresses.
    factors: int
    """The address of one `KroneckerFactor` for each axis."""
    x: int
    momentum: int
    gain: int


class KroneckerFactor(NamedTuple):
    size: int
    dense: int
    # Addresses.
    q: int
    bound: int


class FitSettings(NamedTuple):
    """How the factors are fitted at this step. `optim/psgd/backend.py` gives each field's source."""

    happens: int
    of_momentum: int
    balances: int
    longest_turned: int
    """Longer factors are not rotated at this step."""
    power_steps: int
    rate: float
    bound_decay: float
    damping: float
    row_phase: float
    column_phase: float
    largest_mean_square: float
    allowance: float
    most_shrinking: float
    retreat: float
    longest_turn: float
    shortest: float


class MoveSettings(NamedTuple):
    """The momentum, and the limits on the parameter's step."""

    beta: float
    max_rms: float
    max_entry: float
    factor: float
    max_step: float


class KroneckerJob(NamedTuple):
    ticket: int
    parameter_count: int
    longest: int
    """The most entries of a parameter or a factor."""
    parameters: Int64s
    """The address of each `KroneckerParameter`."""
    gradients: Int64s
    descent: Descent
    fit: FitSettings
    move: MoveSettings


_read_job, _read_parameter, _read_factor = (
    reader(KroneckerJob),
    reader(KroneckerParameter),
    reader(KroneckerFactor),
)
_FACTOR_BYTES = 8 * len(KroneckerFactor._fields)


@functools.cache
def kernel(double: bool) -> Any:
    """Return a C function of a job's address. Any number of threads may run it at once to share the job."""
    real = np.float64 if double else np.float32
    info = np.finfo(real)
    limits = float(info.eps), float(info.tiny), float(info.max)

    def run(address: int) -> None:
        job, index = _read_job(address, np.float64), take_ticket(pointer(address, np.int64))
        if index >= job.parameter_count:
            return
        room = (job.longest // ALIGNMENT + 1) * ALIGNMENT
        memory = np.empty(6 * room + ALIGNMENT, real)
        start = aligned(memory, real)
        g, a, b = start, shift(start, room), shift(start, 2 * room)
        gram, c, d = shift(start, 3 * room), shift(start, 4 * room), shift(start, 5 * room)
        while index < job.parameter_count:
            param = _read_parameter(job.parameters[index], real)
            x, gain, mean = pointer(param.x, real), pointer(param.gain, real), g
            move, entries = job.move, param.entries
            read_gradient(g, job.gradients[index], x, entries, job.descent, real)
            if param.momentum:
                mean = pointer(param.momentum, real)
                combine(mean, real(move.beta), mean, real(1 - move.beta), g, entries)
            if job.fit.happens and _damp(
                a, mean if job.fit.of_momentum else g, c, gain, param, job.fit, limits, real
            ):
                _precondition(a, b, param, real)
                if not _fit(a, (b, gram, c, d), param, job.fit, limits, real):
                    gain[0] *= job.fit.retreat
            combine(a, gain[0] if gain[0] != 0 else real(1), mean, real(0), mean, entries)
            _precondition(a, b, param, real)
            _move(x, a, mean, param, move, job.descent, real)
            index = take_ticket(pointer(address, np.int64))
        memory[0] = 0  # keeps the array alive while pointers into it are used

    return compile_kernel(run, f"kronecker_{real.__name__}")


@piece
def _factor(param: KroneckerParameter, axis: int, real: Any) -> KroneckerFactor:
    return _read_factor(param.factors + axis * _FACTOR_BYTES, real)


@piece
def _square_sum(a: Pointer, size: int) -> float:
    return dot(a, a, size)


@routine
def _overlap(c: Pointer, a: Pointer, b: Pointer, rows: int, depth: int, columns: int) -> None:
    """C ← A'B."""
    product(c, a, b, rows, depth, columns, (1, rows, columns), (0.0, 1.0), (False, False))


@routine
def _symmetric_product(c: Pointer, a: Pointer, b: Pointer, size: int, depth: int) -> None:
    """C ← AB, where that is symmetric."""
    product(c, a, b, size, depth, size, (depth, 1, size), (0.0, 1.0), (False, True))
    mirror(c, size)


@routine
def _damp(
    out: Pointer,
    h: Pointer,
    waves: Pointer,
    gain: Pointer,
    param: KroneckerParameter,
    fit: FitSettings,
    limits: Any,
    real: Any,
) -> bool:
    """out ← gain·(h + noise), which sets a gain that is still 0. Return False if h holds no information."""
    entries, columns = param.entries, param.entries // param.rows
    peaks = faults = load(h, 0)
    for i in range(0, entries, lane_count(h)):
        values = load(shift(h, i), entries - i)
        peaks, faults = max(max(peaks, values), real(0) - values), faults + real(0) * values
    if not total(peaks) > 0 or math.isnan(total(faults)):
        return False
    if gain[0] == 0:
        unit, power = fit.damping, 0.0
        for i in range(entries):
            unit = max(unit, abs(h[i]))
        for i in range(entries):
            power += (h[i] / unit) ** 4
        gain[0] = 1 / ((power / entries + (fit.damping / unit) ** 4) ** 0.25 * unit)
    for j in range(columns):
        waves[j] = 2 * math.cos(real(j + 1) * real(fit.column_phase))
    eps, damping, scale = real(limits[0]), real(fit.damping), gain[0]
    for i in range(param.rows):
        wave, first = real(math.cos(real(i + 1) * real(fit.row_phase))), i * columns
        for j in range(0, columns, lane_count(h)):
            values, noise = load(shift(h, first + j), columns - j), wave * load(shift(waves, j), columns - j)
            size = eps * max(values, real(0) - values) + damping
            put(shift(out, first + j), columns - j, scale * (values + noise * size))
    return True


@routine
def _precondition(a: Pointer, spare: Pointer, param: KroneckerParameter, real: Any) -> None:
    """a ← Pa."""
    for axis in range(param.axes):
        factor = _factor(param, axis, real)
        q, n, k = pointer(factor.q, real), factor.size, param.entries // factor.size
        if factor.dense:
            multiply_add(spare, 0.0, 1.0, q, a, n, n, k)
            _overlap(a, spare, q, k, n, n)
        else:
            for i in range(n):
                row = shift(a, i * k)
                combine(shift(spare, i * k), q[i] * q[i], row, real(0), row, k)
            transpose(a, spare, n, k)


@routine
def _fit(
    a: Pointer, scratch: Any, param: KroneckerParameter, fit: FitSettings, limits: Any, real: Any
) -> bool:
    """Step all factors on a = Ph, which is overwritten. Return False, and change none, if that would overflow."""
    spare, gram, c, d = scratch
    entries, square = param.entries, _square_sum(a, param.entries)
    if not square < limits[2] / 4:
        return False
    shrink = min(
        max(math.sqrt((fit.largest_mean_square * entries + fit.allowance) / square), fit.most_shrinking), 1.0
    )
    if shrink < 1:
        combine(a, real(shrink), a, real(0), a, entries)
    scale, norm, has_gram = shrink ** (0.5 / param.axes), 0.0, False
    for axis in range(param.axes):
        factor = _factor(param, axis, real)
        q, n, k = pointer(factor.q, real), factor.size, entries // factor.size
        if not factor.dense:
            largest = 0.0
            for i in range(n):
                c[i] = _square_sum(shift(a, i * k), k)
                largest = max(largest, c[i])
            size = _step_size(pointer(factor.bound, real), largest + k, fit)
            for i in range(n):
                q[i] *= scale * (1 - size * (c[i] - k))
        else:
            # The second axis of a matrix has the first one's norm, and unless it is square its small Gram matrix.
            if not has_gram or n == k:
                if k < n:
                    gram_matrix(gram, a, n, k)
                else:
                    transpose(spare, a, n, k)
                    _symmetric_product(gram, a, spare, n, k)
            if not has_gram:
                norm, has_gram = (
                    _spectral_norm_bound(gram, c, d, min(n, k), limits[1], real),
                    param.axes == 2,
                )
            size = scale * _step_size(pointer(factor.bound, real), norm + k, fit)
            if k < n:
                _overlap(c, a, q, k, n, n)
                multiply_add(q, scale + size * k, -size, a, c, n, k, n)
            else:
                combine(c, real(1), q, real(0), q, n * n)
                multiply_add(q, scale + size * k, -size, gram, c, n, n, n)
            if n <= fit.longest_turned:
                _rotate_toward_symmetry(q, (spare, c, d), n, fit, real)
        if axis + 1 < param.axes:
            transpose(spare, a, n, k)
            a, spare = spare, a
    if fit.balances:
        _balance(param, real)
    return True


@piece
def _step_size(remembered: Pointer, bound: float, fit: FitSettings) -> float:
    """Update a factor's running bound on the curvature, and return the step size that it allows."""
    remembered[0] = max(bound, bound + fit.bound_decay * (remembered[0] - bound))
    return fit.rate / remembered[0]


@routine
def _spectral_norm_bound(gram: Pointer, c: Pointer, d: Pointer, n: int, tiny: float, real: Any) -> float:
    """Return an upper bound on a Gram matrix's largest eigenvalue: its Schatten 8-norm."""
    largest = tiny
    for i in range(n):
        largest = max(largest, gram[i * n + i])
    combine(c, real(1 / largest), gram, real(0), gram, n * n)
    _symmetric_product(d, c, c, n, n)
    _symmetric_product(c, d, d, n, n)
    return _square_sum(c, n * n) ** 0.125 * largest


@routine
def _norm_by_power_method(
    skew: Pointer, row: Pointer, unit: Pointer, n: int, fit: FitSettings, real: Any
) -> float:
    """Estimate a skew-symmetric matrix's spectral norm, starting from its longest row."""
    longest, square = 0, 0.0
    for i in range(n):
        own = _square_sum(shift(skew, i * n), n)
        if own > square:
            longest, square = i, own
    for j in range(n):
        row[j] = skew[longest * n + j]
    for _ in range(fit.power_steps):
        combine(unit, real(1 / max(math.sqrt(_square_sum(row, n)), fit.shortest)), row, real(0), row, n)
        multiply_add(row, 0.0, -1.0, skew, unit, n, n, 1)
    return max(math.sqrt(_square_sum(row, n)), fit.shortest)


@routine
def _rotate_toward_symmetry(q: Pointer, scratch: Any, n: int, fit: FitSettings, real: Any) -> None:
    """Multiply q by a small rotation that increases its trace. That keeps q'q, to second order."""
    skew, once, twice = scratch
    transpose(skew, q, n, n)
    combine(skew, real(1), skew, real(-1), q, n * n)
    norm = _norm_by_power_method(skew, once, twice, n, fit, real)
    multiply_add(once, 0.0, 1 / norm, skew, q, n, n, n)
    slope = 0.0
    for i in range(n):
        slope += once[i * n + i]
    # The trace of skew·once, where skew' = -skew.
    bend = -dot(skew, once, n * n) / norm
    angle = min(-slope / bend, fit.longest_turn) if bend < 0 else fit.longest_turn
    combine(q, real(1), q, real(angle), once, n * n)
    multiply_add(q, 1.0, angle * angle / (2 * norm), skew, once, n, n, n)


@routine
def _balance(param: KroneckerParameter, real: Any) -> None:
    """Give all factors one magnitude, and keep their product."""
    mean = 0.0
    for axis in range(param.axes):
        mean += math.log(_peak(_factor(param, axis, real), real)) / param.axes
    for axis in range(param.axes):
        factor = _factor(param, axis, real)
        q = pointer(factor.q, real)
        combine(
            q, real(math.exp(mean) / _peak(factor, real)), q, real(0), q, factor.size ** (1 + factor.dense)
        )


@piece
def _peak(factor: KroneckerFactor, real: Any) -> float:
    q, peak = pointer(factor.q, real), 0.0
    for i in range(factor.size ** (1 + factor.dense)):
        peak = max(peak, abs(q[i]))
    return peak


@routine
def _move(
    x: Pointer,
    direction: Pointer,
    mean: Pointer,
    param: KroneckerParameter,
    move: MoveSettings,
    descent: Descent,
    real: Any,
) -> None:
    """Hold the rows that have no momentum, clip the direction, and step along it."""
    entries, columns = param.entries, param.entries // param.rows
    for i in range(param.rows):
        first = i * columns
        if mean[first] == 0 and _square_sum(shift(mean, first), columns) == 0:
            combine(
                shift(direction, first),
                real(0),
                shift(direction, first),
                real(0),
                shift(mean, first),
                columns,
            )
    if move.max_rms < math.inf:
        shrink = real(min(move.max_rms * math.sqrt(entries / _square_sum(direction, entries)), 1.0))
        for i in range(0, entries, lane_count(x)):
            values = shrink * load(shift(direction, i), entries - i)
            put(
                shift(direction, i),
                entries - i,
                max(min(values, real(move.max_entry)), real(-move.max_entry)),
            )
    rate = descent.lr * move.factor
    if move.max_step < math.inf:
        rate *= min(move.max_step / (rate * math.sqrt(_square_sum(direction, entries))), 1.0)
    combine(x, real(descent.kept), x, real(-rate), direction, entries)
