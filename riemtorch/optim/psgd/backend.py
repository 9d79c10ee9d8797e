"""The back end that takes PSGD's default step on a CPU in one kernel."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from riemtorch.optim.engine import Clock, Options, Randomness, Task, Update
from riemtorch.optim.engine.backends.plain import PlainBackend, PlainUpdate
from riemtorch.optim.engine.step.context import Gradients, StepContext
from riemtorch.optim.moments import MOMENTUM
from riemtorch.optim.psgd import bounded, kron, learning, rule, symmetry
from riemtorch.optim.psgd.group import make_group, update_of
from riemtorch.optim.psgd.learning import GAIN


class KroneckerBackend(PlainBackend):
    """Takes plain parameters under PSGD's defaults: Kronecker factors, whitening and the bounded update."""

    def covers(self, options: Options) -> bool:
        return options["fit"] == "whiten" and update_of(options) == "bounded" and super().covers(options)

    def cost(self, task: Task, options: Options) -> float:
        group: Any = make_group(task.block.layout, options)
        return math.prod(group.sizes) * sum(
            n if dense else 1 for n, dense in zip(group.sizes, group.dense, strict=True)
        )

    def update(self, tasks: list[Task], options: Options) -> Update:
        return _KroneckerUpdate(tasks, options)


class _KroneckerUpdate(PlainUpdate):
    def __init__(self, tasks: list[Task], options: Options) -> None:
        super().__init__(tasks, "kronecker")
        self._groups: list[Any] = [make_group(task.block.layout, options) for task in tasks]
        self._parameters = np.array(list(map(self._describe, tasks, self._groups)), np.int64)
        self._longest = max(map(Tensor.numel, self._tensors))

    def _describe(self, task: Task, group: Any) -> int:
        """Return the address of a record of the parameter and its state."""
        param, state = task.block.lead.param, task.states[0]
        factors = [
            self.module.KroneckerFactor(
                size, dense, state[f"q{axis}"].data_ptr(), state[f"bound{axis}"].data_ptr()
            )
            for axis, (size, dense) in enumerate(zip(group.sizes, group.dense, strict=True))
        ]
        record = self.module.KroneckerParameter(
            entries=param.numel(),
            rows=len(param) if param.ndim else 1,
            axes=len(factors),
            factors=self.keep(factors),
            x=param.data_ptr(),
            momentum=state[MOMENTUM].data_ptr() if MOMENTUM in task.block.slots else 0,
            gain=state[GAIN].data_ptr(),
        )
        return self.keep(record)

    def run(self, gradients: Gradients, options: Options, context: StepContext) -> None:
        clock = self.clock(options)
        if clock.fresh():
            self._initialize(options)
        self.launch(
            self.module.KroneckerJob,
            gradients,
            options,
            longest=self._longest,
            parameters=self._parameters,
            fit=self._fit(clock, options),
            move=self._move(clock, options),
        )

    def _initialize(self, options: Options) -> None:
        for task, group in zip(self.tasks, self._groups, strict=True):
            state = task.states[0]
            for name, value in learning.initialize(group, state[GAIN][None], options, Randomness()).items():
                state[name].copy_(value[0])

    def _fit(self, clock: Clock, options: Options) -> Any:
        return self.module.FitSettings(
            rule.whitens_now(clock, options),
            rule.option("whiten", options) == "momentum",
            clock.when(lambda step: Randomness(options["seed"], step, 0).coin(kron.BALANCE_PROBABILITY)),
            self._longest if bounded.rotates_long_factors(clock) else bounded.LONG,
            symmetry.POWER_STEPS,
            options["preconditioner_lr"],
            options["bound_decay"],
            options["damping"],
            *learning.phases(clock),
            bounded.LARGEST_MEAN_SQUARE,
            bounded.ALLOWANCE,
            bounded.MOST_SHRINKING,
            learning.RETREAT,
            symmetry.LONGEST_TURN,
            symmetry.SHORTEST,
        )

    def _move(self, clock: Clock, options: Options) -> Any:
        limit = rule.option("max_rms", options)
        return self.module.MoveSettings(
            beta=rule.momentum_at(clock, options),
            max_rms=limit,
            max_entry=rule.PEAK_OVER_RMS * limit,
            factor=rule.step_factor(options),
            max_step=rule.option("max_step", options),
        )
