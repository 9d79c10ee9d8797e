"""What the back ends with fused kernels share: which tasks a kernel can take, and the memory that it works on.

The kernels end by projecting both point and momentum, so `stabilize` holds at every step.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

import torch
from torch import Tensor

from riemtorch.kernels.registry import KernelGeometry, MatrixFormulas, kernel_geometry
from riemtorch.kernels.spread import Spread
from riemtorch.kernels.target import Target
from riemtorch.optim.engine.backends.base import Backend, Update
from riemtorch.optim.engine.params.block import MASTER
from riemtorch.optim.engine.params.group import Group
from riemtorch.optim.engine.params.member import as_real
from riemtorch.optim.engine.step.context import Gradients, StepContext
from riemtorch.optim.engine.step.task import Task, record_step
from riemtorch.tensors.tensor import ORDINARY_TENSORS
from riemtorch.torch_private import plain_attributes, sparse_values

Targets = dict[Task, Target]


class FusedBackend(Backend):
    """Runs rules that have a `row_rule`, on manifolds that have a registered kernel."""

    @abstractmethod
    def serves(self, device: torch.device) -> bool:
        """Return whether its kernels run on this device."""

    @abstractmethod
    def obstacle(self, group: Group, task: Task, target: Target) -> str | None:
        """Return why its own kernels cannot take a task, if they cannot."""

    @abstractmethod
    def updates(self, group: Group, targets: Targets, context: StepContext) -> Sequence[Update]: ...

    def take(
        self, group: Group, tasks: list[Task], gradients: Gradients, context: StepContext
    ) -> Sequence[Update]:
        options, targets = group.options, {}
        if (
            not group.rule.has_row_rule
            or options["compile"]
            or not (options["fused"] or options["fused"] is None)
        ):
            return []
        slots = group.rule.row_rule(1, True, options).slots
        for task in tasks:
            member = task.block.lead
            for_the_compiler = context.under_compile and not task.sparse and not options["fused"]
            if for_the_compiler or member.learnable or not self.serves(member.device):
                continue
            if geometry := kernel_geometry(member.manifold, member.shape, member.dtype):
                reason = _obstacle(group, task, geometry, gradients[task.block.positions[0]])
                if reason or (reason := self.obstacle(group, task, target := _target(task, geometry, slots))):
                    task.obstacle = reason
                else:
                    targets[task] = target
        return self.updates(group, targets, context) if targets else []


class KernelUpdate(Update):
    """An update whose kernel holds the raw addresses of tensors. `bind` checks that they have not moved."""

    def __init__(self, tasks: list[Task]) -> None:
        super().__init__(tasks)
        self.positions = [task.block.positions[0] for task in self.tasks]
        self._params = [task.block.lead.values for task in self.tasks]
        state = [
            value for task in self.tasks for value in task.states[0].values() if isinstance(value, Tensor)
        ]
        self._real = not any(map(Tensor.is_complex, self._params))
        self._tensors = self._params + state
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def is_in_place(self) -> bool:
        """Return whether the parameters and their state are still at the addresses that the kernel holds."""
        with plain_attributes():
            same = list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            return same and all(map(Tensor.is_contiguous, self._params))

    def bind(self, gradients: Gradients) -> bool:
        if not self.is_in_place():
            return False
        if self.tasks[0].sparse:
            return row_values(gradients[self.positions[0]]) is not None
        return all(map(Tensor.data_ptr, map(gradients.__getitem__, self.positions)))

    def dense_gradients(self, gradients: Gradients) -> list[Tensor]:
        own = list(map(gradients.__getitem__, self.positions))
        # With a thousand parameters a call for each would be a tenth of the step.
        usual = self._real and all(map(Tensor.is_contiguous, own)) and not any(map(Tensor.is_neg, own))
        return own if usual else list(map(raw, own))

    def finish(self) -> None:
        torch.autograd.graph.increment_version(self._params)  # so that autograd notices a stale graph
        record_step(self.tasks)


class FusedUpdate(KernelUpdate):
    """An update that runs a `RowRule`. It works on copies of tensors whose points are not contiguous."""

    def __init__(self, group: Group, targets: Targets) -> None:
        super().__init__(list(targets))
        self.rule, self.targets = group.rule, list(targets.values())
        self._spreads = [(i, target.spread) for i, target in enumerate(self.targets) if target.spread]
        self._copies = [pair for target in self.targets for pair in target.copies]

    def dense_gradients(self, gradients: Gradients) -> list[Tensor]:
        own = super().dense_gradients(gradients)
        for index, spread in self._spreads:
            own[index] = spread.entries(own[index].detach()).contiguous()
        return own

    def begin(self) -> None:
        """Fill the copies that the kernel works on."""
        for copy, view in self._copies:
            copy.copy_(view[..., : copy.shape[-1]])  # of a repeated second moment, the first

    def finish(self) -> None:
        for copy, view in self._copies:
            view.copy_(copy)
        super().finish()


def has_masked_loads() -> bool:
    """Return whether the processor has AVX's masked loads, without which the kernels' matrix products are slow."""
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


def buckets(targets: Targets, kind: Callable[[Target], Hashable]) -> Iterable[Targets]:
    """Return the sets of targets that can share one kernel call. Each sparse table gets its own."""
    alike: dict[Hashable, Targets] = defaultdict(dict)
    for task, target in targets.items():
        alike[task if task.sparse else (task.bucket_key(), kind(target))][task] = target
    return alike.values()


def raw(values: Tensor) -> Tensor:
    """Return a contiguous real tensor with no lazy negation or conjugation, so that a kernel can read its memory."""
    return (as_real(values).resolve_neg() if values.is_complex() or values.is_neg() else values).contiguous()


def _target(task: Task, geometry: KernelGeometry, slots: tuple[str, ...]) -> Target:
    member, state = task.block.lead, task.states[0]
    points = as_real(member.values.detach())
    target = Target(geometry, points, [state[name].detach() for name in slots], task.block.guarded)
    if member.has_master:
        stored = kernel_geometry(member.manifold, member.shape, points.dtype) or geometry
        target = target._replace(master=state[MASTER].detach(), stored_radius=stored.constants.radius)
    return _with_contiguous_points(target, geometry.spread) if geometry.spread and points.numel() else target


def _with_contiguous_points(target: Target, spread: Spread) -> Target:
    """Return the target with its points contiguous, copying the tensors that store them in another order."""
    copies, count = [], target.points.numel() // target.geometry.constants.width

    def entries(tensor: Tensor) -> Tensor:
        view = spread.entries(tensor)
        if view.is_contiguous():
            return view
        copies.append((copy := view.contiguous(), view))
        return copy

    def moments(tensor: Tensor) -> Tensor:
        """Return one second moment for each point. The state repeats a block's for each of its outputs."""
        view = tensor.view(count, -1)
        if view.shape[1] == 1:
            return view
        copies.append((copy := view.new_empty(count, 1), view))
        return copy

    return target._replace(
        geometry=target.geometry._replace(spread=None),  # so that it shares a launch with its base's points
        points=entries(target.points),
        slots=[*map(entries, target.slots[:1]), *map(moments, target.slots[1:])],
        master=None if target.master is None else entries(target.master),
        spread=spread,
        copies=copies,
    )


