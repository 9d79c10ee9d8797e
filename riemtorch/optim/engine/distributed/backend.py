"""Steps that processes take together. Each block is gathered on its owner, stepped there, and scattered back."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from riemtorch.optim.engine.backends.base import Backend, Update
from riemtorch.optim.engine.backends.stacked.backend import stacks
from riemtorch.optim.engine.backends.stacked.bucket import Bucket
from riemtorch.optim.engine.distributed.exchange import ProcessGrid, Transfer
from riemtorch.optim.engine.distributed.sharding import Owner
from riemtorch.optim.engine.params.group import Group
from riemtorch.optim.engine.params.member import Member
from riemtorch.optim.engine.rule import Options
from riemtorch.optim.engine.step.context import Gradients, GraphCalls, StepContext
from riemtorch.optim.engine.step.randomness import Randomness
from riemtorch.optim.engine.step.skips import Skips
from riemtorch.optim.engine.step.task import Task, record_step
from riemtorch.tensors import shards

_ROUND_SIZE = 2**27  # entries of parameters that all processes together step between two exchanges


class DistributedBackend(Backend):
    """Takes the blocks that one process owns, and sharded parameters that the rule needs whole."""

    def take(
        self, group: Group, tasks: list[Task], gradients: Gradients, context: StepContext
    ) -> list[Update]:
        shared = [
            task
            for task in tasks
            if group.sharding.owner(task.block) or any(m.placement.gathered for m in task.block.members)
        ]
        if not shared:
            return []
        if group.options["fused"]:  # here, so that all processes raise
            raise ValueError(
                f"{shared[0].block.label}: fused=True asks for the fused kernels, but there is none for a "
                "parameter that processes step together. Use fused=None, which takes them wherever they apply"
            )
        # Random numbers are drawn for a whole bucket, so then the buckets are those that one process would form.
        candidates = [task for task in tasks if not task.sparse] if "seed" in group.options else shared
        is_shared = set(shared).intersection
        return list(_rounds(group, list(filter(is_shared, stacks(group, candidates, context)))))


class _OwnedPart(NamedTuple):
    """The tasks of a bucket that one process owns. `entries` are their indices in `stack`."""

    stack: list[Task]
    entries: list[int]
    owner: Any

    @property
    def tasks(self) -> list[Task]:
        return [self.stack[i] for i in self.entries]

    def bucket(self, group: Group) -> Bucket:
        is_all = len(self.entries) == len(self.stack)
        draws = Randomness if is_all else functools.partial(_SlicedRandomness, len(self.stack), self.entries)
        return Bucket(group, self.tasks, draws, self.stack[0].block.place)


class ReplicatedUpdate(Update):
    """The update of DTensors that are replicated and have no owner. Every process steps them, and nothing is sent."""

    def __init__(self, group: Group, part: _OwnedPart) -> None:
        super().__init__(part.tasks)
        self._bucket = part.bucket(group)

    def run(self, gradients: Gradients, options: Options, context: StepContext) -> GraphCalls:
        points, gradients = {}, list(gradients)
        for member, position in _members(self.tasks):
            points[member.param] = shards.whole(member.param)
            gradients[position] = shards.whole(gradients[position])
        yield from self._bucket.run(gradients, options, context, points)
        with torch.no_grad():
            for param in filter(shards.is_sharded, points):
                shards.assign(param, points[param])


class OwnedUpdate(Update):
    """One round of communication: gather some buckets on their owners, step them there, and scatter the results."""

    def __init__(self, group: Group, parts: list[_OwnedPart]) -> None:
        super().__init__([task for part in parts for task in part.tasks])
        self._sharding, self._grid = group.sharding, parts[0].owner.grid
        self._buckets = [part.bucket(group) for part in parts if part.owner.is_here]
        self._others = [part.tasks for part in parts if not part.owner.is_here]
        self._members = [(*pair, part.owner) for part in parts for pair in _members(part.tasks)]
        self._guarded = {m for task in self.tasks if task.block.guarded for m in task.block.members}

    def run(self, gradients: Gradients, options: Options, context: StepContext) -> GraphCalls:
        self._sharding.fetched = None
        moving = [entry for entry in self._members if gradients[entry[1]] is not None]
        with torch.no_grad():
            transfers = {m.param: _transfer(m.param, m.param, owner) for m, _, owner in self._members}
            gradient_transfers = [
                _transfer(gradients[position], m.param, owner) for m, position, owner in moving
            ]
            wholes: list[Any] = self._grid.gather([*transfers.values(), *gradient_transfers])
        points, gradients = dict(zip(transfers, wholes, strict=False)), list(gradients)
        for _, position, _ in reversed(moving):
            gradients[position] = wholes.pop()
        skips = _DeferredSkips()
        for bucket in self._buckets:
            yield from bucket.run(gradients, options, dataclasses.replace(context, skips=skips), points)
        del gradients, gradient_transfers
        for tasks in self._others:
            record_step(tasks)
        with torch.no_grad():
            self._scatter_results([(m, owner) for m, _, owner in moving], transfers, points, skips, context)

    def _scatter_results(
        self,
        moved: list[tuple[Member, Owner]],
        transfers: dict[Tensor, Transfer],
        points: dict[Tensor, Tensor],
        skips: "_DeferredSkips",
        context: StepContext,
    ) -> None:
        """Send the new points back, with flags from which every process counts the skipped ones."""
        sent = [(transfers[member.param], points[member.param]) for member, _ in moved]
        guarded = [member for member, _ in moved if member in self._guarded]
        flags = torch.zeros(len(guarded), dtype=torch.bool, device=moved[0][0].device)
        for member, flag in zip(guarded, flags, strict=True):
            if member in skips.flags:
                flag.copy_(skips.flags[member])
            sent.append(_flag_transfer(transfers[member.param], flag, self._grid))
        self._grid.scatter(*zip(*sent, strict=True))
        for member, owner in moved:
            if shards.is_sharded(member.param) and not _is_on_mesh_of(member.param, owner):
                shards.assign(member.param, transfers[member.param].part)
        if guarded:
            context.skips.add_where(guarded, flags)


class _DeferredSkips(Skips):
    """Keeps an owner's flags of skipped parameters, to be counted once all processes have received them."""

    def __init__(self) -> None:
        super().__init__()
        self.flags: dict[Member, Tensor] = {}

    def add_where(self, members: Sequence[Member], flags: Tensor) -> None:
        self.flags |= zip(members, flags, strict=True)


