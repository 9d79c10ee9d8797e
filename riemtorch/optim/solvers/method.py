"""The base class of the solvers' algorithms, with the loop that runs them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from riemtorch.optim.engine.options import NON_NEGATIVE, Check, check_values, whole_number
from riemtorch.optim.engine.rule import Options
from riemtorch.optim.solvers.boundary import moved_inward, stuck_at_boundary
from riemtorch.optim.solvers.objective import BudgetExhausted, Iterate, Objective, SolverStop

Memory = dict[str, Any]
"""What a method keeps between iterations: numbers, and tensors that are replaced and never changed in place."""
_CHECKS = {"max_iter": whole_number(1), "tolerance_grad": NON_NEGATIVE}
_FUNCTION = Check(callable, "a function of a point and a tangent").or_none()
# How far toward the origin a restart from the boundary begins, in the order tried. A long move frees a stuck point
# soonest. A short one stays in the same basin, and gives up little progress.
_FRACTIONS = (0.4, 1.0, 1e-2, 1e-4)
_FIRST_BOUNDARY_CHECK, _TRIAL_ITERATIONS = 50, 200


class Method(ABC):
    """A solver's algorithm. It has no state of its own: what it keeps between iterations is in a `Memory`."""

    name: ClassVar[str]
    """Identifies it in checkpoints."""
    format_version: ClassVar[int] = 1
    checks: ClassVar[dict[str, Check]]
    unsaved: ClassVar[dict[str, Any]] = {"precondition": None}
    """The options that stay out of the groups, and so out of checkpoints, with their defaults."""

    def prepare(self, given: Options) -> tuple[dict[str, Any], dict[str, Any]]:
        """Split a user's options into plain data for the groups, and the functions and other unsaved options.

        The method runs with the union of the two.
        """
        options = dict(given)
        return options, {name: options.pop(name) for name in self.unsaved}

    def check(self, options: Options, where: str) -> None:
        check_values(options, _CHECKS | self.checks | {"precondition": _FUNCTION}, where)

    @abstractmethod
    def advance(self, objective: Objective, point: Iterate, memory: Memory, options: Options) -> Iterate:
        """Return the next iterate and update `memory`, or raise `SolverStop` and leave `memory` as it was."""

    def iterates(
        self, objective: Objective, point: Iterate, memory: Memory, options: Options
    ) -> Iterator[Iterate]:
        """Yield iterates until the gradient's norm is at most `tolerance_grad`.

        It goes on if `escape_boundary` then finds a lower point.
        """
        if not point.finite:
            raise SolverStop("the cost or its gradient is NaN or infinite at the start")
        count, next_check = 0, _FIRST_BOUNDARY_CHECK
        while True:
            stop = None
            try:
                while not point.grad_norm <= options["tolerance_grad"]:
                    lower, count = None, count + 1
                    if count == next_check:  # a run can crawl along the boundary without ever stopping
                        lower = self._restart_inside(
                            objective, point, memory, options, _FRACTIONS[:2], count // 5
                        )
                        next_check = count + (_FIRST_BOUNDARY_CHECK if lower else count)
                    point = lower or self.advance(objective, point, memory, options)
                    yield point
            except SolverStop as reason:
                stop = reason
            if (lower := self.escape_boundary(objective, point, memory, options)) is None:
                if stop:
                    raise stop
                return
            point = lower
            yield point

    def escape_boundary(
        self, objective: Objective, point: Iterate, memory: Memory, options: Options
    ) -> Iterate | None:
        """Return a clearly lower iterate if this point is only stuck at the manifold's boundary, and otherwise None."""
        if objective.confirmed_minimum == point.value:
            return None
        lower = self._restart_inside(objective, point, memory, options, _FRACTIONS, _TRIAL_ITERATIONS)
        objective.confirmed_minimum = None if lower else point.value
        return lower

    def _restart_inside(
        self,
        objective: Objective,
        point: Iterate,
        memory: Memory,
        options: Options,
        fractions: Sequence[float],
        iterations: int,
    ) -> Iterate | None:
        """Restart from each of these fractions of the way to the origin.

        Return the first clearly lower iterate, or None.
        """
        tolerance = options["tolerance_grad"]
        if (masks := stuck_at_boundary(objective, point, tolerance)) is None:
            return None
        # Toward a minimum on the boundary, the cost has about as much left to fall as the gradient's norm.
        margin = max(objective.noise(point), tolerance)
        goal = point.value - max(margin, point.grad_norm)
        for fraction in fractions:
            trial = start = moved_inward(objective, point, masks, fraction)
            own: Memory = {}
            try:
                for _ in range(iterations):
                    if not (trial.value >= goal and trial.grad_norm > tolerance):
                        break
                    trial = self.advance(objective, trial, own, options)
            except BudgetExhausted:
                raise
            except SolverStop:
                pass
            if trial.finite and trial.value < goal:
                memory.clear()
                memory.update(own)
                return trial
            if abs(trial.value - point.value) <= margin < (start.value - point.value) / 100:
                objective.boundary_minimum = point.value
        return None


def has_converged(objective: Objective, point: Iterate, tolerance: float) -> bool:
    """Return whether a run's last iterate is a minimum.

    A run that was cut short may have left it stuck at a boundary.
    """
    try:
        return point.grad_norm <= tolerance and (
            objective.confirmed_minimum == point.value or not stuck_at_boundary(objective, point, tolerance)
        )
    except BudgetExhausted:
        return False
