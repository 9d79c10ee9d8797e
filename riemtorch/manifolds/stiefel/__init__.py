"""Matrices with orthonormal columns."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from riemtorch.kernels import Constants, KernelGeometry, MatrixFormulas, register_kernel
from riemtorch.linalg.angles import rotation_log1p, squared_angles
from riemtorch.linalg.masks import nan_where
from riemtorch.linalg.matrices import real_trace_product
from riemtorch.linalg.orthogonal import polar_factor
from riemtorch.linalg.vectors import safe_sqrt
from riemtorch.manifolds.base import Hessian, Manifold
from riemtorch.manifolds.formulas import orthonormal
from riemtorch.manifolds.internals.arguments import as_retraction
from riemtorch.manifolds.internals.radius import WithRadius, at_radius
from riemtorch.manifolds.internals.subclasses import overrides, shortcut_for
from riemtorch.manifolds.stiefel.shooting import stiefel_logmap


class Stiefel(WithRadius):
    """The real or complex n×p matrices with orthonormal columns, n ≥ p. With a radius, X*X = radius²·I.

    A tangent is U = XA + K with A skew-Hermitian and X*K = 0, and has squared length β|A|² + |K|². A radius scales
    the points and leaves the metric: the formulas here are those of X/radius. Each retraction costs O(np²):

    - "qr": the Q factor of X + U, by Cholesky-QR. First order.
    - "polar": the polar factor of X + U, by an SVD. Second order for β = 1, else first.
    - "cayley": a Cayley rotation of X. Second order for β = 1/2, else first.
    - "exp": the exponential map.

    Tangents are transported by projection, except that a Cayley step rotates them with the point.

    For square matrices `logmap` and `dist` have a closed form, and are NaN between real ones of opposite
    determinants, which no path joins. For others they iterate, which makes the host wait for the device. They then
    reach points up to about 2 apart in the Euclidean metric, and raise an error if they find no geodesic.

    Edelman, Arias and Smith, arXiv:physics/9806030.

    Args:
        canonical: Chooses the metric, and so the class of the instance: `CanonicalStiefel` (β = 1/2) if it is True
            or left out, and `EuclideanStiefel` (β = 1) if it is False.
        retraction: "qr", "polar", "cayley" or "exp".
        radius: The length of every column.

    Examples:
        >>> stiefel = rt.Stiefel()
        >>> x = stiefel.random(5, 2)
        >>> y = stiefel.retr(x, stiefel.proju(x, torch.randn(5, 2)))
        >>> torch.allclose(y.T @ y, torch.eye(2), atol=1e-5)
        True
    """

    ndim = 2
    compact = allows_complex = True
    rotation_weight: ClassVar[float]
    second_order: ClassVar[tuple[str, ...]]
    """The retractions that are of second order under this metric."""

    def __new__(cls, canonical: bool = True, *args: Any, **kwargs: Any) -> "Stiefel":
        if cls is Stiefel:
            cls = CanonicalStiefel if canonical else EuclideanStiefel
        return super().__new__(cls)

    def __init__(self, canonical: bool | None = None, *, retraction: str = "qr", radius: float = 1.0) -> None:
        super().__init__()
        if canonical is not None and bool(canonical) != isinstance(self, CanonicalStiefel):
            raise ValueError(f"canonical={canonical!r} contradicts {self.name}; use Stiefel(canonical=...)")
        self.retraction = as_retraction(retraction, *orthonormal.RETRACTIONS)
        self.reversible = retraction == "cayley"
        self._set_radius(radius)

    @property
    def retraction_order(self) -> float:
        return math.inf if self.retraction == "exp" else 2 if self.retraction in self.second_order else 1

    @property
    def _frames_are_tangents(self) -> bool:
        return self.rotation_weight == 1 and not overrides(self, Stiefel, "to_frame")

    def _shape_problem(self, shape: torch.Size) -> str | None:
        return orthonormal.shape_problem(shape) or super()._shape_problem(shape)

    @at_radius("x", 1)
    def projx(self, x: Tensor) -> Tensor:
        return polar_factor(x)

    @at_radius("x")
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return orthonormal.project_tangent(x, u)

    @at_radius("x")
    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self._project_and_scale(x, u, 1 / self.rotation_weight)

    @at_radius("x")
    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        v = u if v is None else v
        value = real_trace_product(u, v)
        if self.rotation_weight != 1:
            a = x.mH @ u
            value = value - (1 - self.rotation_weight) * real_trace_product(a, a if v is u else x.mH @ v)
        return orthonormal.per_point(value, x, keepdim)

    @at_radius("x u", 1)
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.expmap(x, u) if self.retraction == "exp" else orthonormal.retract(self.retraction, x, u)

    @at_radius("x u", 1, 0)
    @shortcut_for("transp")
    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self.retraction != "cayley":
            return super().retr_transp(x, u, v)
        y, carried = orthonormal.cayley_transport(x, u, v)
        return y, self.proju(y, carried)

    @at_radius("x u", 1)
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return orthonormal.geodesic_end(x, u, self.rotation_weight)

    @at_radius("x u", 1, 1)
    def geodesic_flow(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        y = self.expmap(x, u)
        return y, orthonormal.geodesic_end_tangent(x, u, y, self.rotation_weight)

    @at_radius("x y", 1)
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        if x.shape[-2] != x.shape[-1]:
            return stiefel_logmap(x, y, self.rotation_weight)
        return x @ self._turn(x, y)[1]

    @shortcut_for("logmap", "inner", "norm")
    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return safe_sqrt(Stiefel.dist2(self, x, y, keepdim=keepdim))

    @at_radius("x y", 2)
    @shortcut_for("logmap", "inner")
    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        if x.shape[-2] != x.shape[-1]:
            return super().dist2(x, y, keepdim=keepdim)
        return orthonormal.per_point(self.rotation_weight * squared_angles(*self._turn(x, y)), x, keepdim)

    @shortcut_for("logmap")
    def interpolate(self, x: Tensor, y: Tensor, fraction: float) -> Tensor:
        return self.projx(x.lerp(y, fraction))  # not every pair has a geodesic that logmap finds

    @at_radius("x u", 1)
    def acc(self, x: Tensor, u: Tensor) -> Tensor:
        normal = -x @ (u.mH @ u)
        if self.rotation_weight == 1:
            return normal
        return normal + orthonormal.geodesic_bend(x, u, u, self.rotation_weight)

    @at_radius("x egrad")
    @shortcut_for("acc")
    def hessian_at(self, x: Tensor, egrad: Tensor) -> Hessian:
        bending = orthonormal.bending(x, egrad, self.rotation_weight)
        return lambda z, response: self._egrad2frame(x, bending(self._tangent_of(x, z), response))

    @at_radius("x")
    def to_frame(self, x: Tensor, u: Tensor) -> Tensor:
        shrink = 1 - math.sqrt(self.rotation_weight)
        return u - x @ (shrink * (x.mH @ u)) if shrink else u

    @at_radius("x")
    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self._project_and_scale(x, z, 1 / math.sqrt(self.rotation_weight))

    def _egrad2frame(self, x: Tensor, u: Tensor) -> Tensor:
        return self.from_frame(x, u)  # it is its own transpose

    def _project_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self.proju(x, z)

    @at_radius("x")
    def _point_defect(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return orthonormal.point_defect(x)

    random_naive = Manifold.random  # which is uniform here

    def _turn(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return X*Y - I and the logarithm of X*Y, for square matrices."""
        offset = nan_where(self._have_no_geodesic(x, y), x.mH @ (y - x))
        return offset, rotation_log1p(offset)

    def _have_no_geodesic(self, x: Tensor, y: Tensor) -> Tensor:
        outside = orthonormal.either_is_outside(x, y)
        return outside if x.is_complex() else outside | orthonormal.is_reflection(x.mT @ y)

    def _project_and_scale(self, x: Tensor, u: Tensor, rotation_scale: float) -> Tensor:
        if rotation_scale == 1:
            return orthonormal.project_tangent(x, u)
        return orthonormal.scale_rotation(x, u, rotation_scale)[0]

    @at_radius("x")
    @shortcut_for("egrad2rgrad", "inner", "component_inner")
    def _gradient_with_square(self, x: Tensor, egrad: Tensor) -> tuple[Tensor, Tensor | None]:
        beta = self.rotation_weight
        if beta == 1:
            return super()._gradient_with_square(x, egrad)
        gradient, twice = orthonormal.scale_rotation(x, egrad, 1 / beta)
        ambient, turning = real_trace_product(gradient, gradient), real_trace_product(twice, twice)
        # Where the gradient is mere rounding error, the difference could fall below its bound, and below 0.
        square = ambient.add(turning, alpha=(beta - 1) / (2 * beta) ** 2)
        return gradient, square.maximum(min(beta, 1) * ambient)

    def _fill_origin(self, zeros: Tensor, seed: int | None) -> None:
        orthonormal.fill_origin(zeros)
        zeros.mul_(self.radius)


