"""Find foreign optimizers that hold constrained parameters, and wrap their `step` in a `ForeignStep`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed as dist
from torch.optim import Optimizer

from riemtorch.optim.engine.distributed.replicas import processes_sharing
from riemtorch.optim.foreign.step import ForeignStep
from riemtorch.optim.foreign.traits import is_constrained, wraps_riemannian_optimizer
from riemtorch.torch_private import before_foreign_steps, break_graph, wrap_inside_hooks

Step = Callable[..., Any]


def watch_foreign_optimizers() -> None:
    """Register the global hook that runs before every foreign optimizer's step."""
    before_foreign_steps(_before_step)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    """Wrap the optimizer's step if it has constrained parameters.

    A post hook could not do the retraction: none runs after an error, and users' hooks would run before it.
    """
    if not _needs_retraction(optimizer):
        return
    break_graph(
        "riemtorch retracts outside the graph: compile this step with fullgraph=False, "
        "or take an optimizer of riemtorch.optim with compile=True"
    )
    _uncompiled(_prepare, torch.compiler.is_compiling())(optimizer)


def _prepare(optimizer: Optimizer) -> None:
    if wraps_riemannian_optimizer(optimizer):
        ForeignStep(optimizer, type(optimizer).step).delegate_to_inner()
    else:
        wrap_inside_hooks(type(optimizer), _riemannian)


def _needs_retraction(optimizer: Optimizer) -> bool:
    """Return whether the step must be wrapped.

    This is asked at every step, since parameters can be constrained later.
    """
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
        if not _needs_retraction(optimizer) or wraps_riemannian_optimizer(optimizer):
            return step(optimizer, *args, **kwargs)
        compiles = torch.compiler.is_compiling()
        take = torch.compiler.disable(_run_step, recursive=False) if compiles else _run_step
        return take(step, optimizer, args, kwargs, compiles)

    return riemannian_step


def _run_step(
    step: Step, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any], compiles: bool
) -> Any:
    """Run the optimizer's step between our phases. A caller's `torch.compile` sees only that step."""
    wrapper = _uncompiled(ForeignStep, compiles)(optimizer, step)
    if callable(kwargs.get("closure")):
        kwargs = kwargs | {"closure": _uncompiled(wrapper.wrap_closure, compiles)(kwargs["closure"])}
    elif args and callable(args[0]):
        args = (_uncompiled(wrapper.wrap_closure, compiles)(args[0]), *args[1:])
    try:
        _uncompiled(wrapper.begin, compiles)()
        result = step(optimizer, *args, **kwargs)
        _uncompiled(wrapper.retract, compiles)()
    finally:
        _uncompiled(wrapper.end, compiles)()
    _uncompiled(wrapper.report, compiles)()
    return result


def _uncompiled(function: Step, compiles: bool) -> Step:
    """Return the function, hidden from `torch.compile` if the caller `compiles`."""
    # torch.compiler.disable imports the compiler, which takes seconds.
    return torch.compiler.disable(functools.partial(function)) if compiles else function
