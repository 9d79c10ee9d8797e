"""Activation and dropout for points."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from riemtorch.linalg.precision import without_autocast
from riemtorch.manifolds import Lorentz, Stereographic
from riemtorch.nn.features import exponential_ratio, logarithm_ratio
from riemtorch.nn.layer import HyperbolicLayer, result_dtype
from riemtorch.nn.squares import squared_norm


class HyperbolicActivation(HyperbolicLayer):
    """Apply a function f of plain features to points.

        On `Lorentz(k)`:  (√(k + |f(s)|²), f(s)), where s holds the spatial coordinates
        On the ball:      exp₀(f(log₀ x)), with `expmap0` and `logmap0`

    The first is from Bdeir, Schwethelm and Landwehr, "Fully Hyperbolic Convolutional Neural Networks for Computer
    Vision" (2024), and the second, for any `Stereographic`, from Ganea et al., "Hyperbolic Neural Networks" (2018).
    They are different maps. On the ball, results of unit variance lie 2√d from the origin, so if f is a
    normalisation, scale its output down.

    Args:
        manifold: A `Lorentz`, `PoincareBall` or `Stereographic`.
        activation: f, a module or any other callable. It may be `nn.PReLU`, `nn.LayerNorm` or `nn.Dropout2d`, with a
            size that does not count the time coordinate.
        dim: The axis of the coordinates, where f finds its features too.

    Shape:
        The output has the input's shape, if f keeps shapes.

    Examples:
        >>> relu = rt.nn.HyperbolicActivation(rt.Lorentz())
        >>> relu(torch.tensor([3.0, 2.0, -2.0]))
        tensor([2.2361, 2.0000, 0.0000])
    """

    def __init__(
        self,
        manifold: Lorentz | Stereographic,
        activation: Callable[[Tensor], Tensor] = torch.relu,
        *,
        dim: int = -1,
    ) -> None:
        super().__init__(manifold, dim)
        if isinstance(activation, type) or not callable(activation):
            raise TypeError(
                f"activation must be a function or a module, such as nn.ReLU(); got {activation!r}"
            )
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        manifold, points, dtype = self.manifold, self._upcast(x), result_dtype(x)
        if isinstance(manifold, Lorentz):
            spatial = points[..., 1:]
            spatial = self._activate(
                spatial.clone() if getattr(self.activation, "inplace", False) else spatial
            )
            time = (manifold.number_for(spatial) + squared_norm(spatial)).sqrt()
            return self._to_output(torch.cat([time, spatial], -1), dtype)
        # A tangent at the origin is twice as long as its entries say.
        u = self._activate(logarithm_ratio(manifold, squared_norm(points)) / 2 * points)
        return self._to_output(2 * exponential_ratio(manifold, 4 * squared_norm(u), dtype) * u, dtype)

    def _activate(self, u: Tensor) -> Tensor:
        weight = next(self.activation.parameters(), u) if isinstance(self.activation, nn.Module) else u
        with without_autocast(u.device):
            result = self.activation(self._coordinates_back(u).to(weight.dtype))
        return self._coordinates_last(result, "the activation's result").to(u.dtype)


class HyperbolicDropout(HyperbolicActivation):
    """Dropout for points: `HyperbolicActivation` of `nn.Dropout(p)`. In evaluation it returns its input.

    Each spatial coordinate on `Lorentz`, or each entry of log₀ x on the ball, is zeroed with probability p, and the
    others are divided by 1 - p.

    Args:
        manifold: A `Lorentz`, `PoincareBall` or `Stereographic`.
        p: The probability that an entry is zeroed.
        dim: The axis of the coordinates.

    Shape:
        The output has the input's shape.

    Examples:
        >>> lorentz = rt.Lorentz()
        >>> dropout, x = rt.nn.HyperbolicDropout(lorentz, 0.5), lorentz.random(8, 5)
        >>> lorentz.check_point_on_manifold(dropout(x)), dropout.eval()(x) is x
        (True, True)
    """

    def __init__(self, manifold: Lorentz | Stereographic, p: float = 0.5, *, dim: int = -1) -> None:
        super().__init__(manifold, nn.Dropout(p), dim=dim)

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return super().forward(x)
        self._coordinates_last(x, "points")
        return x
