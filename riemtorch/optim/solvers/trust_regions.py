"""Trust regions, with truncated conjugate gradients."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from riemtorch.optim.engine.options import (
    BOUND,
    NON_NEGATIVE,
    POSITIVE,
    given_options,
    number,
    one_of,
    whole_number,
)
from riemtorch.optim.engine.rule import Options
from riemtorch.optim.solvers import kronecker
from riemtorch.optim.solvers.method import Memory, Method
from riemtorch.optim.solvers.objective import NOISE, Iterate, Objective, SolverStop
from riemtorch.optim.solvers.solver import Solver

_MOST_REJECTIONS = 30
_MOST_PROBES = 128
_PRODUCTS_A_PROBE = 3  # refit once the Hessian products since the last fit are this many times a fit's own


class Proposal(NamedTuple):
    """A step that conjugate gradients found within the trust region."""

    step: Tensor
    decrease: float
    """The decrease of the quadratic model along the step."""
    length: float
    at_boundary: bool


class TrustRegions(Method):
    name = "TrustRegions"
    checks: ClassVar = {
        "radius": POSITIVE,
        "max_radius": BOUND,
        "rho_prime": number(lambda value: 0 <= value < 0.25, "a number in [0, 0.25)"),
        "kappa": number(lambda value: 0 < value < 1, "a number in (0, 1)"),
        "theta": NON_NEGATIVE,
        "max_inner": whole_number(1).or_none(),
        "preconditioner": one_of("kron").or_none(),
    }

    def advance(self, objective: Objective, point: Iterate, memory: Memory, options: Options) -> Iterate:
        radius: float
        radius, hessian = (
            min(memory.get("radius") or options["radius"], options["max_radius"]),
            objective.hessian(point),
        )
        precondition = objective.preconditioner(point, options["precondition"])
        learns = options["preconditioner"] and not precondition
        factors, products = memory.get("factors") if learns else None, memory.get("products", 0)
        probes = kronecker.probe_count(point.space, _MOST_PROBES) if learns else 0
        if 0 < _PRODUCTS_A_PROBE * probes <= products:
            factors, products = kronecker.fit(point, hessian, probes, memory["count"]), 0
        if factors:
            precondition = functools.partial(kronecker.apply, point, factors)
        noise, finite, spent = objective.noise(point), True, objective.hessian_products
        for _ in range(_MOST_REJECTIONS):
            step, decrease, length, at_boundary = _truncated_cg(point, hessian, precondition, radius, options)
            new = objective.after(point, step)[0]
            finite &= new.finite
            agreement = (point.value - new.value) / decrease if new.finite and decrease > 0 else -1.0
            if new.finite and max(decrease, abs(point.value - new.value)) <= noise:
                # The change in the cost is within rounding, so the gradient must show the progress.
                agreement = 1.0 if new.grad_norm < 0.9 * point.grad_norm else -1.0
            if agreement < 0.25:
                radius = length / 4
            elif agreement > 0.75 and at_boundary:
                radius = min(2 * radius, options["max_radius"])
            if agreement > options["rho_prime"]:
                products += objective.hessian_products - spent
                memory.update(
                    radius=radius, factors=factors, products=products, count=memory.get("count", 0) + 1
                )
                return new
            if decrease <= noise or not radius:
                break
            hessian = objective.hessian(point)
        raise SolverStop(
            "the trust region shrank to nothing: "
            + (
                "the derivatives are wrong, the cost is not smooth, or rounding allows no more progress"
                if finite
                else "the cost or its gradient turned NaN or infinite"
            )
        )


def _truncated_cg(
    point: Iterate,
    hessian: Callable[[Tensor], Tensor],
    precondition: Callable[[Tensor], Tensor] | None,
    radius: float,
    options: Options,
) -> Proposal:
    """Lower the model by Steihaug's method. The radius is in the manifold's metric, whatever the preconditioner.

    It solves for the step divided by the gradient's norm, since the cube of a cost's scale can leave float32's range.
    """
    inner, norm = point.inner, point.grad_norm
    share = max(min(options["kappa"], min(norm, 1) ** options["theta"]), NOISE * point.space.eps)
    enough = max(share, min(options["tolerance_grad"] / norm, 1) / 10) ** 2
    step, residual = torch.zeros_like(point.gradient), point.gradient / -norm
    if point.space.has_normals:
        # Rounding leaves a trace of the normal part, which no product can cancel and which may outweigh the rest.
        residual = point.space.project(point.x, residual)
    search = precondition(residual) if precondition else residual
    alignment, decrease, length, largest = inner(residual, search), 0.0, 0.0, torch.finfo(step.dtype).max
    for _ in range(options["max_inner"] or len(step) + 10):
        image = hessian(search)
        curvature = inner(search, image)
        if not (math.isfinite(curvature) and alignment > 0):
            if not length and not math.isfinite(curvature):
                raise SolverStop("the Hessian's product is NaN or infinite")
            break
        alpha = alignment / curvature if curvature > 0 else math.inf
        trial = step.add(search, alpha=alpha * norm) if alpha * norm < largest else None
        if trial is None or not (trial_length := point.norm(trial)) < radius:
            distance = _to_boundary(point, step, length, search, radius)
            decrease += distance * (norm * alignment - distance * curvature / 2)
            return Proposal(step.add(search, alpha=distance), decrease, radius, True)
        step, length = trial, trial_length
        decrease += alpha * norm * norm * alignment / 2
        residual = residual.add(image, alpha=-alpha)
        if (remainder := inner(residual, residual)) <= enough:
            break
        preconditioned = precondition(residual) if precondition else residual
        alignment, previous = inner(residual, preconditioned) if precondition else remainder, alignment
        search = preconditioned.add(search, alpha=alignment / previous)
    return Proposal(step, decrease, length, False)


def _to_boundary(point: Iterate, step: Tensor, length: float, search: Tensor, radius: float) -> float:
    """Return the t ≥ 0 at which step + t·search is as long as the radius."""
    reach = point.norm(search)
    overlap = point.inner(step, search / reach) if length else 0.0
    return (math.sqrt(overlap * overlap + (radius - length) * (radius + length)) - overlap) / reach


class RiemannianTrustRegions(Solver):
    """Trust regions (Absil, Baker and Gallivan 2007), which converge superlinearly to a nondegenerate minimum.

    With g the Riemannian gradient and H the Riemannian Hessian, conjugate gradients lower the model
    m(η) = <g, η> + <η, Hη>/2 until |η| = Δ, or the residual is at most |g|·min(kappa, |g|^theta). Then

        ρ = (f(x) - f(retr(x, η)))/-m(η),   x ← retr(x, η) if ρ > rho_prime
        Δ ← |η|/4 if ρ < 1/4,   Δ ← min(2Δ, max_radius) if ρ > 3/4 and |η| = Δ

    Products with H are exact if the closure only returns the loss. They are differences of gradients if it calls
    `backward`, or if double backward fails. See `Solver` for the closure.

    Args:
        params: Parameters, or dicts that define parameter groups, as in `torch.optim`. A solver moves them all
            together.
        max_iter: The most iterations in one `step`.
        tolerance_grad: A step ends once the Riemannian gradient's norm is at most this.
        radius: The first Δ.
        max_radius: The largest Δ.
        rho_prime: A step is accepted if ρ exceeds this, which must be below 1/4.
        kappa: The largest share of |g| that conjugate gradients may leave as their residual.
        theta: Near a minimum the order of convergence is 1 + theta, up to 2.
        max_inner: The most steps of conjugate gradients; by default about the dimension.
        preconditioner: With "kron", once conjugate gradients have taken many steps, a Kronecker product is fitted
            to the inverse of H, from at most 128 further products. None turns that off.
        precondition: A function of your own in its place. See `Solver`.

    Examples:
        Find the smallest eigenvalue of a matrix.

        >>> a = torch.tensor([3.0, 2.0, 1.0]).diag()
        >>> x = rt.ManifoldParameter(rt.Sphere().random(3))
        >>> solver = rt.optim.RiemannianTrustRegions([x], max_iter=10)
        >>> round(solver.step(lambda: x @ a @ x).item(), 3)
        1.0
    """

    method = TrustRegions()

    def __init__(
        self,
        params: ParamsT,
        *,
        max_iter: int = 1,
        tolerance_grad: float = 1e-7,
        radius: float = 1.0,
        max_radius: float = math.inf,
        rho_prime: float = 0.1,
        kappa: float = 0.1,
        theta: float = 1.0,
        max_inner: int | None = None,
        preconditioner: str | None = "kron",
        precondition: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(params, **given_options(locals()))
