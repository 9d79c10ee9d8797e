"""Probability vectors."""

import math

import torch
from torch import Tensor

from riemtorch.linalg import dot, safe_sqrt, series
from riemtorch.manifolds.formulas.fisher import Fisher
from riemtorch.manifolds.internals.arguments import Device, Size, as_retraction
from riemtorch.manifolds.internals.axis import keep_or_drop
from riemtorch.tensors import ManifoldTensor


class Simplex(Fisher):
    """Probability vectors: positive, with a sum of 1. The metric is Fisher's, Σ u·v/x.

    The map x ↦ 2√x is an isometry onto part of the sphere of radius 2, which gives the geodesics and the parallel
    transport. A geodesic that reaches the boundary is reflected there. `projx` normalises |x|, and lifts zeros to
    1e-3/n. Entries stay above eps², 1.4e-14 in float32.

    Args:
        retraction: "multiplicative" (first order), which multiplies x by exp(2·asinh(u/2x)) and normalises,
            or "exp" for the exponential map.

    Examples:
        >>> simplex = rt.Simplex()
        >>> simplex.projx(torch.tensor([1.0, 3.0]))
        tensor([0.2500, 0.7500])
        >>> simplex.dist(torch.tensor([0.25, 0.75]), torch.tensor([0.75, 0.25]))  # π/3
        tensor(1.0472)
    """

    _no_matrix_products = True
    ndim = 1
    settings = ("retraction",)

    def __init__(self, *, retraction: str = "multiplicative") -> None:
        super().__init__()
        self.retraction = as_retraction(retraction, "multiplicative", "exp")

    @property
    def retraction_order(self) -> float:
        return math.inf if self.retraction == "exp" else 1

    def random(
        self,
        *size: Size,
        dtype: torch.dtype | None = None,
        device: Device = None,
        generator: torch.Generator | None = None,
    ) -> ManifoldTensor:
        """Return points whose entries are within a factor of 2 of each other, since a small one learns slowly."""
        return ManifoldTensor(
            self.projx(self._blank(size, dtype, device).uniform_(1, 2, generator=generator)), self
        )

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u - x * u.sum(-1, keepdim=True)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.expmap(x, u) if self.retraction == "exp" else super().retr(x, u)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        root = self._weights(x).sqrt()
        w = u / root / 2
        square = dot(w, w)
        return self._point((series.cos(square) * root + series.sin_ratio(square) * w).square(), x.dtype)

    def geodesic_flow(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """Return `expmap(x, u)` and the velocity there. Unlike `transp`, it follows reflections at the boundary."""
        root = self._weights(x).sqrt()
        w = u / root / 2
        square = dot(w, w)
        cos, sin_ratio = series.cos(square), series.sin_ratio(square)
        end, rate = cos * root + sin_ratio * w, cos * w - square * sin_ratio * root
        return self.expmap(x, u), 2 * end * rate

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        root, _, w = self._half_turn(x, y)
        return 4 * series.atan_ratio(dot(w, w)) * w * root

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return safe_sqrt(self.dist2(x, y, keepdim=keepdim))

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        """Return the squared distance. It avoids `inner`, which loses the digits of a small entry's gradient."""
        w = self._half_turn(x, y)[2]
        square = dot(w, w)
        return keep_or_drop(16 * series.atan_ratio(square).square() * square, keepdim)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        start, end, w = self._half_turn(x, y)
        z = v / start
        return self.proju(y, end * (z - dot(w, z) * (start + end)))

    def _point_defect(self, x: Tensor) -> tuple[Tensor, Tensor]:
        error = (x.sum(-1, keepdim=True) - 1).abs()
        return error + x.clamp_max(0).abs(), torch.ones_like(error)

    def _half_turn(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return √x, √y, and the tangent from the first toward the second whose length is tan(angle/2)."""
        x, y = self._weights(x), self._weights(y)
        start, end = x.sqrt(), y.sqrt()
        chord = (y - x) / (start + end)  # keeps the digits that a difference of roots loses
        return start, end, (chord - dot(start, chord) * start) / (1 + dot(start, end))

    def _floor(self, x: Tensor) -> float:
        return torch.finfo(x.dtype).eps ** 2

    def _restore_sums(self, rows: Tensor) -> Tensor:
        return self._weights(rows)
