"""The step count and learning rate, as a rule reads them."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

Number = Any  # a float, or in a compiled or captured step a tensor that broadcasts against the gradient


class Clock:
    """The step count and learning rate, which a rule reads through methods so that one compiled graph serves all steps.

    The functions given to `when` and `number` may be called again at later steps, so they must depend only on the
    step count and the options.

    Args:
        step: The step count, which is 1 at a parameter's first step.
        fresh: Whether the state still holds its initial values.
        lr: The learning rate.

    Examples:
        >>> clock = rt.optim.engine.Clock(step=2, fresh=False, lr=0.1)
        >>> clock.when(lambda step: step % 2 == 0), clock.correction(0.5)
        (True, 0.75)
    """

    def __init__(self, step: int, fresh: bool, lr: Number) -> None:
        self._step, self._fresh, self._lr = step, fresh, lr

    @property
    def lr(self) -> Number:
        """The learning rate: a float, or a tensor in a compiled or captured step."""
        return self._lr

    def fresh(self) -> bool:
        """Return whether the state still holds its initial values. If so, the step is not compiled."""
        return self._fresh

    def when(self, test: Callable[[int], Any]) -> bool:
        """Return test(step) as a bool, for the rule to branch on."""
        return bool(test(self._step))

    def number(self, function: Callable[[int], float]) -> Number:
        """Return function(step): a float, or a tensor in a compiled step."""
        return function(self._step)

    def correction(self, beta: float, lag: int = 0) -> Number:
        """Return the bias correction 1 - β^(step - lag)."""
        return self.number(lambda step: 1 - beta ** (step - lag))

    def stay_eager(self) -> None:
        """Keep this step from being compiled, because it reads results from the device or is rare."""


class DeviceClock(Clock):
    """The clock of a capturable step, whose counts are a tensor that the host never reads."""

    def __init__(self, counts: Tensor, fresh: bool, lr: Tensor) -> None:
        super().__init__(0, fresh, lr)
        self._counts = counts

    def when(self, test: Callable[[int], Any]) -> bool:
        raise RuntimeError("this rule reads the step count on the host, so it is not capturable")

    number = when  # type: ignore[assignment]

    def correction(self, beta: float, lag: int = 0) -> Number:
        return -((self._counts - lag) * math.log(beta)).expm1() if beta else 1.0
