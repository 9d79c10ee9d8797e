"""The Fréchet mean."""

import warnings

import torch
from torch import Tensor

from riemtorch.linalg.implicit import Operator, Shift, conjugate_gradients
from riemtorch.linalg.matrices import at_least_float32
from riemtorch.linalg.precision import in_full_precision
from riemtorch.manifolds.base import Manifold
from riemtorch.manifolds.checks import ROUNDING
from riemtorch.manifolds.formulas.charts import AffineInvariantChart, chart_type
from riemtorch.manifolds.formulas.charts.base import starting_point
from riemtorch.manifolds.formulas.spd_mean import newton_mean
from riemtorch.manifolds.internals.arguments import is_whole_number
from riemtorch.manifolds.internals.tunable import refuse_batch
from riemtorch.tensors.protocol import require_manifold

_SHORTEST_STEP = 2**-10


@in_full_precision
def frechet_mean(
    manifold: Manifold,
    points: Tensor,
    weights: Tensor | None = None,
    *,
    dim: int = 0,
    keepdim: bool = False,
    max_iter: int = 200,
    steps: int | None = None,
) -> Tensor:
    """Return the Fréchet mean: the point that minimises Σ weights·dist², to rounding error.

    Under positive curvature the minimum found may be a local one. Gradients are those of the exact minimum, by the
    implicit function theorem; there are no second derivatives.

    Args:
        manifold: A manifold that has `expmap` and `logmap`.
        points: The points. Any that are off the manifold by more than rounding raise a `ValueError`.
        weights: Non-negative weights, with the shape of the batch axes or the length of the axis `dim`. None means
            equal weights.
        dim: The batch axis to average over.
        keepdim: Whether the result keeps that axis, with size 1.
        max_iter: The most iterations. It warns if they do not reach the minimum.
        steps: If given, take exactly this many steps and test no value, so that it compiles and never waits for the
            device. Gradients are then those of the steps, points are projected, and a negative weight gives NaN.

    Examples:
        >>> rt.frechet_mean(rt.Sphere(), torch.eye(2), weights=torch.tensor([2.0, 1.0]))  # cos 30°, sin 30°
        tensor([0.8660, 0.5000])
    """
    require_manifold(manifold)
    refuse_batch(manifold, "frechet_mean")
    manifold.assert_check_point(points)
    if steps is not None and (not is_whole_number(steps) or steps < 0):
        raise ValueError(f"steps must be a whole number from 0 up, or None; got {steps!r}")
    wide = _checked_points(manifold, points) if steps is None else manifold.refit(at_least_float32(points))
    batch_axes = points.ndim - manifold.ndim
    if not -points.ndim <= dim < points.ndim or dim % points.ndim >= batch_axes or not points.shape[dim]:
        raise ValueError(
            f"dim must be a batch axis with at least one point; got {dim} for {tuple(points.shape)}"
        )
    dim %= points.ndim
    shares, wide = _shares(weights, wide, batch_axes, dim, check=steps is None), wide.movedim(dim, 0)
    if steps is None:
        mean = _converged_mean(manifold, wide, shares, max_iter)
    else:
        mean = chart_type(manifold).at_mean(manifold, wide, shares, steps).centre()
    if mean.dtype != points.dtype:
        mean = manifold.cast(mean, points.dtype)
    return mean.unsqueeze(dim) if keepdim else mean


def _converged_mean(manifold: Manifold, points: Tensor, shares: Tensor, max_iter: int) -> Tensor:
    is_spd = chart_type(manifold) is AffineInvariantChart and points.numel()
    if is_spd and (mean := newton_mean(manifold, points, shares, max_iter)) is not None:
        return mean
    problem = _MeanProblem(manifold, points, shares)
    with torch.no_grad():
        mean = problem.descend(max_iter)
    if torch.is_grad_enabled() and (pull := problem.pull(mean)[0]).requires_grad:
        shift = Shift.apply(_in_frame(manifold, mean, pull), problem.solver(mean))
        mean = mean + manifold._velocity(mean, manifold.from_frame(mean, shift))
    return mean


def _checked_points(manifold: Manifold, points: Tensor) -> Tensor:
    """Return the points in float32 at least. Raise unless they are on the manifold but for rounding."""
    wide = at_least_float32(points)
    if wide is not points and wide.isfinite().all():
        # Half precision may have rounded them out of an open set, for which the check has no tolerance.
        refitted = manifold.refit(wide)
        if ((refitted - wide).abs() <= ROUNDING * manifold._largest_entry(wide)).all():
            return refitted
    try:
        manifold.assert_check_point_on_manifold(wide.detach(), atol=ROUNDING, rtol=ROUNDING)
    except ValueError as error:
        remedy = "Project them first with manifold.projx" if wide.isfinite().all() else "Leave those out"
        raise ValueError(f"frechet_mean needs points of the manifold, but {error}. {remedy}") from None
    return wide