class _SlicedRandomness(Randomness):
    """Draws random numbers for a whole bucket, and returns those of the entries that this process owns."""

    def __init__(self, size: int, entries: Sequence[int], *key: int) -> None:
        super().__init__(*key)
        self._size, self._entries = size, entries

    def normal(self, like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        everything = super().normal(like, (self._size, *(like.shape if shape is None else shape)[1:]))
        return torch.stack([everything[entry] for entry in self._entries])


def _members(tasks: list[Task]) -> Iterator[tuple[Member, int]]:
    return (pair for task in tasks for pair in zip(task.block.members, task.block.positions, strict=True))


def _is_on_mesh_of(param: Any, owner: Owner) -> bool:
    return shards.is_sharded(param) and param.device_mesh == owner.mesh


def _transfer(tensor: Tensor, param: Tensor, owner: Owner) -> Transfer:
    """Describe a parameter or its gradient for an exchange. One from outside the owner's mesh counts as replicated."""
    if _is_on_mesh_of(param, owner):
        return Transfer(shards.own_part(tensor, param), param.shape, shards.cuts(param), owner.coordinate)
    return Transfer(shards.whole(tensor), param.shape, [None] * len(owner.coordinate), owner.coordinate)


def _flag_transfer(transfer: Transfer, flag: Tensor, grid: ProcessGrid) -> tuple[Transfer, Tensor]:
    """Repeat a flag once for each shard, so that it travels in the same messages as the parameter."""
    shape = [size if cut else 1 for size, cut in zip(grid.shape, transfer.cuts, strict=True)]
    cuts = [cut and shards.Cut(axis) for axis, cut in enumerate(transfer.cuts)]
    return Transfer(flag.view([1] * len(shape)), shape, cuts, transfer.owner), flag.clone().expand(shape)


def _rounds(group: Group, stacks: list[list[Task]]) -> Iterator[Update]:
    """Split the buckets into rounds, which bounds the memory of gathered parameters.

    In each round, every process with work left steps one bucket, or as many as fit its share of `_ROUND_SIZE`.
    """
    rounds: dict[Any, list[_OwnedPart]] = defaultdict(list)
    filled: dict[Any, tuple[int, int]] = {}
    for stack in stacks:
        entries, block = defaultdict(list), stack[0].block
        for i, task in enumerate(stack):
            entries[group.sharding.owner(task.block)].append(i)
        for owner, own in entries.items():
            part, kind = _OwnedPart(stack, own, owner), (block.learnable, block.lead.device)
            if owner is None:
                yield ReplicatedUpdate(group, part)
                continue
            size = sum(member.shape.numel() for member, _ in _members(part.tasks))
            index, load = filled.get((owner, kind), (0, 0))
            if load and (load + size) * len(owner.grid.coordinates) > _ROUND_SIZE:
                index, load = index + 1, 0
            filled[owner, kind] = index, load + size
            rounds[owner.grid, kind, index].append(part)
    for parts in rounds.values():
        yield OwnedUpdate(group, parts)
