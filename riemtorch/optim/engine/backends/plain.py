"""The base of PSGD's and SOAP's CPU back ends, whose kernels step each plain parameter on one thread."""

import ctypes
import importlib
import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from riemtorch.optim.engine.backends.base import Backend, Update
from riemtorch.optim.engine.backends.fused import KernelUpdate, has_masked_loads
from riemtorch.optim.engine.params.group import Group
from riemtorch.optim.engine.rule import Options
from riemtorch.optim.engine.step.clock import Clock
from riemtorch.optim.engine.step.context import Gradients, StepContext
from riemtorch.optim.engine.step.task import Task
from riemtorch.tensors.tensor import ORDINARY_TENSORS

_LARGE = 2**27  # beyond this cost the overhead of torch's operations no longer counts


class PlainBackend(Backend):
    """Takes plain, real parameters with dense gradients on a CPU."""

    def covers(self, options: Options) -> bool:
        """Return whether to use the kernel under these options, on this processor."""
        return bool(options["fused"]) or has_masked_loads()

    @abstractmethod
    def cost(self, task: Task, options: Options) -> float:
        """Return an estimate of the task's work, in multiplications."""

    @abstractmethod
    def update(self, tasks: list[Task], options: Options) -> Update: ...

    def take(
        self, group: Group, tasks: list[Task], gradients: Gradients, context: StepContext
    ) -> list[Update]:
        options = group.options
        compiles = options["compile"] or (context.under_compile and not options["fused"])
        if compiles or not (options["fused"] or options["fused"] is None) or not self.covers(options):
            return []
        costs = {task: self.cost(task, options) for task in tasks if _is_plain(task, gradients)}
        # One thread takes a whole parameter, so one that would keep the others waiting is left to a threaded BLAS.
        limit = math.inf if options["fused"] else max(_LARGE, sum(costs.values()) / torch.get_num_threads())
        alike: dict[Hashable, list[Task]] = defaultdict(list)
        for task in sorted(costs, key=costs.__getitem__, reverse=True):
            if costs[task] <= limit:
                alike[task.bucket_key(), task.block.lead.dtype].append(task)
        return [self.update(own, options) for own in alike.values()]


class PlainUpdate(KernelUpdate):
    """An update that runs a module of `kernels.cpu`: its `kernel`, on a record that lists the parameters."""

    def __init__(self, tasks: list[Task], module: str) -> None:
        super().__init__(tasks)
        self.module, self._records, self._threads, self._descent = (
            importlib.import_module(f"riemtorch.kernels.cpu.{name}")  # they import numba
            for name in (module, "records", "threads", "descent")
        )
        self.double = self._params[0].dtype is torch.float64
        self._tables: list[Any] = []

    def keep(self, integers: Any) -> int:
        """Store records of integers for the kernel to read, and return their address."""
        self._tables.append(np.array(integers, np.int64))
        return self._tables[-1].ctypes.data

    def clock(self, options: Options) -> Clock:
        state = self.tasks[0].states[0]
        return Clock(state["step"] + 1, state["fresh"], float(options["lr"]))

    def launch(self, job_class: Any, gradients: Gradients, options: Options, **fields: Any) -> None:
        """Run the kernel. `fields` are the entries of its record that are specific to the rule."""
        own, lr = self.dense_gradients(gradients), float(options["lr"])
        decay, decoupled = options["weight_decay"], options["decoupled_weight_decay"]
        job = job_class(
            ticket=0,
            parameter_count=len(own),
            gradients=np.array(list(map(Tensor.data_ptr, own)), np.int64),
            descent=self._descent.Descent(
                sign=-1 if options["maximize"] else 1,
                coupled_decay=0 if decoupled else decay,
                lr=lr,
                kept=1 - lr * decay if decoupled else 1,
            ),
            **fields,
        )
        packed = self._records.pack(job)
        self._threads.run(self.module.kernel(self.double), ctypes.addressof(packed), len(own))
        self.finish()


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