def _obstacle(group: Group, task: Task, geometry: KernelGeometry, gradient: Tensor) -> str | None:
    """Return why no fused kernel can take the task, or None. It follows "the fused kernels, but" in an error."""
    member, options, formulas = task.block.lead, group.options, geometry.formulas
    param = member.values
    if group.rule.uses_frames and (not member.flat or task.sparse):
        return f"those of {group.rule.name} take plain parameters with dense gradients"
    if task.sparse and geometry.spread:
        return "they take no sparse gradient of weights in blocks or columns"
    if isinstance(formulas, MatrixFormulas):
        if task.sparse:
            return "they take no sparse gradient of matrices"
        if formulas.decay_needs and options["weight_decay"] and options["decoupled_weight_decay"]:
            return f"decoupled decay needs {formulas.decay_needs} here"
    if (
        type(param) not in ORDINARY_TENSORS
        or type(gradient) not in ORDINARY_TENSORS
        or not param.is_contiguous()
    ):
        return "they take ordinary contiguous tensors"
    if gradient.dtype is not param.dtype or gradient.device != param.device:
        return "the gradient has another dtype or device than the parameter"
    if task.sparse and gradient.sparse_dim() != 1:
        return "they take gradients that are sparse in the first axis only"
    # torch stores no memory for some all-zero gradients.
    if not (row_values(gradient) is not None if task.sparse else gradient.data_ptr()) or not param.data_ptr():
        return "the gradient or the parameter has no memory of its own"
    return None


def row_values(gradient: Tensor) -> Tensor | None:
    """Return a sparse gradient's values, or None unless they are whole rows that lie in memory."""
    values = sparse_values(gradient)
    return values if gradient.sparse_dim() == 1 and (values.data_ptr() or not values.numel()) else None
