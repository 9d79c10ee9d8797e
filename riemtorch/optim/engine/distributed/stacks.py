"""Deal a stack of equal sharded parameters out among their mesh, for optimizers that keep their own state."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from riemtorch.optim.engine.distributed.exchange import Parcel, Team
from riemtorch.optim.engine.distributed.replicas import summed
from riemtorch.tensors import shards


class DealtStack:
    """Each entry has one owner. All processes must call each method together."""

    def __init__(self, params: Sequence[Any], first: int) -> None:
        """The owners take turns, beginning with this one."""
        self._groups = params[0].device_mesh.get_all_groups()
        self._team = team = Team(self._groups)
        self._shape, self._cuts = params[0].shape, shards.cuts(params[0])
        self._owners = [team.coordinates[(first + i) % len(team.coordinates)] for i in range(len(params))]
        self._own = [i for i, owner in enumerate(self._owners) if owner == team.coordinate]

    def gather(self, parts: Tensor) -> Tensor:
        """From this process's part of every entry, the whole of those that it owns, which may be none."""
        wholes = [whole for whole in self._team.gather(self._parcels(parts)) if whole is not None]
        return torch.stack(wholes) if wholes else parts.new_empty(0, *self._shape)

    def scatter(self, wholes: Tensor, parts: Tensor) -> Tensor:
        """The inverse of `gather`, into `parts`."""
        own = dict(zip(self._own, wholes, strict=True))
        if not any(self._cuts):  # the exchange takes such a result from the owner's part
            parts[self._own] = wholes
        self._team.scatter(self._parcels(parts), list(map(own.get, range(len(parts)))))
        return parts

    def spread(self, flags: Tensor | None, device: torch.device) -> Tensor:
        """Every entry's flag, from the owners' own. None stands for all false."""
        counts = torch.zeros(len(self._owners), dtype=torch.int32, device=device)
        for i, flag in zip(self._own, () if flags is None else flags, strict=False):
            counts[i] = flag
        for processes in self._groups:
            (counts,) = summed([counts], processes)
        return counts > 0

    def _parcels(self, parts: Tensor) -> list[Parcel]:
        pairs = zip(parts, self._owners, strict=True)
        return [Parcel(part, self._shape, self._cuts, owner) for part, owner in pairs]
