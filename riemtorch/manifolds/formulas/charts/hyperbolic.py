"""Charts of hyperbolic space, which work on the unit hyperboloid. Its products cancel, so they are taken in float64."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from riemtorch.linalg import dot, series
from riemtorch.linalg.precision import widest_float
from riemtorch.manifolds.formulas import hyperboloid
from riemtorch.manifolds.formulas.charts.base import Chart, Normalised

_LONGEST = 300  # a geodesic whose cosh² fits float64, and which ends beyond the reach of float32
_MOST_NOISE = 3e-4  # that at the rim of a float32 ball. A squared distance above it always counts


class _HyperboloidPoints:
    """Points (time, stretch·row) of the unit hyperboloid, which are never written out.

    The rows are (…, count, size), a number for each point is (…, 1, count), and a vector is (…, 1, 1 + size).
    """

    def __init__(self, time: Tensor, stretch: Any, rows: Tensor) -> None:
        self.time, self.stretch, self.rows = time, stretch, rows
        self.signs = torch.nn.functional.pad(rows.new_full(rows.shape[-1:], -1), (1, 0), value=1)

    def sum(self, weights: Tensor) -> Tensor:
        return torch.cat([dot(weights, self.time), (weights * self.stretch) @ self.rows], -1)

    def product(self, u: Tensor, v: Tensor) -> Tensor:
        """Return minus the Minkowski product, which for two points is the cosh of their distance."""
        return dot(u, v * self.signs)

    def products(self, vectors: Tensor) -> Tensor:
        """Return `product` of each vector with each point."""
        time, space = vectors.split([1, self.rows.shape[-1]], -1)
        return time * self.time - self.stretch * (space @ self.rows.mT)

    def centroid(self, weights: Tensor) -> Tensor:
        total = self.sum(weights)
        return total * self.product(total, total).maximum(weights.sum(-1, keepdim=True).square()).rsqrt()

    def mean(self, shares: Tensor, steps: int, dtype: torch.dtype) -> Tensor:
        """Return the Fréchet mean, by iterating centroids with the weights shares·d/sinh d (Lou et al. 2020).

        d is the distance from the last centroid. Each step lowers the cost, however wide the cloud.
        """
        least = 1 + 2 * torch.finfo(dtype).eps  # below this d/sinh d is 1 but for rounding
        mean = self.centroid(shares)
        for _ in range(steps):
            distances = self.products(mean).clamp_min(least).acosh()
            mean = self.centroid(shares * distances / distances.sinh())
        return mean


class HyperbolicChart(Chart, ABC):
    """The chart of any model of hyperbolic space. A subclass converts its points to and from the hyperboloid."""

    @classmethod
    def at_mean(cls, manifold: Any, points: Tensor, shares: Tensor, steps: int) -> Self:
        cloud = cls._on_hyperboloid(manifold, points)
        mean = cloud.mean(shares.to(cloud.rows.dtype).movedim(0, -1), steps, points.dtype)
        return cls(manifold, cls._from_vector(manifold, mean, points.dtype))

    @classmethod
    def normalise(
        cls, manifold: Any, points: Tensor, steps: int, target: Tensor, scale: Callable[[Tensor], Tensor]
    ) -> Normalised:
        """Write each result as a combination of its point and three shared vectors, with coefficients from products.

        That spares most passes over the points. It takes twice their digits, so float64 points go the general way.
        """
        dtype = points.dtype
        if dtype == widest_float(points.device):
            return super().normalise(manifold, points, steps, target, scale)
        cloud, bias = (
            cls._on_hyperboloid(manifold, cls._refit(manifold, points)),
            cls._to_vector(manifold, target),
        )
        mean = cloud.mean(torch.ones_like(cloud.time), steps, dtype)
        to_mean, to_bias = cloud.products(torch.cat([mean, bias], -2)).split(1, -2)
        between = 1 + cloud.product(mean, bias)

        # The logarithm of x is ratio·(x - to_mean·mean), and `rest` is the mean of those.
        sinh_square = to_mean.square() - 1
        ratio = series.asinh_ratio(sinh_square)
        shares = ratio / len(points)
        rest = cloud.sum(shares) - dot(shares, to_mean) * mean
        rest_square = -cloud.product(rest, rest)
        squares = ratio * (ratio * sinh_square + 2 * cloud.products(rest)) + rest_square
        # Equal points must go to the bias, although far out their products are not quite 1.
        noise = (16 * torch.finfo(mean.dtype).eps * mean.detach()[..., :1].square()).clamp_max(_MOST_NOISE)
        squares = squares.masked_fill(squares < noise, 0)
        variance = squares.mean(-1) * cls._radius_square(manifold, squares)

        # Parallel transport adds a multiple of mean + bias to each logarithm less the rest.
        turn = (ratio * (to_mean * (between - 1) - to_bias) + cloud.product(bias, rest)) / between
        factor = scale(variance).unsqueeze(-1)
        angle_square = (factor.square() * squares).clamp_max(_LONGEST**2)
        sinh_ratio = series.sinh_ratio(angle_square)
        cosh, along = (1 + sinh_ratio.square() * angle_square).sqrt(), factor * sinh_ratio
        own, turn = along * ratio, along * turn
        coefficients = torch.cat([turn - own * to_mean, turn + cosh, -along], -2)
        times, vectors = torch.cat([mean, bias, rest], -2).split([1, cloud.rows.shape[-1]], -1)
        shrink = cls._inverse_stretch(manifold, own * cloud.time + times.mT @ coefficients)
        rows = ((shrink * coefficients).mT @ vectors).addcmul((shrink * own * cloud.stretch).mT, cloud.rows)

        def blend(point: Tensor, share: Tensor | float) -> Tensor:
            tiny = torch.finfo(rest.dtype).eps
            length = rest_square.clamp_min(tiny).sqrt()
            start, end = cls._to_vector(manifold, point), length.cosh() * mean + length.sinh() / length * rest
            angle = cloud.product(start, end).clamp_min(1 + tiny).acosh()
            moved = ((1 - share) * angle).sinh() * start + (share * angle).sinh() * end
            return cls._from_vector(manifold, moved / angle.sinh(), dtype)

        results = cls._from_rows(manifold, rows.to(dtype).movedim(-2, 0))
        return Normalised(results, variance.to(dtype), blend)

    @classmethod
    def _to_vector(cls, manifold: Any, point: Tensor) -> Tensor:
        """Return a point of the manifold as a vector of the unit hyperboloid."""
        cloud = cls._on_hyperboloid(manifold, point[None])
        return torch.cat([cloud.time, cloud.stretch * cloud.rows], -1)

    @classmethod
    def _from_vector(cls, manifold: Any, vector: Tensor, dtype: torch.dtype) -> Tensor:
        """Undo `_to_vector`."""
        row = cls._inverse_stretch(manifold, vector[..., :1]) * vector[..., 1:]
        return cls._from_rows(manifold, row.squeeze(-2).to(dtype))

    @staticmethod
    @abstractmethod
    def _radius_square(manifold: Any, like: Tensor) -> Any: ...

    @staticmethod
    @abstractmethod
    def _refit(manifold: Any, points: Tensor) -> Tensor:
        """Put the points back on the manifold, as far as `_on_hyperboloid` needs it."""

    @staticmethod
    @abstractmethod
    def _on_hyperboloid(manifold: Any, points: Tensor) -> _HyperboloidPoints: ...

    @staticmethod
    @abstractmethod
    def _inverse_stretch(manifold: Any, time: Tensor) -> Any:
        """Return 1/stretch for points with these time coordinates."""

    @staticmethod
    @abstractmethod
    def _from_rows(manifold: Any, rows: Tensor) -> Tensor:
        """Return the manifold's points with these rows."""


