"""Steps that processes take together: gather what is sharded, compute one's own share, and pass it on."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from riemtorch.optim.engine.backends.base import Backend, Update
from riemtorch.optim.engine.backends.stacked.backend import stacks
from riemtorch.optim.engine.backends.stacked.bucket import Bucket
from riemtorch.optim.engine.params.group import Group
from riemtorch.optim.engine.rule import Options
from riemtorch.optim.engine.step.context import Gradients, GraphCalls, StepContext
from riemtorch.optim.engine.step.randomness import Randomness
from riemtorch.optim.engine.step.task import Task, record_step
from riemtorch.tensors import shards

_ROUND_SIZE = 2**27  # entries of parameters that are gathered at once


class DistributedBackend(Backend):
    """Takes the blocks whose parameters must be gathered, or whose state one process keeps."""

    def take(
        self, group: Group, tasks: list[Task], gradients: Gradients, context: StepContext
    ) -> list[Update]:
        shared = {
            task
            for task in tasks
            if group.sharding.owner_rank(task.block) is not None
            or any(member.placement.gathered for member in task.block.members)
        }
        if not shared:
            return []
        # Random numbers are drawn for a whole bucket, so then the buckets are those that one process would form.
        candidates = [
            task for task in tasks if task in shared or ("seed" in group.options and not task.sparse)
        ]
        joint = [stack for stack in stacks(group, candidates, context) if shared.intersection(stack)]
        return [
            update
            for learnable in (True, False)
            for update in _rounds(group, [stack for stack in joint if stack[0].block.learnable == learnable])
        ]


class CollectiveUpdate(Update):
    """Some buckets, between one gathering of their parameters and one exchange of the results."""

    def __init__(self, group: Group, stacks: list[list[Task]]) -> None:
        super().__init__([task for stack in stacks for task in stack])
        self._sharding = sharding = group.sharding
        self._others = [task for task in self.tasks if not sharding.keeps(task.block)]
        self._buckets = []
        for stack in stacks:
            own = [i for i, task in enumerate(stack) if sharding.keeps(task.block)]
            if own:
                draws = (
                    Randomness
                    if own == list(range(len(stack)))
                    else functools.partial(_Share, len(stack), own)
                )
                self._buckets.append(Bucket(group, [stack[i] for i in own], draws, stack[0].block.place))

    def run(self, gradients: Gradients, options: Options, context: StepContext) -> GraphCalls:
        points, gradients, blocks = {}, list(gradients), [task.block for task in self.tasks]
        for block in blocks:
            for member, position in zip(block.members, block.positions, strict=True):
                points[member.param], gradients[position] = map(
                    shards.whole, (member.param, gradients[position])
                )
        for bucket in self._buckets:
            yield from bucket.run(gradients, options, context, points)
        for task in self._others:
            record_step([task])
        with torch.no_grad():
            self._sharding.exchange(blocks, points)
            for param, value in points.items():
                if value is not param:
                    shards.assign(param, value)


class _Share(Randomness):
    """Gives some entries of a stack the numbers that they would get as part of all of it."""

    def __init__(self, size: int, entries: Sequence[int], *key: int) -> None:
        super().__init__(*key)
        self._size, self._entries = size, entries

    def normal(self, like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        everything = super().normal(like, (self._size, *(like.shape if shape is None else shape)[1:]))
        return torch.stack([everything[entry] for entry in self._entries])


def _rounds(group: Group, stacks: list[list[Task]]) -> Iterator[CollectiveUpdate]:
    """Each has work for every process, if there is that much, and otherwise a bounded size."""
    start = blocks = size = 0
    for end, stack in enumerate(stacks, 1):
        blocks += len(stack)
        size += sum(member.shape.numel() for task in stack for member in task.block.members)
        last = end == len(stacks) or stacks[end][0].block.lead.device != stack[0].block.lead.device
        if last or (size >= _ROUND_SIZE and blocks >= group.sharding.size):
            yield CollectiveUpdate(group, stacks[start:end])
            start, blocks, size = end, 0, 0
