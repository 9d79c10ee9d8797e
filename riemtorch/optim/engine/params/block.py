"""The unit that a rule updates, and the state that it keeps."""

import math
from collections import defaultdict
from collections.abc import MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from riemtorch.optim.engine.params.copies import refuse_copies
from riemtorch.optim.engine.params.member import Member
from riemtorch.optim.engine.rule import IN_FRAMES, Joint, Kind, Layout, Options, Rule, Slot

StateTable = MutableMapping[Tensor, dict[str, Any]]
MASTER = "master"
COUNTERS = ("step", "fresh", "sparse")
# For each rule, the slots that it has ever asked for. Any other key of the state was added by a wrapping optimizer.
_SLOT_NAMES: dict[str, set[str]] = defaultdict(set)


class StateEntry(NamedTuple):
    """One tensor of a block's state: the index of the member that stores it, its name, shape and initial value."""

    owner: int
    name: str
    shape: torch.Size
    fill: float


class Block:
    """One parameter, or several that the rule treats as one array. The first is `lead`.

    Slots shaped like a parameter are stored with that parameter. The rest are stored with `lead`, as are the
    counters `step`, `fresh` (no slot has been written yet) and `sparse` (see `Layout`).
    """

    def __init__(self, members: list[Member], joint: Joint, place: tuple[int, int]) -> None:
        self.positions, self.capturable = joint.positions, False
        self.place = place
        """The group's index, and the first member's position in it."""
        self.members, self.rows, self.role, self.lead = members, joint.rows, joint.role, members[0]
        self.label, self.learnable = self.lead.label, any(member.learnable for member in members)
        if any((m.dtype, m.device) != (self.lead.dtype, self.lead.device) for m in members):
            raise ValueError(
                f"{self.lead.label} is preconditioned together with parameters of another dtype or "
                "device: give each dtype and device a parameter group of its own"
            )
        self.layout = Layout(())
        self.slots: dict[str, Slot] = {}
        self.entries: list[StateEntry] = []
        self._slot_names: set[str] = set()
        self.size = 0
        """The number of entries in its parameters and state."""
        self.guarded = False
        """Whether points with a bad gradient or step are skipped, as `stacked/faults.py` describes."""

    def plan_state(self, rule: Rule, options: Options, sparse: bool) -> None:
        """Ask the rule what state it needs, and record its shapes. Nothing is allocated yet."""
        if sparse and len(self.members) > 1:
            raise ValueError(
                f"{self.lead.label} is preconditioned together with other parameters, which a sparse "
                "gradient does not allow: give the sparse parameter a group of its own"
            )
        lead, alone = self.lead, len(self.members) == 1
        shape = self._frame_shape() if rule.uses_frames else tuple(lead.shape)
        layout = Layout(shape, lead.dtype, sparse, role=self.role)
        if alone:
            layout = layout._replace(batch_axes=lead.table_axes, complex=lead.param.is_complex())
        if alone and rule.uses_frames:
            layout = layout._replace(batch_axes=lead.frame_axes, matrix=lead.matrix_shape)
        try:
            self.slots = rule.slots(layout, options)
        except ValueError as error:
            raise ValueError(f"{self.lead.label}: {error}") from None
        _check_slots(rule, self.slots)
        self._slot_names = _SLOT_NAMES[rule.name]
        self._slot_names.update(self.slots)
        self.layout, self.capturable = layout, options["capturable"]
        self.guarded = options["nonfinite"] == "skip" or any(member.constrained for member in self.members)
        self.entries = [
            StateEntry(owner, name, shape, slot.fill)
            for name, slot in self.slots.items()
            for owner, shape in enumerate(self._shapes(slot))
        ]
        # NaN equals no value, so the master is first taken from the parameter.
        self.entries += [
            StateEntry(i, MASTER, m.shape, math.nan) for i, m in enumerate(self.members) if m.has_master
        ]
        self.size = sum(m.shape.numel() for m in self.members) + sum(e.shape.numel() for e in self.entries)

    def ensure_counters(self, table: StateTable) -> list[dict[str, Any]]:
        """Return the members' state dicts, after giving the first its `COUNTERS`."""
        states = [table[member.param] for member in self.members]
        lead = states[0]
        if "step" not in lead:
            lead.update(step=0, fresh=True, sparse=False)
        if self.capturable or type(lead["step"]) is not int:
            lead["step"] = self._converted_step(lead["step"])
        return states

    def ensure_state(self, table: StateTable) -> list[dict[str, Any]]:
        """Return the members' state dicts, with every tensor allocated on their device.

        Raise if history would be lost.
        """
        states = self.ensure_counters(table)
        lead, dtype, device = states[0], self.lead.dtype, self.lead.device
        switched = lead["sparse"] != self.layout.sparse
        if lead["fresh"] and len(lead) > len(COUNTERS):  # it may have been allocated for another layout
            for name in (lead.keys() & self._slot_names).difference(() if switched else self.slots):
                del lead[name]
        self._refuse_copies(states)
        for owner, name, shape, fill in self.entries:
            value = states[owner].get(name)
            if value is None or value.shape != shape:
                # Momentum can start from zero at any time, and statistics cannot.
                is_statistic = name in self.slots and self.slots[name].kind in (Kind.ROW, Kind.TENSOR)
                if (value is not None or switched or is_statistic) and not lead["fresh"]:
                    raise ValueError(
                        f"{self.members[owner].label} needs {name} of shape {tuple(shape)}, but has "
                        f"{None if value is None else tuple(value.shape)}: its shape, manifold, sparsity or "
                        "options changed during the run. Make a new optimizer, or delete optimizer.state[parameter]"
                    )
                states[owner][name] = torch.full(shape, fill, dtype=dtype, device=device)
            elif value.dtype != dtype or value.device != device or not value.is_contiguous():
                states[owner][name] = (
                    torch.full(shape, fill, dtype=dtype, device=device)
                    if value.is_meta
                    else value.to(device, dtype).contiguous()
                )
        return states

    def release_state(self, table: StateTable) -> list[dict[str, Any]]:
        """Delete the state's tensors, which another process keeps, and return the rest. A wrapper's entries stay."""
        states = self.ensure_counters(table)
        self._refuse_copies(states)
        for state in states:
            for name in state.keys() & {MASTER, *self._slot_names}:
                del state[name]
        return states

    def lacks_history(self, state: dict[str, Any]) -> bool:
        """Return whether the first member's state says that slots were written, but holds none."""
        return bool(self.slots) and not state.get("fresh", True) and not state.keys() & self._slot_names

    def _refuse_copies(self, states: list[dict[str, Any]]) -> None:
        for member, state in zip(self.members, states, strict=True):
            if added := state.keys() - self._slot_names - {MASTER, *COUNTERS}:
                refuse_copies(member, {name: state[name] for name in sorted(added)})

    def _converted_step(self, step: Any) -> Any:
        if not self.capturable:
            return int(step)
        unknown = isinstance(step, Tensor) and step.is_meta and self.lead.device.type != "meta"
        return torch.as_tensor(0 if unknown else step, dtype=torch.int64, device=self.lead.device)

    def _shapes(self, slot: Slot) -> list[torch.Size]:
        match slot.kind:
            case Kind.TANGENT:
                return [self.lead.shape]
            case Kind.POINT:
                return [self.lead.point_shape]
            case Kind.FRAME | Kind.DIRECTION:
                return [member.frame_shape for member in self.members]
        return [torch.Size(slot.shape)]

    def _frame_shape(self) -> tuple[int, ...]:
        if len(self.members) == 1:
            return tuple(self.lead.frame_shape)
        size = sum(member.frame_shape.numel() for member in self.members)
        return (size,) if self.rows is None else (self.rows, size // self.rows)


def _check_slots(rule: Rule, slots: dict[str, Slot]) -> None:
    """Raise for a reserved name, or a kind that does not match `uses_frames`.

    Tangents and frame arrays often have the same shape, so confusing them would otherwise raise nothing.
    """
    foreign = (Kind.TANGENT, Kind.POINT) if rule.uses_frames else IN_FRAMES
    for name, slot in slots.items():
        if name == MASTER or name in COUNTERS:
            raise ValueError(
                f"{type(rule).__name__} has a slot {name!r}, a name that the engine uses: rename it"
            )
        if slot.kind in foreign:
            raise ValueError(
                f"{type(rule).__name__} has the {slot.kind.name} slot {name!r}, "
                f"which needs uses_frames={not rule.uses_frames}"
            )
