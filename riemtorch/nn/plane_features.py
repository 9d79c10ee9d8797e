"""Distances to learned hyperplanes, as features."""

import torch
from torch import Tensor, nn

from riemtorch.manifolds import Stereographic
from riemtorch.manifolds.internals.arguments import Size, as_shape
from riemtorch.nn.layer import as_count
from riemtorch.tensors import ManifoldParameter
from riemtorch.utils import ismanifold


class Distance2StereographicHyperplanes(nn.Module):
    """A layer whose features are a point's distances to learned hyperplanes.

    It gives `ball.dist2plane(x, p, p)` for each row p of `points`, which is the distance to the hyperplane through p
    that faces the origin. `HyperbolicClassifier` learns the normals too.

    Args:
        plane_shape: The number of a point's coordinates.
        num_planes: The number of hyperplanes.
        signed: Whether distances are negative on the origin's side.
        squared: Whether they are squared, which keeps their sign.
        ball: Any `Stereographic` manifold, which may be `Scaled`.
        init_std: The `std` with which `ball.random_normal` draws the points.
        ndim: The number of axes in `rest`: 2 for images.

    Shape:
        Points (…, plane_shape, *rest) map to distances (…, num_planes, *rest).

    Examples:
        >>> ball = rt.PoincareBall()
        >>> layer = rt.layers.stereographic.Distance2StereographicHyperplanes(2, 5, ball=ball)
        >>> layer(ball.random(8, 2)).shape
        torch.Size([8, 5])
    """

    def __init__(
        self,
        plane_shape: Size,
        num_planes: int,
        signed: bool = True,
        squared: bool = False,
        *,
        ball: Stereographic,
        init_std: float = 1.0,
        ndim: int = 0,
    ) -> None:
        super().__init__()
        if not ismanifold(ball, Stereographic):
            raise TypeError(f"ball must be a Stereographic manifold, such as PoincareBall(); got {ball!r}")
        self.plane_shape, self.num_planes = (
            tuple(as_shape((plane_shape,))),
            as_count("num_planes", num_planes),
        )
        if len(self.plane_shape) != 1 or ndim < 0:
            raise ValueError(
                f"plane_shape must be one size, and ndim 0 or more; got {plane_shape} and {ndim}"
            )
        self.signed, self.squared, self.init_std, self.ndim, self.ball = signed, squared, init_std, ndim, ball
        self.points = ManifoldParameter(torch.empty(num_planes, *self.plane_shape), ball)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw the hyperplanes' points again."""
        points = self.points
        points.copy_(
            self.ball.random_normal(points.shape, std=self.init_std, dtype=points.dtype, device=points.device)
        )

    def forward(self, input_p: Tensor) -> Tensor:
        axis = -1 - self.ndim
        if input_p.ndim <= self.ndim or input_p.shape[axis] != self.plane_shape[0]:
            raise ValueError(
                f"axis {axis} must hold a point's {self.plane_shape[0]} coordinates; got shape {tuple(input_p.shape)}"
            )
        x = input_p.movedim(axis, -1).unsqueeze(-2)
        distances = self.ball.dist2plane(x, self.points, self.points, signed=self.signed).movedim(-1, axis)
        return distances * distances.abs() if self.squared else distances

    def extra_repr(self) -> str:
        return f"plane_shape={self.plane_shape}, num_planes={self.num_planes}, ndim={self.ndim}"
