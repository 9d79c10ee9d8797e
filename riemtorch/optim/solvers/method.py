"""What a solver's method is, and the one loop that runs it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from riemtorch.optim.engine.options import NON_NEGATIVE, Check, check_values, whole_number
from riemtorch.optim.solvers.objective import BudgetSpent, Halt, Iterate, Objective
from riemtorch.optim.solvers.rim import pulled_in, stranded

Options = Mapping[str, Any]
Memory = dict[str, Any]
"""What a method keeps between iterations: numbers, and tensors that are replaced and never changed in place."""
_CHECKS = {"max_iter": whole_number(1), "tolerance_grad": NON_NEGATIVE}
_FUNCTION = Check(callable, "a function of a point and a tangent").or_none()
# A long way in frees a point soonest. A short one stays in the basin, and loses little that must be regained.
_FRACTIONS = (0.4, 1.0, 1e-2, 1e-4)
_FIRST_REVIEW, _TRIAL_ITERATIONS = 50, 200


class Method(ABC):
    name: ClassVar[str]
    """Identifies it in checkpoints."""
    format_version: ClassVar[int] = 1
    checks: ClassVar[dict[str, Check]]
    unsaved: ClassVar[dict[str, Any]] = {"precondition": None}
    """The options that stay out of the groups, and so out of checkpoints, with their defaults."""

    def prepare(self, given: Options) -> tuple[dict[str, Any], dict[str, Any]]:
        """A user's options as plain data, and apart from them the functions and the unsaved. It runs with both."""
        options = dict(given)
        return options, {name: options.pop(name) for name in self.unsaved}

    def check(self, options: Options, where: str) -> None:
        check_values(options, _CHECKS | self.checks | {"precondition": _FUNCTION}, where)

    @abstractmethod
    def advance(self, objective: Objective, point: Iterate, memory: Memory, options: Options) -> Iterate:
        """The next iterate. `memory` changes only once that is found; otherwise it raises `Halt`."""

    def iterates(
        self, objective: Objective, point: Iterate, memory: Memory, options: Options
    ) -> Iterator[Iterate]:
        """Until the gradient's norm is at most the option `tolerance_grad`, and `escape` finds nothing lower."""
        if not point.finite:
            raise Halt("the cost or its gradient is NaN or infinite at the start")
        count, review = 0, _FIRST_REVIEW
        while True:
            halt = None
            try:
                while not point.grad_norm <= options["tolerance_grad"]:
                    lower, count = None, count + 1
                    if count == review:  # a run can crawl along a rim without ever stopping
                        lower = self._from_inside(
                            objective, point, memory, options, _FRACTIONS[:2], count // 5
                        )
                        review = count + (_FIRST_REVIEW if lower else count)
                    point = lower or self.advance(objective, point, memory, options)
                    yield point
            except Halt as reason:
                halt = reason
            if (lower := self.escape(objective, point, memory, options)) is None:
                if halt:
                    raise halt
                return
            point = lower
            yield point

    def escape(
        self, objective: Objective, point: Iterate, memory: Memory, options: Options
    ) -> Iterate | None:
        """A clearly lower iterate, if the point where a run would end is only stranded at a rim."""
        if objective.vetted == point.value:
            return None
        lower = self._from_inside(objective, point, memory, options, _FRACTIONS, _TRIAL_ITERATIONS)
        objective.vetted = None if lower else point.value
        return lower

    def _from_inside(
        self,
        objective: Objective,
        point: Iterate,
        memory: Memory,
        options: Options,
        fractions: Sequence[float],
        iterations: int,
    ) -> Iterate | None:
        """Run from starts that are these fractions of the way to the origin, until one gets clearly lower."""
        tolerance = options["tolerance_grad"]
        if (masks := stranded(objective, point, tolerance)) is None:
            return None
        # Toward a minimum on the rim, the cost has about as much left to fall as the gradient's norm.
        margin = max(objective.noise(point), tolerance)
        goal = point.value - max(margin, point.grad_norm)
        for fraction in fractions:
            trial = start = pulled_in(objective, point, masks, fraction)
            own: Memory = {}
            try:
                for _ in range(iterations):
                    if not (trial.value >= goal and trial.grad_norm > tolerance):
                        break
                    trial = self.advance(objective, trial, own, options)
            except BudgetSpent:
                raise
            except Halt:
                pass
            if trial.finite and trial.value < goal:
                memory.clear()
                memory.update(own)
                return trial
            if abs(trial.value - point.value) <= margin < (start.value - point.value) / 100:
                objective.regained = point.value
        return None


def has_converged(objective: Objective, point: Iterate, tolerance: float) -> bool:
    """For the last iterate of a run, which may have been cut short before it could try to escape."""
    try:
        return point.grad_norm <= tolerance and (
            objective.vetted == point.value or not stranded(objective, point, tolerance)
        )
    except BudgetSpent:
        return False
