"""Adapt state that is divided among processes to torch's checkpoint tools, which expect all of it or DTensors."""

import copy
import warnings
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from riemtorch.optim.engine.distributed.sharding import StateSharding
from riemtorch.optim.engine.params.block import StateTable
from riemtorch.torch_private.state_dicts import is_setting_state_dict, running_state_dict_options


class StateDictShards:
    """Decides what one call of `state_dict` returns for the parameters that have an owner.

    `torch.distributed.checkpoint` takes each process's state as it is: a tensor is written and read by its owner.
    """

    def __init__(self, sharding: StateSharding, table: StateTable) -> None:
        """Within `get_state_dict(full_state_dict=True)`, which all processes call, this fetches the rest."""
        self._sharding, self.fetched = sharding, sharding.fetched or {}
        options = running_state_dict_options() if sharding.owners else None
        self.loading = bool(sharding.owners) and is_setting_state_dict()
        """Whether the caller is `set_state_dict`, which uses the result only as a template for what it loads."""
        # After `consolidate_state_dict`, a program with `distributed` may ask on one process alone.
        consolidated = sharding.divided and sharding.fetched is not None
        if options is not None and options.full_state_dict and not (self.loading or consolidated):
            params = [param for param, owner in sharding.owners.items() if owner.mesh is not None]
            found = sharding.fetch_state(params, table, not options.cpu_offload or dist.get_rank() == 0)
            self.fetched = {
                param: {name: x if options.cpu_offload else x.to(param.device) for name, x in state.items()}
                for param, state in found.items()
            }

    def entry_for(self, param: Tensor, state: dict[str, Any]) -> dict[str, Any]:
        """Return the parameter's entry in the state dict."""
        if (owner := self._sharding.owners.get(param)) is None:
            return state
        if self.loading:
            return state | self._placeholders(param, state)
        is_whole = owner.is_here or param in self.fetched
        return state if is_whole or self._sharding.divided else _PartialState(state)

    def _placeholders(self, param: Tensor, state: dict[str, Any]) -> dict[str, Tensor]:
        """Return empty tensors to stand for the state while `set_state_dict` loads a full checkpoint.

        It leaves in place any tensor that the checkpoint lacks, so a real one would pass for loaded. It also
        needs an entry for every scalar, even one that this process does not keep, and some tensor that shows the
        device.
        """
        block = self._sharding.blocks[param]
        names = [
            entry.name
            for entry in block.entries
            if block.members[entry.owner].param is param and (entry.name in state or not entry.shape)
        ]
        return dict.fromkeys([*names, "blank"], torch.empty(0, dtype=torch.bool, device=param.device))


def is_placeholder(value: Any) -> bool:
    """Return whether the value is a placeholder that `set_state_dict` did not fill."""
    return isinstance(value, Tensor) and value.dtype == torch.bool and value.shape == (0,)


class _PartialState(dict[str, Any]):
    """A parameter's state without the tensors, which another process has. Writing it to a file warns."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "_PartialState":
        return _PartialState(copy.deepcopy(dict(self), memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        warnings.warn(
            "this state dict holds only one process's share of the optimizer's state, so it can resume only "
            "beside those of all the others. For a single file, first call optimizer.consolidate_state_dict() "
            "on all processes, or use get_state_dict with full_state_dict=True",
            stacklevel=2,
        )
        return OrderedDict, (), None, None, iter(self.items())  # a class that `weights_only` loads
