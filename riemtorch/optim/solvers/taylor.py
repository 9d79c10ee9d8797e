"""Check derivatives by the rate at which a Taylor polynomial's error shrinks."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from riemtorch.optim.engine import Randomness
from riemtorch.optim.solvers.functions import FunctionObjective
from riemtorch.optim.solvers.objective import NOISE, Iterate

_WINDOW = 5  # the step lengths over which a slope is fitted, which span a decade
_DIRECTIONS = 3
# If the cost changes by less than this many times its noise, a derivative that is off by a tenth can pass.
_LEAST_SIGNAL = 1e6


class TaylorCheck(NamedTuple):
    """The result of `check_gradient` or `check_hessian`. As a bool it is `passed`."""

    passed: bool
    slope: float
    """The slope of log error against log step, at the shortest steps whose error exceeds rounding; inf if none does."""
    expected: int
    steps: np.ndarray
    errors: np.ndarray

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return (
            f"{'passed' if self.passed else 'FAILED'}: slope {self.slope:.2f}, and {self.expected} is right"
        )


def check_gradient(
    fun: Callable[..., Any], x: Any, manifold: Any = None, *, args: Any = (), jac: Any = None, seed: int = 0
) -> TaylorCheck:
    """Check a cost's gradient against its values.

    Along a random unit tangent u, f(retr(x, t·u)) - f(x) - t·<grad f, u> must shrink as t².

    Args:
        fun: The cost fun(x, *args), which returns one number.
        x: The point to check at, as a tensor or a NumPy array in double precision.
        manifold: By default that of x, or else flat space.
        args: Further arguments of the functions.
        jac: The Euclidean gradient jac(x, *args), or True if `fun` returns it too. Tensors default to autograd.
        seed: Chooses the random directions.

    Returns:
        A result that is true if the check passed, with the measured `slope`, the `expected` one, and the `steps`
            and `errors` for a plot.

    Examples:
        >>> x = rt.Sphere().random(3, dtype=torch.float64)
        >>> bool(rt.check_gradient(lambda x: (x**3).sum(), x, rt.Sphere(), jac=lambda x: 3 * x**2))
        True
        >>> bool(rt.check_gradient(lambda x: (x**3).sum(), x, rt.Sphere(), jac=lambda x: x**2))
        False
    """
    return _check(FunctionObjective(fun, x, manifold, args, jac), 1, seed)


def check_hessian(
    fun: Callable[..., Any],
    x: Any,
    manifold: Any = None,
    *,
    args: Any = (),
    jac: Any = None,
    hessp: Callable[..., Any] | None = None,
    seed: int = 0,
) -> TaylorCheck:
    """Check a cost's Hessian against its values.

    Along a random unit tangent u, f(retr(x, t·u)) - f(x) - t·<grad f, u> - t²/2·<u, Hess f·u> must shrink as t³,
    and the Hessian must be symmetric. The curve is corrected to second order, so x need not be a critical point,
    whatever the retraction.

    Args:
        fun: The cost fun(x, *args), which returns one number.
        x: The point to check at, as a tensor or a NumPy array in double precision.
        manifold: By default that of x, or else flat space.
        args: Further arguments of the functions.
        jac: The Euclidean gradient jac(x, *args), or True if `fun` returns it too. Tensors default to autograd.
        hessp: The Euclidean Hessian's product hessp(x, u, *args). It defaults to autograd, or with `jac` to
            differences of that.
        seed: Chooses the random directions.

    Returns:
        A result that is true if the check passed, with the measured `slope`, the `expected` one, and the `steps`
            and `errors` for a plot.

    Examples:
        >>> x = rt.Sphere().random(3, dtype=torch.float64)
        >>> bool(rt.check_hessian(lambda x: (x**3).sum(), x, rt.Sphere(), hessp=lambda x, u: 6 * x * u))
        True
    """
    return _check(FunctionObjective(fun, x, manifold, args, jac, hessp), 2, seed)


@torch.no_grad()
def _check(objective: FunctionObjective, order: int, seed: int) -> TaylorCheck:
    space, point = objective.space, objective.start()
    if not point.finite:
        raise ValueError("the cost or its gradient is NaN or infinite at x")
    if space.eps > 1e-10:
        raise ValueError(
            "single precision leaves too few digits to measure a slope: pass x in double precision"
        )
    # Higher terms can cancel along one direction. A wrong derivative shows along nearly all.
    for attempt in range(_DIRECTIONS):
        if result := _check_along(objective, point, order, Randomness(seed, attempt)):
            break
    return result


def _check_along(
    objective: FunctionObjective, point: Iterate, order: int, randomness: Randomness
) -> TaylorCheck:
    space = objective.space
    u, v = (_unit(point, noise) for noise in randomness.normal(point.gradient, (2, len(point.gradient))))
    first, second, symmetric = point.inner(point.gradient, u), 0.0, True
    if order == 2:
        hu, hv = map(objective.hessian(point), (u, v))
        second, size = point.inner(u, hu), math.sqrt(point.inner(hu, hu) + point.inner(hv, hv))
        symmetric = abs(point.inner(v, hu) - point.inner(u, hv)) <= 1e-5 * (size + point.grad_norm)

    steps, errors, noise, changes = _steps(point), [], [], [0.0]
    for t in steps.tolist():
        moved = objective.after(point, t * u)[0]
        changes += [abs(moved.value - point.value)] * moved.finite
        error = moved.value - point.value - t * first - t * t / 2 * second
        if order == 2:
            error -= _off_geodesic(point, moved, u, t)
        errors.append(abs(error))
        # Rounding the value, and rounding the point.
        noise.append(abs(point.value) + abs(moved.value) + sum(map(_absolute_dot, moved.egrad, moved.x)))
    found = np.array(errors)
    floor = np.fmax(
        NOISE * space.eps * np.array(noise), NOISE * _cost_noise(objective, point, 1e3 * steps[0] * u)
    )
    is_too_noisy = max(changes) < _LEAST_SIGNAL * floor[0]
    if order == 2 and objective.exact_hessian(point.x) is None:
        floor += 1e-6 * abs(second) * steps**2  # a difference of gradients has half the digits
    if np.count_nonzero(np.isfinite(found)) < 2 * _WINDOW:
        raise ValueError("the cost is NaN or infinite too near x")
    above_noise = np.flatnonzero(found > floor)[:_WINDOW]
    slope = (
        np.polyfit(np.log(steps[above_noise]), np.log(found[above_noise]), 1)[0]
        if len(above_noise) > 1
        else math.inf
    )
    passed = bool(symmetric and slope > order + 0.7)
    if passed and is_too_noisy:
        raise ValueError(
            "the cost changes too little beside its rounding error for a check: leave out its constant terms"
        )
    return TaylorCheck(passed, float(slope), order + 1, steps, found)


def _steps(point: Iterate) -> np.ndarray:
    """Return step lengths, four a decade from 1e-9 to 1. The range widens for flat coordinates that are far from 1."""
    flat = [x for x, member in zip(point.x, point.space.members, strict=True) if member.flat and x.numel()]
    decades = [round(math.log10(x.abs().max().item() or 1)) for x in flat]
    low, high = max(min([0, *decades]), -30) - 9, max([0, *decades]) if not point.space.has_normals else 0
    return np.logspace(low, high, 4 * (high - low) + 1)


def _cost_noise(objective: FunctionObjective, point: Iterate, step: Tensor) -> float:
    """Estimate the cost's noise from fourth differences along a line. Cancellation can make it far more than an ulp."""
    values = [objective.after(point, k * step)[0].value for k in range(16)]
    return float(np.median(abs(np.diff(values, 4)))) / 6 if math.isfinite(sum(values)) else 0.0


def _unit(point: Iterate, noise: Tensor) -> Tensor:
    tangent = point.space.project(point.x, noise)
    return tangent / (math.sqrt(point.inner(tangent, tangent)) or 1)


def _absolute_dot(a: Tensor, b: Tensor) -> float:
    return (a * b).abs().sum().item()


def _off_geodesic(point: Iterate, moved: Iterate, u: Tensor, t: float) -> float:
    """Return the cost's second-order change that is due to the retraction's departure from the geodesic."""
    space, gain = point.space, 0.0
    for member, x, y, g, tangent in zip(
        space.members, point.x, moved.x, point.egrad, space.tangents(point.x, u), strict=True
    ):
        geodesic = t * member.manifold._velocity(x, tangent) + t * t / 2 * member.manifold.acc(x, tangent)
        gain += (g * (y - x - geodesic)).sum().item()
    return gain
