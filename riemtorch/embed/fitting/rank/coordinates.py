"""What the optimizer moves in each space, and the points that it stands for.

In hyperbolic space it moves the point halfway from the origin. What matters about a node at radius r
is its cap of angle exp(-r/2). A unit step at r turns it by only exp(-r), and one at r/2 by just that cap.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

import riemtorch as rt

# The loss rewards spreading out for ever. A halfway point whose cosh(radius) is past this is turned
# back, which keeps the embedding within radius 30, where the ball's coordinates still hold in float64.
FARTHEST = 1e6


class Coordinates(ABC):
    manifold: rt.Manifold
    step_scale = 1.0
    """How long its steps should be, beside those in hyperbolic space."""

    @abstractmethod
    def start(self, tangents: Tensor) -> Tensor:
        """Parameters for the vectors of `starting_tangents`."""

    def points(self, parameters: Tensor) -> Tensor:
        return parameters

    def separation(self, a: Tensor, b: Tensor) -> Tensor:
        """The square of the distance between their points, of the chord, or of 2·sinh(distance/2)."""
        return (a - b).square().sum(-1)

    def height(self, parameters: Tensor) -> Tensor:
        """What `FARTHEST` bounds."""
        return parameters.new_ones(parameters.shape[:-1])


class Hyperboloid(Coordinates):
    manifold = rt.Lorentz()

    def start(self, tangents: Tensor) -> Tensor:
        radii = tangents.norm(dim=-1, keepdim=True) / 2
        return torch.cat([radii.cosh(), tangents * (radii.sinh() / (2 * radii).clamp_min(1e-300))], -1)

    def points(self, parameters: Tensor) -> Tensor:
        points = 2 * parameters[:, :1] * parameters
        points[:, 0] = (1 + points[:, 1:].square().sum(-1)).sqrt()
        return points

    def separation(self, a: Tensor, b: Tensor) -> Tensor:
        return 4 * (a[..., 1:] * b[..., :1] - b[..., 1:] * a[..., :1]).square().sum(-1)

    def height(self, parameters: Tensor) -> Tensor:
        return parameters[..., 0]


class Ball(Coordinates):
    manifold = rt.PoincareBallExact()

    def start(self, tangents: Tensor) -> Tensor:
        return self.manifold.expmap(torch.zeros_like(tangents), tangents / 4)

    def points(self, parameters: Tensor) -> Tensor:
        return self.manifold.projx(self._doubled(parameters))

    def separation(self, a: Tensor, b: Tensor) -> Tensor:
        scale = 2 * self.height(a) * self.height(b)
        return (self._doubled(a) - self._doubled(b)).square().sum(-1) * scale.square()

    def height(self, parameters: Tensor) -> Tensor:
        return 2 / (1 - parameters.square().sum(-1)) - 1

    def _doubled(self, parameters: Tensor) -> Tensor:
        return 2 * parameters / (1 + parameters.square().sum(-1, keepdim=True))


class Flat(Coordinates):
    manifold = rt.Euclidean(1)
    step_scale = 2.0

    def start(self, tangents: Tensor) -> Tensor:
        return tangents


class Round(Coordinates):
    manifold = rt.Sphere()
    step_scale = 0.15

    def start(self, tangents: Tensor) -> Tensor:
        longest = tangents.norm(dim=-1).max()
        return self.manifold.projx(torch.cat([longest.expand(len(tangents), 1), tangents], -1))


COORDINATES = {"lorentz": Hyperboloid(), "poincare": Ball(), "euclidean": Flat(), "sphere": Round()}
