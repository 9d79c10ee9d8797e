"""Read a bucket, compute its step, and write it back."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg.modes import per_array
from riemtorch.linalg.precision import full_precision, without_autocast
from riemtorch.optim.engine.backends.base import Update
from riemtorch.optim.engine.backends.stacked.access import STACKER, PackedStacker, RowSelector, Stacker
from riemtorch.optim.engine.backends.stacked.compute import compute
from riemtorch.optim.engine.backends.stacked.records import (
    BucketInputs,
    BucketSpec,
    MemberInputs,
    MemberOutputs,
)
from riemtorch.optim.engine.backends.stacked.tracing import GraphCache, Graphs
from riemtorch.optim.engine.params.block import MASTER
from riemtorch.optim.engine.params.group import Group
from riemtorch.optim.engine.params.member import as_real
from riemtorch.optim.engine.rule import Kind, Options, Rule
from riemtorch.optim.engine.step.clock import Clock, DeviceClock
from riemtorch.optim.engine.step.context import Gradients, GraphCalls, Probe, Services, StepContext
from riemtorch.optim.engine.step.randomness import Randomness
from riemtorch.optim.engine.step.task import Task, record_step
from riemtorch.torch_private import sparse_count


class Bucket(Update):
    """The update of several blocks with the same geometry and shape, which are stacked and stepped at once."""

    def __init__(
        self,
        group: Group,
        tasks: list[Task],
        draws: Callable[..., Randomness] = Randomness,
        place: tuple[int, int] | None = None,
    ) -> None:
        """Collect the tasks' members and state.

        The rule's random numbers come from `draws(seed, step, *place)`. `place` defaults to the first block's.
        """
        super().__init__(tasks)
        self.group, self.blocks, self.block = group, [task.block for task in tasks], tasks[0].block
        lead = self.block.lead
        if group.options["fused"]:
            reason = (
                tasks[0].obstacle
                or f"there is none for {group.rule.name} on {lead.manifold!r} on {lead.device}"
            )
            raise ValueError(
                f"{lead.label}: fused=True asks for the fused kernels, but {reason}. "
                "Use fused=None, which takes them wherever they apply"
            )
        self._draws, self._place = draws, place or self.block.place
        shapes = [block.lead.shape for block in self.blocks]
        self.access: Stacker = STACKER if len(set(shapes)) == 1 else PackedStacker(shapes)
        # Entry i of each list below collects the i-th member of every block.
        self._members = list(zip(*(block.members for block in self.blocks), strict=True))
        self._positions = list(zip(*(block.positions for block in self.blocks), strict=True))
        self._state: list[dict[str, list[Tensor]]] = [{} for _ in self._members]
        for owner, name, _, _ in self.block.entries:
            self._state[owner][name] = [task.states[owner][name] for task in tasks]
        self._labels, self._places = [b.label for b in self.blocks], [b.place for b in self.blocks]
        self._flat = all(member.flat for member in self.block.members)

    def run(
        self,
        gradients: Gradients,
        options: Options,
        context: StepContext,
        substitutes: dict[Tensor, Tensor] | None = None,
    ) -> GraphCalls:
        """Take the step. If `substitutes` maps the parameters to gathered copies, those are stepped instead."""
        lead, state = self.block.lead, self.tasks[0].states[0]
        with (
            torch.no_grad(),
            (without_autocast if self._flat else full_precision)(lead.device),
        ):
            points = [self._points(i, substitutes) for i in range(len(self._members))]
            given = BucketInputs(
                [self._read(i, own, gradients, context) for i, own in enumerate(points)],
                {
                    name: STACKER.read([task.observed[name] for task in self.tasks])
                    for name in self.tasks[0].observed
                },
            )
            step = 0 if options["capturable"] else state["step"] + 1
            clock = Clock(step, state["fresh"], options["lr"]) if step else self._device_clock(options)
            randomness = functools.partial(self._draws, options.get("seed", 0), step, *self._place)
            spec = BucketSpec(self.group.rule, self.block, self.access)
            services = Services(self._labels, self._places, context)
            if graphs := self._graphs(spec, given, options, context):
                outputs = yield from graphs.run(
                    given, options, clock, randomness, services, context.under_compile
                )
            else:
                outputs = compute(spec, given, options, clock, randomness(), services)
            for i, own in enumerate(outputs):
                self._write(i, points[i], own, context)
            record_step(self.tasks)

    def _points(self, i: int, substitutes: dict[Tensor, Tensor] | None) -> list[Tensor]:
        points = [substitutes[member.param] if substitutes else member.values for member in self._members[i]]
        return list(map(as_real, points)) if points[0].is_complex() else points

    def _access_to(self, name: str) -> Stacker:
        return STACKER if name != MASTER and self.block.slots[name].kind is Kind.TENSOR else self.access

    def _read(self, i: int, points: list[Tensor], gradients: Gradients, context: StepContext) -> MemberInputs:
        point = self.access.read(points)
        state = {name: self._access_to(name).read(tensors) for name, tensors in self._state[i].items()}
        in_place = self.group.rule.writes_curved_state or any(member.flat for member in self.block.members)
        if (
            self.block.guarded and len(self.tasks) == 1 and in_place
        ):  # views would keep a skipped step's changes
            point = point.clone() if self.block.members[i].flat else point
            state = {name: value if name == MASTER else value.clone() for name, value in state.items()}
        if not self.tasks[0].moves[i]:
            return MemberInputs(point, state)
        gradient, probe = self.access.read_gradients([gradients[at] for at in self._positions[i]]), None
        if context.probes and self._members[i][0].param in context.probes:
            frames, responses = zip(
                *(context.probes[member.param] for member in self._members[i]), strict=True
            )
            probe = Probe(STACKER.read(frames), STACKER.read_gradients(responses))
        return MemberInputs(point, state, gradient, probe)

    def _write(self, i: int, points: list[Tensor], outputs: MemberOutputs, context: StepContext) -> None:
        for name, change in outputs.state.items():
            self._access_to(name).apply(self._state[i][name], change)
        if outputs.point is not None:
            self.access.apply(points, outputs.point)
        if outputs.skipped is not None:
            context.skips.add_where(self._members[i], outputs.skipped)

    def _graphs(
        self, spec: BucketSpec, given: BucketInputs, options: Options, context: StepContext
    ) -> Graphs | None:
        """Return the bucket's compiled graphs, or None if this step runs eagerly."""
        group = self.group
        if self.tasks[0].sparse or not (
            (options["compile"] or context.under_compile) and group.options_stable
        ):
            return None
        if group.graphs is None:
            group.graphs = GraphCache(group.label, context)
        shapes = tuple(block.lead.shape for block in self.blocks)
        contents: Any = tuple((*own.state, own.probe is None) for own in given.members)
        return group.graphs.find((stacking_key(group.rule, self.tasks[0]), shapes, contents), spec, context)

    def _device_clock(self, options: Options) -> DeviceClock:
        counts = (STACKER.read([task.states[0]["step"] for task in self.tasks]) + 1).to(self.block.lead.dtype)
        counts, lr = per_array(counts, 1 + len(self.block.layout.shape)), options["lr"].to(counts).reshape(())
        return DeviceClock(counts, self.tasks[0].states[0]["fresh"], lr)


