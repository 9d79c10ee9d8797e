"""The affine-invariant mean by Newton's method, whose Hessian follows from the points' eigenpairs."""

import functools

import torch
from torch import Tensor

from riemtorch.linalg import sym
from riemtorch.linalg.definite import congruence
from riemtorch.linalg.differences import LOG
from riemtorch.linalg.implicit import Shift, conjugate_gradients
from riemtorch.linalg.matrices import real_trace_product
from riemtorch.linalg.precision import widest_float
from riemtorch.manifolds.base import Manifold
from riemtorch.manifolds.formulas.charts import AffineInvariantChart

_MOST_STEPS, _SHORTEST_STEP = 30, 2**-5
# An eigendecomposition errs by eps times the largest value. Beyond this ratio to the least, that would show.
_WIDEST_SPECTRA = {torch.float32: 1e8, torch.float64: 1e6}


def newton_mean(manifold: Manifold, points: Tensor, shares: Tensor, max_iter: int) -> Tensor | None:
    """Return the mean along the first axis, found in float64, or None if only `logmap` has enough digits."""
    wide = points.to(widest_float(points.device))
    shares, eps = shares.to(wide.dtype), torch.finfo(points.dtype).eps
    if wide.dtype != torch.float64 or (found := _converged(manifold, wide, shares, max_iter, eps)) is None:
        return None
    chart, cost = found
    if not (cost.values[..., -1] < _WIDEST_SPECTRA[points.dtype] * cost.values[..., 0]).all():
        return None
    mean = chart.centre()
    if points.dtype == wide.dtype:  # no digits are to spare, so the last step reads the more accurate logmap
        with torch.no_grad():
            pull = congruence(chart.inverse, (shares * manifold.logmap(mean, points)).sum(0))
            mean = mean + congruence(chart.factor, cost.solve(pull, 1e-4))
    if torch.is_grad_enabled() and (points.requires_grad or shares.requires_grad):
        cost = _Quadratic(chart, wide, shares)
        shift = Shift.apply(cost.pull, functools.partial(cost.solve, tolerance=eps))
        mean = mean + congruence(chart.factor, shift)
    return manifold.cast(mean, points.dtype)


@torch.no_grad()
def _converged(
    manifold: Manifold, points: Tensor, shares: Tensor, max_iter: int, eps: float
) -> tuple[AffineInvariantChart, "_Quadratic"] | None:
    """Return the chart at the mean, and the cost one short step before it."""
    cost = _Quadratic(AffineInvariantChart.at_mean(manifold, points, shares, 0), points, shares)
    length = 1.0
    for _ in range(min(max_iter, _MOST_STEPS)):
        # A step squares the error, if it is solved for about as accurately.
        error = cost.error
        chart = cost.chart.moved(length * cost.solve(cost.pull, min(max(error / 16, eps**0.5 / 16), 0.01)))
        if error < eps**0.5 and length == 1:
            return chart, cost
        trial = _Quadratic(chart, points, shares)
        cost, length = (trial, 1.0) if trial.error < error else (cost, length / 2)
        if length < _SHORTEST_STEP:
            break
    return None


class _Quadratic:
    """The cost's quadratic model at a chart's centre: minus half its gradient (`pull`), and half its Hessian."""

    def __init__(self, chart: AffineInvariantChart, points: Tensor, shares: Tensor) -> None:
        at = chart.relative(points)
        self.chart, self.values, self.vectors = chart, at.values, at.vectors
        logs = at.values.log()
        self.pull = (shares * at.map(LOG, logs)).sum(0)
        # In a point's eigenbasis the Hessian multiplies each entry by δ·coth δ, for half the gap δ.
        gaps = (logs[..., :, None] - logs[..., None, :]).abs_().div_(2).clamp_min_(1e-10)
        self.stiffness = shares.detach() * gaps / gaps.tanh()

    @functools.cached_property
    def error(self) -> float:
        """A bound on the distance from any centre to its mean."""
        return torch.linalg.matrix_norm(self.pull).max().item()

    def solve(self, target: Tensor, tolerance: float) -> Tensor:
        """Multiply by the inverse Hessian."""
        vectors, stiffness = self.vectors.movedim(0, -3), self.stiffness.movedim(0, -3)
        turned = vectors.mT.contiguous()
        # All points' eigenvectors in one matrix, so that the first and last products are large.
        rows = turned.flatten(-3, -2)

        def multiply(u: Tensor) -> Tensor:
            images = (stiffness * ((rows @ u).view_as(turned) @ vectors)) @ turned
            return rows.mT @ images.flatten(-3, -2)

        return conjugate_gradients(multiply, sym(target), real_trace_product, tolerance)
