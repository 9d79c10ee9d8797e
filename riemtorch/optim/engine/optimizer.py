"""`RuleOptimizer`, which holds the step loop."""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from riemtorch.devices import is_capturing
from riemtorch.optim.engine import checkpoint
from riemtorch.optim.engine.backends.base import Backend
from riemtorch.optim.engine.backends.cpu import CpuBackend
from riemtorch.optim.engine.backends.stacked.backend import StackedBackend
from riemtorch.optim.engine.backends.triton import TritonBackend
from riemtorch.optim.engine.curvature.closure import NO_CLOSURE, Evaluation, differentiate
from riemtorch.optim.engine.distributed.backend import DistributedBackend
from riemtorch.optim.engine.distributed.placement import any_sharded
from riemtorch.optim.engine.distributed.sharding import StateSharding
from riemtorch.optim.engine.distributed.state_shards import StateDictShards
from riemtorch.optim.engine.mixin import OptimMixin
from riemtorch.optim.engine.options import ENGINE_CHECKS, check_names, check_values
from riemtorch.optim.engine.params.group import Group
from riemtorch.optim.engine.params.member import settle_on_manifolds
from riemtorch.optim.engine.plan import Plan
from riemtorch.optim.engine.rule import Kind, Rule, State
from riemtorch.optim.engine.step.context import GraphCalls, StepContext
from riemtorch.optim.engine.step.hooks import with_hooks_on_demand
from riemtorch.optim.engine.step.skips import Skips
from riemtorch.optim.engine.step.worker import Worker

_GRAD = operator.attrgetter("grad")


