"""Cut an array into blocks, gathered into batches of equal ones."""

import itertools
import math
from typing import NamedTuple

from torch import Tensor

from riemtorch.optim.axes import FactorAxis, has_dense_factor, plan_axes
from riemtorch.optim.engine import Layout, Options


class Run(NamedTuple):
    """Equal blocks that follow each other along one axis."""

    start: int
    blocks: int
    size: int


class BlockBatch(NamedTuple):
    """Blocks of one shape, which are processed together: those at one `Run` of each axis."""

    runs: tuple[Run, ...]

    @property
    def blocks(self) -> int:
        return math.prod(run.blocks for run in self.runs)

    def view(self, array: Tensor) -> Tensor:
        """View a stack of arrays as (stack, blocks along each axis…, sizes of a block…)."""
        for axis, (start, blocks, size) in reversed(list(enumerate(self.runs, 1))):
            size = min(size, array.shape[axis])  # a sparse step has fewer rows
            array = array.narrow(axis, start, blocks * size).unflatten(axis, (blocks, size))
        return array.permute(0, *range(1, array.ndim, 2), *range(2, array.ndim, 2))

    def read(self, array: Tensor) -> Tensor:
        """Return all blocks of a stack of arrays, along the first axis."""
        return self.view(array).flatten(0, len(self.runs))


class Partition(NamedTuple):
    """An array's axes and its batches of blocks. It has no batches if the array is left to the graft."""

    axes: tuple[FactorAxis, ...]
    batches: tuple[BlockBatch, ...]

    def merged(self, array: Tensor) -> Tensor:
        return array.reshape(len(array), -1, *(axis.size for axis in self.axes[1:]))

    def assemble(self, blocks: list[Tensor], like: Tensor) -> Tensor:
        """Put each batch's blocks back together, into an array shaped as `like`."""
        if self.batches[0].blocks == len(blocks) == 1:
            return blocks[0].reshape(like.shape)
        whole = like.new_empty(like.shape)
        for batch, values in zip(self.batches, blocks, strict=True):
            target = batch.view(self.merged(whole))
            target.copy_(values.unflatten(0, target.shape[: len(self.axes) + 1]))
        return whole


def partition(layout: Layout, options: Options) -> Partition:
    axes = plan_axes(layout, options)
    too_long = options["max_any_size"] is not None and max(layout.shape, default=0) > options["max_any_size"]
    if too_long or not has_dense_factor(layout, axes, options):
        return Partition(axes, ())
    return Partition(
        axes, tuple(map(BlockBatch, itertools.product(*(_runs(axis, options) for axis in axes))))
    )


def _runs(axis: FactorAxis, options: Options) -> list[Run]:
    size = options["block_size"]
    if not axis.dense or axis.size <= max(size, options["block_threshold"]):
        return [Run(0, 1, axis.size)]
    blocks, remainder = divmod(axis.size, size)
    return [Run(0, blocks, size), *([Run(blocks * size, 1, remainder)] if remainder else [])]
