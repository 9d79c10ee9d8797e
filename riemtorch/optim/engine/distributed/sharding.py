"""Divide the blocks among processes, each of which keeps the state of its own and steps them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from riemtorch.optim.engine.params.block import COUNTERS, Block, StateTable


class NoSharding:
    """This process keeps all state, and steps every block."""

    size = 1

    def __init__(self) -> None:
        self.borrowed: dict[Tensor, dict[str, Any]] = {}
        """Other processes' state, from `consolidate` until the next step."""

    def assign(self, blocks: Sequence[Block]) -> None:
        """Decide who keeps the state of any new blocks."""

    def owner_rank(self, block: Block) -> int | None:
        """Return the one process that steps a block, or None if all do."""
        return None

    def keeps(self, block: Block) -> bool:
        return True

    def fit_state(self, block: Block, table: StateTable) -> list[dict[str, Any]]:
        """Return the members' state, allocated as far as this process keeps it."""
        return block.fit_state(table)

    def exchange(self, blocks: Sequence[Block], points: dict[Tensor, Tensor]) -> None:
        """Give the points of each block the values that its owner has."""

    def consolidate(self, params: list[Tensor], table: StateTable, to: int) -> None:
        """Lend all state to one process."""

    @contextmanager
    def refusing_together(self) -> Iterator[None]:
        """Raise a ValueError of any process in all, so that none goes on and waits for the others."""
        yield


class StateSharding(NoSharding):
    """Each block has one owner. All processes must hold the same parameters, and call each method together."""

    def __init__(self, processes: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError(
                "distributed= needs a process group: call torch.distributed.init_process_group first"
            )
        if processes is not True and not isinstance(processes, dist.ProcessGroup):
            raise ValueError(f"distributed must be True, False or a process group; got {processes!r}")
        super().__init__()
        self._processes = None if processes is True else processes
        self.rank, self.size = dist.get_rank(self._processes), dist.get_world_size(self._processes)
        self._owners: dict[Tensor, int] = {}
        self._loads = [0] * self.size

    def assign(self, blocks: Sequence[Block]) -> None:
        """The costliest go first, each to the process with the least so far. A block never changes hands."""
        new = [block for block in blocks if block.lead.param not in self._owners]
        costs = [block.size * any(member.param.requires_grad for member in block.members) for block in new]
        if new:
            self._require_agreement(
                [(block.layout.shape, cost) for block, cost in zip(new, costs, strict=True)]
            )
        for cost, block in sorted(zip(costs, new, strict=True), key=lambda pair: -pair[0]):
            self._owners[block.lead.param] = owner = self._loads.index(min(self._loads))
            self._loads[owner] += cost

    def owner_rank(self, block: Block) -> int | None:
        # A sparse step is cheaper than passing its result on, so every process takes it.
        return None if block.layout.sparse else self._owners[block.lead.param]

    def keeps(self, block: Block) -> bool:
        return self.owner_rank(block) in (None, self.rank)

    def fit_state(self, block: Block, table: StateTable) -> list[dict[str, Any]]:
        states = block.fit_counters(table)
        if states[0]["sparse"] != block.layout.sparse and not states[0]["fresh"]:
            raise ValueError(f"{block.label} began with dense gradients, and distributed= allows no change")
        if self.keeps(block):
            return block.fit_state(table)
        for state in states:
            for name in state.keys() - COUNTERS:
                del state[name]
        return states

    def exchange(self, blocks: Sequence[Block], points: dict[Tensor, Tensor]) -> None:
        self.borrowed = {}
        shares: list[list[Tensor]] = [[] for _ in range(self.size)]
        for block in blocks:
            if (owner := self.owner_rank(block)) is not None:
                shares[owner] += [points[member.param] for member in block.members]
        if not any(shares):
            return
        longest = max(sum(tensor.nbytes for tensor in share) for share in shares)
        device = next(tensor.device for share in shares for tensor in share)
        received = torch.empty(self.size, longest, dtype=torch.uint8, device=device)
        # As bytes, so that one call serves all dtypes.
        own = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in shares[self.rank]]
        sent = torch.cat([*own, received.new_zeros(longest - sum(map(len, own)))])
        dist.all_gather(list(received), sent, self._processes)
        for owner, (share, data) in enumerate(zip(shares, received, strict=True)):
            for tensor in share if owner != self.rank else ():
                piece, data = data[: tensor.nbytes], data[tensor.nbytes :]
                tensor.copy_(piece.clone().view(tensor.dtype).view(tensor.shape))  # cloned for its alignment

    def consolidate(self, params: list[Tensor], table: StateTable, to: int) -> None:
        if not 0 <= to < self.size:
            raise ValueError(f"to must be a rank from 0 to {self.size - 1}; got {to!r}")
        own = [
            {name: value.cpu() for name, value in table.get(param, {}).items() if isinstance(value, Tensor)}
            for param in params
        ]
        shares: Any = [None] * self.size if self.rank == to else None
        dist.gather_object(own, shares, group=self._processes, group_dst=to)
        self.borrowed = {
            param: state
            for share in shares or ()
            for param, state in zip(params, share, strict=True)
            if state
        }

    @contextmanager
    def refusing_together(self) -> Iterator[None]:
        complaint = None
        try:
            yield
        except ValueError as error:
            complaint = str(error)
        if complaints := list(filter(None, self._from_everyone(complaint))):
            raise ValueError(complaints[0])

    def _from_everyone(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self._processes)
        return values

    def _require_agreement(self, description: Any) -> None:
        if any(other != description for other in self._from_everyone(description)):
            raise ValueError(
                "distributed= needs the same parameters and options, in the same order, in every process: "
                "pass the process group of those that hold replicas or shards of this part of the model"
            )
