"""The checkpoint format: torch's, with each group stamped by its rule and the format's version."""

from collections import defaultdict
from typing import Any

import numpy as np
from torch import Tensor

from riemtorch.optim.engine.block import Block, StateTable
from riemtorch.optim.engine.group import Group
from riemtorch.optim.engine.options import plain
from riemtorch.optim.engine.rule import Rule

FORMAT_VERSION = 1
_STAMPS = ("rule", "format_version")


def stamp(rule: Rule, checkpoint: dict[str, Any]) -> None:
    # In the groups, because tools that repack a checkpoint keep only "state" and "param_groups".
    for group in checkpoint["param_groups"]:
        group.update(rule=rule.name, format_version=FORMAT_VERSION)
        # `weights_only` loading refuses NumPy scalars, which schedules often produce.
        group.update({name: plain(value) for name, value in group.items() if _holds_numpy(value)})


def read_state(
    rule: Rule, checkpoint: dict[str, Any], groups: list[dict[str, Any]], optimizer_name: str
) -> StateTable:
    """A checked copy of a checkpoint's state for these groups. Raises if it does not belong to them."""
    saved_groups = checkpoint["param_groups"]
    for saved in saved_groups:
        _check_stamps(rule, saved, optimizer_name)
    sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (groups, saved_groups))
    if sizes != saved_sizes:
        raise ValueError(
            f"the checkpoint has groups of {saved_sizes} parameters, and this optimizer of {sizes}"
        )

    table: StateTable = defaultdict(dict)
    for index, (saved, live) in enumerate(zip(saved_groups, groups, strict=True)):
        for name in rule.structural_options:
            if plain(saved.get(name)) != plain(live[name]):
                raise ValueError(
                    f"the checkpoint's group {index} has other {name} than this {optimizer_name}: "
                    "make the optimizer with the arguments of the one that was saved"
                )
        for key, param in zip(saved["params"], live["params"], strict=True):
            for name, value in checkpoint["state"].get(key, {}).items():
                table[param][name] = value.to(param.device, copy=True) if isinstance(value, Tensor) else value
        group = Group(rule, index, f"the checkpoint of {optimizer_name}")
        # A finished schedule can leave lr below 0, which matters only if another step follows.
        group.refresh(live | saved | {"params": live["params"], "lr": 0.0}, table)
        for block in group.blocks:
            _check_shapes(block, table)
            if table.get(block.lead.param):
                block.fit_state(table)
    return table


def without_stamps(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in _STAMPS}


def _holds_numpy(value: Any) -> bool:
    return any(map(_holds_numpy, value)) if isinstance(value, tuple | list) else isinstance(value, np.generic)


def _check_stamps(rule: Rule, saved: dict[str, Any], optimizer_name: str) -> None:
    if saved.get("rule") != rule.name:
        writer = f"riemtorch's {saved['rule']}" if "rule" in saved else "an optimizer of another library"
        raise ValueError(f"{optimizer_name} cannot load a checkpoint written by {writer}")
    if saved["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint has format_version {saved['format_version']}, and this release reads "
            f"up to {FORMAT_VERSION}: upgrade riemtorch"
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