def _shares(weights: Tensor | None, points: Tensor, batch_axes: int, dim: int, check: bool) -> Tensor:
    """Return weights that sum to 1 along the first axis, shaped to broadcast against the points."""
    batch = points.shape[:batch_axes]
    kept = [1] * (points.ndim - batch_axes)
    if weights is None:
        return points.real.new_full((*batch, *kept), 1 / batch[dim]).movedim(dim, 0)
    weights = torch.as_tensor(weights, device=points.device)
    if weights.shape == (batch[dim],):
        weights = weights.view(-1, *[1] * (batch_axes - dim - 1)).expand(batch)
    if weights.shape != batch:
        raise ValueError(
            f"weights must have shape {tuple(batch)} or {(batch[dim],)}; got {tuple(weights.shape)}"
        )
    weights = weights.to(points.real).movedim(dim, 0)
    if not check:
        weights = weights.masked_fill(weights < 0, torch.nan)
    elif not ((weights >= 0).all() and weights.isfinite().all() and (weights.sum(0) > 0).all()):
        raise ValueError("weights must be finite and not negative, and each mean needs one above 0")
    return (weights / weights.sum(0)).reshape(*weights.shape, *kept)


def _in_frame(manifold: Manifold, x: Tensor, u: Tensor) -> Tensor:
    """Apply the adjoint of `from_frame` to u. In these coordinates the Hessian is symmetric."""
    if manifold._has_frame:
        return manifold.to_frame(x, manifold.proju(x, u))
    zero = torch.zeros_like(manifold.to_frame(x, u))
    return torch.func.grad(lambda z: manifold.inner(x, manifold.from_frame(x, z), u).sum())(zero)


class _MeanProblem:
    """The cost Σ shares·dist² to points that lie along the first axis."""

    def __init__(self, manifold: Manifold, points: Tensor, shares: Tensor) -> None:
        self.manifold, self.points, self.shares = manifold, points, shares

    def pull(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean logarithm, which is minus half the cost's gradient, and the cost."""
        logs = self.manifold.logmap(x, self.points)
        return (self.shares * logs).sum(0), (self.shares * self._square(x, logs)).sum(0)

    def descend(self, max_iter: int) -> Tensor:
        """Run gradient descent, with each step's length from the curvature that the last one met."""
        manifold, eps = self.manifold, torch.finfo(self.points.dtype).eps
        x = starting_point(manifold, self.points, self.shares)
        u, cost = self.pull(x)
        if not cost.isfinite().all():
            raise ValueError(
                f"frechet_mean found no finite distance between some points of {manifold!r}. If they are "
                "square matrices of opposite determinants, which no path joins, negate a column of those "
                "of one sign. If they are too far apart for their dtype, convert them with .double()"
            )
        step = torch.ones_like(cost)
        for _ in range(max_iter):
            square = self._square(x, u)
            active = (square > eps**2 * cost) & (step > _SHORTEST_STEP)
            if not active.any():
                break
            y, carried = manifold.expmap_transp(x, step * u, u)
            v, new_cost = self.pull(y)
            # Near the minimum the cost's change is lost in its rounding, and the gradient's is not.
            level = new_cost <= cost * (1 + eps**0.5)
            better = active & ((new_cost < cost * (1 - eps**0.5)) | (level & (self._square(y, v) < square)))
            curvature = manifold.inner(y, carried - v, carried, keepdim=True) / (step * square)
            secant = curvature.nan_to_num(1).clamp(0.25, 0.25 / _SHORTEST_STEP).reciprocal()
            x, u, cost = (
                torch.where(better, y, x),
                torch.where(better, v, u),
                torch.where(better, new_cost, cost),
            )
            # A step that fails when the gradient is a few roundings long would fail at any length.
            step = torch.where(better, secant, step / 4 * (square > (8 * eps) ** 2 * cost))
        else:
            warnings.warn(f"frechet_mean has not converged in {max_iter} steps: raise max_iter", stacklevel=5)
        return x

    def solver(self, mean: Tensor) -> Operator:
        """Return a function that multiplies frames by the inverse of half the cost's Hessian."""
        manifold, fixed = (
            self.manifold,
            _MeanProblem(self.manifold, self.points.detach(), self.shares.detach()),
        )
        batch = self.shares.shape[1 : self.points.ndim - manifold.ndim]

        def dots(a: Tensor, b: Tensor) -> Tensor:
            return (
                (a.conj() * b).real.reshape(*batch, -1).sum(-1).view((*batch, *[1] * (a.ndim - len(batch))))
            )

        def solve(target: Tensor) -> Tensor:
            with torch.enable_grad():
                z = torch.zeros_like(target, requires_grad=True)
                moved = manifold.retr(mean, manifold.from_frame(mean, z))
                slope = -_in_frame(manifold, mean, fixed.pull(moved)[0])
            return conjugate_gradients(
                lambda search: torch.autograd.grad(slope, z, search, retain_graph=True)[0],
                manifold._project_frame(mean, target),
                dots,
                16 * torch.finfo(target.dtype).eps,
            )

        return solve

    def _square(self, x: Tensor, u: Tensor) -> Tensor:
        return self.manifold.inner(x, u, u, keepdim=True)
