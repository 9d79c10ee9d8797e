"""Detect points that are stuck at a manifold's boundary, such as that of a ball, a simplex or a cone.

There the metric shrinks the Riemannian gradient toward 0, so that a point which is no minimum can look like one.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from riemtorch.optim.engine import Randomness
from riemtorch.optim.engine.params.member import Member
from riemtorch.optim.solvers.objective import Iterate, Objective
from riemtorch.optim.solvers.space import Points

_DISTORTION = (
    10  # the least factor by which the metric must shrink a gradient for its point to count as stuck
)
_PROBES = 2


def stuck_at_boundary(objective: Objective, point: Iterate, tolerance: float) -> list[Tensor] | None:
    """Return for each member a mask of the points whose gradient is small only in the metric.

    The result is None if there are no such points.

    Near a true critical point the gradient in stored coordinates may be large too, but a short move changes it by
    as much. That is compared entry by entry, so that a stiff direction does not hide a stuck one.
    """
    space = point.space
    if not space.may_have_boundary:
        return None
    limit = _DISTORTION * max(tolerance, point.grad_norm)
    slopes = _slopes(space.members, point.x, point.egrad)
    if not any((slope.abs() > limit).any() for slope in slopes):
        return None
    excess, reach = [slope.abs() for slope in slopes], space.eps**0.25 / 4
    for seed in range(_PROBES):
        step = space.project(point.x, reach * Randomness(seed).normal(point.gradient))
        near = objective.after(point, step)[0]
        if near.finite:
            moved = _slopes(space.members, near.x, near.egrad)
            excess = [left - (a - b).abs() for left, a, b in zip(excess, moved, slopes, strict=True)]
    masks = [_by_point(member, left > limit) for member, left in zip(space.members, excess, strict=True)]
    return masks if any(mask.any() for mask in masks) else None


def moved_inward(objective: Objective, point: Iterate, masks: list[Tensor], fraction: float) -> Iterate:
    """Return the iterate with the masked points moved toward the origin.

    They move along a straight line in the stored coordinates, since the geodesic from a boundary can be
    infinitely long.
    """
    x = [
        torch.where(mask, member.manifold.projx(part.lerp(_origin(member, part), fraction)), part)
        if mask.any()
        else part
        for member, part, mask in zip(point.space.members, point.x, masks, strict=True)
    ]
    return objective.at(x)


def _slopes(members: Sequence[Member], x: Points, egrad: Points) -> list[Tensor]:
    return list(map(_slope, members, x, egrad))


@torch.enable_grad()
def _slope(member: Member, x: Tensor, egrad: Tensor) -> Tensor:
    """Return the Euclidean gradient without the part that the constraints cancel, scaled by the point's size."""
    manifold, x, change = member.manifold, x.detach(), torch.zeros_like(x)
    if member.flat or manifold.compact:
        return change
    velocity = manifold._velocity(x, manifold.proju(x, change.requires_grad_()))
    axes = tuple(range(-manifold.ndim, 0))
    size = x.abs().amax(axes, keepdim=True) if axes else x.abs()
    return torch.autograd.grad(velocity, change, egrad)[0] * size.clamp_min(1)


def _by_point(member: Member, entries: Tensor) -> Tensor:
    axes = tuple(range(-member.manifold.ndim, 0))
    return entries.any(axes, keepdim=True) if axes else entries


def _origin(member: Member, x: Tensor) -> Tensor:
    shape = x.shape[x.ndim - max(member.manifold.ndim, len(member.batch_shape)) :]
    return member.manifold.origin(shape, dtype=x.dtype, device=x.device).detach().expand_as(x)
