"""The step loop."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from riemtorch.optim.engine import checkpoint, fused, stacked
from riemtorch.optim.engine.block import Block
from riemtorch.optim.engine.closure import NO_CLOSURE, Evaluation, differentiate
from riemtorch.optim.engine.group import Group
from riemtorch.optim.engine.member import Member, settle_on_manifolds
from riemtorch.optim.engine.options import ENGINE_CHECKS, check_names, check_values
from riemtorch.optim.engine.rule import Rule, State
from riemtorch.optim.engine.services import Problems
from riemtorch.optim.engine.task import Task
from riemtorch.optim.engine.worker import Worker


class RuleOptimizer(torch.optim.Optimizer):
    """Runs `rule` on any mix of plain and manifold parameters, with dense or sparse gradients.

    Options that every optimizer has:

    - `weight_decay` adds weight_decay·x to the Euclidean gradient. With `decoupled_weight_decay`
      it adds lr·weight_decay·toward_origin(x) to the step, which is nothing on a compact manifold.
    - `maximize` ascends.
    - `stabilize=n` projects points and momentum again at every n-th step of a parameter.
    - `fused` is None to use the fused CPU kernels where they apply, True to insist, False to avoid.

    A sparse gradient is lazy: rows outside it, and their state, are neither read nor written.
    """

    rule: ClassVar[Rule]

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        defaults = {
            "decoupled_weight_decay": False,
            "maximize": False,
            "stabilize": None,
            "fused": None,
        } | defaults
        check_values(defaults, ENGINE_CHECKS | self.rule.checks, type(self).__name__)
        self._groups: list[Group] = []
        self._hire_worker()
        super().__init__(params, defaults)
        first, *others = (self.rule.unused_options(group.options) for group in self._groups)
        for name, complaint in first.items():
            if all(name in unused for unused in others):
                raise ValueError(complaint)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.defaults.pop("differentiable", None)  # torch adds it, and it is no option here
        self._groups = []
        if "_worker" not in vars(self):
            self._hire_worker()

    def close(self) -> None:
        """Release threads and hooks now. That also happens when the optimizer is garbage-collected."""
        self._worker.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @torch.no_grad()
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group and allocate its state. If it is refused, the optimizer stays as it was."""
        group = Group(self.rule, len(self.param_groups), type(self).__name__)
        super().add_param_group(param_group)
        try:
            self.complete_group(param_group)
            check_names(param_group, group.checks, group.label)
            group.refresh(param_group, self.state)
            self.rule.check_combination(group.options)
            for name, complaint in self.rule.unused_options(group.options).items():
                if group.options[name] != self.defaults[name]:  # a default may be meant for another group
                    raise ValueError(f"{group.label}: {complaint}")
        except BaseException:
            self.param_groups.pop()
            raise
        for block in group.blocks:
            if any(member.param.requires_grad for member in block.members):
                block.fit_state(self.state)
        if len(self._groups) == group.index:
            self._groups.append(group)

    def complete_group(self, group: dict[str, Any]) -> None:
        """Turn a new group's options into plain data, where a subclass accepts other forms."""

    def observe(self, param: Tensor) -> State:
        """Tensors that the rule needs besides the gradient, for the block that this parameter leads."""
        return {}

    def forget_observations(self) -> None:
        """Called when a step has been taken."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and return the closure's result. Bad input raises before anything changes."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._step)(closure)  # kernels work on raw memory
        return self._step(closure)

    def state_dict(self) -> dict[str, Any]:
        handle = self.register_state_dict_post_hook(
            lambda _, saved: checkpoint.stamp(self.rule, saved), prepend=True
        )
        with handle:
            return super().state_dict()

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint. One of another rule, shape or newer format is refused, and nothing changes."""
        table: dict[Any, Any] = {}

        # torch would cast the state to each parameter's dtype, so it is given the groups alone.
        def take_state(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            table.update(checkpoint.read_state(self.rule, saved, self.param_groups, type(self).__name__))
            return {"state": {}, "param_groups": list(map(checkpoint.without_stamps, saved["param_groups"]))}

        # As hooks, so that the user's own run before the first and after the second.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(table), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        evaluation = self._evaluate(closure)
        unchecked: list[Member] = []
        problems = Problems()
        updates: list[Callable[[], None]] = []
        for group in self._current_groups():
            self._prepare(group, evaluation, unchecked, problems, updates)
        if unchecked:
            settle_on_manifolds(unchecked)
        for update in updates:
            update()
        self.forget_observations()
        if problems.found:
            problems.announce()
        return evaluation.loss

    def _hire_worker(self) -> None:
        self._worker = Worker()
        weakref.finalize(self, self._worker.stop)

    def _evaluate(self, closure: Callable[[], Any] | None) -> Evaluation:
        if self.rule.differentiates_closure:
            return differentiate(closure, self._current_groups(), self.state)
        if closure is None:
            return NO_CLOSURE
        with torch.enable_grad():
            return Evaluation(closure())

    def _current_groups(self) -> list[Group]:
        if len(self._groups) != len(self.param_groups):
            self._groups = [Group(self.rule, i, type(self).__name__) for i in range(len(self.param_groups))]
        for group, param_group in zip(self._groups, self.param_groups, strict=True):
            group.refresh(param_group, self.state)
        return self._groups

    def _prepare(
        self,
        group: Group,
        evaluation: Evaluation,
        unchecked: list[Member],
        problems: Problems,
        updates: list[Callable[[], None]],
    ) -> None:
        """Check a group's gradients, and add the calls that will update it."""
        leftover: list[Task] = []
        early: list[Task] = []
        for block in group.blocks:
            task = self._task(group, block, evaluation, unchecked)
            if task is None:
                continue
            if task.empty:
                updates.append(task.count)
            elif update := fused.prepare(self.rule, task, group.options):
                updates.append(update)
            else:
                task.observed = self.observe(block.lead.param)
                (early if block.learnable else leftover).append(task)
        if leftover:
            updates += stacked.prepare(self.rule, leftover, group.options, self._worker, problems)
        if early:  # points step in the geometry that their gradients were taken in, so before their curvature
            updates[:0] = stacked.prepare(self.rule, early, group.options, self._worker, problems)

    def _task(
        self, group: Group, block: Block, evaluation: Evaluation, unchecked: list[Member]
    ) -> Task | None:
        found = evaluation.gradients
        gradients = [
            member.param.grad if found is None else found.get(member.param) for member in block.members
        ]
        sparse_gradient, any_gradient = None, False
        for member, gradient in zip(block.members, gradients, strict=True):
            if gradient is None:
                continue
            any_gradient = True
            member.check_gradient(gradient, whole_rows=self.rule.uses_frames)
            if member.needs_point_check:
                unchecked.append(member)
            if gradient.is_sparse:
                sparse_gradient = gradient
        if not any_gradient:
            return None
        sparse = sparse_gradient is not None or self.state[block.lead.param].get("sparse", False)
        if sparse != block.layout.sparse:
            block.lay_out(self.rule, group.options, sparse)
        task = Task(block, block.fit_state(self.state), gradients, sparse_gradient)
        if evaluation.probes and any(
            probes := [evaluation.probes.get(member.param) for member in block.members]
        ):
            task.probes = probes
        return task
