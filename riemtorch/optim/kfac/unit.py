"""The unit in which KFAC measures the loss, so that no constant factor on the loss changes a step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from riemtorch.optim.engine import State


def summary(state: State, like: Tensor) -> Tensor:
    """Return the trace of a layer's output factor and its `factor_weight`, or zeros if another process keeps them."""
    if "outputs_factor" not in state:
        return like.new_zeros(2)
    return torch.stack([_trace(state["outputs_factor"]), state["factor_weight"]]).to(like)


def first_unit(observations: Sequence[State], summaries: Tensor) -> float | None:
    """Return the norm of the output gradients at the last layer that has any. It waits for the device."""
    # Factors that exist with no unit come from a checkpoint of format 1, in which the loss was not rescaled.
    if summaries[:, 0].any():
        return 1.0
    for observed in reversed(observations):
        if observed and (square := _trace(observed["outputs"]).item()) > 0:
            return square**0.5
    return None


def growth(summaries: Tensor, unit: float) -> Tensor:
    """Return the moving average of the norm of the last layer's output gradients, divided by `unit`.

    Above 1 it scales the unit up, in case the first gradients were tiny.
    """
    square = summaries.new_zeros(())
    for own in summaries[:, 0] / summaries[:, 1]:
        square = own.where(own > 0, square)
    return square.sqrt() / unit


def _trace(factor: Tensor) -> Tensor:
    return (factor.diagonal(dim1=1, dim2=2) if factor.ndim == 3 else factor).sum()
