"""Find the foreign steps that move constrained parameters, and run each between our preparation and retraction."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed as dist
from torch.optim import Optimizer

from riemtorch.optim.engine.distributed.replicas import processes_sharing
from riemtorch.optim.foreign.step import ForeignStep, is_constrained
from riemtorch.optim.foreign.traits import wraps_a_keeper
from riemtorch.torch_private import before_foreign_steps, break_graph, wrap_inside_hooks

Step = Callable[..., Any]


def watch_foreign_optimizers() -> None:
    before_foreign_steps(_before_step)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    """Wrap the step. A post hook could not retract: none runs after an error, and users' hooks would come first."""
    if not _holds_points(optimizer):
        return
    break_graph(
        "riemtorch retracts outside the graph: compile this step with fullgraph=False, "
        "or take an optimizer of riemtorch.optim with compile=True"
    )
    _uncompiled(_prepare, torch.compiler.is_compiling())(optimizer)


def _prepare(optimizer: Optimizer) -> None:
    if wraps_a_keeper(optimizer):
        ForeignStep(optimizer, type(optimizer).step).leave_to_the_wrapped()
    else:
        wrap_inside_hooks(type(optimizer), _riemannian)


def _holds_points(optimizer: Optimizer) -> bool:
    """It looks at every step, since a parameter can be added, constrained or unfrozen at any time."""
    if getattr(optimizer, "keeps_constraints", False):
        return False
    params = [param for group in optimizer.param_groups for param in group["params"]]
    if any(hasattr(param, "manifold") and is_constrained(param) for param in params):
        return True
    is_parallel = not torch.compiler.is_compiling() and dist.is_available() and dist.is_initialized()
    return is_parallel and any(map(processes_sharing, params))


def _riemannian(step: Step) -> Step:
    @functools.wraps(step)
    def riemannian_step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not _holds_points(optimizer) or wraps_a_keeper(optimizer):
            return step(optimizer, *args, **kwargs)
        compiles = torch.compiler.is_compiling()
        take = torch.compiler.disable(_take, recursive=False) if compiles else _take
        return take(step, optimizer, args, kwargs, compiles)

    return riemannian_step


def _take(
    step: Step, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any], compiles: bool
) -> Any:
    """A caller's compiler sees the optimizer's own step, and nothing around it."""
    ours = _uncompiled(ForeignStep, compiles)(optimizer, step)
    if callable(kwargs.get("closure")):
        kwargs = kwargs | {"closure": _uncompiled(ours.adapt, compiles)(kwargs["closure"])}
    elif args and callable(args[0]):
        args = (_uncompiled(ours.adapt, compiles)(args[0]), *args[1:])
    try:
        _uncompiled(ours.begin, compiles)()
        result = step(optimizer, *args, **kwargs)
        _uncompiled(ours.retract, compiles)()
    finally:
        _uncompiled(ours.end, compiles)()
    _uncompiled(ours.report, compiles)()
    return result


def _uncompiled(function: Step, compiles: bool) -> Step:
    # torch.compiler.disable imports the compiler, which takes seconds.
    return torch.compiler.disable(functools.partial(function)) if compiles else function