class SparseBucket(Bucket):
    """The update of one parameter with a sparse gradient, which reads and writes only the gradient's rows."""

    def bind(self, gradients: Gradients) -> bool:
        (task,), lead = self.tasks, self.block.lead
        gradient = gradients[self.block.positions[0]]
        lead.check_gradient(gradient, whole_rows=self.group.rule.uses_frames)
        task.check_indices(gradient)
        return True

    def run(self, gradients: Gradients, options: Options, context: StepContext, *_: Any) -> GraphCalls:
        gradient = gradients[self.block.positions[0]].detach()
        if not sparse_count(gradient):
            record_step(self.tasks, empty=True)
            return
        if self.block.lead.has_master and not gradient.is_complex():
            gradient = gradient.float()  # duplicates are summed at full precision
        gradient = gradient.coalesce()
        self.access = RowSelector(gradient.indices(), gradient.values())
        yield from super().run(gradients, options, context)
        self.access = STACKER  # lets go of the gradient


def stacking_key(rule: Rule, task: Task) -> Hashable:
    """Return a key that is equal for tasks that can be stacked."""
    block, lead = task.block, task.block.lead
    # Capturable parameters are not packed, since their step counts would have to be repeated for every entry.
    if rule.entrywise and lead.flat and not block.capturable:
        return lead.param.dtype, lead.device, block.guarded
    members = tuple(
        (member.manifold._stacking_key, member.shape, member.param.dtype) for member in block.members
    )
    return members, task.moves, block.layout, tuple(task.observed), lead.device, block.guarded
