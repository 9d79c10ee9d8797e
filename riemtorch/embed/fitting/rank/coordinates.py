"""The parameters that the optimizer moves in each space, and how they map to the embedding's points.

In hyperbolic space a parameter is the point halfway from the origin. What matters about a node at radius r is its
cap (see `start.py`) of angle exp(-r/2). A unit step at r turns it by only exp(-r), and one at r/2 by just that angle.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

import riemtorch as rt
from riemtorch.embed.spaces import HYPERBOLIC, SpaceFactor

# The loss rewards spreading out for ever. A halfway point whose cosh(radius) is past this is turned
# back, which keeps the embedding within radius 30, where the ball's coordinates still hold in float64.
MAX_HALFWAY_COSH = 1e6


class Coordinates(ABC):
    """The parametrisation of one space."""

    manifold: rt.Manifold
    step_scale = 1.0
    """The factor on the learning rate, relative to hyperbolic space."""
    log_scales: Tensor | None = None
    """The logarithms of a product's learned scales."""

    @abstractmethod
    def start(self, tangents: Tensor) -> Tensor:
        """Return the parameters for the vectors of `starting_tangents`."""

    def points(self, parameters: Tensor) -> Tensor:
        return parameters

    def parameters(self, points: Tensor) -> Tensor:
        """Return the parameters for these points, which undoes `points`."""
        return points

    def separation(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the square of the distance between their points, of the chord, or of 2·sinh(distance/2)."""
        return (a - b).square().sum(-1)

    def cosh_radius(self, parameters: Tensor) -> Tensor:
        """Return cosh of each parameter's distance from the origin, or 1 if the space is not hyperbolic."""
        return parameters.new_ones(parameters.shape[:-1])


class LorentzCoordinates(Coordinates):
    manifold = rt.Lorentz()

    def start(self, tangents: Tensor) -> Tensor:
        radii = tangents.norm(dim=-1, keepdim=True) / 2
        return torch.cat([radii.cosh(), tangents * (radii.sinh() / (2 * radii).clamp_min(1e-300))], -1)

    def points(self, parameters: Tensor) -> Tensor:
        points = 2 * parameters[:, :1] * parameters
        points[:, 0] = (1 + points[:, 1:].square().sum(-1)).sqrt()
        return points

    def parameters(self, points: Tensor) -> Tensor:
        time = ((1 + points[:, :1]) / 2).sqrt()
        return torch.cat([time, points[:, 1:] / (2 * time)], 1)

    def separation(self, a: Tensor, b: Tensor) -> Tensor:
        return 4 * (a[..., 1:] * b[..., :1] - b[..., 1:] * a[..., :1]).square().sum(-1)

    def cosh_radius(self, parameters: Tensor) -> Tensor:
        return parameters[..., 0]


class BallCoordinates(Coordinates):
    manifold = rt.PoincareBallExact()

    def start(self, tangents: Tensor) -> Tensor:
        return self.manifold.expmap(torch.zeros_like(tangents), tangents / 4)

    def points(self, parameters: Tensor) -> Tensor:
        return self.manifold.projx(self._doubled(parameters))

    def parameters(self, points: Tensor) -> Tensor:
        return points / (1 + (1 - points.square().sum(-1, keepdim=True)).sqrt())

    def separation(self, a: Tensor, b: Tensor) -> Tensor:
        scale = 2 * self.cosh_radius(a) * self.cosh_radius(b)
        return (self._doubled(a) - self._doubled(b)).square().sum(-1) * scale.square()

    def cosh_radius(self, parameters: Tensor) -> Tensor:
        return 2 / (1 - parameters.square().sum(-1)) - 1

    def _doubled(self, parameters: Tensor) -> Tensor:
        return 2 * parameters / (1 + parameters.square().sum(-1, keepdim=True))


class EuclideanCoordinates(Coordinates):
    manifold = rt.Euclidean(1)
    step_scale = 2.0

    def start(self, tangents: Tensor) -> Tensor:
        return tangents


class SphereCoordinates(Coordinates):
    manifold = rt.Sphere()
    step_scale = 0.15

    def start(self, tangents: Tensor) -> Tensor:
        longest = tangents.norm(dim=-1).max()
        return self.manifold.projx(torch.cat([longest.expand(len(tangents), 1), tangents], -1))


COORDINATES = {
    "lorentz": LorentzCoordinates(),
    "poincare": BallCoordinates(),
    "euclidean": EuclideanCoordinates(),
    "sphere": SphereCoordinates(),
}


class ProductCoordinates(Coordinates):
    """A product, whose separation is that of hyperbolic space for the product's distance.

    Only the ratios of the scales are learned. Their root mean square stays 1, or it would grow for ever.
    """

    def __init__(
        self, factors: Sequence[SpaceFactor], scales: np.ndarray | None, device: torch.device
    ) -> None:
        self._factors, self._parts = factors, [COORDINATES[factor.kind] for factor in factors]
        self._widths = [factor.width for factor in factors]
        self.manifold = rt.ProductManifold(*((COORDINATES[f.kind].manifold, f.width) for f in factors))
        # A step on the unit sphere must be short, so the sphere counts for as much more.
        self._units = torch.tensor([1 / min(part.step_scale, 1) for part in self._parts], dtype=torch.float64)
        self._units, self.step_scale = (
            self._units.to(device),
            min(part.step_scale for part in self._parts) ** 0.5,
        )
        given = self._units if scales is None else torch.as_tensor(scales, device=device)
        self.log_scales: Tensor = (given / self._units).log().requires_grad_()

    def scales(self) -> Tensor:
        return self._units * (len(self._parts) * (2 * self.log_scales).softmax(0)).sqrt()

    def start(self, tangents: Tensor) -> Tensor:
        parts = tangents.split([factor.dim for factor in self._factors], 1)
        return torch.cat([part.start(some) for part, some in zip(self._parts, parts, strict=True)], 1)

    def points(self, parameters: Tensor) -> Tensor:
        return torch.cat([part.points(some) for part, some in self._each(parameters)], 1)

    def parameters(self, points: Tensor) -> Tensor:
        return torch.cat([part.parameters(some) for part, some in self._each(points)], 1)

    def separation(self, a: Tensor, b: Tensor) -> Tensor:
        squares = []
        for factor, (part, x), y in zip(self._factors, self._each(a), b.split(self._widths, -1), strict=True):
            half = (part.separation(x, y) + 1e-24).sqrt() / 2
            if factor.kind != "euclidean":
                half = half.asinh() if factor.kind in HYPERBOLIC else half.clamp_max(1 - 1e-12).asin()
            squares.append(half.square())
        return 4 * (torch.stack(squares, -1) @ self.scales().square()).sqrt().clamp_max(300).sinh().square()

    def cosh_radius(self, parameters: Tensor) -> Tensor:
        return torch.stack([part.cosh_radius(some) for part, some in self._each(parameters)]).amax(0)

    def _each(self, points: Tensor) -> list[tuple[Coordinates, Tensor]]:
        return list(zip(self._parts, points.split(self._widths, -1), strict=True))
