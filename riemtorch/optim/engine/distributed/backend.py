"""Steps that processes take together: each block goes to its owner, is stepped there, and comes back."""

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
from riemtorch.optim.engine.distributed.exchange import Parcel, Team
from riemtorch.optim.engine.distributed.sharding import Owner
from riemtorch.optim.engine.params.group import Group
from riemtorch.optim.engine.params.member import Member
from riemtorch.optim.engine.rule import Options
from riemtorch.optim.engine.step.context import Gradients, GraphCalls, StepContext
from riemtorch.optim.engine.step.randomness import Randomness
from riemtorch.optim.engine.step.skips import Skips
from riemtorch.optim.engine.step.task import Task, record_step
from riemtorch.tensors import shards

_ROUND_SIZE = 2**27  # entries of parameters that a whole team steps between two exchanges


class DistributedBackend(Backend):
    """Takes the blocks that have an owner, or whose parameters must be whole."""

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


class _Portion(NamedTuple):
    """The entries of a stack that have one owner."""

    stack: list[Task]
    entries: list[int]
    owner: Any

    @property
    def tasks(self) -> list[Task]:
        return [self.stack[i] for i in self.entries]

    def bucket(self, group: Group) -> Bucket:
        is_all = len(self.entries) == len(self.stack)
        draws = Randomness if is_all else functools.partial(_Share, len(self.stack), self.entries)
        return Bucket(group, self.tasks, draws, self.stack[0].block.place)


class ReplicatedUpdate(Update):
    """A bucket with no owner, which every process steps. No shard cuts it, so nothing is sent."""

    def __init__(self, group: Group, portion: _Portion) -> None:
        super().__init__(portion.tasks)
        self._bucket = portion.bucket(group)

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
    """A round: some buckets of each process of a team, between one exchange and the one that answers it."""

    def __init__(self, group: Group, portions: list[_Portion]) -> None:
        super().__init__([task for portion in portions for task in portion.tasks])
        self._sharding, self._team = group.sharding, portions[0].owner.team
        self._buckets = [portion.bucket(group) for portion in portions if portion.owner.is_here]
        self._others = [portion.tasks for portion in portions if not portion.owner.is_here]
        self._members = [(*pair, portion.owner) for portion in portions for pair in _members(portion.tasks)]
        self._guarded = {m for task in self.tasks if task.block.guarded for m in task.block.members}

    def run(self, gradients: Gradients, options: Options, context: StepContext) -> GraphCalls:
        self._sharding.borrowed = None
        moving = [entry for entry in self._members if gradients[entry[1]] is not None]
        with torch.no_grad():
            parcels = {m.param: _parcel(m.param, m.param, owner) for m, _, owner in self._members}
            slopes = [_parcel(gradients[position], m.param, owner) for m, position, owner in moving]
            wholes: list[Any] = self._team.gather([*parcels.values(), *slopes])
        points, gradients = dict(zip(parcels, wholes, strict=False)), list(gradients)
        for _, position, _ in reversed(moving):
            gradients[position] = wholes.pop()
        skips = _HeldSkips()
        for bucket in self._buckets:
            yield from bucket.run(gradients, options, dataclasses.replace(context, skips=skips), points)
        del gradients, slopes
        for tasks in self._others:
            record_step(tasks)
        with torch.no_grad():
            self._hand_back([(m, owner) for m, _, owner in moving], parcels, points, skips, context)

    def _hand_back(
        self,
        moved: list[tuple[Member, Owner]],
        parcels: dict[Tensor, Parcel],
        points: dict[Tensor, Tensor],
        skips: "_HeldSkips",
        context: StepContext,
    ) -> None:
        """Each point goes with a flag for whether it was skipped, so that every process can count that."""
        sent = [(parcels[member.param], points[member.param]) for member, _ in moved]
        guarded = [member for member, _ in moved if member in self._guarded]
        flags = torch.zeros(len(guarded), dtype=torch.bool, device=moved[0][0].device)
        for member, flag in zip(guarded, flags, strict=True):
            if member in skips.flags:
                flag.copy_(skips.flags[member])
            sent.append(_flag_beside(parcels[member.param], flag, self._team))
        self._team.scatter(*zip(*sent, strict=True))
        for member, owner in moved:
            if shards.is_sharded(member.param) and not _is_on(member.param, owner):
                shards.assign(member.param, parcels[member.param].part)
        if guarded:
            context.skips.add_where(guarded, flags)


class _HeldSkips(Skips):
    """Keeps an owner's flags, to be counted once all processes have them."""

    def __init__(self) -> None:
        super().__init__()
        self.flags: dict[Member, Tensor] = {}

    def add_where(self, members: Sequence[Member], flags: Tensor) -> None:
        self.flags |= zip(members, flags, strict=True)


class _Share(Randomness):
    """Gives some entries of a stack the numbers that they would get as part of all of it."""

    def __init__(self, size: int, entries: Sequence[int], *key: int) -> None:
        super().__init__(*key)
        self._size, self._entries = size, entries

    def normal(self, like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        everything = super().normal(like, (self._size, *(like.shape if shape is None else shape)[1:]))
        return torch.stack([everything[entry] for entry in self._entries])


def _members(tasks: list[Task]) -> Iterator[tuple[Member, int]]:
    return (pair for task in tasks for pair in zip(task.block.members, task.block.positions, strict=True))


def _is_on(param: Any, owner: Owner) -> bool:
    return shards.is_sharded(param) and param.device_mesh == owner.mesh


def _parcel(tensor: Tensor, param: Tensor, owner: Owner) -> Parcel:
    """A parameter or its gradient. One from outside the owner's mesh counts as replicated."""
    if _is_on(param, owner):
        return Parcel(shards.own_part(tensor, param), param.shape, shards.cuts(param), owner.coordinate)
    return Parcel(shards.whole(tensor), param.shape, [None] * len(owner.coordinate), owner.coordinate)


def _flag_beside(parcel: Parcel, flag: Tensor, team: Team) -> tuple[Parcel, Tensor]:
    """Repeat a flag once for each shard, so that it travels in the same messages as the parcel."""
    shape = [size if cut else 1 for size, cut in zip(team.shape, parcel.cuts, strict=True)]
    cuts = [cut and shards.Cut(axis) for axis, cut in enumerate(parcel.cuts)]
    return Parcel(flag.view([1] * len(shape)), shape, cuts, parcel.owner), flag.clone().expand(shape)


def _rounds(group: Group, stacks: list[list[Task]]) -> Iterator[Update]:
    """In each, every process that has work left steps one bucket, or as many as fit its share of the round."""
    rounds: dict[Any, list[_Portion]] = defaultdict(list)
    filled: dict[Any, tuple[int, int]] = {}
    for stack in stacks:
        entries, block = defaultdict(list), stack[0].block
        for i, task in enumerate(stack):
            entries[group.sharding.owner(task.block)].append(i)
        for owner, own in entries.items():
            portion, kind = _Portion(stack, own, owner), (block.learnable, block.lead.device)
            if owner is None:
                yield ReplicatedUpdate(group, portion)
                continue
            size = sum(member.shape.numel() for member, _ in _members(portion.tasks))
            index, load = filled.get((owner, kind), (0, 0))
            if load and (load + size) * len(owner.team.coordinates) > _ROUND_SIZE:
                index, load = index + 1, 0
            filled[owner, kind] = index, load + size
            rounds[owner.team, kind, index].append(portion)
    for portions in rounds.values():
        yield OwnedUpdate(group, portions)
