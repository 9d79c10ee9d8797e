"""Adam's moments for each entry of a frame array, which several rules build on."""

import math

from torch import Tensor

from riemtorch.optim.engine import Kind, Layout, Slot, State

MEAN, SQUARE = "exp_avg", "exp_avg_sq"


def moment_slots(layout: Layout) -> dict[str, Slot]:
    return {MEAN: Slot(Kind.FRAME), SQUARE: Slot(Kind.ROW, layout.shape)}


def averaged_square(square: Tensor, gradient: Tensor, beta: float) -> Tensor:
    return (beta * square).addcmul_(gradient, gradient, value=1 - beta)


def next_moments(state: State, gradient: Tensor, betas: tuple[float, float]) -> State:
    return {
        MEAN: state[MEAN].lerp(gradient, 1 - betas[0]),
        SQUARE: averaged_square(state[SQUARE], gradient, betas[1]),
    }


def denominator(step: int, betas: tuple[float, float], eps: float) -> tuple[float, float]:
    """(a, b) with both bias corrections folded in, so that Adam's direction is m/(a√v + b)."""
    correction = 1 - betas[0] ** step
    return correction / math.sqrt(1 - betas[1] ** step), correction * eps


def adam_direction(mean: Tensor, square: Tensor, step: int, betas: tuple[float, float], eps: float) -> Tensor:
    scale, floor = denominator(step, betas, eps)
    return mean / square.sqrt().mul_(scale).add_(floor)


def adam_update(
    state: State, gradient: Tensor, step: int, betas: tuple[float, float], eps: float
) -> tuple[Tensor, State]:
    moments = next_moments(state, gradient, betas)
    return adam_direction(moments[MEAN], moments[SQUARE], step, betas, eps), moments
