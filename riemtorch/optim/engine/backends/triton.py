"""The back end of the Triton kernels."""

import functools
import importlib
import warnings
from typing import Any

import torch

from riemtorch.devices import is_capturing
from riemtorch.kernels import triton
from riemtorch.kernels.rule import coefficients
from riemtorch.kernels.target import Target
from riemtorch.optim.engine.backends.base import Update
from riemtorch.optim.engine.backends.fused import FusedBackend, FusedUpdate, Targets, buckets, raw
from riemtorch.optim.engine.backends.self_test import compare_with_stacked
from riemtorch.optim.engine.params.group import Group
from riemtorch.optim.engine.rule import Options
from riemtorch.optim.engine.step.context import Gradients, StepContext
from riemtorch.optim.engine.step.task import Task, record_step
from riemtorch.torch_private import sparse_indices, sparse_values

_LATE_STEP = 2**62  # so late that no bias is left to correct


class TritonBackend(FusedBackend):
    """Takes one launch for all dense parameters of a geometry and dtype, and one for each sparse table."""

    def __init__(self, self_tests: bool = True) -> None:
        """With `self_tests`, each kernel is compared with the stacked path before its first use on a device."""
        self._self_tests = self_tests

    def serves(self, device: torch.device) -> bool:
        return triton.runs_on(device)

    def obstacle(self, group: Group, task: Task, target: Target) -> str | None:
        member, options = task.block.lead, group.options
        rule = group.rule.row_rule(1, True, options)
        if rule.trust is not None:
            return f"there is no Triton kernel for {group.rule.name}"
        if is_capturing():
            need = (
                "the Triton kernels need a step just before the capture, with the same parameters and state"
            )
            warnings.warn(f"the graph will hold torch operations, because {need}", stacklevel=2)
            return need

        def find_kernel() -> Any:
            return _launch_module().kernel_for(target.geometry, target.points.dtype, task.sparse)

        # Importing Triton and translating a user's formulas can fail too.
        name = f"{group.rule.name} on {member.manifold!r}"
        if reason := triton.objection(member.device, (target.geometry.formulas,), name, find_kernel):
            return reason
        if (kernel := find_kernel()) is None:
            return f"there is no Triton kernel for points of this size on {member.manifold!r}"
        if not self._self_tests:
            return None
        key = kernel, type(group.rule), rule.slots, bool(options["capturable"])
        self_test = functools.partial(compare_with_stacked, TritonBackend(self_tests=False), group, task)
        return triton.objection(member.device, key, name, self_test)

    def updates(self, group: Group, targets: Targets, context: StepContext) -> list[Update]:
        alike = buckets(targets, lambda target: (target.geometry, target.points.dtype, target.points.device))
        return [_TritonUpdate(group, bucket, context) for bucket in alike]


class _TritonUpdate(FusedUpdate):
    def __init__(self, group: Group, targets: Targets, context: StepContext) -> None:
        super().__init__(group, targets)
        steps = [task.states[0]["step"] for task in self.tasks]
        skips = context.skips.counters([task.block.lead for task in self.tasks])
        first, launch = self.targets[0], _launch_module()
        kernel = launch.kernel_for(first.geometry, first.points.dtype, self.tasks[0].sparse)
        self._launcher = launch.Launcher(kernel, self.targets, steps, skips)

    def bind(self, gradients: Gradients) -> bool:
        if self.tasks[0].sparse:
            self.tasks[0].check_indices(gradients[self.positions[0]])
        return super().bind(gradients) and self._launcher.can_launch()

    @torch.no_grad()
    def run(self, gradients: Gradients, options: Options, context: StepContext) -> None:
        gradient = gradients[self.positions[0]]
        if not self.tasks[0].sparse:
            self.begin()
            self._launcher.dense(self.dense_gradients(gradients), self._arguments(options))
        elif (indices := sparse_indices(gradient)).numel():
            self._launcher.sparse(indices[0], raw(sparse_values(gradient)), self._arguments(options))
        else:
            record_step(self.tasks, empty=True)
            return
        self.finish()

    def _arguments(self, options: Options) -> Any:
        state, lead, make = self.tasks[0].states[0], self.tasks[0].block.lead, _launch_module().StepArguments
        step = _LATE_STEP if options["capturable"] else state["step"] + 1
        rule = self.rule.row_rule(step, state["fresh"], options)
        if options["capturable"]:
            lr = options["lr"].to(lead.device, lead.dtype)
            return make(coefficients(rule, options, 0.0), step, lr, rule.corrects_bias)
        return make(coefficients(rule, options, options["lr"]), step)


@functools.cache
def _launch_module() -> Any:
    return importlib.import_module("riemtorch.kernels.triton.launch")
