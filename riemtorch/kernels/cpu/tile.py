"""The passes over a tile: as many rows as a register has lanes, copied into whole registers.

No pass knows a manifold or a rule. A note is a scratch register of the tile, with one number for each row.
Each pass takes its coefficients from the notes, and returns inner products with one lane a row. Each also
prefetches a share of the next tile, so that memory is busy all the time.
"""

from typing import NamedTuple

import numpy as np

from riemtorch.kernels.cpu.job import Job
from riemtorch.kernels.cpu.lanes import REGISTER_BYTES, convert, load, registers, store, totals, zeros
from riemtorch.kernels.cpu.primitives import Pointer, piece, pointer, prefetch, shift
from riemtorch.kernels.cpu.rows import locate, next_duplicate
from riemtorch.kernels.registry import Numbers

FAULT, OLD_AVERAGE, OLD_PEAK, _NOTES = 6, 7, 8, 9  # the notes before these serve one pass each
_SUMS = 3
_TILE_BYTES = 12288
_CACHE_LINE = 64
_RUN = 256  # registers summed at a time, since a long float32 sum loses its small terms
_MOST_LINES = 8  # of a longer row, the processor fetches the rest by itself


class Tile(NamedTuple):
    lanes: int
    n: int
    """Registers a row."""
    time: int
    """1 if a point's first coordinate stays out of the registers."""
    has_momentum: bool
    rows: Pointer
    """For each row: x, g and m, of n registers each."""
    sums: Pointer
    notes: Pointer
    places: Pointer
    """For this tile and the next: each row's index in the table, then its entry and place in the gradient."""
    points: Pointer
    gradients: Pointer
    momenta: Pointer


@piece
def scratch_size(lanes: int, n: int, job: Job) -> int:
    return (3 * n * min(lanes, job.work) + _SUMS * lanes + _NOTES + 1) * lanes


@piece
def make_tile(
    scratch: np.ndarray,
    places: np.ndarray,
    real: type,
    lanes: int,
    n: int,
    time: int,
    has_momentum: bool,
    job: Job,
) -> Tile:
    notes = pointer((np.int64(scratch.ctypes.data) + REGISTER_BYTES - 1) & -REGISTER_BYTES, real)
    for i in range((_NOTES + _SUMS * lanes) * lanes):
        notes[i] = 0
    sums = shift(registers(notes), _NOTES)
    return Tile(
        lanes,
        n,
        time,
        has_momentum,
        shift(sums, _SUMS * lanes),
        sums,
        notes,
        pointer(places.ctypes.data, np.int64),
        pointer(job.x, real),
        pointer(job.gradient, real),
        pointer(job.momentum, real),
    )


