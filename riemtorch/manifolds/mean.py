"""The Fréchet mean."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg.matrices import at_least_float32
from riemtorch.linalg.precision import in_full_precision
from riemtorch.manifolds.base import Manifold
from riemtorch.manifolds.checks import ROUNDING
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
) -> Tensor:
    """The point that minimises Σ weights·dist² over the batch axis `dim`, to rounding error.

    The manifold needs `expmap` and `logmap`. `weights` has the batch axes' shape, or that axis's
    length. Under positive curvature the minimum found may be a local one. Gradients are those of the
    exact minimum, by the implicit function theorem; there are no second derivatives.
    Points that are off the manifold by more than rounding raise a ValueError.
    """
    require_manifold(manifold)
    manifold.assert_check_point(points)
    wide = _usable(manifold, points)
    if wide.dtype != points.dtype:  # sums overflow in half precision
        mean = frechet_mean(manifold, wide, weights, dim=dim, keepdim=keepdim, max_iter=max_iter)
        return manifold.cast(mean, points.dtype)
    batch_axes = points.ndim - manifold.ndim
    if not -points.ndim <= dim < points.ndim or dim % points.ndim >= batch_axes or not points.shape[dim]:
        raise ValueError(
            f"dim must be a batch axis with at least one point; got {dim} for {tuple(points.shape)}"
        )
    dim %= points.ndim
    cloud = _Cloud(manifold, points.movedim(dim, 0), _shares(weights, points, batch_axes, dim))
    with torch.no_grad():
        mean = cloud.descend(max_iter)
    if torch.is_grad_enabled() and (pull := cloud.pull(mean)[0]).requires_grad:
        frame = _in_frame(manifold, mean, pull)
        mean = mean + manifold.velocity(
            mean, manifold.from_frame(mean, _Shift.apply(frame, cloud.solver(mean)))
        )
    return mean.unsqueeze(dim) if keepdim else mean


def _usable(manifold: Manifold, points: Tensor) -> Tensor:
    """The points in float32 at least. Raises unless they are on the manifold but for rounding."""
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


def _shares(weights: Tensor | None, points: Tensor, batch_axes: int, dim: int) -> Tensor:
    """Weights that sum to 1 along the first axis, shaped to broadcast against the points."""
    batch = points.shape[:batch_axes]
    weights = torch.as_tensor([1.0] * batch[dim] if weights is None else weights, device=points.device)
    if weights.shape == (batch[dim],):
        weights = weights.view(-1, *[1] * (batch_axes - dim - 1)).expand(batch)
    if weights.shape != batch:
        raise ValueError(
            f"weights must have shape {tuple(batch)} or {(batch[dim],)}; got {tuple(weights.shape)}"
        )
    weights = weights.to(points.real).movedim(dim, 0)
    if not ((weights >= 0).all() and weights.isfinite().all() and (weights.sum(0) > 0).all()):
        raise ValueError("weights must be finite and not negative, and each mean needs one above 0")
    return (weights / weights.sum(0)).reshape(*weights.shape, *[1] * (points.ndim - batch_axes))


def _in_frame(manifold: Manifold, x: Tensor, u: Tensor) -> Tensor:
    """The adjoint of `from_frame`, which makes the Hessian symmetric."""
    if manifold.has_frame:
        return manifold.to_frame(x, manifold.proju(x, u))
    zero = torch.zeros_like(manifold.to_frame(x, u))
    return torch.func.grad(lambda z: manifold.inner(x, manifold.from_frame(x, z), u).sum())(zero)


class _Cloud:
    """Weighted points along the first axis."""

    def __init__(self, manifold: Manifold, points: Tensor, shares: Tensor) -> None:
        self.manifold, self.points, self.shares = manifold, points, shares

    def pull(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Minus half the cost's gradient, and the cost."""
        logs = self.manifold.logmap(x.expand_as(self.points), self.points)
        return (self.shares * logs).sum(0), (self.shares * self._square(x, logs)).sum(0)

    def descend(self, max_iter: int) -> Tensor:
        """Gradient descent, with each step's length from the curvature that the last one met."""
        manifold, eps = self.manifold, torch.finfo(self.points.dtype).eps
        x = self._start()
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
            step = torch.where(better, secant, step / 4)
        else:
            warnings.warn(f"frechet_mean has not converged in {max_iter} steps: raise max_iter", stacklevel=3)
        return x

    def solver(self, mean: Tensor) -> Callable[[Tensor], Tensor]:
        """Multiplies frame arrays by the inverse of half the cost's Hessian, by conjugate gradients."""
        manifold, fixed = self.manifold, _Cloud(self.manifold, self.points.detach(), self.shares.detach())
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
            residual = search = manifold.project_frame(mean, target)
            solution, square = torch.zeros_like(target), dots(residual, residual)
            noise = square * (16 * torch.finfo(target.dtype).eps) ** 2
            for _ in range(2 * target.numel() // batch.numel()):
                if not (active := square > noise).any():
                    break
                (image,) = torch.autograd.grad(slope, z, search, retain_graph=True)
                length = torch.where(active, square / dots(search, image), 0)
                solution, residual, previous = solution + length * search, residual - length * image, square
                square = dots(residual, residual)
                search = residual + torch.where(active, square / previous, 0) * search
            return solution

        return solve

    def _square(self, x: Tensor, u: Tensor) -> Tensor:
        return self.manifold.inner(x, u, u, keepdim=True)

    def _start(self) -> Tensor:
        """The heaviest point, or the projected ambient mean if that costs less."""
        heaviest = self.points.take_along_dim(self.shares.argmax(0, keepdim=True), 0)[0]
        ambient = self.manifold.projx((self.shares * self.points).sum(0))
        return torch.where(self.pull(ambient)[1] < self.pull(heaviest)[1], ambient, heaviest)


class _Shift(torch.autograd.Function):
    """How far the minimum moves when the pull at it changes. The pull is zero, so the value is too."""

    @staticmethod
    def forward(ctx: Any, pull: Tensor, solve: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.solve = solve
        return torch.zeros_like(pull)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.solve(gradient), None
