"""The geometry of the Siegel space, for any model that gives two matrices L and Γ at each point.

The frame of a tangent U is W = L⁻¹UL⁻ᵀ. The isometry that takes the centre of the bounded domain
to Z, and frames to frames, takes its point C to Z + LELᵀ with E = 2(I + CΓ)⁻¹C. Geodesics leave the
centre as C = tanh(W/2), where odd functions act on the singular values.
"""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from riemtorch.linalg import series, sym
from riemtorch.linalg.definite import cholesky, congruence, solve_lower, whiten
from riemtorch.linalg.differences import RSQRT, ScalarFunction
from riemtorch.linalg.inverses import inverse
from riemtorch.linalg.lu import lu_inverse
from riemtorch.linalg.matrices import identity_like, real_trace_product
from riemtorch.linalg.spectral import gram_spectrum
from riemtorch.manifolds.formulas.symmetric_matrices import SymmetricMatrices, saturation
from riemtorch.manifolds.internals.arguments import as_retraction, is_whole_number
from riemtorch.manifolds.internals.subclasses import shortcut_for
from riemtorch.manifolds.siegel.vvd_metrics import SiegelMetric, SiegelMetricType, vector_distance


def _tanh_ratio(square: Tensor) -> Tensor:
    """Return tanh(t)/t from t², with tanh capped below the value at which (1 - tanh)² would round to zero."""
    longest = -math.log(16 * torch.finfo(square.dtype).eps) / 4
    held = math.tanh(longest) * square.clamp_min(1).rsqrt()
    return torch.where(square > longest**2, held, series.tanh_ratio(square))


_TANH_RATIO = ScalarFunction(_tanh_ratio)
# t/tanh(t), as a function of sinh²(t).
_ATANH_RATIO = ScalarFunction(lambda square: series.asinh_ratio(square) * (1 + square).sqrt())


