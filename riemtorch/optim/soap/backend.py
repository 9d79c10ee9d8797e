"""The back end that takes SOAP's step on a CPU in one kernel."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from riemtorch.linalg.precision import without_autocast
from riemtorch.optim.engine import Options, Task, Update
from riemtorch.optim.engine.backends.plain import PlainBackend, PlainUpdate
from riemtorch.optim.engine.backends.stacked.compute import objective_derivative
from riemtorch.optim.engine.step.context import Gradients, StepContext
from riemtorch.optim.engine.step.task import record_step
from riemtorch.optim.moments import SQUARE, denominator
from riemtorch.optim.soap import rule

_PASSES = 64  # an entry's share of the passes over memory takes about as long as this many multiplications


class EigenbasisBackend(PlainBackend):
    def cost(self, task: Task, options: Options) -> float:
        sizes, rotated = rule.plan(task.block.layout, options)
        entries, frequency = math.prod(sizes), options["precondition_frequency"]
        return entries * _PASSES + sum(sizes[i] * entries + sizes[i] ** 3 / frequency for i in rotated)

    def update(self, tasks: list[Task], options: Options) -> Update:
        return _EigenbasisUpdate(tasks, options)


class _EigenbasisUpdate(PlainUpdate):
    def __init__(self, tasks: list[Task], options: Options) -> None:
        super().__init__(tasks, "eigenbasis")
        self._plans = [rule.plan(task.block.layout, options) for task in tasks]
        self._parameters = np.array(list(map(self._describe, tasks, self._plans)), np.int64)
        self._most_entries = max(map(Tensor.numel, self._params))
        self._longest = max((sizes[axis] for sizes, rotated in self._plans for axis in rotated), default=0)

    def _describe(self, task: Task, plan: Any) -> int:
        """Return the address of a record of the parameter and its state."""
        param, (sizes, rotated) = task.block.lead.param, plan
        at = {name: task.states[0][name].data_ptr() for name in task.block.slots}
        axes = [
            self.module.SoapAxis(size, at.get(f"statistics{axis}", 0), at.get(f"basis{axis}", 0))
            for axis, size in enumerate(sizes if rotated else ())
        ]
        record = self.module.SoapParameter(
            param.numel(), len(axes), self.keep(axes), param.data_ptr(), at[rule.ROTATED_MEAN], at[SQUARE]
        )
        return self.keep(record)

    def run(self, gradients: Gradients, options: Options, context: StepContext) -> None:
        clock, (beta1, beta2) = self.clock(options), options["betas"]
        if clock.fresh():
            self._initialize(gradients, options)
            return
        corrections = clock.correction(beta1, lag=1), clock.correction(beta2, lag=1)
        self.launch(
            self.module.SoapJob,
            gradients,
            options,
            most_entries=self._most_entries,
            longest_refreshed=self._longest if rule.refreshes_now(clock, options) else 0,
            parameters=self._parameters,
            moments=self.module.AdamSettings(
                beta1, beta2, rule.statistics_beta(options), *denominator(*corrections, options["eps"])
            ),
        )

    def _initialize(self, gradients: Gradients, options: Options) -> None:
        """Take the first step in torch operations.

        The first statistics are singular, so their eigenvectors depend on rounding. With the stacked path's own
        operations, both paths get the same basis.
        """
        with torch.no_grad(), without_autocast(torch.device("cpu")):
            for task, position, (sizes, rotated) in zip(self.tasks, self.positions, self._plans, strict=True):
                gradient = objective_derivative(gradients[position], task.block.lead.values, options)
                state = {name: task.states[0][name][None] for name in task.block.slots}
                for name, value in rule.initialize(
                    gradient.reshape(1, *sizes), state, rotated, options
                ).items():
                    state[name].copy_(value)
        record_step(self.tasks)
