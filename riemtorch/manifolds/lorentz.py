"""The hyperboloid model of hyperbolic space."""

import math

import torch
from torch import Tensor

from riemtorch.linalg import dot, safe_sqrt, series
from riemtorch.manifolds.arguments import Size, as_curvature
from riemtorch.manifolds.base import Device, Manifold, keep_or_drop
from riemtorch.tensors import ManifoldTensor


class Lorentz(Manifold):
    """The vectors (x₀, x) with x₀ = √(k + |x|²): hyperbolic space of curvature -1/k.

    The metric is the Minkowski product u·v - u₀v₀. The retraction is the exponential map, and
    `transp` is parallel transport. A frame has one coordinate fewer than a point.

    The Minkowski product cancels badly away from the origin, so everything is computed from the
    spatial coordinates, and the time coordinates of points and tangents follow from them. So
    `inner` is for tangents only: of other vectors it is not the Minkowski product.
    """

    ndim = 1
    settings = ("k",)

    def __init__(self, k: float | Tensor = 1.0, learnable: bool = False) -> None:
        super().__init__()
        self.k = as_curvature("k", k, learnable)

    def shape_problem(self, shape: torch.Size) -> str | None:
        if len(shape) and shape[-1] < 2:
            return "the last axis holds a time coordinate and d spatial ones, so give it size d + 1"
        return super().shape_problem(shape)

    def projx(self, x: Tensor) -> Tensor:
        return self._point(x[..., 1:])

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        xs, us = x[..., 1:], u[..., 1:]
        defect, magnitude = self.tangent_defect(x, u)
        # The projection multiplies the defect by x₀², which must not happen to mere rounding error.
        rounding = defect.abs() <= 4 * torch.finfo(u.dtype).eps * magnitude
        defect = defect - defect.detach() * rounding
        return self._tangent(xs, us - defect * self._time(xs) / self.k * xs)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        xs = x[..., 1:]
        spatial = self._spatial_gradient(xs, u)
        return self._tangent(xs, spatial + dot(xs, spatial) / self.k * xs)

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        us = u[..., 1:]
        return keep_or_drop(self._inner(x[..., 1:], us, us if v is None or v is u else v[..., 1:]), keepdim)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.expmap(x, u)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        xs, us = x[..., 1:], u[..., 1:]
        square = self._inner(xs, us, us) / self.k
        return self._point(series.cosh(square) * xs + series.sinh_ratio(square) * us)

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self.overrides(Lorentz, "retr", "expmap", "transp"):
            return super().retr_transp(x, u, v)
        xs, us, vs = x[..., 1:], u[..., 1:], v[..., 1:]
        square = self._inner(xs, us, us) / self.k
        sinh_ratio = series.sinh_ratio(square)
        ys = series.cosh(square) * xs + sinh_ratio * us
        bend = sinh_ratio * xs + series.sinh_ratio(square / 4) ** 2 / 2 * us
        return self._point(ys), self._tangent(ys, vs + self._inner(xs, us, vs) / self.k * bend)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        gap = self._gap(x[..., 1:], y[..., 1:])
        return keep_or_drop(2 * math.sqrt(self.k) * torch.asinh(safe_sqrt(gap / 2)), keepdim)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        xs, ys = x[..., 1:], y[..., 1:]
        gap = self._gap(xs, ys)
        return self._tangent(xs, series.asinh_ratio(gap / 2) / (1 + gap / 2).sqrt() * (ys - xs - gap * xs))

    def acc(self, x: Tensor, u: Tensor) -> Tensor:
        return self.inner(x, u, keepdim=True) / self.k * x

    def toward_origin(self, x: Tensor) -> Tensor:
        xs = x[..., 1:]
        square = dot(xs, xs) / self.k
        return self._tangent(xs, -series.asinh_ratio(square) * (1 + square).sqrt() * xs)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        xs, ys, vs = x[..., 1:], y[..., 1:], v[..., 1:]
        gap = self._gap(xs, ys)
        # <e - g·x, v>, with the second term in closed form: adding g·x first would swamp e.
        along = self._inner(xs, ys - xs, vs) - gap * self.k * dot(xs, vs) / (self.k + dot(xs, xs))
        return self._tangent(ys, vs + along / (self.k * (2 + gap)) * (xs + ys))

    def to_frame(self, x: Tensor, u: Tensor) -> Tensor:
        xs, us = x[..., 1:], u[..., 1:]
        time = self._time(xs)
        return us - dot(xs, us) / (time * (math.sqrt(self.k) + time)) * xs

    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        xs = x[..., 1:]
        return self._tangent(xs, self._boost(xs, z))

    def egrad2frame(self, x: Tensor, u: Tensor) -> Tensor:
        xs = x[..., 1:]
        return self._boost(xs, self._spatial_gradient(xs, u))

    def project_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return z

    def random(
        self,
        *size: Size,
        mean: float | Tensor = 0.0,
        std: float | Tensor = 1.0,
        dtype: torch.dtype | None = None,
        device: Device = None,
        generator: torch.Generator | None = None,
    ) -> ManifoldTensor:
        """The exponential at the origin of `mean` plus Gaussian noise of expected length `std`."""
        origin = self.origin(*size, dtype=dtype, device=device)
        noise = torch.empty_like(origin).normal_(generator=generator)
        return ManifoldTensor(self.expmap(origin, mean + noise * std / math.sqrt(origin.shape[-1] - 1)), self)

    def tangent_defect(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        xs, us = x[..., 1:], u[..., 1:]
        time = self._time(xs)
        return u[..., :1] - dot(xs, us) / time, dot(xs.abs(), us.abs()) / time

    def _time(self, xs: Tensor) -> Tensor:
        return (self.k + dot(xs, xs)).sqrt()

    def _point(self, xs: Tensor) -> Tensor:
        return torch.cat([self._time(xs), xs], -1)

    def _tangent(self, xs: Tensor, us: Tensor) -> Tensor:
        return torch.cat([dot(xs, us) / self._time(xs), us], -1)

    def _spatial_gradient(self, xs: Tensor, egrad: Tensor) -> Tensor:
        """The chain rule through x₀ = √(k + |x|²)."""
        return egrad[..., 1:] + egrad[..., :1] / self._time(xs) * xs

    def _boost(self, xs: Tensor, z: Tensor) -> Tensor:
        """The spatial part of parallel transport from the origin: a symmetric map."""
        return z + dot(xs, z) / (self.k + math.sqrt(self.k) * self._time(xs)) * xs

    def _inner(self, xs: Tensor, us: Tensor, vs: Tensor) -> Tensor:
        """(k u·v + (x∧u)·(x∧v))/x₀²."""
        xx = dot(xs, xs)
        time_square = self.k + xx
        # A wedge with x ignores any multiple of x. Removing most of it prevents cancellation.
        u_across = us - dot(xs, us) / time_square * xs
        v_across = u_across if vs is us else vs - dot(xs, vs) / time_square * xs
        wedge = xx * dot(u_across, v_across) - dot(xs, u_across) * dot(xs, v_across)
        return (self.k * dot(us, vs) + wedge) / time_square

    def _gap(self, xs: Tensor, ys: Tensor) -> Tensor:
        """cosh(d/√k) - 1."""
        xx, yy, xy, e = dot(xs, xs), dot(ys, ys), dot(xs, ys), ys - xs
        times = (self.k + xx).sqrt() * (self.k + yy).sqrt() + self.k
        # x∧e = y∧e, and the point nearer the origin gives it with the smaller error.
        x_is_nearer = xx <= yy
        wedged = self._inner(torch.where(x_is_nearer, xs, ys), e, e) * (
            self.k + torch.where(x_is_nearer, xx, yy)
        )
        same_side = xy >= 0
        acute = wedged / (times + xy.masked_fill(~same_side, 0))
        obtuse = (self.k * (xx + yy) + xx * yy) / times - xy
        return torch.where(same_side, acute, obtuse) / self.k

    def _fill_origin(self, zeros: Tensor, seed: int | None) -> None:
        zeros[..., 0] = math.sqrt(self.k)
