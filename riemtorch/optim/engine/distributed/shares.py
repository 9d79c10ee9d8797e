"""Make a process's share of the state serve torch's checkpoint tools, which expect all of it or DTensors."""

import copy
import warnings
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from riemtorch.optim.engine.distributed.sharding import StateSharding
from riemtorch.optim.engine.params.block import StateTable
from riemtorch.torch_private import running_state_dict_call


class Shares:
    """What one call of `state_dict` shows of the state that has an owner in a mesh.

    `torch.distributed.checkpoint` takes a share as it is: each tensor is written and read by its owner.
    """

    def __init__(self, sharding: StateSharding, table: StateTable) -> None:
        """Within `get_state_dict(full_state_dict=True)`, which all processes call, this fetches the rest."""
        self._sharding, self.borrowed = sharding, sharding.borrowed or {}
        self._owners = {param: owner for param, owner in sharding.owners.items() if owner.mesh is not None}
        options, self._loading = running_state_dict_call() if self._owners else (None, False)
        # After `consolidate_state_dict`, a program with `distributed` may ask on one process alone.
        consolidated = sharding.divided and sharding.borrowed is not None
        if options is not None and options.full_state_dict and not (self._loading or consolidated):
            lent = sharding.lend(list(self._owners), table, not options.cpu_offload or dist.get_rank() == 0)
            self.borrowed = dict(self.borrowed) | {
                param: {name: x if options.cpu_offload else x.to(param.device) for name, x in state.items()}
                for param, state in lent.items()
            }

    def shown(self, param: Tensor, state: dict[str, Any]) -> dict[str, Any]:
        if (owner := self._owners.get(param)) is None:
            return state
        if self._loading:
            # `set_state_dict` overwrites what a full checkpoint has, and would pass the rest off as loaded.
            # It also needs some tensor, to find the device.
            names = [name for name, value in state.items() if name != "step" and type(value) is Tensor]
            return state | dict.fromkeys(
                [*names, "blank"], torch.empty(0, dtype=torch.bool, device=param.device)
            )
        is_whole = owner.is_here or param in self.borrowed
        return state if is_whole or self._sharding.divided else _Counters(state)


def is_blank(value: Any) -> bool:
    """Whether it is a place that `set_state_dict` found nothing for."""
    return isinstance(value, Tensor) and value.dtype == torch.bool and value.shape == (0,)


class _Counters(dict[str, Any]):
    """A parameter's state without the tensors, which another process has. Writing it to a file warns."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Counters":
        return _Counters(copy.deepcopy(dict(self), memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        warnings.warn(
            "this state dict holds only one process's share of the optimizer's state, so it can resume only "
            "beside those of all the others. For a single file, first call optimizer.consolidate_state_dict() "
            "on all processes, or use get_state_dict with full_state_dict=True",
            stacklevel=2,
        )
        return OrderedDict, (), None, None, iter(self.items())  # a class that `weights_only` loads
