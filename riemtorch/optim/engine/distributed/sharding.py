"""Assign each block to one process, which keeps its state and steps it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist

from riemtorch.optim.engine.distributed.exchange import Coordinate, ProcessGrid
from riemtorch.optim.engine.distributed.replicas import summed
from riemtorch.optim.engine.params.block import Block, StateTable
from riemtorch.tensors import shards
from riemtorch.torch_private.state_dicts import watch_state_dict_calls


class Owner(NamedTuple):
    """The process that steps a block, by its coordinate in a process grid."""

    grid: ProcessGrid
    coordinate: Coordinate
    mesh: Any
    """The grid's device mesh, or None if the grid is the process group of `distributed=`."""

    @property
    def is_here(self) -> bool:
        return self.coordinate == self.grid.coordinate


class StateSharding:
    """The assignment of blocks to the processes that own them.

    A sharded block that the rule needs whole always has an owner in its mesh. With `distributed`, every other
    block has one too. Owners follow from shapes and options alone, so processes agree on them without
    communicating.
    """

    def __init__(self, distributed: Any = False) -> None:
        self.divided = distributed is not False and distributed is not None
        if self.divided:
            _check_processes(distributed)
        self._processes = distributed if self.divided and distributed is not True else None
        self._grids: dict[Any, ProcessGrid] = {}
        self._loads: dict[tuple[ProcessGrid, bool], list[int]] = {}
        self.owners: dict[Tensor, Owner] = {}
        self.blocks: dict[Tensor, Block] = {}
        """The block of each parameter in `owners`."""
        self.fetched: StateTable | None = None
        """Other processes' state, kept from `consolidate` until the next step."""

    def assign(self, blocks: Sequence[Block]) -> None:
        """Give new blocks an owner: the largest first, each to the least loaded process. Owners never change."""
        if not (self.divided or self.owners or any(m.placement.gathered for b in blocks for m in b.members)):
            return
        watch_state_dict_calls()
        self.blocks |= {member.param: block for block in blocks for member in block.members}
        new = []
        for block in blocks:
            mesh, known = _mesh_of(block), self.owners.get(block.lead.param)
            if mesh is None and not self.divided:
                for member in block.members:
                    self.owners.pop(member.param, None)
            elif known is not None and known.mesh == mesh:
                self.owners |= {member.param: known for member in block.members}
            else:
                new.append((block, mesh, any(member.param.requires_grad for member in block.members)))
        if new and self.divided:
            self._require_agreement([(block.layout.shape, block.size, trains) for block, _, trains in new])
        for block, mesh, trains in sorted(new, key=lambda entry: -entry[0].size):
            if mesh not in self._grids:
                self._grids[mesh] = ProcessGrid([self._processes] if mesh is None else mesh.get_all_groups())
            grid = self._grids[mesh]
            # Frozen blocks are balanced apart: they cost nothing now, and may be unfrozen later.
            loads = self._loads.setdefault((grid, trains), [0] * len(grid.coordinates))
            rank = loads.index(min(loads))
            loads[rank] += block.size
            self.owners |= {m.param: Owner(grid, grid.coordinates[rank], mesh) for m in block.members}

    def owner(self, block: Block) -> Owner | None:
        """Return the block's owner, or None if every process steps it."""
        # A sparse step is cheaper than passing its result on.
        return self.owners.get(block.lead.param) if self.owners and not block.layout.sparse else None

    def keeps(self, block: Block) -> bool:
        """Return whether this process holds the block's state."""
        owner = self.owner(block)
        return owner is None or owner.is_here

    def ensure_state(self, block: Block, table: StateTable) -> list[dict[str, Any]]:
        """Return the members' state, whose tensors are allocated only if this process keeps them."""
        if self.owners and block.lead.param in self.owners:
            lead = block.ensure_counters(table)[0]
            if lead["sparse"] != block.layout.sparse and not lead["fresh"]:
                raise ValueError(
                    f"{block.label} began with dense gradients, and distributed= allows no change"
                )
            if not self.keeps(block):
                return block.release_state(table)
            if block.lacks_history(lead):
                raise ValueError(
                    f"the state of {block.label} is with another process: call consolidate_state_dict(), "
                    "and load that state dict, instead of copying or pickling the optimizer"
                )
        return block.ensure_state(table)

    def from_owners(self, params: Sequence[Tensor], rows: Tensor) -> Tensor:
        """Return for each parameter its owner's row, given zeros elsewhere. All processes must call it."""
        meshes = [owner.mesh if (owner := self.owners.get(param)) else None for param in params]
        for mesh in filter(lambda mesh: mesh is not None, dict.fromkeys(meshes)):
            total = torch.stack([row for row, own in zip(rows, meshes, strict=True) if own == mesh])
            for processes in mesh.get_all_groups():  # type: ignore[union-attr]
                (total,) = summed([total], processes)
            found = iter(total)
            rows = torch.stack(
                [next(found) if own == mesh else row for row, own in zip(rows, meshes, strict=True)]
            )
        return rows

    def consolidate(self, table: StateTable, to: int) -> None:
        """Copy all processes' state to rank `to`, for its next `state_dict`."""
        if self.owners:
            size = dist.get_world_size(self._processes)
            if not 0 <= to < size:
                raise ValueError(f"to must be a rank from 0 to {size - 1}; got {to!r}")
            self.fetched = self.fetch_state(list(self.owners), table, dist.get_rank(self._processes) == to)

    def fetch_state(self, params: Sequence[Tensor], table: StateTable, wanted: bool) -> StateTable:
        """Return other processes' state on the CPU, if it is `wanted` here. All processes must call it."""
        fetched = {}
        for param in params:  # one at a time, so that a process that wants none holds little
            owner = self.owners[param]
            own = {
                name: value.cpu()
                for name, value in (table.get(param, {}) if owner.is_here else {}).items()
                if isinstance(value, Tensor) and not shards.is_sharded(value)
            }
            state = owner.grid.broadcast(own, owner.coordinate)
            if wanted and not owner.is_here:
                fetched[param] = state
        return fetched

    @contextmanager
    def raising_on_all_ranks(self) -> Iterator[None]:
        """With `distributed`, raise on all processes a ValueError that any one meets, so that none hangs."""
        if not self.divided:
            yield
            return
        message = None
        try:
            yield
        except ValueError as error:
            message = str(error)
        if messages := list(filter(None, self._all_gather_object(message))):
            raise ValueError(messages[0])

    def _all_gather_object(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * dist.get_world_size(self._processes)
        dist.all_gather_object(values, value, self._processes)
        return values

    def _require_agreement(self, description: Any) -> None:
        if any(other != description for other in self._all_gather_object(description)):
            raise ValueError(
                "distributed= needs the same parameters and options, in the same order, in every process: "
                "pass the process group of those that hold replicas or shards of this part of the model"
            )


def _mesh_of(block: Block) -> Any:
    """Return the largest mesh that shards a member which must be gathered, or None."""
    gathered: list[Any] = [member.param for member in block.members if member.placement.gathered]
    meshes = [param.device_mesh for param in gathered if any(shards.cuts(param))]
    return max(meshes, key=lambda mesh: mesh.size(), default=None)


def _check_processes(processes: Any) -> None:
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError(
            "distributed= needs a process group: call torch.distributed.init_process_group first"
        )
    if processes is not True and not isinstance(processes, dist.ProcessGroup):
        raise ValueError(f"distributed must be True, False or a process group; got {processes!r}")
