"""The chart of any manifold with `expmap` and `logmap`."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from riemtorch.manifolds.base import Manifold


class Normalised(NamedTuple):
    """A batch after normalisation, and its statistics from before."""

    points: Tensor
    variance: Tensor
    blend: Callable[[Tensor, Tensor | float], Tensor]
    """Moves a point some share of the way to the batch's mean."""


class Chart:
    """Maps points to tangents at a centre, and back. Points lie along the first axis, ahead of the centre's axes.

    A subclass may write tangents in coordinates of its own. Nothing here branches on a value.
    """

    default_steps = 3
    """How many steps `at_mean` takes for a layer that names no number."""

    def __init__(self, manifold: Any, centre: Tensor) -> None:
        self.manifold, self._centre = manifold, centre

    @classmethod
    def at_mean(cls, manifold: Manifold, points: Tensor, shares: Tensor, steps: int) -> Self:
        """Return the chart at the Fréchet mean, as far as this many steps find it. The shares sum to 1."""
        chart = cls(manifold, starting_point(manifold, points, shares))
        for _ in range(steps):
            logs = chart.log(points)
            pull = (shares * logs).sum(0)
            if not (manifold.compact or manifold._is_flat):
                pull = pull / chart._stiffness(points, shares, logs, pull)
            chart = cls(manifold, chart.exp(pull))
        return chart

    @classmethod
    def normalise(
        cls, manifold: Manifold, points: Tensor, steps: int, target: Tensor, scale: Callable[[Tensor], Tensor]
    ) -> Normalised:
        """Project the points, move their mean to the target, and stretch them about it by `scale(variance)`."""
        points, batch = manifold.refit(points), points.shape[: points.ndim - manifold.ndim]
        shares = points.real.new_full((*batch, *[1] * manifold.ndim), 1 / len(points))
        here = cls.at_mean(manifold, points, shares, steps)
        logs = here.log(points)
        there, u = here.carry(logs, target)
        u = u - u.mean(0)
        variance = there.square(u).mean(0)
        return Normalised(
            there.exp(scale(variance) * u),
            variance,
            lambda point, share: here.blend(point, share, logs.mean(0)),
        )

    def centre(self) -> Tensor:
        return self._centre

    def log(self, points: Tensor) -> Tensor:
        return self.manifold.logmap(self._centre, points)

    def exp(self, u: Tensor) -> Tensor:
        return self.manifold.expmap(self._centre, u)

    def square(self, u: Tensor) -> Tensor:
        """Return the squared length, with the point's axes kept."""
        return self.manifold.inner(self._centre, u, u, keepdim=True)

    def carry(self, u: Tensor, target: Tensor) -> tuple[Self, Tensor]:
        """Return a chart at the target, for `exp` and `square`, and the tangents there after parallel transport."""
        manifold, there = self.manifold, type(self)(self.manifold, target)
        if _has_own_transport(manifold):
            return there, manifold.transp(self._centre, target, u)
        # A projection would flatten the cloud. The pole ladder reflects it through the midpoint instead,
        # which on a symmetric space is parallel transport.
        middle = type(self)(manifold, self.exp(self.log(target) / 2))
        return there, -there.log(middle.exp(-middle.log(self.exp(u))))

    def blend(self, point: Tensor, share: Tensor | float, u: Tensor) -> Tensor:
        """Move a point this share of the way to `exp(u)`, for a short u."""
        start = type(self)(self.manifold, self.manifold.refit(point))
        return start.exp(share * start.log(self.exp(u)))

    def _stiffness(self, points: Tensor, shares: Tensor, logs: Tensor, pull: Tensor) -> Tensor:
        """Return half the cost's second derivative along `pull`, the mean logarithm. It is 1 in flat space.

        It is read from a probe of half the cloud's radius, since a short step's effect is lost in rounding.
        """
        tiny, manifold = torch.finfo(logs.dtype).eps ** 2, self.manifold
        # Near the mean the pull is rounding error, which is not tangent, and the probe would magnify that.
        pull = manifold.from_frame(self._centre, manifold.to_frame(self._centre, pull))
        cost, square = (shares * self.square(logs)).sum(0), self.square(pull)
        stretch = (square / (cost + tiny) + tiny).rsqrt() / 2
        probed = (shares * manifold.dist2(self.exp(stretch * pull), points, keepdim=True)).sum(0)
        return ((probed - cost + 2 * stretch * square) / ((cost + tiny) / 4)).clamp_min(1)


def starting_point(manifold: Manifold, points: Tensor, shares: Tensor) -> Tensor:
    """Return the heaviest point, or the projected ambient mean if that costs less."""
    heaviest = points.take_along_dim(shares.argmax(0, keepdim=True), 0)[0]
    ambient = manifold.projx((shares * points).sum(0))
    both = torch.stack([ambient, heaviest]).detach()
    costs = (shares * manifold.dist2(both[:, None], points.detach(), keepdim=True)).sum(1)
    return torch.where(costs[0] < costs[1], ambient, heaviest)


def _has_own_transport(manifold: Manifold) -> bool:
    """Whether it, and each manifold that it is made of, replaces the default `transp`, which only projects."""
    return all(part._defines("transp") for part in manifold.modules() if isinstance(part, Manifold))