@piece
def height(tile: Tile) -> int:
    """Return the number of rows in a tile: one a lane, or fewer if they would crowd the first-level cache."""
    return max(1, min(tile.lanes, _TILE_BYTES // (3 * tile.n * REGISTER_BYTES)))


@piece
def find_rows(tile: Tile, start: int, job: Job) -> None:
    """Make the next tile this one, and look up the rows of the tile after it, from `start`."""
    lanes, places = tile.lanes, tile.places
    for i in range(3 * lanes):
        places[i] = places[3 * lanes + i]
    ahead = shift(places, 3 * lanes)
    if job.indices == 0:
        for r in range(lanes):
            ahead[r] = ahead[lanes + r] = ahead[2 * lanes + r] = start + r
        return
    for r in range(min(lanes, job.work - start)):
        distinct, within = (start + r, 0) if job.per_row == 1 else divmod(start + r, job.per_row)
        row, entry = locate(distinct, job)
        ahead[r], ahead[lanes + r], ahead[2 * lanes + r] = (
            row * job.per_row + within,
            entry * job.per_row + within,
            entry,
        )


@piece
def load_rows(tile: Tile, count: int, job: Job) -> tuple[Numbers, ...]:
    """Copy rows in, with duplicates summed and decay added. Return x·x, x·g, x·m and g's time."""
    lanes, n, time = tile.lanes, tile.n, tile.time
    for r in range(count):
        _fetch(tile, 0, r, job)
        x, g, m = _row(tile, r)
        at, given = tile.places[r] * job.space.width + time, tile.places[lanes + r] * job.space.width + time
        xx = xg = xm = past_xx = past_xg = past_xm = zeros(x)
        for j in range(n):
            used = _used(tile, j, job)
            x_j = load(shift(tile.points, at + j * lanes), used)
            g_j = job.step.sign * load(shift(tile.gradients, given + j * lanes), used) + job.step.decay * x_j
            x[j], g[j], xx, xg = x_j, g_j, xx + x_j * x_j, xg + x_j * g_j
            if tile.has_momentum:
                m[j] = load(shift(tile.momenta, at + j * lanes), used)
                xm += x_j * m[j]
            if j % _RUN == _RUN - 1:
                past_xx, past_xg, past_xm = past_xx + xx, past_xg + xg, past_xm + xm
                xx = xg = xm = zeros(x)
        if n >= _RUN:
            xx, xg, xm = past_xx + xx, past_xg + xg, past_xm + xm
        if time:
            tile.notes[r] = job.step.sign * tile.gradients[given - 1] + job.step.decay * tile.points[at - 1]
        if job.indices != 0:
            xg = _add_duplicates(tile, r, xg, job)
        tile.sums[r], tile.sums[lanes + r], tile.sums[2 * lanes + r] = xx, xg, xm
    return _sum(tile, 0), _sum(tile, 1), _sum(tile, 2), noted(tile, 0)


@piece
def split_rows(tile: Tile, count: int, job: Job) -> tuple[Numbers, ...]:
    """Subtract notes 0 and 1 times x from g and m. Return g·g, g·m and m·m of what is left."""
    lanes = tile.lanes
    for r in range(count):
        _fetch(tile, 1, r, job)
        x, g, m = _row(tile, r)
        g_along, m_along = tile.notes[r], tile.notes[lanes + r]
        gg = gm = mm = past_gg = past_gm = past_mm = zeros(x)
        for j in range(tile.n):
            x_j = x[j]
            g[j] = g_j = g[j] - g_along * x_j
            gg += g_j * g_j
            if tile.has_momentum:
                m[j] = m_j = m[j] - m_along * x_j
                gm, mm = gm + g_j * m_j, mm + m_j * m_j
            if j % _RUN == _RUN - 1:
                past_gg, past_gm, past_mm = past_gg + gg, past_gm + gm, past_mm + mm
                gg = gm = mm = zeros(x)
        if tile.n >= _RUN:
            gg, gm, mm = past_gg + gg, past_gm + gm, past_mm + mm
        tile.sums[r], tile.sums[lanes + r], tile.sums[2 * lanes + r] = gg, gm, mm
    return _sum(tile, 0), _sum(tile, 1), _sum(tile, 2)


@piece
def scaled_products(tile: Tile, count: int, scale: float) -> tuple[Numbers, ...]:
    """Return g·g, g·m and m·m times scale², for use when they have overflowed."""
    for r in range(count):
        _, g, m = _row(tile, r)
        gg = gm = mm = zeros(g)
        for j in range(tile.n):
            g_j, m_j = scale * g[j], scale * m[j] if tile.has_momentum else zeros(g)
            gg, gm, mm = gg + g_j * g_j, gm + g_j * m_j, mm + m_j * m_j
        tile.sums[r], tile.sums[tile.lanes + r], tile.sums[2 * tile.lanes + r] = gg, gm, mm
    return _sum(tile, 0), _sum(tile, 1), _sum(tile, 2)


@piece
def combine_rows(tile: Tile, count: int, job: Job) -> tuple[Numbers, Numbers]:
    """Add to x the sum of x, g and m weighted by notes 0 to 2; set m to that by 3 to 5. Return x·x and x·m."""
    lanes = tile.lanes
    for r in range(count):
        _fetch(tile, 2, r, job)
        x, g, m = _row(tile, r)
        w = shift(tile.notes, r)
        x_x, x_g, x_m, m_x, m_g, m_m = w[0], w[lanes], w[2 * lanes], w[3 * lanes], w[4 * lanes], w[5 * lanes]
        yy = ym = zeros(x)
        for j in range(tile.n):
            x_j, g_j = x[j], g[j]
            if tile.has_momentum:
                y_j, m_j = x_j + (x_x * x_j + x_g * g_j + x_m * m[j]), m_x * x_j + m_g * g_j + m_m * m[j]
                m[j], ym = m_j, ym + y_j * m_j
            else:
                y_j = x_j + (x_x * x_j + x_g * g_j)
            x[j], yy = y_j, yy + y_j * y_j
        tile.sums[r], tile.sums[lanes + r] = yy, ym
    return _sum(tile, 0), _sum(tile, 1)


@piece
def store_rows(tile: Tile, count: int, adjust: bool, job: Job) -> bool:
    """Copy rows out, and return whether any was skipped for a fault.

    Notes 0 and 1 are the time coordinates, or with `adjust` as `settle` describes.
    """
    lanes, skipped = tile.lanes, False
    for r in range(count):
        _fetch(tile, 3, r, job)
        if tile.notes[FAULT * lanes + r]:
            skipped = True
            continue
        x, _, m = _row(tile, r)
        at, for_x, for_m = tile.places[r] * job.space.width + tile.time, tile.notes[r], tile.notes[lanes + r]
        for j in range(tile.n):
            x_j, used = x[j], _used(tile, j, job)
            if tile.has_momentum:
                store(shift(tile.momenta, at + j * lanes), used, m[j] - for_m * x_j if adjust else m[j])
            store(shift(tile.points, at + j * lanes), used, for_x * x_j if adjust else x_j)
        if tile.time:
            tile.points[at - 1] = for_x
            if tile.has_momentum:
                tile.momenta[at - 1] = for_m
    return skipped


@piece
def read_per_point(tile: Tile, count: int, values: Pointer, job: Job) -> Numbers:
    if job.indices == 0:
        return convert(load(shift(values, tile.places[0]), count), np.float64)
    for r in range(count):
        prefetch(shift(values, tile.places[3 * tile.lanes + r]))
        tile.notes[r] = values[tile.places[r]]
    return noted(tile, 0)


@piece
def write_per_point(
    tile: Tile, count: int, values: Pointer, numbers: Numbers, real: type, job: Job
) -> Numbers:
    """Store one number for each point, and return the numbers as they were rounded."""
    rounded = convert(numbers, real)
    if job.indices == 0:
        store(shift(values, tile.places[0]), count, rounded)
    else:
        registers(tile.notes)[0] = rounded
        for r in range(count):
            values[tile.places[r]] = tile.notes[r]
    return convert(rounded, np.float64)


@piece
def note(tile: Tile, index: int, numbers: Numbers, real: type) -> None:
    """Store one number for each row in the note at this index."""
    registers(tile.notes)[index] = convert(numbers, real)


@piece
def noted(tile: Tile, index: int) -> Numbers:
    """Return the note at this index."""
    return convert(registers(tile.notes)[index], np.float64)


@piece
def _row(tile: Tile, r: int) -> tuple[Pointer, Pointer, Pointer]:
    x = shift(tile.rows, 3 * tile.n * r)
    return x, shift(x, tile.n), shift(x, 2 * tile.n)


@piece
def _used(tile: Tile, j: int, job: Job) -> int:
    return tile.lanes if j < tile.n - 1 else job.space.width - tile.time - (tile.n - 1) * tile.lanes


@piece
def _sum(tile: Tile, index: int) -> Numbers:
    return convert(totals(shift(tile.sums, index * tile.lanes)), np.float64)


@piece
def _fetch(tile: Tile, stage: int, r: int, job: Job) -> None:
    """Prefetch a quarter of a row of the next tile. Each of the four passes does so for each of its rows."""
    turn, lanes = stage * height(tile) + r, tile.lanes
    lines = min((tile.n * REGISTER_BYTES - 1) // (4 * _CACHE_LINE) + 1, _MOST_LINES)
    line = _CACHE_LINE * lanes // REGISTER_BYTES
    ahead, offset = shift(tile.places, 3 * lanes + (turn >> 2)), (turn & 3) * lines * line
    at, given = ahead[0] * job.space.width + offset, ahead[lanes] * job.space.width + offset
    for j in range(lines):
        prefetch(shift(tile.points, at + j * line))
        prefetch(shift(tile.gradients, given + j * line))
        if tile.has_momentum:
            prefetch(shift(tile.momenta, at + j * line))


@piece
def _add_duplicates(tile: Tile, r: int, xg: Numbers, job: Job) -> Numbers:
    x, g, _ = _row(tile, r)
    first = tile.places[2 * tile.lanes + r]
    entry = next_duplicate(first, job)
    while entry >= 0:
        given = (tile.places[tile.lanes + r] + (entry - first) * job.per_row) * job.space.width + tile.time
        xg = zeros(x)
        for j in range(tile.n):
            g[j] += job.step.sign * load(shift(tile.gradients, given + j * tile.lanes), _used(tile, j, job))
            xg += x[j] * g[j]
        if tile.time:
            tile.notes[r] += job.step.sign * tile.gradients[given - 1]
        entry = next_duplicate(entry, job)
    return xg
