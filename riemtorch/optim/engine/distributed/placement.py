"""Where a parameter's values lie: all in this process, or sharded over several, as under FSDP2."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from riemtorch.optim.engine.distributed.replicas import average_, processes_sharing
from riemtorch.tensors import shards


def any_sharded(params: Sequence[Tensor]) -> bool:
    return any(map(shards.is_sharded, params))


class Placement:
    """How a parameter is stepped across processes.

    A sharded parameter is stepped `on_shard` if each shard holds whole points. Otherwise it is `gathered` on one owner.
    """

    def __init__(self, param: Tensor, whole_tensors: bool) -> None:
        """`whole_tensors` says that the rule needs the full tensor, and cannot step a shard."""
        self._param = param
        self.on_shard = shards.steps_on_shard(param, whole_tensors)
        self.gathered = shards.is_sharded(param) and not self.on_shard
        self.values = shards.own_part(param, param) if self.on_shard else param
        """The tensor that this process steps: its shard if `on_shard`, and otherwise the parameter."""

    @property
    def distribution(self) -> tuple[Any, ...]:
        """The device mesh and DTensor placements of a gathered parameter; empty for any other."""
        param: Any = self._param
        return (param.device_mesh, param.placements) if self.gathered else ()

    def read(self, tensor: Tensor | None = None) -> Tensor:
        """Return `values`, or the given tensor, as a full plain tensor. All processes must call this together."""
        return shards.whole(self.values if tensor is None else tensor)

    def write(self, values: Tensor) -> None:
        """Write back changes that were made to the tensor that `read` returned."""
        if self.gathered:
            shards.assign(self._param, values)

    def require_local(self, label: str, consequence: str) -> None:
        """Raise if the parameter must be gathered, with `consequence` as the rest of the message."""
        if self.gathered:
            raise ValueError(f"{label} is sharded, {consequence}")

    def to_checkpoint(self, state: Tensor) -> Tensor:
        """Wrap a shard's state as a DTensor, so that checkpoint tools know the full shape."""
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
        """Average across processes the gradients that FSDP does not, such as a learned curvature's."""
        for position, processes in self._unreduced.items():
            if gradients[position] is not None:
                average_(gradients[position], processes)

    def localize(self, gradients: list[Any]) -> None:
        """Replace the gradients of parameters that are stepped on their shard by the local shards."""
        for position, param in self._on_shards.items():
            if gradients[position] is not None:
                gradients[position] = shards.own_part(gradients[position], param)


class ShardAddresses:
    """Detects that a shard's memory was replaced, as FSDP does when it pads a shard."""

    def __init__(self, params: list[Tensor]) -> None:
        self._sharded = list(filter(shards.is_sharded, params))
        self._addresses = self._now()

    def unchanged(self) -> bool:
        return not self._sharded or self._now() == self._addresses

    def _now(self) -> list[int]:
        return [shards.own_part(param, param).data_ptr() for param in self._sharded]
