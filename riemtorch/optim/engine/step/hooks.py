"""Run torch's wrapper around `step` only when it has something to do."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from riemtorch.torch_private import step_is_watched

Step = TypeVar("Step", bound=Callable[..., Any])


def with_hooks_on_demand(step: Step) -> Step:
    """Decorate `step` so that torch's wrapper runs only if there are hooks, a profiler or a compiler.

    The wrapper takes a sixth of the time of a small sparse step.
    """
    wrapped = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def choose(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        needed = torch.compiler.is_compiling() or step_is_watched(self)
        return (wrapped if needed else step)(self, *args, **kwargs)

    choose.hooked = True  # type: ignore[attr-defined]  # or torch would wrap it again
    return choose  # type: ignore[return-value]
