"""The line search that the solvers share (Nocedal and Wright, Numerical Optimization, chapter 3)."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from riemtorch.optim.solvers.objective import Iterate, Objective, SolverStop

_MOST_TRIALS = 50
_SHORTEST_GUESS, _LONGEST_GUESS = 0.01, 30.0
_LONG_STEP, _LONG_STEP_C1 = 2.0, 0.25


class Line:
    """The cost along a search direction, with its evaluations cached.

    φ(α) = f(retr(x, α·direction)), and φ'(α) = <the gradient there, the transported direction>.
    The `history`, a stack of vectors, is transported along with the direction and the starting gradient.
    """

    def __init__(
        self, objective: Objective, start: Iterate, direction: Tensor, history: Tensor | None = None
    ) -> None:
        self.objective, self.start, self.direction = objective, start, direction
        pair = torch.stack([direction, start.gradient])
        self._stack = pair if history is None else torch.cat([history, pair])
        self._points, self._slopes = {0.0: start}, {0.0: start.inner(start.gradient, direction)}
        self._noise = objective.noise(start)
        self._transported: dict[float, Tensor] = {}

    def point(self, alpha: float) -> Iterate:
        if alpha not in self._points:
            self._points[alpha], transported = self.objective.after(
                self.start, self._step(alpha), self._stack
            )
            self._transported = {alpha: transported}  # for one trial only, since a history is large
        return self._points[alpha]

    def value(self, alpha: float) -> float:
        """Return φ(α), or inf where the cost or its gradient is not finite."""
        point = self.point(alpha)
        return point.value if point.finite else math.inf

    def slope(self, alpha: float) -> float:
        if alpha not in self._slopes:
            point = self.point(alpha)
            self._slopes[alpha] = (
                point.inner(point.gradient, self.transported(alpha)[-2]) if point.finite else math.nan
            )
        return self._slopes[alpha]

    def transported(self, alpha: float) -> Tensor:
        """Return the history, the direction and the starting gradient, stacked and transported to the point at α."""
        self.point(alpha)
        if alpha not in self._transported:
            self._transported = {
                alpha: self.start.space.move(self.start.x, self._step(alpha), self._stack)[1]
            }
        return self._transported[alpha]

    def change_between(self, low: float, high: float) -> float:
        """Return φ(high) - φ(low).

        Where rounding would swamp that, it is estimated from the slopes (Hager and Zhang 2005).
        """
        difference = self.value(high) - self.value(low)
        if abs(difference) <= self._noise:
            estimate = (high - low) * (self.slope(low) + self.slope(high)) / 2
            return estimate if abs(estimate - difference) <= self._noise else difference
        return difference

    def decreases(self, alpha: float, c1: float) -> bool:
        """Return whether α meets Armijo's condition of sufficient decrease.

        A long step must decrease more if the manifold has a boundary. Gradients vanish there, so a step that
        overshot to it would end the run.
        """
        predicted = alpha * self.slope(0.0)
        if self.start.space.may_have_boundary and -predicted > _LONG_STEP * self.start.grad_norm:
            c1 = max(c1, _LONG_STEP_C1)
        return self.change_between(0.0, alpha) <= c1 * predicted

    def is_progress(self, alpha: float) -> bool:
        """Return whether the value or the slope has changed.

        A step too short for that meets Armijo's condition trivially.
        """
        has_fallen = self.start.value - self.value(alpha) > self._noise
        return has_fallen or self.slope(alpha) > 0.99 * self.slope(0.0)

    def failure(self) -> SolverStop:
        if not all(point.finite for point in self._points.values()):
            return SolverStop("the line search failed: the cost or its gradient turned NaN or infinite")
        return SolverStop(
            "the line search failed: the gradient is wrong, the cost is not smooth or has no minimum, "
            "or rounding allows no more progress"
        )

    def _step(self, alpha: float) -> Tensor:
        return self.direction if alpha == 1 else self.direction * alpha


class Conditions(NamedTuple):
    """The constants of the line searches, which `RiemannianLineSearch` describes as `line_search_params`."""

    c1: float = 1e-4
    c2: float = 0.9
    amin: float = 0.0
    amax: float | None = None
    xtol: float = 1e-3


def first_guess(line: Line) -> float:
    """Return the α to try first when no earlier step suggests one.

    A positive cost is modelled as a parabola with minimum 0.
    """
    point = line.start
    length = 2 * point.value / point.grad_norm if point.value > 0 and not point.space.compact else 1.0
    return min(max(length, _SHORTEST_GUESS), _LONGEST_GUESS) / point.norm(line.direction)


def armijo(line: Line, alpha: float, conditions: Conditions) -> float | None:
    """Backtrack until φ(α) ≤ φ(0) + c₁·α·φ'(0). Return that α, or None if there is none."""
    alpha = min(alpha, conditions.amax or math.inf)
    for _ in range(_MOST_TRIALS):
        if alpha < conditions.amin:
            break
        if line.decreases(alpha, conditions.c1):
            return alpha if line.is_progress(alpha) else None
        alpha = _interpolate(line, 0.0, alpha, 0.5)
    return None


def strong_wolfe(line: Line, alpha: float, conditions: Conditions) -> float | None:
    """Return an α that meets Armijo's condition and |φ'(α)| ≤ c₂·|φ'(0)|, or None if there is no progress.

    If no trial meets the second condition, as at a boundary or at `amax`, it returns the lowest one.
    """
    c1, c2, amin, amax, xtol = conditions
    low, high, alpha = 0.0, math.inf, min(alpha, amax or math.inf)
    for _ in range(_MOST_TRIALS):
        if alpha < amin or alpha in (low, high):
            break
        if not line.decreases(alpha, c1) or not line.change_between(low, alpha) < 0:
            high = alpha
        elif abs(line.slope(alpha)) <= c2 * -line.slope(0.0):
            return alpha
        else:
            low, high = alpha, low if line.slope(alpha) * (high - low) > 0 else high
        if high == math.inf:
            flattening = line.slope(low) - line.slope(0.0)
            growth = -line.slope(0.0) / flattening if flattening > 0 else math.inf
            alpha = min(low * min(max(growth, 1.1), 10), amax or math.inf)
        elif low and abs(high - low) < xtol * low:
            break  # a transported slope need not vanish where the values are least
        else:
            alpha = _interpolate(line, low, high, 0.9)
    return low if line.is_progress(low) else None


def _interpolate(line: Line, low: float, high: float, farthest: float) -> float:
    """Return the vertex of the parabola through φ(low), φ'(low) and φ(high), kept away from both ends."""
    tangent = line.slope(low) * (high - low)
    bend = line.change_between(low, high) - tangent
    return low + (high - low) * min(max(-tangent / (2 * bend) if bend > 0 else 0.5, 0.1), farthest)


SEARCHES: dict[str, Any] = {"armijo": armijo, "wolfe": strong_wolfe}