class BallChart(HyperbolicChart):
    @staticmethod
    def _radius_square(manifold: Any, like: Tensor) -> Any:
        return 1 / manifold.number_for(like)

    @staticmethod
    def _refit(manifold: Any, points: Tensor) -> Tensor:
        return manifold.refit(points)

    @staticmethod
    def _on_hyperboloid(manifold: Any, points: Tensor) -> _HyperboloidPoints:
        rows = _wide_rows(points)
        c = manifold.number_for(rows)
        factor = 2 / (1 - c * dot(rows, rows).mT)
        return _HyperboloidPoints(factor - 1, c**0.5 * factor, rows)

    @staticmethod
    def _inverse_stretch(manifold: Any, time: Tensor) -> Any:
        return manifold.number_for(time) ** -0.5 / (1 + time)

    @staticmethod
    def _from_rows(manifold: Any, rows: Tensor) -> Tensor:
        return manifold._curvature(rows).confine(rows)


class LorentzChart(HyperbolicChart):
    @staticmethod
    def _radius_square(manifold: Any, like: Tensor) -> Any:
        return manifold.number_for(like)

    @staticmethod
    def _refit(manifold: Any, points: Tensor) -> Tensor:
        return points  # their time coordinates are not read

    @staticmethod
    def _on_hyperboloid(manifold: Any, points: Tensor) -> _HyperboloidPoints:
        rows = _wide_rows(points[..., 1:])
        k = manifold.number_for(rows)
        return _HyperboloidPoints((1 + dot(rows, rows).mT / k).sqrt(), k**-0.5, rows)

    @staticmethod
    def _inverse_stretch(manifold: Any, time: Tensor) -> Any:
        return manifold.number_for(time) ** 0.5

    @staticmethod
    def _from_rows(manifold: Any, rows: Tensor) -> Tensor:
        return hyperboloid.point(manifold.number_for(rows), rows)


def _wide_rows(x: Tensor) -> Tensor:
    return x.movedim(0, -2).to(widest_float(x.device), memory_format=torch.contiguous_format)
