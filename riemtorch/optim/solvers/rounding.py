"""Measure how much of a cost and of its gradient is rounding error."""

import math

import torch
from torch import Tensor

from riemtorch.optim.engine import Randomness
from riemtorch.optim.solvers.objective import Iterate, Objective
from riemtorch.optim.solvers.space import Points

_PROBES = 6
_ROUNDINGS = (
    16  # a gradient counts as 0 if moving each entry of the point by this many roundings could cause it
)


def unexplained_gradient(objective: Objective, point: Iterate) -> float:
    """Return the norm of the part of the gradient that exceeds its rounding error.

    It is NaN if the cost is not finite nearby.

    It compares entry by entry, so that a stiff direction's error does not hide a soft one's gradient. The error
    is scaled down from moves much longer than a rounding, so that the jump at a kink is not mistaken for it.
    """
    space, reach = point.space, math.sqrt(point.space.eps)
    squares = torch.zeros_like(point.gradient)
    for seed in range(_PROBES):
        moved = _nearby(objective, point, reach, Randomness(seed))[1]
        own = _perturbed(point.egrad, reach, Randomness(seed, 1))  # a projection rounds the normal part
        changes = [after - before for after, before in zip(moved, own, strict=True)]
        squares = squares.hypot(space.gradient(point.x, changes))
    if not squares.isfinite().all():
        return math.nan
    error = squares * (_ROUNDINGS * reach / math.sqrt(_PROBES))
    return point.norm(point.gradient - point.gradient.clamp(-error, error))


def value_spread(objective: Objective, point: Iterate) -> float:
    """Return how much the cost varies among points a few roundings apart. With cancellation that exceeds its ulp."""
    reach = 4 * point.space.eps
    values = [_nearby(objective, point, reach, Randomness(seed))[0] for seed in range(_PROBES)]
    return max(abs(value - point.value) for value in values) if math.isfinite(sum(values)) else 0.0


def _nearby(objective: Objective, point: Iterate, reach: float, draws: Randomness) -> tuple[float, Points]:
    objective.count_evaluation()
    pairs = zip(point.space.members, _perturbed(point.x, reach, draws), strict=True)
    return objective.compute([member.manifold.projx(x) for member, x in pairs])


def _perturbed(tensors: Points, reach: float, draws: Randomness) -> list[Tensor]:
    return [tensor * (1 + reach * draws.normal(tensor)) for tensor in tensors]
