"""Matrices with orthonormal columns."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from riemtorch.linalg import cholesky_qr, polar_factor, skew, sym
from riemtorch.linalg.matrices import at_least_float32
from riemtorch.manifolds.arguments import as_retraction
from riemtorch.manifolds.base import Manifold

_SHOOTING_STEPS = 200


class Stiefel(Manifold):
    """The n×p matrices with X'X = I, n ≥ p.

    A tangent is U = XA + K with A skew and X'K = 0, and has squared length β|A|² + |K|².
    `Stiefel()` makes a `CanonicalStiefel` (β = 1/2), and `Stiefel(canonical=False)` a
    `EuclideanStiefel` (β = 1). The retraction is the Q factor of X + U by Cholesky-QR (first
    order), or with `retraction="exp"` the exponential map; both cost O(np²). `transp` projects.

    Edelman, Arias and Smith, arXiv:physics/9806030.
    """

    ndim = 2
    compact = True
    rotation_weight: ClassVar[float]

    def __new__(cls, canonical: bool = True, *args: Any, **kwargs: Any) -> "Stiefel":
        if cls is Stiefel:
            cls = CanonicalStiefel if canonical else EuclideanStiefel
        return super().__new__(cls)

    def __init__(self, canonical: bool | None = None, *, retraction: str = "qr") -> None:
        super().__init__()
        if canonical is not None and bool(canonical) != isinstance(self, CanonicalStiefel):
            raise ValueError(f"canonical={canonical!r} contradicts {self.name}; use Stiefel(canonical=...)")
        self.retraction = as_retraction(retraction, "qr", "exp")

    def shape_problem(self, shape: torch.Size) -> str | None:
        if len(shape) >= 2 and shape[-2] < shape[-1]:
            return "a point has no more columns than rows; transpose it, or use constrain(), which does"
        return super().shape_problem(shape)

    def projx(self, x: Tensor) -> Tensor:
        return polar_factor(x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u - x @ sym(x.mT @ u)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self._project_and_scale(x, u, 1 / self.rotation_weight)

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        v = u if v is None else v
        value = (u * v).sum((-2, -1), keepdim=True)
        if self.rotation_weight != 1:
            a = x.mT @ u
            b = a if v is u else x.mT @ v
            value = value - (1 - self.rotation_weight) * (a * b).sum((-2, -1), keepdim=True)
        value, _ = torch.broadcast_tensors(value, x[..., :1, :1])
        return value if keepdim else value[..., 0, 0]

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        if self.retraction == "exp":
            return self.expmap(x, u)
        # cond(X + U) grows with |U|, and Q has all but reached its limit by the time that matters.
        longest = 0.5 / math.sqrt(torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps)
        length = torch.linalg.matrix_norm(u.detach(), keepdim=True)
        return cholesky_qr(torch.addcmul(x, u, (longest / length).clamp_max(1)))

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return cholesky_qr(self._geodesic_end(at_least_float32(x), at_least_float32(u))).to(x.dtype)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        """Invert `expmap` by shooting, as there is no closed form. Raises if y is too far from x."""
        tolerance = 8 * torch.finfo(x.dtype).eps
        start, target = at_least_float32(x), at_least_float32(y)
        u = self.proju(start, target - start)
        for _ in range(_SHOOTING_STEPS):
            end = self._geodesic_end(start, u)
            miss = self.proju(end, target - end)
            # Carry the miss back through the midpoint, since one long projection loses too much.
            correction = self.proju(start, self.proju(self._geodesic_end(start, u / 2), miss))
            u = u + correction
            if (correction.abs() <= tolerance).all() and ((target - end).abs() <= tolerance**0.5).all():
                return u.to(x.dtype)
        raise ValueError(
            f"logmap on {self!r} did not converge: it needs points of the manifold within about 2 of "
            "each other. For points further apart, use the chordal distance |x - y|"
        )

    def acc(self, x: Tensor, u: Tensor) -> Tensor:
        a = x.mT @ u
        k = u - x @ a
        return 2 * (1 - self.rotation_weight) * k @ a - x @ (u.mT @ u)

    def to_frame(self, x: Tensor, u: Tensor) -> Tensor:
        shrink = 1 - math.sqrt(self.rotation_weight)
        return u - x @ (shrink * (x.mT @ u)) if shrink else u

    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self._project_and_scale(x, z, 1 / math.sqrt(self.rotation_weight))

    def egrad2frame(self, x: Tensor, u: Tensor) -> Tensor:
        return self.from_frame(x, u)  # it is its own transpose

    def project_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self.proju(x, z)

    def point_defect(self, x: Tensor) -> tuple[Tensor, Tensor]:
        identity = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
        return x.mT @ x - identity, identity

    def _project_and_scale(self, x: Tensor, u: Tensor, rotation_scale: float) -> Tensor:
        overlap = x.mT @ u
        return u + x @ (rotation_scale * skew(overlap) - overlap)

    def _geodesic_end(self, x: Tensor, u: Tensor) -> Tensor:
        """[X K] exp([[2βA, -K'K], [I, 0]]) [I; 0] exp((1 - 2β)A), which needs no basis for K."""
        overlap = x.mT @ u
        a, k = skew(overlap), u - x @ overlap
        p = x.shape[-1]
        identity = torch.eye(p, dtype=x.dtype, device=x.device).expand_as(a)
        # A similarity that balances the two off-diagonal blocks.
        scale = torch.linalg.matrix_norm(k.detach(), keepdim=True).clamp_min(1)
        top = torch.cat([2 * self.rotation_weight * a, -(k.mT @ k) / scale], -1)
        bottom = torch.cat([scale * identity, torch.zeros_like(a)], -1)
        flow = torch.matrix_exp(torch.cat([top, bottom], -2))[..., :p]
        end = x @ flow[..., :p, :] + k @ flow[..., p:, :] / scale
        twist = 1 - 2 * self.rotation_weight
        return end @ torch.matrix_exp(twist * a) if twist else end

    def _fill_origin(self, zeros: Tensor, seed: int | None) -> None:
        zeros.diagonal(dim1=-2, dim2=-1).fill_(1)


class EuclideanStiefel(Stiefel):
    """`Stiefel` with the ambient metric tr(U'V)."""

    rotation_weight = 1.0
    settings = ("retraction",)


class CanonicalStiefel(Stiefel):
    """`Stiefel` with the canonical metric tr(U'(I - XX'/2)V)."""

    rotation_weight = 0.5
    settings = ("retraction",)
