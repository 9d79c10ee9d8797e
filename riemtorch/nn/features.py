"""Plain features to points, and back."""

import math

import torch
from torch import Tensor

from riemtorch.linalg.matrices import working_dtype
from riemtorch.manifolds import Lorentz, Stereographic
from riemtorch.manifolds.stereographic.curvature import RIM_ROUNDING, boundary_margin
from riemtorch.nn.fused.points import fused_logarithm
from riemtorch.nn.layer import HyperbolicLayer, as_positive, curvature_of, result_dtype
from riemtorch.nn.squares import squared_norm

_DEFAULT_MAX_RADII = 4.0  # in radii. Each further one multiplies the rounding error of attention by e²
_LARGEST_ENTRY = 1e12  # a sum of its squares, times the curvature, fits float32
_SHORT_OF_THE_POLE = math.pi - 0.01


class ToManifold(HyperbolicLayer):
    """Turn plain features into points, by the exponential map at the origin.

    A vector u of d features becomes the point at distance |u| in its direction:

        On `Lorentz(k)`:       (√k cosh(|u|/√k), √k sinh(|u|/√k) u/|u|), with d + 1 coordinates
        On `PoincareBall(c)`:  tanh(√c |u|/2) u/(√c |u|), which is `expmap0(u / 2)`

    The same features give the same point in both models, as `to_poincare` relates them.

    Longer features stop at `max_distance`, which is the clipping of Guo et al., "Clipped Hyperbolic Classifiers Are
    Super-Hyperbolic Classifiers" (2022). In hyperbolic space the default is 4 times the radius, √k or 1/√c. Features
    of unit variance are √d long, and unclipped they would land where rounding ruins the later layers' gradients.

    With `math.inf`, or any other distance, they still stop at 13.2 radii in float32 and 33.3 in float64, where the ball
    ends. In float16 `Lorentz` ends at 9.7 radii and the ball at 6.9, and in bfloat16 the ball ends at 4.8. On a sphere
    features stop just short of the pole.

    Args:
        manifold: A `Lorentz`, `PoincareBall` or `Stereographic`.
        max_distance: The greatest distance of a result from the origin.
        dim: The axis of the features, which is 1 for images.

    Shape:
        Features (…, d) map to points (…, d), or on `Lorentz` to (…, d + 1).

    Examples:
        >>> lorentz = rt.Lorentz()
        >>> x = rt.nn.ToManifold(lorentz)(torch.tensor([1.2, 1.6]))
        >>> x.shape, round(lorentz.dist0(x).item(), 3)
        (torch.Size([3]), 2.0)
    """

    def __init__(
        self, manifold: Lorentz | Stereographic, max_distance: float | None = None, *, dim: int = -1
    ) -> None:
        super().__init__(manifold, dim)
        is_finite = max_distance is not None and max_distance != math.inf
        self.max_distance = as_positive("max_distance", max_distance) if is_finite else max_distance

    def forward(self, features: Tensor) -> Tensor:
        u, dtype = self._coordinates_last(features, "features"), result_dtype(features)
        u = u.to(working_dtype(dtype))
        u = u / (u.detach().abs().amax(-1, keepdim=True) / _LARGEST_ENTRY).clamp_min(1)
        square = squared_norm(u)
        if self.max_distance is None:
            ratio = exponential_ratio(self.manifold, square, dtype, _DEFAULT_MAX_RADII)
        else:
            excess = (square / self.max_distance**2).clamp_min(1)
            ratio = exponential_ratio(self.manifold, square / excess, dtype) * excess.rsqrt()
        points = ratio * u
        if isinstance(self.manifold, Lorentz):
            time = (self.manifold.number_for(u) + ratio * square * ratio).sqrt()
            points = torch.cat([time, points], -1)
        return self._to_output(points, dtype)

    def extra_repr(self) -> str:
        return f"max_distance={self.max_distance}, dim={self.dim}"


class FromManifold(HyperbolicLayer):
    """Turn points into plain features, by the logarithm at the origin. It is the inverse of `ToManifold`.

    The features point from the origin toward the point, and their length is its distance.

    Args:
        manifold: A `Lorentz`, `PoincareBall` or `Stereographic`.
        dim: The axis of the coordinates.

    Shape:
        Points (…, d), or on `Lorentz` (…, d + 1), map to features (…, d).

    Examples:
        >>> ball, u = rt.PoincareBall(), torch.tensor([1.2, 1.6])
        >>> rt.nn.FromManifold(ball)(rt.nn.ToManifold(ball)(u))
        tensor([1.2000, 1.6000])
    """

    def __init__(self, manifold: Lorentz | Stereographic, *, dim: int = -1) -> None:
        super().__init__(manifold, dim)

    def forward(self, x: Tensor) -> Tensor:
        features = fused_logarithm(_logarithm, self.manifold, self._upcast(x))
        return self._coordinates_back(features if features.dtype == x.dtype else features.to(result_dtype(x)))


def _logarithm(manifold: Lorentz | Stereographic, points: Tensor) -> Tensor:
    spatial = points[..., 1:] if isinstance(manifold, Lorentz) else points
    return logarithm_ratio(manifold, squared_norm(spatial)) * spatial


def exponential_ratio(
    manifold: Lorentz | Stereographic, square: Tensor, dtype: torch.dtype, reach: float = math.inf
) -> Tensor:
    """Return the factor that scales features of this squared length to their point's spatial coordinates.

    In hyperbolic space the point stops at `reach` radii, or sooner if `dtype` could not hold it.
    """
    # The last bound leaves room on Lorentz for the gradient, which is as large as the point.
    reach = min(reach, math.log(2 / boundary_margin(square.dtype)), math.log(torch.finfo(dtype).max / 4))
    curvature = curvature_of(manifold, square)
    if curvature.sign == -1:
        radii = _clamped_sqrt(square * -curvature.k)
        capped = radii.clamp_max(reach)
        return (capped.sinh() if isinstance(manifold, Lorentz) else (capped / 2).tanh()) / radii
    # `tan_ratio` wants half the distance, whence the 4.
    z = square * curvature.k
    excess = 4 * curvature.choose(lambda: z / _SHORT_OF_THE_POLE**2, lambda: z / -(reach**2)).clamp_min(1)
    return curvature.tan_ratio(square / excess) * excess.rsqrt()


def logarithm_ratio(manifold: Lorentz | Stereographic, square: Tensor) -> Tensor:
    """Return the factor that scales spatial coordinates of this squared length back to features."""
    curvature = curvature_of(manifold, square)
    if curvature.sign != -1:
        return 2 * curvature.arctan_ratio(square)
    length = _clamped_sqrt(square * -curvature.k)
    if isinstance(manifold, Lorentz):
        return length.asinh() / length
    inside = length.clamp_max(1 - boundary_margin(length.dtype))
    return inside.atanh() / length * torch.where(length < math.sqrt(1 + RIM_ROUNDING), 2.0, math.nan)


def _clamped_sqrt(square: Tensor) -> Tensor:
    """Return a square root that stays above 0, where its gradient is infinite. sinh(t)/t is constant that near 0."""
    return square.clamp_min(torch.finfo(square.dtype).eps).sqrt()
