"""The moments of a frame array's entries, which several rules build on. They are updated in place."""

import torch
from torch import Tensor

from riemtorch.linalg.vectors import add_multiple
from riemtorch.optim.engine import Inputs, Kind, Layout, Options, Slot, State
from riemtorch.optim.engine.step.clock import Clock, Number

# The keys in the state, as torch.optim names them.
MEAN, SQUARE, MOMENTUM = "exp_avg", "exp_avg_sq", "momentum_buffer"


def moment_slots(layout: Layout) -> dict[str, Slot]:
    return {MEAN: Slot(Kind.FRAME), SQUARE: Slot(Kind.ROW, layout.shape)}


def averaged_square(square: Tensor, gradient: Tensor, beta: float) -> Tensor:
    return square.mul_(beta).addcmul_(gradient, gradient, value=1 - beta)


def next_moments(state: State, gradient: Tensor, betas: tuple[float, float]) -> State:
    return {
        MEAN: state[MEAN].lerp_(gradient, 1 - betas[0]),
        SQUARE: averaged_square(state[SQUARE], gradient, betas[1]),
    }


def denominator(first: Number, second: Number, eps: float) -> tuple[Number, Number]:
    """Return (a, b) such that Adam's direction is m/(a√v + b), from the two bias corrections."""
    return first / second**0.5, first * eps


def adam_direction(
    mean: Tensor, square: Tensor, clock: Clock, betas: tuple[float, float], eps: float, lag: int = 0
) -> Tensor:
    scale, floor = denominator(clock.correction(betas[0], lag), clock.correction(betas[1], lag), eps)
    if square.shape != mean.shape:  # v is small, so fewer operations beat fewer temporaries
        return mean / add_multiple(floor, scale, square.sqrt())
    spread = square.sqrt().mul_(scale).add_(floor)
    return torch.div(mean, spread, out=spread)


def adam_update(state: State, inputs: Inputs, options: Options) -> tuple[Tensor, State]:
    """Return Adam's direction and state, with the options `adam_…`, for the parameters that a rule leaves to Adam."""
    betas = options["adam_betas"]
    moments = next_moments(state, inputs.gradient, betas)
    update = adam_direction(moments[MEAN], moments[SQUARE], inputs.clock, betas, options["adam_eps"])
    return update.mul_(options["adam_lr_ratio"]), moments
