"""Steepest descent and conjugate gradients."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from riemtorch.optim.engine.options import POSITIVE, Check, given_options, one_of, whole_number
from riemtorch.optim.engine.params.member import as_stored
from riemtorch.optim.engine.rule import Options
from riemtorch.optim.solvers.method import Memory, Method
from riemtorch.optim.solvers.objective import Iterate, Objective
from riemtorch.optim.solvers.search import SEARCHES, Conditions, Line, first_guess
from riemtorch.optim.solvers.solver import LineSearchWarning as LineSearchWarning  # where geoopt has it
from riemtorch.optim.solvers.solver import Solver

_CUSTOM = "custom"  # stands for a function in a group, since a checkpoint holds plain data
_FUNCTIONS = {"search": "line_search_method", "beta": "cg_method"}
_CG_NAMES = {"fletcher-reeves": "fr", "polak-ribiere": "pr", "polak-ribière": "pr"}
_KEYWORDS = Check(lambda value: isinstance(value, Mapping), "a dict of keywords")


class ConjugateGradient(Method):
    name = "LineSearch"
    checks: ClassVar = {
        "line_search_method": one_of(*SEARCHES, _CUSTOM),
        "line_search_params": _KEYWORDS,
        "cg_method": one_of("steepest", "fr", "pr", _CUSTOM),
        "cg_kwargs": _KEYWORDS,
        "fallback_stepsize": POSITIVE,
        "stabilize": whole_number(1).or_none(),
    }

    def prepare(self, given: Options) -> tuple[dict[str, Any], dict[str, Any]]:
        options, unsaved = super().prepare(given)
        options |= {name: given[name] or {} for name in ("line_search_params", "cg_kwargs")}
        for name in _FUNCTIONS.values():
            spelled = str(given[name]).lower()
            options[name] = _CUSTOM if callable(given[name]) else _CG_NAMES.get(spelled, spelled)
        return options, unsaved | {key: given[name] for key, name in _FUNCTIONS.items()}

    def check(self, options: Options, where: str) -> None:
        super().check(options, where)
        for key, name in _FUNCTIONS.items():
            if options[name] == _CUSTOM and not callable(options[key]):
                raise ValueError(
                    f"{where}: {name} is {_CUSTOM!r}; pass that function when making the optimizer"
                )
        if options["line_search_method"] != _CUSTOM:
            conditions_of(options)

    def advance(self, objective: Objective, point: Iterate, memory: Memory, options: Options) -> Iterate:
        precondition = objective.preconditioner(point, options["precondition"])
        preconditioned, norm = point.gradient, point.grad_norm
        if precondition:
            preconditioned = precondition(preconditioned)
            norm = math.sqrt(norm) * math.sqrt(max(point.inner(point.gradient / norm, preconditioned), 0))
        beta = _beta(point, preconditioned, norm, memory, options) if memory else 0.0
        # If the conjugate direction leads nowhere, start again from the gradient.
        for direction in [*([memory["direction"] * beta - preconditioned] if beta else []), -preconditioned]:
            line = Line(objective, point, direction)
            if line.slope(0.0) < 0 and (alpha := _search(line, memory, options)):
                break
        else:
            alpha = options["fallback_stepsize"]
            if not (options.get("force_step") and line.point(alpha).finite):
                raise line.failure()
        new, (direction, gradient), count = (
            line.point(alpha),
            line.transported(alpha),
            memory.get("count", 0) + 1,
        )
        if options["stabilize"] and count % options["stabilize"] == 0:
            new = objective.at(
                [member.manifold.projx(x) for member, x in zip(new.space.members, new.x, strict=True)]
            )
        memory.update(direction=direction, gradient=gradient, grad_norm=norm, count=count)
        memory.update(value=point.value, slope=line.slope(0.0), step_size=alpha)
        return new


def conditions_of(options: Options) -> Conditions:
    """Return the line search's checked constants, from `line_search_params` and the defaults."""
    given = options["line_search_params"]
    if unknown := sorted(given.keys() - set(Conditions._fields)):
        raise ValueError(f"line_search_params has no {unknown[0]}; it takes {', '.join(Conditions._fields)}")
    # Directions stay conjugate only under a fairly exact search.
    found = Conditions(**{"c2": 0.9 if options["cg_method"] == "steepest" else 0.1} | dict(given))
    c2 = found.c2 if options["line_search_method"] == "wolfe" else math.nextafter(1, 0)
    if not (0 < found.c1 < c2 < 1 and 0 <= found.amin < (math.inf if found.amax is None else found.amax)):
        raise ValueError(f"line_search_params needs 0 < c1 < c2 < 1 and 0 ≤ amin < amax; got {found}")
    return found


def _search(line: Line, memory: Memory, options: Options) -> float | None:
    if options["line_search_method"] == _CUSTOM:
        earlier = {f"old_{name}": memory.get(key) for name, key in (("phi0", "value"), ("derphi0", "slope"))}
        alpha = options["search"](
            line.value,
            line.slope,
            phi0=line.value(0.0),
            derphi0=line.slope(0.0),
            old_step_size=memory.get("step_size"),
            **earlier,
            **options["line_search_params"],
        )
        return float(alpha) if alpha and line.point(float(alpha)).finite else None
    search, conditions = SEARCHES[options["line_search_method"]], conditions_of(options)
    if memory:
        guess = memory["step_size"] * memory["slope"] / line.slope(0.0)
        if options["line_search_method"] == "armijo":
            guess = 4 * min(guess, 100 * memory["step_size"])  # backtracking can only shorten it
        if alpha := search(line, guess, conditions):
            return alpha
    # If the loss has changed since the last step, that step's size may be far too small to show progress.
    return search(line, first_guess(line), conditions)


