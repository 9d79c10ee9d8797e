"""Entailment cones: a partial order on hyperbolic space."""

import torch
from torch import Tensor, nn

from riemtorch.linalg import dot, safe_sqrt
from riemtorch.linalg.masks import nan_where
from riemtorch.linalg.matrices import working_dtype
from riemtorch.linalg.modes import expands_to
from riemtorch.linalg.precision import autocasts
from riemtorch.manifolds import Lorentz, PoincareBall
from riemtorch.manifolds.stereographic.curvature import off_the_rim
from riemtorch.nn.layer import as_positive, require_floats, require_kind


class EntailmentCones(nn.Module):
    """The loss that keeps y inside the cone of x, which has its apex at x and opens away from the origin.

    From Ganea, Bécigneul and Hofmann, "Hyperbolic Entailment Cones for Learning Hierarchical Embeddings"
    (2018), and on `Lorentz` Desai et al., "Hyperbolic Image-Text Representations" (2023). At curvature -c

        ψ(x) = asin(2K / sinh(√c d(0, x)))  is the cone's half aperture,
        Ξ(x, y) = π - ∠(0, x, y)  is the angle at x from the cone's axis to y,
        E(x, y) = max(0, Ξ(x, y) - ψ(x))  is the energy, which is 0 where x entails y.

    The loss of a pair is E, and that of a negative pair is max(0, margin - E). Points fill the last axis,
    and the other axes broadcast.

    Args:
        manifold: A `PoincareBall` or `Lorentz`. It is a submodule, and its curvature may be learned.
        min_radius: K. Within asinh(2K)/√c of the origin, or about K in the unit ball's coordinates, ψ is π/2.
        margin: The energy, in radians, that a negative pair should reach.
        reduction: "mean", "sum" or "none".

    Shape:
        x and y are (…, size), and `entails` is (…). The loss is a scalar, or (…) with `reduction="none"`.

    Examples:
        >>> cones = rt.nn.EntailmentCones(rt.PoincareBall())
        >>> animal, dog = torch.tensor([0.3, 0.0]), torch.tensor([0.6, 0.05])
        >>> bool(cones(animal, dog) == 0), bool(cones(dog, animal) > 0)
        (True, True)
    """

    def __init__(
        self,
        manifold: PoincareBall | Lorentz,
        min_radius: float = 0.1,
        *,
        margin: float = 0.01,
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        require_kind(self, manifold, (PoincareBall, Lorentz))
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none'; got {reduction!r}")
        self.manifold, self.reduction = manifold, reduction
        self.min_radius, self.margin = as_positive("min_radius", min_radius), as_positive("margin", margin)

    def forward(self, x: Tensor, y: Tensor, entails: Tensor | None = None) -> Tensor:
        """Return the loss.

        Args:
            x: The general points, such as parents.
            y: The specific points, such as children.
            entails: A boolean tensor that is False for the negative pairs. By default all pairs are positive.
        """
        if entails is not None and getattr(entails, "dtype", None) != torch.bool:
            found = getattr(entails, "dtype", type(entails).__name__)
            raise TypeError(f"entails must be a tensor of dtype bool; got {found}")
        (x, y), dtype = self._upcast(x, y)
        losses = self._energy(x, y)
        if entails is not None:
            # A column against a row of pairs would count each pair under every label.
            if not expands_to(entails.shape, losses.shape):
                raise ValueError(
                    f"entails must broadcast to the pairs' shape {tuple(losses.shape)}; got {tuple(entails.shape)}"
                )
            losses = torch.where(entails, losses, (self.margin - losses).relu())
        if self.reduction != "none":
            losses = losses.mean() if self.reduction == "mean" else losses.sum()
        return losses.to(dtype)

    def half_aperture(self, x: Tensor) -> Tensor:
        """Return ψ(x), from 0 to π/2."""
        (x,), dtype = self._upcast(x)
        return self._half_aperture(x).to(dtype)

    def exterior_angle(self, x: Tensor, y: Tensor) -> Tensor:
        """Return Ξ(x, y), from 0 to π.

        It is 0 if x is y or the origin, so a point entails itself, and the origin entails every point.
        """
        (x, y), dtype = self._upcast(x, y)
        return self._exterior_angle(x, y).to(dtype)

    def energy(self, x: Tensor, y: Tensor) -> Tensor:
        """Return E(x, y): the angle by which y lies outside the cone of x."""
        (x, y), dtype = self._upcast(x, y)
        return self._energy(x, y).to(dtype)

    def extra_repr(self) -> str:
        return f"min_radius={self.min_radius}, margin={self.margin}, reduction={self.reduction!r}"

    def _energy(self, x: Tensor, y: Tensor) -> Tensor:
        return (self._exterior_angle(x, y) - self._half_aperture(x)).relu()

    def _half_aperture(self, x: Tensor) -> Tensor:
        number, square = self.manifold.number_for(x), dot(x, x)
        if isinstance(self.manifold, Lorentz):
            sinh_squared = square / number
        else:
            sinh_squared = 4 * number * square / off_the_rim(1 - number * square) ** 2
        adjacent = safe_sqrt(sinh_squared - 4 * self.min_radius**2)
        return torch.atan2(torch.full_like(adjacent, 2 * self.min_radius), adjacent).squeeze(-1)

    def _exterior_angle(self, x: Tensor, y: Tensor) -> Tensor:
        """Compute Ξ from the geodesic's direction at x, split into its parts along the cone's axis and across it."""
        info, square = torch.finfo(x.dtype), dot(x, x)
        least = info.tiny / info.eps  # the gradient of a smaller square overflows
        at_origin = square < least
        radius = square.masked_fill(at_origin, 1).sqrt()
        # The difference keeps the digits of nearby points.
        axis, step = x / radius, y - x
        along = dot(step, axis)
        sideways = torch.addcmul(step, along, axis, value=-1)
        across_squared, number = dot(sideways, sideways), self.manifold.number_for(x)
        if isinstance(self.manifold, Lorentz):
            outward = _outward_on_lorentz(number, radius, along, across_squared)
        else:
            room = off_the_rim(1 - number * square)
            outward = along - number * radius / room * (along**2 + across_squared)
            outward = nan_where(off_the_rim(1 - number * dot(y, y).detach()).isnan(), outward)
        undefined = (at_origin | (outward**2 + across_squared < least)) & ~outward.isnan()
        across = safe_sqrt(across_squared.masked_fill(undefined, 0))
        return torch.atan2(across, outward.masked_fill(undefined, 1)).squeeze(-1)

    def _upcast(self, *points: Tensor) -> tuple[list[Tensor], torch.dtype]:
        """Return the points' spatial coordinates in float32 at least, and the result's dtype."""
        for point in points:
            require_floats(self, "points", point)
            if problem := self.manifold._shape_problem(point.shape):
                raise ValueError(f"shape {tuple(point.shape)} does not suit {self.manifold!r}: {problem}")
        x, y = points[0], points[-1]
        if x.shape[-1] != y.shape[-1]:
            raise ValueError(f"x and y must be points of one size; got {x.shape[-1]} and {y.shape[-1]}")
        dtype = torch.promote_types(x.dtype, y.dtype)
        wide = [p if p.dtype == working_dtype(p.dtype) else self.manifold._widen(p) for p in points]
        spatial = [p[..., 1:] for p in wide] if isinstance(self.manifold, Lorentz) else wide
        result = working_dtype(dtype) if autocasts(x.device.type) else dtype
        return [p.to(working_dtype(dtype)) for p in spatial], result


def _outward_on_lorentz(k: float | Tensor, radius: Tensor, along: Tensor, across_squared: Tensor) -> Tensor:
    """Return the coordinate of y on the axis, after the boost that takes x to the origin."""
    height = radius + along
    x_time, y_time = (k + radius**2).sqrt(), (k + height**2 + across_squared).sqrt()
    # The boost gives x₀·height - y₀·radius, which cancels unless the height is negative.
    total = x_time * torch.where(height > 0, height, -height) + y_time * radius
    ahead = k * along * ((height + radius) / total) - radius**2 / total * across_squared
    return torch.where(height > 0, ahead, -total) / k**0.5
