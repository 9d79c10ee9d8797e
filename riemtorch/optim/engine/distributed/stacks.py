"""Divide a stack of equal sharded parameters among the processes of their mesh, for foreign optimizers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from riemtorch.optim.engine.distributed.exchange import ProcessGrid, Transfer
from riemtorch.optim.engine.distributed.replicas import summed
from riemtorch.tensors import shards


class DistributedStack:
    """A stack in which each entry has one owner. All processes must call each method together."""

    def __init__(self, params: Sequence[Any], first: int) -> None:
        """Assign the owners round-robin, beginning with process number `first`."""
        self._groups = params[0].device_mesh.get_all_groups()
        self._grid = grid = ProcessGrid(self._groups)
        self._shape, self._cuts = params[0].shape, shards.cuts(params[0])
        self._owners = [grid.coordinates[(first + i) % len(grid.coordinates)] for i in range(len(params))]
        self._own = [i for i, owner in enumerate(self._owners) if owner == grid.coordinate]

    def gather(self, parts: Tensor) -> Tensor:
        """From this process's shard of every entry, return the full entries that it owns, which may be none."""
        wholes = [whole for whole in self._grid.gather(self._transfers(parts)) if whole is not None]
        return torch.stack(wholes) if wholes else parts.new_empty(0, *self._shape)

    def scatter(self, wholes: Tensor, parts: Tensor) -> Tensor:
        """Undo `gather`, writing into `parts`."""
        own = dict(zip(self._own, wholes, strict=True))
        if not any(self._cuts):  # the exchange takes such a result from the owner's part
            parts[self._own] = wholes
        self._grid.scatter(self._transfers(parts), list(map(own.get, range(len(parts)))))
        return parts

    def all_flags(self, flags: Tensor | None, device: torch.device) -> Tensor:
        """Return every entry's flag, given the flags of this process's own entries. None stands for all false."""
        counts = torch.zeros(len(self._owners), dtype=torch.int32, device=device)
        for i, flag in zip(self._own, () if flags is None else flags, strict=False):
            counts[i] = flag
        for processes in self._groups:
            (counts,) = summed([counts], processes)
        return counts > 0

    def _transfers(self, parts: Tensor) -> list[Transfer]:
        pairs = zip(parts, self._owners, strict=True)
        return [Transfer(part, self._shape, self._cuts, owner) for part, owner in pairs]