class EuclideanStiefel(Stiefel):
    """The `Stiefel` manifold with the Euclidean metric Re tr(U*V). `Stiefel(canonical=False)` makes one.

    Args:
        canonical: False or None. It is accepted so that `Stiefel` can pass its arguments on.
        retraction: "qr", "polar", "cayley" or "exp", as described under `Stiefel`.
        radius: The length of every column.

    Examples:
        >>> turn = torch.tensor([[0.0, -1.0], [1.0, 0.0]])
        >>> rt.EuclideanStiefel().inner(torch.eye(2), turn)
        tensor(2.)
    """

    rotation_weight = 1.0
    second_order: ClassVar[tuple[str, ...]] = ("polar",)
    settings: ClassVar[tuple[str, ...]] = ("retraction", "radius")


class EuclideanStiefelExact(EuclideanStiefel):
    """A `EuclideanStiefel` whose retraction is the exponential map, as with `retraction="exp"`.

    Args:
        canonical: False or None, as in `EuclideanStiefel`.
        radius: The length of every column.

    Examples:
        >>> turn = torch.tensor([[0.0, -1.0], [1.0, 0.0]])
        >>> rt.EuclideanStiefelExact().retr(torch.eye(2), turn)  # a rotation by 1 radian
        tensor([[ 0.5403, -0.8415],
                [ 0.8415,  0.5403]])
    """

    settings = ("retraction", "radius")

    def __init__(self, canonical: bool | None = None, *, radius: float = 1.0) -> None:
        super().__init__(canonical, retraction="exp", radius=radius)


