"""The weighted gyromidpoint: the weighted sum on the sphere or hyperboloid, scaled back onto it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from riemtorch.linalg import dot, safe_sqrt
from riemtorch.manifolds.stereographic.curvature import Curvature


def reduced_axes(reducedim: int | Sequence[int] | None, dim: int, rank: int) -> list[int]:
    """Return the axes to average over, counted from the front."""
    if reducedim is None:
        return [axis for axis in range(rank) if axis != dim % rank]
    axes = [reducedim] if isinstance(reducedim, int) else list(reducedim)
    if any(not -rank <= axis < rank or axis % rank == dim % rank for axis in axes):
        raise ValueError(
            f"reducedim={reducedim} must name some of the {rank} axes, and not dim={dim}, which holds the coordinates"
        )
    return [axis % rank for axis in axes]


def midpoint(curvature: Curvature, xs: Tensor, weights: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """Return the midpoint over these axes, which are kept, and the sum of the weights. Coordinates come last."""

    def total(terms: Tensor) -> Tensor:
        return terms.sum(axes, keepdim=True) if axes else terms

    masses = weights / curvature.room(xs)
    weight, mass = total(weights.expand_as(masses)), total(masses)
    space, time = 2 * total(masses * xs), 2 * mass - weight

    def by_spread() -> Tensor:
        # Near the rim time² + k|space|² cancels. It is also a sum over pairs of points, and so a variance.
        sizes = masses.detach().abs()
        centre = total(sizes * xs.detach()) / total(sizes).clamp_min(torch.finfo(xs.dtype).tiny)
        offsets = xs - centre
        drift = total(masses * offsets)
        spread = mass * total(masses * dot(offsets, offsets)) - dot(drift, drift)
        return weight**2 - 4 * curvature.k * spread

    length = safe_sqrt(curvature.choose(lambda: time**2 + curvature.k * dot(space, space), by_spread))
    denominator = time + torch.where(time < 0, -length, length)
    # Weights that cancel leave no midpoint. In flat space they still leave a linear combination.
    cancelled = denominator == 0
    point = space / denominator.masked_fill(cancelled, 2)
    # On a sphere that is the candidate in the origin's hemisphere, and the sum may point at the other.
    opposed = ((time < 0) != (weight < 0)) & ~cancelled
    chosen = curvature.choose(lambda: torch.where(opposed, curvature.antipode(point), point), lambda: point)
    return chosen, weight.masked_fill(cancelled, 1)
