"""Run torch's wrapper around `step` only when it has something to do."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

Step = TypeVar("Step", bound=Callable[..., Any])


def with_hooks_on_demand(step: Step) -> Step:
    """The wrapper calls hooks and labels the step for the profiler. It takes a sixth of a small sparse step."""
    wrapped = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def choose(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        needed = (
            torch.compiler.is_compiling()
            or self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.autograd._profiler_enabled()
        )
        return (wrapped if needed else step)(self, *args, **kwargs)

    choose.hooked = True  # type: ignore[attr-defined]  # or torch would wrap it again
    return choose  # type: ignore[return-value]
