"""Where a parameter's values lie: all in this process, or sharded over several, as under FSDP2."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from riemtorch.optim.engine.distributed.replicas import average_, processes_sharing
from riemtorch.tensors import shards


def any_sharded(params: Sequence[Tensor]) -> bool:
    return any(map(shards.is_sharded, params))


class Placement:
    """A sharded parameter is stepped on its shard if that holds whole points, and otherwise by one owner."""

    def __init__(self, param: Tensor, whole_tensors: bool) -> None:
        """With `whole_tensors`, the rule cannot work on a shard."""
        self._param = param
        self.on_shard = shards.steps_on_shard(param, whole_tensors)
        self.gathered = shards.is_sharded(param) and not self.on_shard
        self.values = shards.own_part(param, param) if self.on_shard else param
        """What this process steps."""

    @property
    def spread(self) -> tuple[Any, ...]:
        """The mesh and placements of one that is gathered, and nothing for any other."""
        param: Any = self._param
        return (param.device_mesh, param.placements) if self.gathered else ()

    def read(self, tensor: Tensor | None = None) -> Tensor:
        """Return `values`, or the given tensor, as an ordinary one. All processes must call this together."""
        return shards.whole(self.values if tensor is None else tensor)

    def write(self, values: Tensor) -> None:
        """Keep the changes to what `read` returned."""
        if self.gathered:
            shards.assign(self._param, values)

    def require_local(self, label: str, consequence: str) -> None:
        if self.gathered:
            raise ValueError(f"{label} is sharded, {consequence}")

    def to_checkpoint(self, state: Tensor) -> Tensor:
        """Mark a shard's state as part of a whole."""
        return shards.joined(state, self._param) if self.on_shard else state

    def from_checkpoint(self, state: Tensor) -> Tensor:
        return shards.own_part(state, self._param) if self.on_shard else shards.whole(state)


class GroupPlacement:
    """Turns the gradients of a group's parameters into those that this process steps with."""

    def __init__(self, params: Sequence[Tensor] = (), placements: Sequence[Placement] = ()) -> None:
        self._on_shards = {i: params[i] for i, placement in enumerate(placements) if placement.on_shard}
        self._unreduced = {
            i: groups for i, param in enumerate(params) if (groups := processes_sharing(param))
        }

    def reduce(self, gradients: list[Any]) -> None:
        """Average those that nothing else does."""
        for position, processes in self._unreduced.items():
            if gradients[position] is not None:
                average_(gradients[position], processes)

    def localize(self, gradients: list[Any]) -> None:
        for position, param in self._on_shards.items():
            if gradients[position] is not None:
                gradients[position] = shards.own_part(gradients[position], param)


class ShardAddresses:
    """FSDP replaces a shard's memory when it pads it."""

    def __init__(self, params: list[Tensor]) -> None:
        self._sharded = list(filter(shards.is_sharded, params))
        self._addresses = self._now()

    def hold(self) -> bool:
        return not self._sharded or self._now() == self._addresses

    def _now(self) -> list[int]:
        return [shards.own_part(param, param).data_ptr() for param in self._sharded]