class CanonicalStiefel(Stiefel):
    """The `Stiefel` manifold with the canonical metric Re tr(U*(I - XX*/2)V). `Stiefel()` makes one.

    Args:
        canonical: True or None. It is accepted so that `Stiefel` can pass its arguments on.
        retraction: "qr", "polar", "cayley" or "exp", as described under `Stiefel`.
        radius: The length of every column.

    Examples:
        >>> turn = torch.tensor([[0.0, -1.0], [1.0, 0.0]])
        >>> rt.CanonicalStiefel().inner(torch.eye(2), turn)  # half of the Euclidean metric's
        tensor(1.)
    """

    rotation_weight = orthonormal.CANONICAL_WEIGHT
    second_order = ("cayley",)
    settings = ("retraction", "radius")


@register_kernel(EuclideanStiefel, CanonicalStiefel)
def _kernel(manifold: Stiefel, shape: torch.Size, dtype: torch.dtype) -> KernelGeometry | None:
    formulas = MatrixFormulas("riemtorch.kernels.cpu.geometry.stiefel", "riemtorch.kernels.triton.stiefel")
    constants = Constants(rotation_weight=manifold.rotation_weight, norm=manifold.radius)
    return KernelGeometry(formulas, constants) if manifold.retraction == "qr" else None
