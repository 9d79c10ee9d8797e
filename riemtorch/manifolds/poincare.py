"""The Poincaré ball."""

import math

import torch
from torch import Tensor

from riemtorch.linalg import dot, safe_sqrt, series
from riemtorch.manifolds.arguments import Size, as_curvature, as_retraction
from riemtorch.manifolds.base import Device, Manifold, keep_or_drop
from riemtorch.tensors import ManifoldTensor


def boundary_margin(dtype: torch.dtype) -> float:
    """How far inside the unit ball points are kept, so that 1 - |x|² is more than rounding error."""
    info = torch.finfo(dtype)
    return info.eps * (32 if info.bits >= 32 else 2)


class PoincareBall(Manifold):
    """The vectors with c|x|² < 1: hyperbolic space of curvature -c.

    The metric is λ² u·v with λ = 2/(1 - c|x|²). The retraction is x + u kept inside the ball
    (first order), or with `retraction="exp"` the exponential map. `transp` is parallel transport.
    Points are kept within 13.2/√c of the origin in float32, and 33.3/√c in float64.

    The formulas use e = y - x in place of Möbius addition, which cancels for nearby points.
    """

    ndim = 1
    settings = ("c", "retraction")

    def __init__(self, c: float | Tensor = 1.0, learnable: bool = False, *, retraction: str = "add") -> None:
        super().__init__()
        self.c = as_curvature("c", c, learnable)
        self.retraction = as_retraction(retraction, "add", "exp")

    def projx(self, x: Tensor) -> Tensor:
        limit = (1 - boundary_margin(x.dtype)) / math.sqrt(self.c)
        # Dividing by a huge entry first keeps the norm finite.
        x = x / (x.detach().abs().amax(-1, keepdim=True) / (2 * limit)).clamp_min(1)
        return x / (dot(x, x) / limit**2).clamp_min(1).sqrt()

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self.projx(x.to(dtype))

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return torch.broadcast_tensors(x, u)[1]

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return (self._room(x) / 2) ** 2 * u

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        return keep_or_drop(dot(u, u if v is None else v) * (2 / self._room(x)) ** 2, keepdim)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.expmap(x, u) if self.retraction == "exp" else self.projx(x + u)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        a = self._room(x)
        half = u / a
        square = self.c * dot(half, half)
        p = x + series.tanh_ratio(square) * half
        pp = self.c * dot(p, p)
        return self.projx((a * p + pp * x) / (a * series.sech(square) ** 2 + pp))

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        e = y - x
        sinh_half = safe_sqrt(self.c * dot(e, e)) / (self._room(x).sqrt() * self._room(y).sqrt())
        return keep_or_drop(torch.asinh(sinh_half) * (2 / math.sqrt(self.c)), keepdim)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        e, a = y - x, self._room(x)
        ab, ee = a * self._room(y), self.c * dot(e, e)
        return a * series.asinh_ratio(ee / ab) / (ab * (ab + ee)).sqrt() * (a * e - ee * x)

    def acc(self, x: Tensor, u: Tensor) -> Tensor:
        return 2 * self.c / self._room(x) * (dot(u, u) * x - 2 * dot(x, u) * u)

    def toward_origin(self, x: Tensor) -> Tensor:
        a = self._room(x)
        return -a.sqrt() * series.asinh_ratio(self.c * dot(x, x) / a) * x

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        e, a, b = y - x, self._room(x), self._room(y)
        ee = self.c * dot(e, e)

        def turn(w: Tensor) -> Tensor:
            return self.c * (dot(e, w) * x - dot(x, w) * e)

        turned = turn(v)
        return b / a * (v + ((a + b + ee) * turned + 2 * turn(turned)) / (a * b + ee))

    def to_frame(self, x: Tensor, u: Tensor) -> Tensor:
        return 2 / self._room(x) * u

    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self._room(x) / 2 * z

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
        origin = self._blank(size, dtype, device)
        noise = torch.empty_like(origin).normal_(generator=generator)
        return ManifoldTensor(self.expmap(origin, mean + noise * std / math.sqrt(origin.shape[-1])), self)

    def point_defect(self, x: Tensor) -> tuple[Tensor, Tensor]:
        # The set is open, so no tolerance can admit a point of the boundary.
        defect = torch.zeros_like(x[..., :1])
        return defect.masked_fill(self._room(x) <= 0, math.inf), defect

    def _room(self, x: Tensor) -> Tensor:
        return 1 - self.c * dot(x, x)

    def _fill_origin(self, zeros: Tensor, seed: int | None) -> None:
        pass
