"""Formulas on the hyperboloid x₀² = k + |x|², from the spatial coordinates xs, us, … alone.

The Minkowski product cancels badly away from the origin, and these do not.
"""

import torch
from torch import Tensor

from riemtorch.linalg import dot, series
from riemtorch.manifolds.tunable import Number


def time(k: Number, xs: Tensor) -> Tensor:
    return (k + dot(xs, xs)).sqrt()


def point(k: Number, xs: Tensor) -> Tensor:
    return torch.cat([time(k, xs), xs], -1)


def tangent(k: Number, xs: Tensor, us: Tensor) -> Tensor:
    along = dot(xs, us) / time(k, xs)
    return torch.cat([along, us.expand(*along.shape[:-1], -1)], -1)


def spatial_gradient(k: Number, xs: Tensor, egrad: Tensor) -> Tensor:
    """The chain rule through x₀ = √(k + |x|²)."""
    return egrad[..., 1:] + egrad[..., :1] / time(k, xs) * xs


def boost(k: Number, xs: Tensor, z: Tensor) -> Tensor:
    """Parallel transport from the origin: a symmetric map."""
    return z + dot(xs, z) / (k + k**0.5 * time(k, xs)) * xs


def unboost(k: Number, xs: Tensor, us: Tensor) -> Tensor:
    x0 = time(k, xs)
    return us - dot(xs, us) / (x0 * (k**0.5 + x0)) * xs


def inner(k: Number, xs: Tensor, us: Tensor, vs: Tensor) -> Tensor:
    """(k u·v + (x∧u)·(x∧v))/x₀²."""
    xx = dot(xs, xs)
    time_square = k + xx
    # A wedge with x ignores any multiple of x. Removing most of it prevents cancellation.
    u_across = us - dot(xs, us) / time_square * xs
    v_across = u_across if vs is us else vs - dot(xs, vs) / time_square * xs
    wedge = xx * dot(u_across, v_across) - dot(xs, u_across) * dot(xs, v_across)
    return (k * dot(us, vs) + wedge) / time_square


def gap(k: Number, xs: Tensor, ys: Tensor) -> Tensor:
    """cosh(d/√k) - 1."""
    xx, yy, xy, e = dot(xs, xs), dot(ys, ys), dot(xs, ys), ys - xs
    times = (k + xx).sqrt() * (k + yy).sqrt() + k
    # x∧e = y∧e, and the point nearer the origin gives it with the smaller error.
    x_is_nearer = xx <= yy
    wedged = inner(k, torch.where(x_is_nearer, xs, ys), e, e) * (k + torch.where(x_is_nearer, xx, yy))
    same_side = xy >= 0
    acute = wedged / (times + xy.masked_fill(~same_side, 0))
    obtuse = (k * (xx + yy) + xx * yy) / times - xy
    return torch.where(same_side, acute, obtuse) / k


def geodesic_end(k: Number, xs: Tensor, us: Tensor) -> Tensor:
    square = inner(k, xs, us, us) / k
    return series.cosh(square) * xs + series.sinh_ratio(square) * us


def geodesic_transport(k: Number, xs: Tensor, us: Tensor, vs: Tensor) -> tuple[Tensor, Tensor]:
    """The geodesic's end, and v carried there."""
    square = inner(k, xs, us, us) / k
    sinh_ratio = series.sinh_ratio(square)
    bend = sinh_ratio * xs + series.sinh_ratio(square / 4) ** 2 / 2 * us
    return series.cosh(square) * xs + sinh_ratio * us, vs + inner(k, xs, us, vs) / k * bend


def transport(k: Number, xs: Tensor, ys: Tensor, vs: Tensor) -> Tensor:
    g = gap(k, xs, ys)
    # <e - g·x, v>, with the second term in closed form: adding g·x first would swamp e.
    along = inner(k, xs, ys - xs, vs) - g * k * dot(xs, vs) / (k + dot(xs, xs))
    return vs + along / (k * (2 + g)) * (xs + ys)
