"""Choose the axes of a frame array that get a dense factor, for Shampoo and SOAP."""

import math
from typing import NamedTuple

from riemtorch.optim.engine import Layout, Options
from riemtorch.optim.engine.options import FLAG, whole_number

AXIS_CHECKS = {
    "max_dense_size": whole_number(0),
    "max_coupled_points": whole_number(0),
    "merge_size": whole_number(0),
    "precondition_vectors": FLAG,
}
_TABLE_SKEW = (
    8  # a plain tensor with more rows per column than this is a table: no usual layer widens by more
)


class FactorAxis(NamedTuple):
    size: int
    dense: bool
    """Whether its factor may be a full matrix."""


def plan_axes(layout: Layout, options: Options) -> tuple[FactorAxis, ...]:
    """Return the array's axes, with those of size 1 dropped and small neighbors merged from the last.

    The rows of a sparse gradient stay the first axis. They get no dense factor, nor do axes that
    index the points of a large table, nor those longer than `max_dense_size`.
    """
    table_axes = _table_axes(layout)
    large_table = math.prod(layout.shape[:table_axes]) > options["max_coupled_points"]
    mergeable = min(options["merge_size"], options["max_dense_size"])
    axes: list[FactorAxis] = []
    for position, size in reversed(list(enumerate(layout.shape))):
        if layout.sparse and position == 0:
            axes.insert(0, FactorAxis(size, False))
        elif size != 1:
            dense = size <= options["max_dense_size"] and not (large_table and position < table_axes)
            if dense and axes and axes[0].dense and size * axes[0].size <= mergeable:
                size *= axes.pop(0).size
            axes.insert(0, FactorAxis(size, dense))
    return tuple(axes)


def has_dense_factor(layout: Layout, axes: tuple[FactorAxis, ...], options: Options) -> bool:
    is_vector = sum(size != 1 for size in layout.shape) - layout.complex < 2
    wanted = options["precondition_vectors"] or not is_vector
    return wanted and 0 not in layout.shape and any(axis.dense for axis in axes)


def _table_axes(layout: Layout) -> int:
    """Return the number of axes that index a table's points.

    A plain tensor is a table if it has far more rows than columns.
    """
    if layout.batch_axes is not None:
        return layout.batch_axes
    shape = layout.shape
    return int(len(shape) - layout.complex > 1 and shape[0] > _TABLE_SKEW * math.prod(shape[1:]))
