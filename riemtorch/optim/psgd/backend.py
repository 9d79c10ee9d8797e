"""The back end that takes PSGD's default step on a CPU in one kernel."""

import ctypes
import importlib
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from riemtorch.optim.engine import Backend, Clock, Options, Randomness, Task, Update
from riemtorch.optim.engine.backends.fused import KernelUpdate
from riemtorch.optim.engine.params.group import Group
from riemtorch.optim.engine.step.context import Gradients, StepContext
from riemtorch.optim.psgd import bounded, kron, learning, rule, symmetry
from riemtorch.optim.psgd.group import make_group, update_of
from riemtorch.optim.psgd.learning import GAIN, MOMENTUM
from riemtorch.tensors.tensor import ORDINARY_TENSORS

# Multiplications in one product with P. Beyond this the overhead of torch's operations no longer counts.
_LARGE = 2**27


class KroneckerBackend(Backend):
    """Takes plain, real parameters with dense gradients, under whitening with the bounded update."""

    def take(
        self, group: Group, tasks: list[Task], gradients: Gradients, context: StepContext
    ) -> list[Update]:
        options = group.options
        compiles = options["compile"] or (context.under_compile and not options["fused"])
        if (
            options["fused"] is False
            or compiles
            or options["fit"] != "whiten"
            or update_of(options) != "bounded"
        ):
            return []
        costs = {task: _cost(task, options) for task in tasks if _is_plain(task, gradients)}
        # One thread takes a whole parameter, so one that would keep the others waiting is left to a threaded BLAS.
        limit = math.inf if options["fused"] else max(_LARGE, sum(costs.values()) / torch.get_num_threads())
        alike: dict[Any, list[Task]] = {}
        for task in sorted(costs, key=costs.__getitem__, reverse=True):
            if costs[task] <= limit:
                alike.setdefault((task.bucket_key(), task.block.lead.dtype), []).append(task)
        if not alike:
            return []
        blas = importlib.import_module("riemtorch.kernels.cpu.blas")  # it imports numba
        return [
            _KroneckerUpdate(own, options, gemm)
            for (_, dtype), own in alike.items()
            if (gemm := blas.gemm_address(dtype is torch.float64))
        ]


def _is_plain(task: Task, gradients: Gradients) -> bool:
    block, param, gradient = task.block, task.block.lead.param, gradients[task.block.positions[0]]
    return (
        len(block.members) == 1
        and not (block.guarded or block.layout.sparse)
        and param.is_cpu
        and param.dtype is gradient.dtype is block.lead.dtype
        and {type(param), type(gradient)} <= ORDINARY_TENSORS
        and param.is_contiguous()
        and bool(param.data_ptr() and gradient.data_ptr())
    )


def _cost(task: Task, options: Options) -> int:
    group: Any = make_group(task.block.layout, options)
    return math.prod(group.sizes) * sum(
        n if dense else 1 for n, dense in zip(group.sizes, group.dense, strict=True)
    )


class _KroneckerUpdate(KernelUpdate):
    def __init__(self, tasks: list[Task], options: Options, gemm: int) -> None:
        super().__init__(tasks)
        self._kernel, self._records, self._threads = (
            importlib.import_module(f"riemtorch.kernels.cpu.{name}")
            for name in ("kronecker", "records", "threads")
        )
        self._gemm = gemm
        self._groups: list[Any] = [make_group(task.block.layout, options) for task in tasks]
        self._tables: list[Any] = []
        """The records that the kernel reads by their addresses."""
        self._parameters = np.array(list(map(self._describe, tasks, self._groups)), np.int64)
        self._longest = max(map(Tensor.numel, self._tensors))

    def _describe(self, task: Task, group: Any) -> int:
        """Return the address of a record of the parameter and its state."""
        param, state = task.block.lead.param, task.states[0]
        factors = [
            self._kernel.Factor(size, dense, state[f"q{axis}"].data_ptr(), state[f"bound{axis}"].data_ptr())
            for axis, (size, dense) in enumerate(zip(group.sizes, group.dense, strict=True))
        ]
        record = self._kernel.Parameter(
            entries=param.numel(),
            rows=len(param) if param.ndim else 1,
            axes=len(factors),
            factors=self._keep(factors),
            x=param.data_ptr(),
            momentum=state[MOMENTUM].data_ptr() if MOMENTUM in task.block.slots else 0,
            gain=state[GAIN].data_ptr(),
        )
        return self._keep(record)

    def _keep(self, integers: Any) -> int:
        self._tables.append(np.array(integers, np.int64))
        return self._tables[-1].ctypes.data

    def run(self, gradients: Gradients, options: Options, context: StepContext) -> None:
        state = self.tasks[0].states[0]
        if state["fresh"]:
            self._initialize(options)
        clock = Clock(state["step"] + 1, state["fresh"], float(options["lr"]))
        own = self.dense_gradients(gradients)
        job = self._kernel.Job(
            ticket=0,
            parameter_count=len(own),
            longest=self._longest,
            gemm=self._gemm,
            parameters=self._parameters,
            gradients=np.array(list(map(Tensor.data_ptr, own)), np.int64),
            fit=self._fit(clock, options),
            move=self._move(clock, options),
        )
        packed, double = self._records.pack(job), self._params[0].dtype is torch.float64
        self._threads.run(self._kernel.kernel(double), ctypes.addressof(packed), len(own))
        self.finish()

    def _initialize(self, options: Options) -> None:
        for task, group in zip(self.tasks, self._groups, strict=True):
            state = task.states[0]
            for name, value in learning.initialize(group, state[GAIN][None], options, Randomness()).items():
                state[name].copy_(value[0])

    def _fit(self, clock: Clock, options: Options) -> Any:
        return self._kernel.Fit(
            rule.whitens_now(clock, options),
            rule.option("whiten", options) == "momentum",
            clock.when(lambda step: Randomness(options["seed"], step, 0).coin(kron.BALANCE_PROBABILITY)),
            self._longest if bounded.turns_long(clock) else bounded.LONG,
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
        decay, decoupled, limit = (
            options["weight_decay"],
            options["decoupled_weight_decay"],
            rule.option("max_rms", options),
        )
        return self._kernel.Move(
            sign=-1 if options["maximize"] else 1,
            coupled_decay=0 if decoupled else decay,
            beta=rule.momentum_at(clock, options),
            lr=clock.lr,
            kept=1 - clock.lr * decay if decoupled else 1,
            max_rms=limit,
            max_entry=rule.PEAK_OVER_RMS * limit,
            factor=rule.step_factor(options),
            max_step=rule.option("max_step", options),
        )