class SiegelManifold(SymmetricMatrices):
    """The base class of `UpperHalf` and `BoundedDomain`, the two models of the Siegel space.

    Two n×n points have a vector-valued distance v₁ ≤ … ≤ vₙ, which `vector_dist` returns. Every transport is
    parallel transport.

    Args:
        metric: How the distances are computed from v: "riem" for √Σvᵢ², "fone" for Σvᵢ, "finf" for vₙ, "fmin" for
            Σ2i·vᵢ, or "wsum" for a sum with learned weights. Everything else, and so every optimizer, uses "riem".
        rank: The size n of the matrices, or None for any size. "wsum" needs it.
        retraction: "rational" (second order) takes C = 2(I + BB*)⁻¹B with B = W/4, where W is `to_frame` of the
            step, scaled smoothly so that no component of the step exceeds 2.2. "exp" is the exponential map, which
            limits the components to 13 in single precision and 33 in double.

    Examples:
        >>> x, y = 1j * torch.eye(2), 1j * torch.tensor([0.5, 1.5]).exp().diag()
        >>> rt.UpperHalf().vector_dist(x, y)
        tensor([0.5000, 1.5000])
        >>> rt.UpperHalf(metric="finf").dist(x, y)
        tensor(1.5000)
    """

    allows_real, allows_complex = False, True

    def __init__(
        self,
        metric: str = SiegelMetricType.RIEMANNIAN,
        rank: int | None = None,
        *,
        retraction: str = "rational",
    ) -> None:
        super().__init__()
        if rank is not None and (not is_whole_number(rank) or rank < 1):
            raise ValueError(f"rank is the size of the matrices, so a positive integer or None; got {rank!r}")
        rank = None if rank is None else int(rank)
        self.metric, self.rank = SiegelMetric(metric, rank), rank
        self.retraction = as_retraction(retraction, "rational", "exp")
        self.reversible = True  # the scaling depends only on singular values, which transport keeps

    @abstractmethod
    def _twist(self, z: Tensor, lower: Tensor) -> Tensor:
        """Return the matrix Γ at z, given L. The module's docstring defines both."""

    @abstractmethod
    def _keep_inside(self, z: Tensor) -> Tensor:
        """Move points that are within rounding of the boundary a few eps away from it."""

    @property
    def metric_name(self) -> str:
        """The constructor's `metric`."""
        return self.metric.kind

    def __repr__(self) -> str:
        return f"{self.name}(metric={self.metric_name!r}, rank={self.rank}, retraction={self.retraction!r})"

    def _shape_problem(self, shape: torch.Size) -> str | None:
        if self.rank is not None and shape[-2:] != (self.rank, self.rank):
            return f"at rank {self.rank} a point is a {self.rank}×{self.rank} matrix"
        return super()._shape_problem(shape)

    def _track_points(self, param: Tensor) -> None:
        """Do nothing: the learned weights do not change the set of points, so no parameter needs projecting."""

    def refit(self, x: Tensor) -> Tensor:
        return x

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype) if dtype is torch.complex32 else self._keep_inside(x.to(dtype))

    def egrad2rgrad(self, z: Tensor, u: Tensor) -> Tensor:
        self.assert_check_point(z)
        return congruence(self._definite_part(z).to(z.dtype), u)

    def inner(self, z: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        lower = self._lower(z)
        w = whiten(lower, u)
        return real_trace_product(w, w if v is None or v is u else whiten(lower, v), keepdim)

    def to_frame(self, x: Tensor, u: Tensor) -> Tensor:
        return whiten(self._lower(x), u)

    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return congruence(self._lower(x), z)

    def _egrad2frame(self, x: Tensor, u: Tensor) -> Tensor:
        return congruence(self._lower(x).mH, u)

    def acc(self, x: Tensor, u: Tensor) -> Tensor:
        lower = self._lower(x)
        return -congruence(lower @ whiten(lower, u), self._twist(x, lower))

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self._step(x, u, self.retraction)[0]

    @shortcut_for("retr", "transp")
    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        y, carried = self._step(x, u, self.retraction, v)
        return y, carried

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self._step(x, u, "exp")[0]

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        lower = self._lower(x)
        step = whiten(lower, y - x)
        # torch's solve has wrong second derivatives in forward mode.
        doubled = lu_inverse(self._stretch(x, lower, step)) @ step  # 2C
        return congruence(lower, gram_spectrum(self._separation(x, lower, y)).map(_ATANH_RATIO) @ doubled)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        lower = self._lower(x)
        at = gram_spectrum(self._separation(x, lower, y))
        sech = at._replace(values=1 + at.values).map(RSQRT)
        return congruence(lower @ self._stretch(x, lower, whiten(lower, y - x)) @ sech, whiten(lower, v))

    def dist(self, z1: Tensor, z2: Tensor, *, keepdim: bool = False) -> Tensor:
        value = self.metric(self._separation(z1, self._lower(z1), z2))
        return value[..., None, None] if keepdim else value

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        value = self.metric.squared(self._separation(x, self._lower(x), y))
        return value[..., None, None] if keepdim else value

    def vector_dist(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the vector-valued distance between x and y, in ascending order, with shape (…, n)."""
        return vector_distance(self._separation(x, self._lower(x), y))

    def _lower(self, z: Tensor) -> Tensor:
        self.assert_check_point(z)
        return cholesky(self._definite_part(z)).to(z.dtype)

    def _separation(self, x: Tensor, lower: Tensor, y: Tensor) -> Tensor:
        """Return N with NN* = sinh²(|W|/2). It starts from y - x, and so is accurate both near and far."""
        return solve_lower(lower, solve_lower(self._lower(y), sym(y - x)).mT) / 2

    def _stretch(self, x: Tensor, lower: Tensor, step: Tensor) -> Tensor:
        """Return (I + CΓ)⁻¹, given E as `step`."""
        return identity_like(x) - step @ self._twist(x, lower) / 2

    def _step(self, x: Tensor, u: Tensor, retraction: str, *carried: Tensor) -> list[Tensor]:
        """Return the new point and the transported tangents, which are all rational in B = tanh(W/4)."""
        lower, identity = self._lower(x), identity_like(x)
        b = whiten(lower, u) / 4
        b = (
            sym(gram_spectrum(b).map(_TANH_RATIO) @ b)
            if retraction == "exp"
            else saturation(b @ b.mH, 0.5) * b
        )
        square = b @ b.mH
        denominator = identity + square + 2 * b @ self._twist(x, lower)
        # A long geodesic makes it singular to rounding, which only LU survives, and has waited for an SVD anyway.
        inverted = lu_inverse(denominator) if retraction == "exp" else inverse(denominator)
        factor = lower @ inverted
        y = self._keep_inside(sym(x + 4 * factor @ b @ lower.mT))
        return [y, *(congruence(factor @ (identity - square), whiten(lower, v)) for v in carried)]
