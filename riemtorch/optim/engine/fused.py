"""The step by a fused CPU kernel, where one applies."""

from collections.abc import Callable

import torch

from riemtorch.optim.engine.member import ORDINARY_TENSORS, as_real
from riemtorch.optim.engine.rule import Options, Rule
from riemtorch.optim.engine.task import Task
from riemtorch.optim.kernels import launch_type


def prepare(rule: Rule, task: Task, options: Options) -> Callable[[], None] | None:
    """A call that takes the task's step, or None if it is left to torch operations."""
    if options["fused"] is not None and not options["fused"]:
        return None
    member, gradient = task.block.lead, task.gradients[0]
    row_rule = rule.row_rule(task.step, task.fresh, options)
    if row_rule is None or member.row_space is None or gradient is None:
        return _decline(
            task, options, f"there is none for {rule.name} on {member.manifold!r} on {member.device}"
        )
    param, values, indices = member.param, gradient, None
    if member.has_master or gradient.dtype is not param.dtype:
        return _decline(task, options, "they take single or double precision")
    if (
        type(param) not in ORDINARY_TENSORS
        or type(gradient) not in ORDINARY_TENSORS
        or not param.is_contiguous()
    ):
        return _decline(task, options, "they take ordinary contiguous tensors")
    if not gradient.is_cpu:
        return _decline(task, options, "the gradient is on another device")
    if task.sparse_gradient is not None:
        if gradient.sparse_dim() != 1:
            return _decline(task, options, "they take gradients that are sparse in the first axis only")
        indices, values = gradient._indices().contiguous(), gradient._values()
    if not values.data_ptr() or not param.data_ptr():  # torch stores no memory for some all-zero gradients
        return _decline(task, options, "the gradient or the parameter has no memory of its own")
    if param.is_complex() or values.is_neg():
        param, values = as_real(param), as_real(values).resolve_neg()

    # The kernels end by projecting both point and momentum, so `stabilize` holds at every step.
    try:
        launch = launch_type()(
            member.row_space, row_rule, options, param, values.contiguous(), indices, task.states[0]
        )
    except IndexError:
        raise task.index_error() from None

    def update() -> None:
        launch.run()
        torch.autograd.graph.increment_version(param)  # so that autograd notices a stale graph
        task.count()

    return update


def _decline(task: Task, options: Options, reason: str) -> Callable[[], None] | None:
    if options["fused"]:
        raise ValueError(
            f"{task.block.lead.label}: fused=True asks for the fused kernels, but {reason}. "
            "Use fused=None, which takes them wherever they apply"
        )
    return None
