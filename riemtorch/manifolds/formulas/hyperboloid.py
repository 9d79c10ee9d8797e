"""Formulas on the hyperboloid x₀² = k + |x|², from the spatial coordinates xs, us, … alone.

The Minkowski product cancels badly away from the origin, and these do not.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from riemtorch.linalg import dot, series
from riemtorch.linalg.vectors import add_quotient
from riemtorch.manifolds.internals.tunable import Number


def time(k: Number, xs: Tensor) -> Tensor:
    return (k + dot(xs, xs)).sqrt()


def point(k: Number, xs: Tensor) -> Tensor:
    return torch.cat([time(k, xs), xs], -1)


def tangent(k: Number, xs: Tensor, us: Tensor) -> Tensor:
    along = dot(xs / time(k, xs), us)
    return torch.cat([along, us.expand(*along.shape[:-1], -1)], -1)


def spatial_gradient(k: Number, xs: Tensor, egrad: Tensor) -> Tensor:
    """Return the gradient in xs alone, by the chain rule through x₀ = √(k + |x|²)."""
    return egrad[..., 1:] + egrad[..., :1] / time(k, xs) * xs


def boost(k: Number, xs: Tensor, z: Tensor) -> Tensor:
    """Transport z in parallel from the origin to x. The map is symmetric."""
    return z + dot(xs, z) / (k + k**0.5 * time(k, xs)) * xs


def unboost(k: Number, xs: Tensor, us: Tensor) -> Tensor:
    """Undo `boost`."""
    x0 = time(k, xs)
    return us - dot(xs, us) / (x0 * (k**0.5 + x0)) * xs


def riemannian_gradient(k: Number, xs: Tensor, egrad: Tensor) -> Tensor:
    x0 = time(k, xs)
    spatial = torch.addcmul(egrad[..., 1:], egrad[..., :1] / x0, xs)
    along = dot(xs, spatial) / k
    return torch.cat([along * x0, torch.addcmul(spatial, along, xs)], -1)


def inner(k: Number, xs: Tensor, us: Tensor, vs: Tensor) -> Tensor:
    """Return the metric, as (k u·v + (x∧u)·(x∧v))/x₀²."""
    metric = _Metric(k, xs)
    u = metric.split(us)
    return metric.inner(u, u if vs is us else metric.split(vs))


class _Metric:
    """`inner` at one point, in two stages that several products can share."""

    def __init__(self, k: Number, xs: Tensor) -> None:
        self.k, self.xs, self.xx = k, xs, dot(xs, xs)
        self.time_square = k + self.xx

    def split(self, us: Tensor) -> tuple[Tensor, ...]:
        """Return u, u less most of its part along x, and the product of that with x.

        A wedge with x ignores any multiple of x, and removing it prevents cancellation.
        """
        across = torch.addcmul(us, dot(self.xs, us) / self.time_square, self.xs, value=-1)
        return us, across, dot(self.xs, across)

    def inner(self, u: Sequence[Tensor], v: Sequence[Tensor]) -> Tensor:
        # Each term is divided before it is multiplied, or it would overflow at half the radius that x can have.
        wedge = torch.addcmul(
            self.xx / self.time_square * dot(u[1], v[1]), u[2] / self.time_square, v[2], value=-1
        )
        return add_quotient(wedge, self.k, dot(u[0], v[0]), self.time_square)

    def square_and_inner(self, us: Tensor, vs: Tensor) -> Sequence[Tensor]:
        """Return <u, u> and <u, v>, where possible by the operations of one of them."""
        if us.shape != vs.shape or us.ndim < self.xs.ndim:
            u = self.split(us)
            return self.inner(u, u), self.inner(u, self.split(vs))
        both = self.split(torch.stack([us, vs]))
        return self.inner([part[0] for part in both], both).unbind()


def gap(k: Number, xs: Tensor, ys: Tensor) -> Tensor:
    """Return cosh(d/√k) - 1."""
    xx, yy, xy, e = dot(xs, xs), dot(ys, ys), dot(xs, ys), ys - xs
    times = (k + xx).sqrt() * (k + yy).sqrt() + k
    # x∧e = y∧e, and the point nearer the origin gives it with the smaller error.
    x_is_nearer = xx <= yy
    length = inner(k, torch.where(x_is_nearer, xs, ys), e, e)
    same_side = xy >= 0
    acute = length * ((k + torch.where(x_is_nearer, xx, yy)) / (times + xy.masked_fill(~same_side, 0)))
    obtuse = k * ((xx + yy) / times) + xx * (yy / times) - xy
    return torch.where(same_side, acute, obtuse) / k


def geodesic_end(k: Number, xs: Tensor, us: Tensor) -> Tensor:
    square = inner(k, xs, us, us) / k
    return series.cosh(square) * xs + series.sinh_ratio(square) * us


def geodesic_transport(k: Number, xs: Tensor, us: Tensor, vs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the geodesic's end and v carried there, with time coordinates, from functions of half its length."""
    square, along = _Metric(k, xs).square_and_inner(us, vs)
    quarter = square / (4 * k)
    ratio, cosh = series.sinh_ratio_and_cosh(quarter)
    ys = torch.addcmul(xs, ratio, torch.addcmul(cosh * us, ratio * quarter, xs, value=2))
    middle = torch.addcmul(cosh * xs, ratio, us, value=0.5)
    carried, y0 = torch.addcmul(vs, along * ratio / k, middle), time(k, ys)
    return torch.cat([y0, ys], -1), torch.cat([dot(ys, carried) / y0, carried], -1)


def transport(k: Number, xs: Tensor, ys: Tensor, vs: Tensor) -> Tensor:
    g = gap(k, xs, ys)
    # <e - g·x, v>, with the second term in closed form: adding g·x first would swamp e.
    along = inner(k, xs, ys - xs, vs) - g * k * (dot(xs, vs) / (k + dot(xs, xs)))
    return vs + along / (k * (2 + g)) * (xs + ys)
