"""The unit in which KFAC measures the loss, so that no constant factor on the loss changes a step."""

from collections.abc import Sequence

from torch import Tensor

from riemtorch.optim.engine import State


def first_unit(observations: Sequence[State], states: Sequence[State]) -> float | None:
    """The size of the output gradients at the last layer that has any. It waits for the device."""
    # Factors that were gathered with no unit are from a checkpoint that took the loss as it came.
    if any(state["outputs_factor"].any() for state in states):
        return 1.0
    for observed in reversed(observations):
        if observed and (square := _trace(observed["outputs"]).item()) > 0:
            return square**0.5
    return None


def growth(states: Sequence[State], unit: float) -> Tensor:
    """How many units that size is now, on average. A run that began with tiny gradients must not stall later."""
    square = states[0]["factor_weight"].new_zeros(())
    for state in states:
        own = _trace(state["outputs_factor"]) / state["factor_weight"]
        square = own.where(own > 0, square.to(own))
    return square.sqrt() / unit


def _trace(factor: Tensor) -> Tensor:
    return (factor.diagonal(dim1=1, dim2=2) if factor.ndim == 3 else factor).sum()
