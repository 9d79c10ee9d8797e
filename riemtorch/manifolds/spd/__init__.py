"""Symmetric positive definite matrices."""

import math
from enum import StrEnum
from types import ModuleType

import torch
from torch import Tensor

from riemtorch.kernels import KernelGeometry, MatrixFormulas, register_kernel
from riemtorch.linalg import safe_sqrt, sym
from riemtorch.linalg.definite import is_soundly_definite, keep_definite, make_definite
from riemtorch.linalg.matrices import real_trace_product
from riemtorch.linalg.readable import can_branch_on
from riemtorch.manifolds.base import Hessian
from riemtorch.manifolds.formulas.symmetric_matrices import SymmetricMatrices
from riemtorch.manifolds.internals.arguments import as_retraction
from riemtorch.manifolds.internals.subclasses import overrides, shortcut_for
from riemtorch.manifolds.spd import affine_invariant, log_euclidean


class SPDMetric(StrEnum):
    AIM = "AIM"
    SM = "SM"
    LEM = "LEM"


class SymmetricPositiveDefinite(SymmetricMatrices):
    """The real symmetric matrices with positive eigenvalues, such as covariances.

    Every transport is parallel transport. A step that ends within rounding of a singular matrix has its diagonal
    raised by a few eps. `projx` of a singular or indefinite matrix takes the eigenvalues' absolute values, and
    raises them to at least 4e-3 of the largest (1e-5 in float64), where short steps are not lost to rounding.
    Distances from a singular or indefinite matrix are NaN.

    Args:
        default_metric: "AIM" for the affine-invariant metric tr(X⁻¹UX⁻¹V), or "LEM" for the log-Euclidean one,
            whose distance is |log X - log Y|.
        retraction: "exp" for the exponential map, which is the only one for "LEM", or "polynomial", the default for
            "AIM". With X = LL' and W = L⁻¹UL⁻ᵀ that is L(I + W/2 + W²/8)²L' (second order), where a long W is
            scaled smoothly so that its eigenvalues stay within ±2. It needs no eigendecomposition.

    Examples:
        >>> spd = rt.SymmetricPositiveDefinite()
        >>> spd.dist(torch.eye(2), torch.tensor([0.9, 1.2]).exp().diag())  # √(0.9² + 1.2²)
        tensor(1.5000)
    """

    settings = ("default_metric", "retraction")
    definite_part_name = "the matrix"

    def __init__(self, default_metric: str = "AIM", *, retraction: str | None = None) -> None:
        super().__init__()
        if default_metric == "SM":
            raise ValueError(
                'default_metric="SM" is not supported, since the Stein divergence is the distance of no '
                'Riemannian metric: use "AIM", and write logdet((x + y)/2) - (logdet(x) + logdet(y))/2 in the loss'
            )
        if default_metric not in ("AIM", "LEM"):
            raise ValueError(f'default_metric must be "AIM" or "LEM"; got {default_metric!r}')
        self.default_metric = str(default_metric)
        choices = ("polynomial", "exp") if default_metric == "AIM" else ("exp",)
        self.retraction = as_retraction(choices[0] if retraction is None else retraction, *choices)
        self.reversible = self.retraction == "exp"

    def projx(self, x: Tensor) -> Tensor:
        self.assert_check_point(x)
        return _definite(x, barely=False)

    def refit(self, x: Tensor) -> Tensor:
        return _definite(x, barely=True)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self._metric.egrad2rgrad(*self._checked(x, u))

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, keepdim: bool = False) -> Tensor:
        frames = self._metric.to_frames(*self._checked(x, u, *(() if v is None or v is u else (v,))))
        return real_trace_product(frames[0], frames[-1], keepdim)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        if self.retraction == "exp":
            return self.expmap(x, u)
        return keep_definite(self._metric.polynomial_step(*self._checked(x, u))[0], x.dtype)

    @shortcut_for("retr", "transp")
    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self.retraction == "exp":
            return super().retr_transp(x, u, v)
        y, carried = self._metric.polynomial_step(*self._checked(x, u, v))
        return keep_definite(y, x.dtype), carried

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self._metric.transp(*self._checked(x, y, v))

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return keep_definite(self._metric.expmap(*self._checked(x, u)), x.dtype)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return self._metric.logmap(*self._checked(x, y))

    def dist(self, x: Tensor, y: Tensor, keepdim: bool = False) -> Tensor:
        return safe_sqrt(self.dist2(x, y, keepdim=keepdim))

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        separation = self._metric.separation(*self._checked(x, y))
        return real_trace_product(separation, separation, keepdim)

    def acc(self, x: Tensor, u: Tensor) -> Tensor:
        return self._metric.acc(*self._checked(x, u))

    def to_frame(self, x: Tensor, u: Tensor) -> Tensor:
        return self._metric.to_frames(*self._checked(x, u))[0]

    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self._metric.from_frame(*self._checked(x, z))

    def _egrad2frame(self, x: Tensor, u: Tensor) -> Tensor:
        return self._metric.egrad2frame(*self._checked(x, u))

    def frame_step(self, x: Tensor, z: Tensor, carried: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Step along the geodesic, since the polynomial retraction limits the length of a step."""
        if not self._is_plain_aim("retr", "transp", "retr_transp"):
            return super().frame_step(x, z, carried)
        return affine_invariant.frame_step(x, z, carried)

    def hessian_at(self, x: Tensor, egrad: Tensor) -> Hessian:
        if not self._is_plain_aim("acc", "_egrad2frame"):
            return super().hessian_at(x, egrad)
        return affine_invariant.hessian_at(x, egrad)

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return keep_definite(x, dtype)

    @property
    def _metric(self) -> ModuleType:
        return affine_invariant if self.default_metric == "AIM" else log_euclidean

    def _is_plain_aim(self, *methods: str) -> bool:
        own = not overrides(self, SymmetricPositiveDefinite, "from_frame", *methods)
        return own and self.default_metric == "AIM"

    def _checked(self, x: Tensor, *others: Tensor) -> list[Tensor]:
        self.assert_check_point(x)
        return [x, *others]

    def _definite_part(self, x: Tensor) -> Tensor:
        return x

    def _fill_origin(self, zeros: Tensor, seed: int | None) -> None:
        zeros.diagonal(dim1=-2, dim2=-1).fill_(1)


def _definite(x: Tensor, barely: bool) -> Tensor:
    """Return `make_definite`, but on a CPU skip its eigendecomposition if all matrices are points already."""
    if can_branch_on(x) and math.isfinite(x.sum().item()) and is_soundly_definite(symmetric := sym(x)).all():
        return symmetric
    return make_definite(x, barely=barely)


@register_kernel(SymmetricPositiveDefinite)
def _kernel(
    manifold: SymmetricPositiveDefinite, shape: torch.Size, dtype: torch.dtype
) -> KernelGeometry | None:
    formulas = MatrixFormulas("riemtorch.kernels.cpu.geometry.spd", decay_needs="a matrix logarithm")
    return KernelGeometry(formulas) if manifold.retraction == "polynomial" else None
