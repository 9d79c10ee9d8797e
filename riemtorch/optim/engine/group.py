"""A parameter group, analysed into blocks."""

import operator
from collections import Counter
from typing import Any

from riemtorch.optim.engine.block import Block, StateTable
from riemtorch.optim.engine.member import Member
from riemtorch.optim.engine.options import ENGINE_CHECKS, check_values, plain
from riemtorch.optim.engine.rule import Joint, Layout, Rule


class Group:
    """Keeps up with a `param_groups` entry, which users and schedulers may change at any time."""

    def __init__(self, rule: Rule, index: int, optimizer_name: str) -> None:
        self.rule, self.index = rule, index
        self.label = f"{optimizer_name}, parameter group {index}"
        self.checks = ENGINE_CHECKS | rule.checks
        self.options: dict[str, Any] = {}
        self.members: list[Member] = []
        self.blocks: list[Block] = []
        self._seen: dict[str, Any] = {}

    def refresh(self, group: dict[str, Any], table: StateTable) -> None:
        """Check and take up whatever has changed. After an error it tries again at the next call."""
        changed = self._changed_options(group)
        members = self._current_members(group)
        if not changed and members is self.members:
            return
        options = self.options | {name: plain(group[name]) for name in changed}
        if members is not self.members or any(
            options[n] != self.options.get(n) for n in changed if n != "lr"
        ):
            self._check_changes(options)
            self._lay_out(members, options, table)
        self.options, self.members = options, members
        # Tensors and lists can change in place, so they never count as seen.
        self._seen |= {name: group[name] if _is_frozen(group[name]) else _UNSEEN for name in changed}

    def next_step(self, table: StateTable) -> int:
        """One more than the most steps that any of its parameters has taken."""
        return 1 + max((table.get(block.lead.param, {}).get("step", 0) for block in self.blocks), default=0)

    def _changed_options(self, group: dict[str, Any]) -> list[str]:
        seen = self._seen
        if seen and all(map(operator.is_, map(group.get, seen), seen.values())):
            return []
        suspects = [name for name in self.checks if group.get(name, _MISSING) is not seen.get(name, _UNSEEN)]
        if suspects:
            check_values(group, {name: self.checks[name] for name in suspects}, self.label)
        return suspects

    def _check_changes(self, options: dict[str, Any]) -> None:
        """As when the group was added. Schedules may take momentum anywhere, as they may in torch."""
        changed = {name for name, old in self.options.items() if options[name] != old} - {
            "lr",
            "momentum",
            "betas",
        }
        if changed:
            self.rule.check_combination(options)
            for name, complaint in self.rule.unused_options(options).items():
                if name in changed:
                    raise ValueError(f"{self.label}: {complaint}")

    def _current_members(self, group: dict[str, Any]) -> list[Member]:
        params, old = group["params"], self.members
        if len(params) == len(old) and all(map(Member.describes, old, params)):
            return old
        if len(set(params)) != len(params):
            raise ValueError(
                f"{self.label} lists a parameter twice: list each once, as model.parameters() does"
            )
        names = group.get("param_names", ())
        return [
            old[i]
            if i < len(old) and old[i].describes(param)
            else Member(
                param, f"parameter {names[i]!r}" if i < len(names) else f"parameter {i} of group {self.index}"
            )
            for i, param in enumerate(params)
        ]

    def _lay_out(self, members: list[Member], options: dict[str, Any], table: StateTable) -> None:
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
        twins: Counter[int] = Counter()
        for block in blocks:
            memory = block.lead.memory()
            block.twins_before, twins[memory] = twins[memory], twins[memory] + 1
            block.lay_out(self.rule, options, table.get(block.lead.param, {}).get("sparse", False))
        self.blocks = blocks


_MISSING, _UNSEEN = object(), object()


def _is_frozen(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_frozen, value))
    return value is None or isinstance(value, int | float | str)