def _beta(point: Iterate, preconditioned: Tensor, norm: float, memory: Memory, options: Options) -> float:
    """Return the conjugate-gradient coefficient β.

    With P the preconditioner, `preconditioned` is P·g and `norm` is √<g, P·g>.
    """
    match options["cg_method"]:
        case "steepest":
            return 0.0
        case "fr" | "pr" as method:
            square, overlap = norm**2, point.inner(preconditioned, memory["gradient"])
            if method == "pr":
                return max(square - overlap, 0.0) / memory["grad_norm"] ** 2
            # Powell's restart: without it, one poor direction is followed by ever shorter steps.
            return square / memory["grad_norm"] ** 2 if abs(overlap) < 0.2 * square else 0.0
    vectors = {
        "grad": point.gradient,
        "grad_transported": memory["gradient"],
        "search_transported": memory["direction"],
    }
    states: dict[Tensor, dict[str, Tensor]] = {member.param: {} for member in point.space.members}
    for name, vector in vectors.items():
        for param, tangent in zip(states, point.space.tangents(point.x, vector), strict=True):
            states[param][name] = as_stored(tangent, param)
    return float(options["beta"](list(states), states, **options["cg_kwargs"]))


class RiemannianLineSearch(Solver):
    """Steepest descent or conjugate gradients (Absil, Mahony and Sepulchre 2008, sections 4.2 and 8.3).

    With g the Riemannian gradient and T the transport from the last point:

        d ← -g + β·T(d),   x ← retr(x, α·d) with α from the line search
        "steepest": β = 0    "fr": β = |g|²/|g_old|²    "pr": β = max(<g, g - T(g_old)>/|g_old|², 0)

    β is 0 where d would not descend, and for "fr" where |<g, T(g_old)>| ≥ 0.2·|g|². See `Solver` for the closure.

    `step_size_history` lists the α of each step, or None where none was found.

    Args:
        params: Parameters, or dicts that define parameter groups, as in `torch.optim`. A solver moves them all
            together.
        line_search_method: "armijo", "wolfe", or a function (phi, derphi, **keywords) that returns α or None. Its
            keywords are phi0, derphi0, old_phi0, old_derphi0, old_step_size and the `line_search_params`.
        line_search_params: c1, c2, amin, amax, and xtol, the relative width of a bracket at which "wolfe" ends.
            c2 defaults to 0.9 for "steepest", and otherwise to 0.1.
        cg_method: "steepest", "fr" (Fletcher-Reeves), "pr" (Polak-Ribière), or a function (params, states,
            **cg_kwargs) that returns β. Each parameter's state has the tangents grad, grad_transported and
            search_transported.
        cg_kwargs: Keywords for such a function.
        compute_derphi: Accepted for geoopt's sake. The slope is computed whenever it is needed.
        transport_grad: Accepted for geoopt's sake. The gradient is always transported.
        transport_search_direction: Accepted for geoopt's sake. The direction is always transported.
        fallback_stepsize: The α that `step(force_step=True)` takes if the search fails.
        stabilize: Project the points again at every n-th iteration.
        max_iter: The most iterations in one `step`.
        tolerance_grad: A step ends once the Riemannian gradient's norm is at most this.
        precondition: A function P, as `Solver` describes. Then d ← -P·g + β·T(d), and β takes <a, P·b> for <a, b>.

    Examples:
        Find the smallest eigenvalue of a matrix.

        >>> a = torch.tensor([3.0, 2.0, 1.0]).diag()
        >>> x = rt.ManifoldParameter(rt.Sphere().random(3))
        >>> solver = rt.optim.RiemannianLineSearch([x], "wolfe", cg_method="pr", max_iter=10)
        >>> round(solver.step(lambda: x @ a @ x).item(), 3)
        1.0
    """

    method = ConjugateGradient()

    def __init__(
        self,
        params: ParamsT,
        line_search_method: str | Callable[..., float | None] = "armijo",
        line_search_params: Mapping[str, Any] | None = None,
        cg_method: str | Callable[..., float] = "steepest",
        cg_kwargs: Mapping[str, Any] | None = None,
        compute_derphi: bool = True,
        transport_grad: bool = False,
        transport_search_direction: bool = True,
        fallback_stepsize: float = 1,
        stabilize: int | None = None,
        *,
        max_iter: int = 1,
        tolerance_grad: float = 0.0,
        precondition: Callable[..., Any] | None = None,
    ) -> None:
        options = given_options(locals(), "compute_derphi", "transport_grad", "transport_search_direction")
        self.step_size_history: list[float | None] = []
        super().__init__(params, **options)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"step_size_history": self.step_size_history}

    @property
    def last_step_size(self) -> float | None:
        """The α of the last step, or None if it found none."""
        return self.step_size_history[-1] if self.step_size_history else None

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Any],
        force_step: bool = False,
        recompute_gradients: bool = False,
        no_step: bool = False,
    ) -> Any:
        """Take up to `max_iter` iterations, and return the loss after them.

        Args:
            closure: Computes the loss; see `Solver`.
            force_step: If the search fails, step by `fallback_stepsize` all the same.
            recompute_gradients: Accepted for geoopt's sake. Gradients are always computed anew.
            no_step: Only find `last_step_size`, and leave the parameters where they are.
        """
        return self.solve(closure, {**self.options(), "force_step": force_step}, moves=not no_step)

    def note_step(self, memory: Memory | None) -> None:
        """Append the step's α to `step_size_history`."""
        self.step_size_history.append(memory["step_size"] if memory else None)
