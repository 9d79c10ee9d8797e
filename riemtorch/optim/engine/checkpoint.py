"""The checkpoint format: torch's, with each group stamped by its rule and the format's version."""

import warnings
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from riemtorch.optim.engine.distributed.placement import Placement
from riemtorch.optim.engine.distributed.sharding import StateSharding
from riemtorch.optim.engine.distributed.state_shards import StateDictShards, is_placeholder
from riemtorch.optim.engine.options import ENGINE_CHECKS, plain
from riemtorch.optim.engine.params.block import Block, StateTable
from riemtorch.optim.engine.params.group import Group
from riemtorch.optim.engine.rule import Rule
from riemtorch.tensors import manifold_of
from riemtorch.utils import canonical_manifold

_STAMPS = ("rule", "format_version", "manifolds")
# A second copy of the step count, stored only by the process that holds the state's tensors. If a tool fills in
# missing keys from the live optimizer, the two counts differ, which shows that the tensors were not loaded.
_HELD_AT = "held_at"


def complete(
    rule: Rule,
    checkpoint: dict[str, Any],
    groups: list[dict[str, Any]],
    state_shards: StateDictShards,
) -> None:
    """Finish torch's state dict in place: stamp the groups, wrap shards as DTensors, and add gathered state."""
    states, fetched = checkpoint["state"], state_shards.fetched
    for group, live in zip(checkpoint["param_groups"], groups, strict=True):
        for key, param in zip(group["params"], live["params"], strict=True):
            if param in fetched:
                states[key] = fetched[param] | states.get(key, {})
            elif key in states:
                placement = Placement(param, rule.uses_frames)
                states[key] = {
                    name: placement.to_checkpoint(value)
                    if name != "step" and isinstance(value, Tensor)
                    else value
                    for name, value in states[key].items()
                }
            if (
                rule.divisible
                and "step" in states.get(key, ())
                and (state_shards.loading or any(map(torch.is_tensor, states[key].values())))
            ):
                states[key] = states[key] | {_HELD_AT: states[key]["step"]}
            if key in states:
                states[key] = state_shards.entry_for(param, states[key])
        # In the groups, because tools that repack a checkpoint keep only "state" and "param_groups".
        manifolds = tuple(map(_manifold_name, live["params"]))
        group.update(rule=rule.name, format_version=rule.format_version, manifolds=manifolds)
        # `weights_only` loading refuses NumPy scalars, which schedules often produce.
        group.update({name: plain(value) for name, value in group.items() if _holds_numpy(value)})


def read_state(
    rule: Rule,
    checkpoint: dict[str, Any],
    groups: list[dict[str, Any]],
    optimizer_name: str,
    sharding: StateSharding,
) -> StateTable:
    """Return a checked copy of a checkpoint's state for these groups. Raise if it does not belong to them."""
    saved_groups = checkpoint["param_groups"]
    for saved in saved_groups:
        # A flattened checkpoint comes back with the live group's keys alone, which no other optimizer has.
        if "rule" in saved or not saved.keys() >= (ENGINE_CHECKS | rule.checks).keys():
            check_stamps(rule.name, rule.format_version, saved, optimizer_name)
    sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (groups, saved_groups))
    if sizes != saved_sizes:
        raise ValueError(
            f"the checkpoint has groups of {saved_sizes} parameters, and this optimizer of {sizes}"
        )

    table: StateTable = defaultdict(dict)
    states = checkpoint["state"]
    for index, (saved, live) in enumerate(zip(saved_groups, groups, strict=True)):
        for name in rule.structural_options:
            if plain(saved.get(name)) != plain(live[name]):
                raise ValueError(
                    f"the checkpoint's group {index} has other {name} than this {optimizer_name}: "
                    "make the optimizer with the arguments of the one that was saved"
                )
        for key, param in zip(saved["params"], live["params"], strict=True):
            # Given an optimizer itself, torch.distributed.checkpoint puts the counters under a key in text.
            for name, value in (states.get(key, {}) | states.get(str(key), {})).items():
                if not is_placeholder(value):
                    table[param][name] = value
        group = Group(rule, index, f"the checkpoint of {optimizer_name}", sharding)
        # A finished schedule can leave lr below 0, which matters only if another step follows.
        group.refresh(live | saved | {"params": live["params"], "lr": 0.0}, table)
        for block in group.blocks:
            _check_history(block, table.get(block.lead.param, {}), sharding.keeps(block))
            if table.get(block.lead.param) and not sharding.keeps(block):
                block.release_state(table)  # first, so that the device never holds others' state
            for param in (member.param for member in block.members if member.param in table):
                table[param] = {name: _own_copy(rule, name, x, param) for name, x in table[param].items()}
            _check_shapes(block, table)
            if table.get(block.lead.param):
                sharding.ensure_state(block, table)
        for member, name in zip(group.members, saved.get("manifolds", ()), strict=False):
            if name != (own := _manifold_name(member.param)):
                warnings.warn(f"{member.label} is on {own}, but its state was saved on {name}", stacklevel=5)
    return table


def without_stamps(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in _STAMPS}


def _manifold_name(param: Tensor) -> str:
    manifold = manifold_of(param)
    return "Euclidean" if manifold is None else canonical_manifold(manifold).name.removesuffix("Exact")


def _own_copy(rule: Rule, name: str, value: Any, param: Tensor) -> Any:
    if not isinstance(value, Tensor):
        return value
    placement = Placement(param, rule.uses_frames)
    return (placement.read if name == "step" else placement.from_checkpoint)(value).to(
        param.device, copy=True
    )


def _holds_numpy(value: Any) -> bool:
    return any(map(_holds_numpy, value)) if isinstance(value, tuple | list) else isinstance(value, np.generic)


def check_stamps(rule: str, version: int, saved: dict[str, Any], optimizer_name: str) -> None:
    if saved.get("rule") != rule:
        writer = f"riemtorch's {saved['rule']}" if "rule" in saved else "an optimizer of another library"
        raise ValueError(f"{optimizer_name} cannot load a checkpoint written by {writer}")
    if saved["format_version"] > version:
        raise ValueError(
            f"the checkpoint has format_version {saved['format_version']}, and this release reads "
            f"up to {version}: upgrade riemtorch"
        )


def _check_history(block: Block, state: dict[str, Any], kept_here: bool) -> None:
    """Raise if the checkpoint says that the block has taken steps, but lacks the tensors that this process needs."""
    stale = _HELD_AT in state and state.pop(_HELD_AT) != state["step"]
    if kept_here and (stale or block.lacks_history(state)):
        raise ValueError(
            f"the checkpoint lacks the state of {block.label}. If it is one process's share, call "
            "consolidate_state_dict() on all before taking the state dict, or use torch.distributed.checkpoint"
        )


def _check_shapes(block: Block, table: StateTable) -> None:
    for owner, name, shape, _ in block.entries:
        member = block.members[owner]
        value = table.get(member.param, {}).get(name)
        if value is not None and value.shape != shape:
            raise ValueError(
                f"{member.label} needs {name} of shape {tuple(shape)}, but the checkpoint has "
                f"{tuple(value.shape)}: it was saved for another shape or manifold"
            )
