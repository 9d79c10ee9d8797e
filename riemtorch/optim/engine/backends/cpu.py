"""The back end of the fused CPU kernels."""

import importlib
from typing import Any

import torch

from riemtorch.kernels.rule import Coefficients, coefficients
from riemtorch.kernels.target import Target
from riemtorch.optim.engine.backends.base import Update
from riemtorch.optim.engine.backends.fused import (
    FusedBackend,
    FusedUpdate,
    Targets,
    buckets,
    has_masked_loads,
    raw,
    row_values,
)
from riemtorch.optim.engine.params.group import Group
from riemtorch.optim.engine.rule import Options
from riemtorch.optim.engine.step.context import Gradients, StepContext
from riemtorch.optim.engine.step.task import Task, record_step
from riemtorch.torch_private import sparse_indices

_TINY_PRODUCT, _LARGE_PRODUCT = 2**10, 2**22  # np² of an n×p point
_MOST_COLUMNS = 256  # beyond that, p×p matrices outgrow the cache


class CpuBackend(FusedBackend):
    """Runs all of a group's dense parameters in one parallel region, and each sparse table in another."""

    def serves(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def obstacle(self, group: Group, task: Task, target: Target) -> str | None:
        if group.options["capturable"]:
            return "those of the CPU are not captured"
        if target.master is not None:
            return "those of the CPU take single or double precision"
        if target.geometry.constants.columns > _MOST_COLUMNS:
            return f"those of the CPU take matrices whose shorter side is at most {_MOST_COLUMNS}"
        return None

    def updates(self, group: Group, targets: Targets, context: StepContext) -> list[Update]:
        launch = importlib.import_module("riemtorch.kernels.cpu.launch")  # it imports numba
        return [
            (_SparseUpdate if next(iter(bucket)).sparse else _DenseUpdate)(group, bucket, launch)
            for bucket in buckets(_worth_running(group, targets), lambda _: None)
        ]


def _worth_running(group: Group, targets: Targets) -> Targets:
    """Return the targets for which the kernel is faster than torch operations.

    One thread takes each matrix, so large ones are left to a threaded BLAS if they are too few. So are all but
    tiny ones on a processor without masked loads, on which the kernel's matrix products rely.
    """
    masked = has_masked_loads()
    limit, large = _LARGE_PRODUCT if masked else _TINY_PRODUCT, {}
    for task, target in targets.items():
        if (space := target.geometry.constants).width * space.columns > limit:
            large[task] = target.points.numel() // space.width
    enough = group.options["fused"] or (masked and sum(large.values()) >= torch.get_num_threads())
    return targets if enough else {task: target for task, target in targets.items() if task not in large}


class _CpuUpdate(FusedUpdate):
    def coefficients(self, options: Options) -> Coefficients:
        state = self.tasks[0].states[0]
        return coefficients(
            self.rule.row_rule(state["step"] + 1, state["fresh"], options), options, options["lr"]
        )


class _DenseUpdate(_CpuUpdate):
    def __init__(self, group: Group, targets: Targets, launch: Any) -> None:
        super().__init__(group, targets)
        self._jobs = launch.DenseJobs(
            self.targets, self.rule.row_rule(1, True, group.options).trust is not None
        )

    def run(self, gradients: Gradients, options: Options, context: StepContext) -> None:
        self.begin()
        for index in self._jobs.run(self.coefficients(options), self.dense_gradients(gradients)):
            context.skips.add(self.tasks[index].block.lead)
        self.finish()


class _SparseUpdate(_CpuUpdate):
    def __init__(self, group: Group, targets: Targets, launch: Any) -> None:
        super().__init__(group, targets)
        self._job, self._empty = launch.SparseJob(*self.targets), True

    def bind(self, gradients: Gradients) -> bool:
        if not self.is_in_place() or (values := row_values(gradient := gradients[self.positions[0]])) is None:
            return False
        self._empty = not values.numel()
        if not (self._empty or self._job.bind(raw(values), sparse_indices(gradient).contiguous())):
            raise self.tasks[0].index_error()
        return True

    def run(self, gradients: Gradients, options: Options, context: StepContext) -> None:
        if self._empty:
            record_step(self.tasks, empty=True)
            return
        if self._job.run(self.coefficients(options)):
            context.skips.add(self.tasks[0].block.lead)
        self.finish()
