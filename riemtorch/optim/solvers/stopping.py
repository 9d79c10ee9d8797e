"""Decide when `minimize` has converged, and when rounding leaves it nothing more to gain."""

import math
from collections.abc import Iterator

from riemtorch.optim.engine.rule import Options
from riemtorch.optim.solvers.method import Method
from riemtorch.optim.solvers.objective import Iterate, Objective, SolverStop
from riemtorch.optim.solvers.rounding import unexplained_gradient, value_spread

_PATIENCE = 20  # iterations that lower neither the cost nor the gradient, before rounding is suspected


class AtRoundingLevel(SolverStop):
    """Raised when the method has stalled, and the gradient is within the tolerance but for its rounding error."""


def default_tolerance(start: Iterate) -> float:
    """Return the tolerance on the gradient's norm. It is scaled down if the cost and gradient both start below 1."""
    usual = 1e-6 if start.space.eps < 1e-10 else 1e-4
    return usual * min(1, max(abs(start.value), start.grad_norm)) if start.finite else usual


def iterate_until_stalled(
    method: Method, objective: Objective, point: Iterate, options: Options
) -> Iterator[Iterate]:
    """Yield the method's iterates, and raise `AtRoundingLevel` if they stall because of rounding.

    If the method stops because the cost is noisier than its size suggests, it restarts with the measured noise.
    """
    tolerance, patience = options["tolerance_grad"], _PATIENCE
    value, norm, idle = point.value, point.grad_norm, 0
    while True:
        try:
            for point in method.iterates(objective, point, {}, options):  # noqa: B020
                yield point
                idle += 1
                if point.grad_norm < 0.9 * norm or point.value < value - objective.noise(point):
                    value, norm, idle = point.value, min(norm, point.grad_norm), 0
                elif idle >= patience and point.grad_norm > tolerance:
                    if lower := method.escape_boundary(objective, point, {}, options):
                        point, idle = lower, 0
                        yield point
                        break
                    _stop_at_rounding_level(objective, point, tolerance)
                    patience *= 2
            else:
                return
        except AtRoundingLevel:
            raise
        except SolverStop:
            if not (point.finite and math.isfinite(2 * point.value)):  # probes would overflow
                raise
            noise = 4 * value_spread(objective, point)
            if noise <= 2 * objective.noise(point):
                _stop_at_rounding_level(objective, point, tolerance)
                raise
            objective.measured_noise = noise


def _stop_at_rounding_level(objective: Objective, point: Iterate, tolerance: float) -> None:
    # A manifold keeps its points a little inside its boundary, so a minimum on the boundary leaves some gradient.
    is_on_boundary = objective.boundary_minimum == point.value and point.grad_norm <= math.sqrt(tolerance)
    if is_on_boundary or (
        math.isfinite(point.grad_norm) and unexplained_gradient(objective, point) <= tolerance
    ):
        raise AtRoundingLevel(f"rounding keeps the gradient's norm at about {point.grad_norm:.0e}")
