"""Minimise a function on a manifold, in SciPy's manner."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from riemtorch.linalg.precision import full_precision
from riemtorch.optim.engine.options import NON_NEGATIVE, check_values, one_of, whole_number
from riemtorch.optim.solvers.conjugate import RiemannianLineSearch
from riemtorch.optim.solvers.functions import FunctionObjective
from riemtorch.optim.solvers.lbfgs import RiemannianLBFGS
from riemtorch.optim.solvers.method import has_converged
from riemtorch.optim.solvers.objective import Iterate, SolverStop
from riemtorch.optim.solvers.stopping import AtRoundingLevel, default_tolerance, iterate_until_stalled
from riemtorch.optim.solvers.trust_regions import RiemannianTrustRegions

_METHODS: dict[str, tuple[Any, dict[str, Any]]] = {
    "lbfgs": (RiemannianLBFGS, {}),
    "cg": (RiemannianLineSearch, {"cg_method": "pr", "line_search_method": "wolfe"}),
    "trust-regions": (RiemannianTrustRegions, {}),
    "gd": (RiemannianLineSearch, {}),
}
_SCIPY_METHODS = {"L-BFGS-B": "lbfgs", "CG": "cg", "trust-ncg": "trust-regions"}
_CHECKS = {
    "method": one_of(*_METHODS),
    "maxiter": whole_number(0),
    "maxfev": whole_number(1).or_none(),
    "tol": NON_NEGATIVE.or_none(),
}


class Progress(NamedTuple):
    """An entry of the `history` that `minimize` returns."""

    fun: float
    grad_norm: float
    nfev: int


@torch.no_grad()
def minimize(
    fun: Callable[..., Any],
    x0: Any,
    manifold: Any = None,
    method: str = "lbfgs",
    *,
    args: Any = (),
    jac: Callable[..., Any] | bool | None = None,
    hessp: Callable[..., Any] | None = None,
    precondition: Callable[..., Any] | None = None,
    maxiter: int = 10_000,
    maxfev: int | None = None,
    tol: float | None = None,
    callback: Callable[..., Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """Find a local minimum of fun(x, *args) on the manifold, from x0, which is left as it is.

    Args:
        fun: The cost fun(x, *args), which returns one number.
        x0: A tensor or a NumPy array. With a list of manifolds, a list of points, which `fun` then gets too.
        manifold: By default that of x0, or else flat space.
        method: "lbfgs", "cg" (conjugate gradients), "trust-regions" or "gd" (gradient descent).
        args: Further arguments of `fun`, `jac`, `hessp` and `precondition`.
        jac: The Euclidean gradient jac(x, *args), or True if `fun` returns it too. Tensors default to autograd.
        hessp: The Euclidean Hessian's product hessp(x, u, *args), for "trust-regions". It defaults to
            autograd, or with `jac` to differences of that.
        precondition: precondition(x, u, *args) is about the inverse of the Riemannian Hessian times the tangent u,
            at any scale. It must be linear, symmetric and positive definite in the manifold's metric. Its result
            is projected onto the tangents. It replaces the one that "lbfgs" and "trust-regions" would learn.
        maxiter: The most iterations.
        maxfev: The most evaluations of the cost; None for no limit.
        tol: Success is a Riemannian gradient norm of at most this. The default is 1e-6 in double and 1e-4 in
            single precision, and less if the cost and that norm both start below 1. Without `tol`, a stall
            where the gradient exceeds the default only by its rounding error is success too. Near the manifold's
            boundary, where the metric hides the gradient, runs from further inside must also end no lower.
        callback: Called after each iteration with x, or if its parameter is named `intermediate_result` with
            a result that has x, fun, grad_norm, nit and nfev. It may raise StopIteration.
        options: Further arguments of `RiemannianLBFGS`, `RiemannianLineSearch` or `RiemannianTrustRegions`,
            and as in SciPy maxiter, maxfev and gtol, which replace the keywords.

    Returns:
        A `scipy.optimize.OptimizeResult` with x, of the kind of x0; fun; grad_norm; nit; nfev; nhev; success;
        message; and history, a `Progress` for the start and each iteration. Without success, x is the best point seen.

    Examples:
        Find the smallest eigenvalue of a matrix.

        >>> a = torch.tensor([3.0, 2.0, 1.0], dtype=torch.float64).diag()
        >>> result = rt.minimize(lambda x: x @ a @ x, rt.Sphere().random(3, dtype=a.dtype), rt.Sphere())
        >>> result.success, round(result.fun, 6)
        (True, 1.0)
    """
    from scipy.optimize import OptimizeResult  # it is slow to import

    method, options = _SCIPY_METHODS.get(method, method), dict(options or {})
    maxiter, maxfev, tol = (
        options.pop("maxiter", maxiter),
        options.pop("maxfev", maxfev),
        options.pop("gtol", tol),
    )
    check_values(locals(), _CHECKS, "minimize")
    objective = FunctionObjective(fun, x0, manifold, args, jac, hessp, maxfev or math.inf)
    algorithm, settings = _configured(method, options, precondition)
    wants_result = callback is not None and "intermediate_result" in _parameters(callback)

    def summary(point: Iterate) -> Any:
        x, counts = (
            objective.for_user(point.x),
            {"nfev": objective.evaluations, "nhev": objective.hessian_products},
        )
        return OptimizeResult(x=x, fun=point.value, grad_norm=point.grad_norm, nit=len(history) - 1, **counts)

    device = objective.space.members[0].device
    with full_precision(device), objective.threads():
        point, message = objective.start(), f"the budget of {maxiter:,} iterations is spent"
        history = [Progress(point.value, point.grad_norm, objective.evaluations)]
        tolerance, rounded = default_tolerance(point) if tol is None else tol, False
        try:
            iterates = iterate_until_stalled(
                algorithm, objective, point, {**settings, "tolerance_grad": tolerance}
            )
            for _, point in zip(range(maxiter), iterates, strict=False):
                history.append(Progress(point.value, point.grad_norm, objective.evaluations))
                if callback is not None:
                    with torch.enable_grad():
                        callback(intermediate_result=summary(point)) if wants_result else callback(
                            summary(point).x
                        )
        except AtRoundingLevel as stop:
            rounded, message = True, f"converged: {stop}" if tol is None else f"{stop}, above tol"
        except SolverStop as stop:
            message = str(stop)
        except StopIteration:
            message = "the callback stopped it"
        within, best = has_converged(objective, point, tolerance), objective.best or point
        # Among values that rounding cannot tell apart, the last iterate has followed the gradient furthest.
        is_beaten = best.value < point.value - objective.noise(point)
        result = summary(best if is_beaten and not (within or rounded) else point)
    message = "the gradient's norm is within the tolerance" if within else message
    result.update(success=within or (rounded and tol is None), message=message, history=history)
    return result


def _configured(method: str, given: Mapping[str, Any], precondition: Any) -> tuple[Any, Mapping[str, Any]]:
    """Return the method and its checked options."""
    kind, usual = _METHODS[method]
    defaults = _defaults(kind)
    if "precondition" in given:
        raise ValueError("give precondition to minimize itself, not among the options")
    if unknown := sorted(given.keys() - (known := kind.method.checks.keys())):
        raise ValueError(
            f"{method} has no option {unknown[0]}; it has {', '.join(known)}, maxiter, maxfev and gtol"
        )
    options, functions = kind.method.prepare(defaults | usual | dict(given) | {"precondition": precondition})
    kind.method.check(options | functions, "minimize")
    return kind.method, options | functions


@functools.cache
def _defaults(optimizer: type) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in _parameters(optimizer).items()}


def _parameters(function: Callable[..., Any]) -> Mapping[str, Any]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # some built-in functions have none
        return {}