class RuleOptimizer(OptimMixin, torch.optim.Optimizer):
    """The base class of the optimizers. It runs an update `Rule` on any mix of plain and manifold parameters.

    A subclass sets `rule`, and passes `lr` and the rule's own options to this constructor by keyword.
    Gradients may be dense or sparse. Rows outside a sparse gradient, and their state, are neither read nor written.

    Args:
        params: Parameters, or dicts that define parameter groups, as in `torch.optim`.
        distributed: True or a process group, whose processes then divide the state and the work. The rule must be
            `divisible`.
        **defaults: `lr`, the rule's own options, and the following, which all optimizers share.

    Other Args:
        weight_decay: Adds weight_decay·x to the Euclidean gradient.
        decoupled_weight_decay: Add lr·weight_decay·toward_origin(x) to the step instead, as AdamW does. That is
            zero on a compact manifold.
        maximize: Ascend instead of descending.
        stabilize: Project points and momentum again at every n-th step of a parameter.
        fused: None uses the fused kernels where they apply, True raises where they do not, and False avoids them.
        compile: Compile the step of dense parameters, as `torch.compile(step)` does.
        capturable: Keep the step counts and `lr` on the device, so that a CUDA graph can capture the step.
        nonfinite: With None, a manifold's point whose gradient is not finite keeps its value and state, with a
            warning. "skip" does so for the entries of plain parameters too, and "raise" refuses the step.

    Examples:
        >>> from riemtorch.optim.engine import Rule, RuleOptimizer
        >>> class DescentRule(Rule):
        ...     name = "Descent"
        ...     def slots(self, layout, options):
        ...         return {}
        ...     def direction(self, inputs, state, options):
        ...         return inputs.gradient, {}
        >>> class Descent(RuleOptimizer):
        ...     rule = DescentRule()
        >>> x = rt.ManifoldParameter(torch.tensor([1.0, 0.0]), manifold=rt.Sphere())
        >>> x.grad = torch.tensor([0.0, 0.75])
        >>> Descent([x], lr=1.0, maximize=True).step()
        >>> [round(entry, 3) for entry in x.tolist()]
        [0.8, 0.6]
    """

    rule: Rule
    backends: Sequence[Backend] = (DistributedBackend(), TritonBackend(), CpuBackend(), StackedBackend())
    """The back ends, in the order in which they are offered the work. Set it on a subclass or an instance."""
    keeps_constraints: ClassVar[bool] = True
    observes: ClassVar[bool] = False
    """Whether the subclass overrides `observe`, whose results change at every step. It is set automatically."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.observes = cls.observes or cls.observe is not RuleOptimizer.observe

    def __init__(self, params: ParamsT, distributed: Any = False, **defaults: Any) -> None:
        defaults = {
            "weight_decay": 0.0,
            "decoupled_weight_decay": False,
            "maximize": False,
            "stabilize": None,
            "fused": None,
            "compile": False,
            "capturable": False,
            "nonfinite": None,
        } | defaults
        divided = distributed is not False and distributed is not None
        self._check_arguments(defaults, divided)
        self._groups: list[Group] = []
        self._plans: dict[Group, Plan] = {}
        self._init_helpers(StateSharding(distributed))
        super().__init__(params, defaults, stabilize=defaults["stabilize"])
        first, *others = (self.rule.unused_options(group.options) for group in self._groups)
        for name, message in first.items():
            if all(name in unused for unused in others):
                raise ValueError(message)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.defaults.pop("differentiable", None)  # torch adds it, and it is no option here
        self._groups, self._plans = [], {}
        if "_worker" not in vars(self):
            self._init_helpers(StateSharding())
            if any(any_sharded(group["params"]) for group in self.param_groups):
                self._current_groups()  # `state_dict` must know the owners

    def close(self) -> None:
        """Release threads, hooks and cached references to the state. Garbage collection does so too."""
        self._plans.clear()
        self._worker.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @torch.no_grad()
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group and allocate its state. If it is refused, the optimizer stays as it was."""
        group = self._new_group(len(self.param_groups))
        super().add_param_group(param_group)
        try:
            self.complete_group(param_group)
            check_names(param_group, group.checks, group.label)
            group.refresh(param_group, self.state)
            self.rule.check_combination(group.options)
            for name, message in self.rule.unused_options(group.options).items():
                if group.options[name] != self.defaults[name]:  # a default may be meant for another group
                    raise ValueError(f"{group.label}: {message}")
        except BaseException:
            self.param_groups.pop()
            raise
        self._allocate(group)
        if len(self._groups) == group.index:
            self._groups.append(group)

    def complete_group(self, group: dict[str, Any]) -> None:
        """Convert a new group's options to plain data. Override it if a subclass accepts other forms."""

    def observe(self, param: Tensor) -> State:
        """Return tensors that the rule needs besides the gradient, which it finds in `Inputs.observed`.

        `param` is the parameter being stepped, or the first of a `Joint`.
        """
        return {}

    def forget_observations(self) -> None:
        """Drop what `observe` returned. It is called after each step."""

    @with_hooks_on_demand
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and return the closure's result. Bad input raises before anything changes."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(_step_under_compile, recursive=False)(self, closure)
        return _advance(self._step(closure, False), None)[1]

    @torch.no_grad()
    def stabilize_group(self, group: dict[str, Any]) -> None:
        """Project the group's points and their momentum. Steps keep both valid without it."""
        super().stabilize_group(group)
        (index,) = (i for i, own in enumerate(self.param_groups) if own is group)
        for block in self._current_groups()[index].blocks:
            names = [name for name, slot in block.slots.items() if slot.kind is Kind.TANGENT]
            for member in block.members:
                member.project_tangents([self.state.get(member.param, {}).get(name) for name in names])

    def skipped_steps(self, param: Tensor) -> int:
        """Return the number of this object's steps that skipped points of the parameter.

        For a parameter that is stepped shard by shard, it counts this process's shard alone.
        """
        return self._skips.count(param)

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Gather all processes' state for `state_dict` on rank `to`, until the next step. All must call it."""
        self._sharding.consolidate(self.state, to)

    def state_dict(self) -> dict[str, Any]:
        """Return the checkpoint: torch's, with each group stamped by the rule's name and the format's version."""
        params = (param for group in self.param_groups for param in group["params"])
        if any(param.requires_grad and param not in self.state for param in params):
            for group in self._current_groups():  # torch.distributed.checkpoint loads only what is there
                self._allocate(group)
        state_shards = StateDictShards(self._sharding, self.state)
        handle = self.register_state_dict_post_hook(
            lambda _, saved: checkpoint.complete(self.rule, saved, self.param_groups, state_shards),
            prepend=True,
        )
        with handle:
            return super().state_dict()

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint. One of another rule, shape or newer format is refused, and nothing changes."""
        table: dict[Any, Any] = {}

        # torch would cast the state to each parameter's dtype, so it is given the groups alone.
        def take_state(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            own_name, sharding = type(self).__name__, self._sharding
            with sharding.raising_on_all_ranks():
                table.update(checkpoint.read_state(self.rule, saved, self.param_groups, own_name, sharding))
            # An option that is newer than the checkpoint keeps the value that it has here.
            groups = [
                {name: live[name] for name in self.defaults} | checkpoint.without_stamps(stored)
                for live, stored in zip(self.param_groups, saved["param_groups"], strict=True)
            ]
            return {"state": {}, "param_groups": groups}

        # As hooks, so that the user's own run before the first and after the second.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(table), prepend=True),
        ):
            super().load_state_dict(state_dict)
        self._sharding.fetched = None

    def _step(self, closure: Callable[[], Any] | None, under_compile: bool) -> GraphCalls:
        """Take a step, as a generator that yields each graph which the caller's `torch.compile` is to run."""
        evaluation = self._evaluate(closure)
        context = StepContext(self._worker, self._skips, self.observe, evaluation.probes, under_compile)
        plans = [self._plan(group, evaluation, context) for group in self._current_groups()]
        if unchecked := [member for plan in plans for member in plan.unchecked]:
            settle_on_manifolds(unchecked)
        for plan in plans:
            if plan.early:
                yield from plan.run(plan.early, context)
        for plan in plans:
            yield from plan.run(plan.late, context)
        for plan in plans:
            plan.note_step()
            if not self.observes and (
                plan.is_reused or not is_capturing()
            ):  # a plan that is made during a CUDA graph capture lacks the Triton kernels
                self._plans[plan.group] = plan
        self.forget_observations()
        if self._skips.has_pending:
            context.problems += self._skips.collect_warnings()
        if context.problems:
            context.emit_problems()
        return evaluation.loss

    def _check_arguments(self, defaults: dict[str, Any], divided: bool) -> None:
        name, rule = type(self).__name__, getattr(self, "rule", None)
        if not isinstance(rule, Rule):
            raise TypeError(f"{name}.rule must be an instance of a Rule subclass; got {rule!r}")
        if not isinstance(getattr(rule, "name", None), str):
            raise TypeError(
                f"{type(rule).__name__}.name must be a string, which identifies it in checkpoints"
            )
        checks = ENGINE_CHECKS | rule.checks
        check_values(defaults, checks, name)
        if unknown := defaults.keys() - checks.keys():
            raise TypeError(
                f"{name} has no option {min(unknown)}. The engine and {type(rule).__name__}.checks "
                f"declare {', '.join(sorted(checks))}"
            )
        if divided and not rule.divisible:
            raise ValueError(f"{name} takes no distributed=, since {type(rule).__name__} is not divisible")

    def _init_helpers(self, sharding: StateSharding) -> None:
        self._sharding, self._skips, self._worker = sharding, Skips(), Worker()
        weakref.finalize(self, self._worker.stop)

    def _evaluate(self, closure: Callable[[], Any] | None) -> Evaluation:
        if self.rule.differentiates_closure:
            return differentiate(closure, self._current_groups(), self.state)
        if closure is None:
            return NO_CLOSURE
        with torch.enable_grad():
            return Evaluation(closure())

    @torch.no_grad()
    def _allocate(self, group: Group) -> None:
        for block in group.blocks:
            if any(member.param.requires_grad for member in block.members):
                self._sharding.ensure_state(block, self.state)

    def _new_group(self, index: int) -> Group:
        return Group(self.rule, index, type(self).__name__, self._sharding)

    def _current_groups(self) -> list[Group]:
        if len(self._groups) != len(self.param_groups):
            self._plans.clear()
            self._groups = list(map(self._new_group, range(len(self.param_groups))))
        for group, param_group in zip(self._groups, self.param_groups, strict=True):
            group.refresh(param_group, self.state)
        return self._groups

    def _plan(self, group: Group, evaluation: Evaluation, context: StepContext) -> Plan:
        """Check a group's gradients, and return the plan for them."""
        if not group.options["capturable"] and is_capturing():
            remedy = "make it with capturable=True" if self.rule.capturable else "call step outside the graph"
            raise RuntimeError(
                f"{group.label} is being captured in a CUDA graph, which would freeze its step count and lr: {remedy}"
            )
        params, found = self.param_groups[group.index]["params"], evaluation.gradients
        gradients = list(map(_GRAD if found is None else found.get, params))
        group.placement.reduce(gradients)
        if group.options["nonfinite"] == "raise":
            for member, gradient in zip(group.members, gradients, strict=True):
                member.require_finite(gradient)
        group.placement.localize(gradients)
        group.note_step(context.under_compile)
        plan = self._plans.pop(group, None)  # it is kept again only if the step succeeds
        if plan is not None and plan.bind(gradients, self.state, self.backends, context):
            return plan
        return Plan(group, gradients, self.state, self.backends, context)


def _advance(calls: GraphCalls, outputs: Any) -> tuple[bool, Any]:
    """Resume the step's generator. Return (True, the step's result), or (False, the next graph with its inputs)."""
    try:
        return False, calls.send(outputs)
    except StopIteration as end:
        return True, end.value


def _step_under_compile(optimizer: RuleOptimizer, closure: Callable[[], Any] | None) -> Any:
    """Run a step so that the caller's compiler sees each bucket's graph, and none of the bookkeeping around them."""
    calls = torch.compiler.disable(lambda: optimizer._step(closure, True))()
    advance, outputs = torch.compiler.disable(_advance), None
    try:
        while True:
            complete, value = advance(calls, outputs)
            if complete:
                return value
            graph, inputs = value
            outputs = graph.forward(*inputs)
    finally:
        torch.compiler.disable(lambda: calls.close())()
