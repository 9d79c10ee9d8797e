"""What changes from step to step, as a rule may ask about it."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

Number = Any  # a float, or in a compiled or captured step a tensor that broadcasts against the gradient


class Clock:
    """A rule that asks through `when`, `number` and `correction` can be compiled once for all steps.

    The functions that it passes may be called again at later steps, so they depend on the options alone.
    """

    def __init__(self, step: int, fresh: bool, lr: Number) -> None:
        self._step, self._fresh, self._lr = step, fresh, lr

    @property
    def lr(self) -> Number:
        return self._lr

    def fresh(self) -> bool:
        """Whether the state still holds its fill values. If so, the step is not compiled."""
        return self._fresh

    def when(self, test: Callable[[int], Any]) -> bool:
        """A test of the step count, which is 1 at a parameter's first step."""
        return bool(test(self._step))

    def number(self, function: Callable[[int], float]) -> Number:
        return function(self._step)

    def correction(self, beta: float, lag: int = 0) -> Number:
        """1 - β^(step - lag)."""
        return self.number(lambda step: 1 - beta ** (step - lag))

    def stay_eager(self) -> None:
        """Say that this step reads results back from the device, or is too rare to be worth compiling."""


class DeviceClock(Clock):
    """The counts are a tensor, and the host knows nothing of them: a CUDA graph can replay such a step."""

    def __init__(self, counts: Tensor, fresh: bool, lr: Tensor) -> None:
        super().__init__(0, fresh, lr)
        self._counts = counts

    def when(self, test: Callable[[int], Any]) -> bool:
        raise RuntimeError("this rule reads the step count on the host, so it is not capturable")

    number = when  # type: ignore[assignment]

    def correction(self, beta: float, lag: int = 0) -> Number:
        return -((self._counts - lag) * math.log(beta)).expm1() if beta else 1.0
