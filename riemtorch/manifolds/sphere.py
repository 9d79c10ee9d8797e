"""The unit sphere."""

import math

import torch
from torch import Tensor

from riemtorch.linalg import dot, normalize, safe_sqrt, series
from riemtorch.manifolds.arguments import as_retraction
from riemtorch.manifolds.base import Manifold, keep_or_drop


class Sphere(Manifold):
    """The vectors with |x| = 1, with the ambient metric u·v.

    The retraction is (x + u)/|x + u| (second order), or with `retraction="exp"` the exponential
    map. `transp` is parallel transport; after normalising, `retr_transp` only projects. Between
    antipodes, where every direction is as short, one fixed direction is taken.
    """

    ndim = 1
    compact = True
    settings = ("retraction",)

    def __init__(self, *, retraction: str = "normalize") -> None:
        super().__init__()
        self.retraction = as_retraction(retraction, "normalize", "exp")

    def projx(self, x: Tensor) -> Tensor:
        return normalize(x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u - dot(x, u) * x

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(x, u)

    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self.proju(x, z)

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        products, _ = torch.broadcast_tensors(dot(u, u if v is None else v), x[..., :1])
        return keep_or_drop(products, keepdim)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.expmap(x, u) if self.retraction == "exp" else normalize(x + u)

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self.overrides(Sphere, "transp"):
            return super().retr_transp(x, u, v)
        y = self.retr(x, u)
        if self.retraction == "exp":
            # Along the geodesic itself, which past half a turn is not the shortest way to y.
            square = dot(u, u)
            v = v - dot(u, v) * (series.sin_ratio(square) * x + series.sin_ratio(square / 4) ** 2 / 2 * u)
        return y, self.proju(y, v)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        square = dot(u, u)
        return normalize(series.cos(square) * x + series.sin_ratio(square) * u)

    def acc(self, x: Tensor, u: Tensor) -> Tensor:
        return -dot(u, u) * x

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        w, cosine = self._split(x, y)
        return keep_or_drop(torch.atan2(safe_sqrt(dot(w, w)), cosine), keepdim)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        w, cosine = self._split(x, y)
        square, near = dot(w, w), cosine > math.sqrt(0.5)
        near_cosine = cosine.masked_fill(~near, 1)
        return torch.where(
            near,
            series.atan_ratio(square / near_cosine**2) / near_cosine * w,
            torch.atan2(safe_sqrt(square), cosine) * self._heading(x, w),
        )

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        w, cosine = self._split(x, y)
        near, heading = cosine > 0, self._heading(x, w)
        return v - torch.where(
            near,
            dot(w, v) * (x + w / (1 + cosine.masked_fill(~near, 1))),
            dot(w, v) * x + (1 - cosine) * dot(heading, v) * heading,
        )

    def _split(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The part of y orthogonal to x, and x·y. The difference keeps the digits that y·x loses."""
        cosine = dot(x, y)
        return self.proju(x, torch.where(cosine > 0, y - x, y + x)), cosine

    def _heading(self, x: Tensor, w: Tensor) -> Tensor:
        """w/|w|, or a fixed unit tangent where w = 0."""
        axis = torch.arange(x.shape[-1], device=x.device) == x.abs().argmin(-1, keepdim=True)
        heading = normalize(torch.where(dot(w, w) > 0, w, self.proju(x, axis.to(x.dtype))))
        # Next to an antipode w is mostly rounding error, which need not be tangent.
        return normalize(self.proju(x, heading))
