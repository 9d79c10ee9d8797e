"""Count the nodes that lie nearer to a node than its targets do, exactly."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import numpy as np
import torch
from scipy import sparse
from scipy.spatial import cKDTree

from riemtorch.embed.jit import Lists, jit, lists_of
from riemtorch.embed.spaces import HYPERBOLIC, ModelGeometry
from riemtorch.kernels.cpu.primitives import routine

_TILE = 128  # points that share a bounding box
_PAIRS_A_CALL = 10**8  # so that Ctrl-C is handled between calls

_Factors: TypeAlias = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Where each factor's axes start, its curvature, and its scale."""


def count_nearer(
    geometry: ModelGeometry, nodes: np.ndarray, wanted: sparse.csr_array, excluded: sparse.csr_array
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each node and each of its targets in `wanted`, count the other nodes that are at least as near.

    Targets come nearest first. The node itself and its row of `excluded` are not counted. It yields some nodes
    at a time, with their counts.
    """
    coordinates = np.hstack([chart.coordinates for chart in geometry.charts])
    point_scales = np.column_stack([chart.scale for chart in geometry.charts])
    factors = (
        np.cumsum([0, *(chart.coordinates.shape[1] for chart in geometry.charts)], dtype=np.int64),
        np.array(
            [-1 if kind in HYPERBOLIC else int(kind == "sphere") for kind, _ in geometry.factors], np.int64
        ),
        geometry.scales,
    )
    # Close points of a like scale share a tile, so that most tiles are ruled out by their box.
    stretch = np.concatenate([np.repeat(geometry.scales, np.diff(factors[0])), geometry.scales])
    order = cKDTree(np.hstack([coordinates, 0.5 * np.log(point_scales)]) * stretch, _TILE // 4).indices
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    filled = np.pad(order, (0, -len(order) % _TILE), "edge").reshape(-1, _TILE)
    tiles = np.ascontiguousarray(coordinates[filled].transpose(0, 2, 1))
    scales = np.ascontiguousarray(point_scales[filled].transpose(0, 2, 1))
    boxes = tiles.min(2).T.copy(), tiles.max(2).T.copy(), scales.min(2).T.copy()

    def count(some: np.ndarray) -> np.ndarray:
        return _count(some, lists_of(wanted), lists_of(excluded), places, tiles, scales, boxes, factors)

    calls = min(len(nodes), max((len(nodes) * len(order) + 100 * wanted.nnz) // _PAIRS_A_CALL, 8))
    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        parts = np.array_split(nodes, calls)
        yield from zip(parts, pool.map(count, parts), strict=True)
    finally:
        pool.shutdown(cancel_futures=True)


@jit
def _count(
    nodes: np.ndarray,
    wanted: Lists,
    excluded: Lists,
    places: np.ndarray,
    tiles: np.ndarray,
    scales: np.ndarray,
    boxes: tuple[np.ndarray, np.ndarray, np.ndarray],
    factors: _Factors,
) -> np.ndarray:
    """Do the work of `count_nearer` for some nodes, one tile of points at a time.

    A point's "square" in a factor is its squared offset from the node in the chart, times its scale there. It grows
    with the distance. A factor's "reach" is the square beyond which a point is farther than every target."""
    total, starts = 0, factors[0]
    for node in nodes:
        total += wanted[0][node + 1] - wanted[0][node]
    counts, done = np.zeros(total, np.int64), 0
    counted = np.zeros(len(tiles) * _TILE, np.bool_)
    counted[: len(places)] = True
    own, own_scales, reaches = np.empty(tiles.shape[1]), np.empty(scales.shape[1]), np.empty(scales.shape[1])
    squares, gaps = np.empty((len(reaches), _TILE)), np.empty(len(tiles))
    near = np.empty(len(tiles), np.bool_)
    for node in nodes:
        tile, lane = divmod(places[node], _TILE)
        for axis in range(len(own)):
            own[axis] = tiles[tile, axis, lane]
        for factor in range(len(reaches)):
            own_scales[factor] = scales[tile, factor, lane]
        limits = np.empty(wanted[0][node + 1] - wanted[0][node])
        for i in range(len(limits)):
            tile, lane = divmod(places[wanted[1][wanted[0][node] + i]], _TILE)
            for factor in range(len(reaches)):
                square = 0.0
                # The sum has the order of `_measure`, so that equal points tie.
                for axis in range(starts[factor], starts[factor + 1]):
                    square += (tiles[tile, axis, lane] - own[axis]) ** 2
                squares[factor, 0] = square * scales[tile, factor, lane]
            limits[i] = squares[0, 0] if len(reaches) == 1 else _in_product(squares, 0, own_scales, factors)
        _sort(limits)
        _find_reaches(limits[-1], own_scales, factors, reaches)
        _mark(counted, False, node, excluded, places)
        _measure_boxes(own, boxes, starts, reaches, gaps, near)
        for tile in range(len(tiles)):
            if near[tile] and _measure(own, tiles, scales, tile, starts, reaches, squares):
                if len(reaches) > 1:  # in one space the square alone orders the points
                    _join(squares, reaches, own_scales, factors)
                for lane in range(_TILE):
                    if squares[0, lane] <= limits[-1] and counted[tile * _TILE + lane]:
                        counts[done + _first_at_least(limits, squares[0, lane])] += 1
        _mark(counted, True, node, excluded, places)
        for i in range(1, len(limits)):
            counts[done + i] += counts[done + i - 1]
        done += len(limits)
    return counts


@routine
def _join(squares: np.ndarray, reaches: np.ndarray, own_scales: np.ndarray, factors: _Factors) -> None:
    """Replace the first row of `squares` by each point's `_in_product`, or by infinity if it is out of reach."""
    for lane in range(_TILE):
        within = True
        for factor in range(len(reaches)):
            within &= squares[factor, lane] <= reaches[factor]
        squares[0, lane] = _in_product(squares, lane, own_scales, factors) if within else np.inf


@routine
def _in_product(squares: np.ndarray, lane: int, own_scales: np.ndarray, factors: _Factors) -> float:
    """Return a quarter of the squared distance in the product."""
    total = 0.0
    for factor in range(len(own_scales)):
        half = np.sqrt(squares[factor, lane] * own_scales[factor]) / 2
        if factors[1][factor]:
            half = np.arcsinh(half) if factors[1][factor] < 0 else np.arcsin(min(half, 1.0))
        total += (factors[2][factor] * half) ** 2
    return total


@routine
def _find_reaches(limit: float, own_scales: np.ndarray, factors: _Factors, reaches: np.ndarray) -> None:
    """Fill `reaches` with the square in each factor beyond which a point is surely past the limit."""
    if len(reaches) == 1:
        reaches[0] = limit
        return
    for factor in range(len(reaches)):
        half = np.sqrt(limit) / factors[2][factor] * (1 + 1e-9)  # with room for rounding
        if factors[1][factor]:
            half = np.sinh(half) if factors[1][factor] < 0 else half  # an arc is longer than its chord
        reaches[factor] = 4 * half**2 / own_scales[factor]


@routine
def _mark(counted: np.ndarray, value: bool, node: int, excluded: Lists, places: np.ndarray) -> None:
    counted[places[node]] = value
    for entry in range(excluded[0][node], excluded[0][node + 1]):
        counted[places[excluded[1][entry]]] = value


@routine
def _measure_boxes(
    own: np.ndarray,
    boxes: tuple[np.ndarray, ...],
    starts: np.ndarray,
    reaches: np.ndarray,
    gaps: np.ndarray,
    near: np.ndarray,
) -> None:
    """Mark the tiles whose box is within reach in every factor."""
    low, high, least_scales = boxes
    near[:] = True
    for factor, reach in enumerate(reaches):
        gaps[:] = 0.0
        for axis in range(starts[factor], starts[factor + 1]):
            at = own[axis]
            for tile in range(len(gaps)):
                gaps[tile] += max(max(low[axis, tile] - at, at - high[axis, tile]), 0.0) ** 2
        for tile in range(len(gaps)):
            near[tile] &= gaps[tile] * least_scales[factor, tile] <= reach


@routine
def _measure(
    own: np.ndarray,
    tiles: np.ndarray,
    scales: np.ndarray,
    tile: int,
    starts: np.ndarray,
    reaches: np.ndarray,
    squares: np.ndarray,
) -> bool:
    """Fill `squares` for a tile's points, and return whether every factor has a point within reach."""
    for factor in range(len(reaches)):
        lanes, reach, within = squares.shape[1], reaches[factor], 0
        for lane in range(lanes):
            squares[factor, lane] = 0.0
        for axis in range(starts[factor], starts[factor + 1]):
            at = own[axis]
            for lane in range(lanes):
                squares[factor, lane] += (tiles[tile, axis, lane] - at) ** 2
        for lane in range(lanes):
            squares[factor, lane] *= scales[tile, factor, lane]
            within += squares[factor, lane] <= reach
        if not within:
            return False
    return True


@routine
def _first_at_least(limits: np.ndarray, value: float) -> int:
    low, high = 0, len(limits) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if limits[middle] < value else (low, middle)
    return low


@routine
def _sort(values: np.ndarray) -> None:
    """Sort in place by Shell's method, since numba's own sort takes seconds to compile."""
    gap = len(values)
    while gap > 1:
        gap = max(gap * 4 // 9, 1)
        for i in range(gap, len(values)):
            value = values[i]
            while i >= gap and values[i - gap] > value:
                values[i], i = values[i - gap], i - gap
            values[i] = value
