"""Fused CPU kernels for manifolds whose points are rows.

This module only describes them. Their code, and numba, are imported when one first runs.
"""

import functools
from typing import TYPE_CHECKING, NamedTuple

import torch

from riemtorch.manifolds import Lorentz, Manifold, PoincareBall, Sphere
from riemtorch.manifolds.poincare import boundary_margin
from riemtorch.manifolds.views import Reshaped

if TYPE_CHECKING:
    from riemtorch.optim.kernels.launch import Launch


class RowRule(NamedTuple):
    """An update of this form, with g the Riemannian gradient of one point:

        m ← keep·m + intake·g
        v ← square_keep·v + square_intake·|g|²
        d = (from_momentum·m + from_gradient·g) / (scale·√v + floor)

    `slots` names the state for m, v and the running maximum of v, as far as they are used.
    Without v nothing is divided.
    """

    slots: tuple[str, ...] = ()
    keep: float = 0.0
    intake: float = 0.0
    from_momentum: float = 0.0
    from_gradient: float = 0.0
    square_keep: float = 0.0
    square_intake: float = 0.0
    scale: float = 0.0
    floor: float = 0.0


class RowSpace(NamedTuple):
    """A manifold in the kernels' terms."""

    piece: str
    """The module of this package that holds its geometry, or "flat"."""
    width: int
    """The entries of a point; 0 on flat space, where any number will do."""
    double: bool
    curvature: float = 0.0
    radius: float = 0.0
    """The largest norm that a point may have, where there is one."""


def row_space(manifold: Manifold, shape: torch.Size, dtype: torch.dtype) -> RowSpace | None:
    """None if there is no kernel. Types match exactly, since a subclass may change the geometry."""
    double = dtype == torch.float64
    if manifold.flat:
        return RowSpace("flat", 0, double)
    width = shape[len(shape) - manifold.ndim :].numel()
    if type(manifold) is Reshaped:
        manifold = manifold.base
    if type(manifold) is Sphere and manifold.retraction == "normalize" and manifold.projector is None:
        return RowSpace("sphere", width, double)
    if type(manifold) is PoincareBall and manifold.retraction == "add":
        return RowSpace("ball", width, double, manifold.c, (1 - boundary_margin(dtype)) / manifold.c**0.5)
    if type(manifold) is Lorentz:
        return RowSpace("lorentz", width, double, float(manifold.k))
    return None


@functools.cache
def launch_type() -> type["Launch"]:
    from riemtorch.optim.kernels.launch import Launch

    return Launch
