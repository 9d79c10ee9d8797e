"""The engine's record of a parameter group."""

import operator
import warnings
from typing import Any

import torch
from torch import Tensor

from riemtorch.optim.engine.distributed.placement import GroupPlacement
from riemtorch.optim.engine.distributed.sharding import StateSharding
from riemtorch.optim.engine.options import ENGINE_CHECKS, check_values, plain
from riemtorch.optim.engine.params.block import Block, StateTable
from riemtorch.optim.engine.params.member import Member, parameter_name
from riemtorch.optim.engine.params.signature import Signature
from riemtorch.optim.engine.params.watch import PointWatch
from riemtorch.optim.engine.rule import Joint, Layout, Rule
from riemtorch.torch_private import plain_attributes


class Group:
    """The checked options, members and blocks of an entry of `param_groups`, which users may change at any time."""

    def __init__(self, rule: Rule, index: int, optimizer_name: str, sharding: StateSharding) -> None:
        self.rule, self.index, self.sharding = rule, index, sharding
        self.label = f"{optimizer_name}, parameter group {index}"
        self.checks = ENGINE_CHECKS | rule.checks
        self.options: dict[str, Any] = {}
        self.members: list[Member] = []
        self.blocks: list[Block] = []
        self.placement, self.watch = GroupPlacement(), PointWatch()
        self.graphs: Any = None
        """The cache of compiled steps. They hold every option but `lr` as a constant."""
        self._own_lr: Tensor | None = None
        self._changes_in_a_row, self._altered_since_step = 0, False
        self._seen: dict[str, Any] = {}
        self._signature: Signature | None = None

    @property
    def options_stable(self) -> bool:
        """Whether the options hold still enough for compiling: no schedule keeps changing one other than lr."""
        return self._changes_in_a_row < 2

    def refresh(self, group: dict[str, Any], table: StateTable) -> None:
        """Check and adopt any changes to the group's options or parameters.

        After an error the next call tries again.
        """
        with plain_attributes():
            self.watch.flag_foreign_writes()
            same = self._signature is not None and self._signature.matches(group["params"])
        changed = self._changed_options(group)
        if same and not changed:
            return
        members = self.members if same else self._current_members(group)
        options = self.options | {name: plain(group[name]) for name in changed if name != "lr"}
        altered = {
            name for name in changed if name != "lr" and options[name] != self.options.get(name, _MISSING)
        }
        options["lr"] = self._device_lr(group) if options["capturable"] else plain(group["lr"])
        if altered:
            self._check_changes(options, altered)
        if members is not self.members or any(
            self._may_change_state(name, options[name]) for name in altered
        ):
            self._build_blocks(members, options, table)
        if altered or members is not self.members:
            self.graphs = None
        self._altered_since_step |= bool(altered and self.options)
        self.options, self.members, self._signature = (
            options,
            members,
            self._signature if same else Signature(group["params"]),
        )
        # Tensors and lists can change in place, so they never count as seen.
        self._seen |= {name: group[name] if _is_immutable(group[name]) else _UNSEEN for name in changed}
        self._seen["lr"] = group["lr"] if options["capturable"] or _is_immutable(group["lr"]) else _UNSEEN

    def note_step(self, compiles: bool) -> None:
        """Count the steps in a row at which options changed, and warn if that stops compiling."""
        self._changes_in_a_row = self._changes_in_a_row + 1 if self._altered_since_step else 0
        self._altered_since_step = False
        if self._changes_in_a_row == 2 and (compiles or self.options["compile"]):
            warnings.warn(
                f"{self.label}: an option other than lr keeps changing, so the step is not compiled while "
                "that lasts. OneCycleLR and CyclicLR need cycle_momentum=False",
                stacklevel=2,
            )

    def next_step(self, table: StateTable) -> int:
        """Return one more than the largest step count among its parameters."""
        return 1 + max((table.get(block.lead.param, {}).get("step", 0) for block in self.blocks), default=0)

    def _changed_options(self, group: dict[str, Any]) -> list[str]:
        seen = self._seen
        if seen and all(map(operator.is_, map(group.get, seen), seen.values())):
            return []
        suspects = [name for name in self.checks if group.get(name, _MISSING) is not seen.get(name, _UNSEEN)]
        if suspects:
            check_values(group, {name: self.checks[name] for name in suspects}, self.label)
        return suspects

    def _check_changes(self, options: dict[str, Any], altered: set[str]) -> None:
        """Check changed options as if the group were new. Those that schedulers change may take any valid value."""
        if options["fused"] and options["compile"]:
            raise ValueError(f"{self.label}: compile=True replaces the fused kernels; use fused=None")
        if options["capturable"] and (options["stabilize"] or not self.rule.capturable):
            cause = "stabilize" if options["stabilize"] else self.rule.name
            raise ValueError(
                f"{self.label}: {cause} decides by the step count on the host, so it is not capturable"
            )
        if self.options and altered - _SCHEDULED:
            self.rule.check_combination(options)
            for name, message in self.rule.unused_options(options).items():
                if name in altered:
                    raise ValueError(f"{self.label}: {message}")

    def _may_change_state(self, name: str, value: Any) -> bool:
        """Return whether this new value of an option may need other slots of state."""
        return name not in _SCHEDULED or bool(value) != bool(self.options.get(name))

    def _device_lr(self, group: dict[str, Any]) -> Tensor:
        """Return lr as a tensor on the device, and store it in the group.

        A captured graph holds that tensor's address. So a user's tensor is kept, and one made here is filled with
        each new value.
        """
        given, own = group["lr"], self._own_lr
        device = group["params"][0].device if group["params"] else None
        if own is not None and own.device == device:
            group["lr"] = own if given is own else own.fill_(float(given))
        elif not isinstance(given, Tensor) or given.device != device:
            dtype = torch.float64 if _is_double(group) else torch.float32
            group["lr"] = self._own_lr = torch.tensor(float(given), dtype=dtype, device=device)
        return group["lr"]

    def _current_members(self, group: dict[str, Any]) -> list[Member]:
        params, old = group["params"], self.members
        if len(set(params)) != len(params):
            raise ValueError(
                f"{self.label} lists a parameter twice: list each once, as model.parameters() does"
            )
        return [
            old[i]
            if i < len(old) and old[i].describes(param)
            else Member(
                param,
                parameter_name(group, self.index, i),
                self.rule.uses_frames,
            )
            for i, param in enumerate(params)
        ]

    def _build_blocks(self, members: list[Member], options: dict[str, Any], table: StateTable) -> None:
        layouts = [Layout(tuple(m.frame_shape), m.dtype) for m in members] if self.rule.uses_frames else []
        try:
            joints = self.rule.joints(layouts, options)
        except ValueError as error:
            raise ValueError(f"{self.label}: {error}") from None
        joined = {position for joint in joints for position in joint.positions}
        joints = sorted(
            [*joints, *(Joint((i,)) for i in range(len(members)) if i not in joined)],
            key=lambda j: j.positions,
        )
        blocks = [
            Block([members[i] for i in joint.positions], joint, (self.index, joint.positions[0]))
            for joint in joints
        ]
        for block in blocks:
            block.plan_state(self.rule, options, table.get(block.lead.param, {}).get("sparse", False))
        self.sharding.assign(blocks)
        self.blocks, self.watch = blocks, PointWatch(members)
        self.placement = GroupPlacement([m.param for m in members], [m.placement for m in members])


_MISSING, _UNSEEN = object(), object()
_SCHEDULED = frozenset({"momentum", "betas", "weight_decay"})


def _is_double(group: dict[str, Any]) -> bool:
    return any(param.dtype.to_real() == torch.float64 for param in group["params"])


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return value is None or isinstance(value, int | float | str)
