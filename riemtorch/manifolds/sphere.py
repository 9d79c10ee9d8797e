"""The sphere."""

import math
from collections.abc import Hashable

import torch
from torch import Tensor

from riemtorch.kernels import Constants, KernelGeometry, register_kernel
from riemtorch.kernels.geometry import sphere
from riemtorch.linalg import series
from riemtorch.linalg.masks import may_be_below
from riemtorch.linalg.subspaces import project_rows, projector_onto
from riemtorch.linalg.transforms import is_tracked, with_value
from riemtorch.linalg.vectors import normalize, real_dot, safe_sqrt
from riemtorch.manifolds.base import Hessian, Manifold
from riemtorch.manifolds.formulas.pairwise import Gaps, distances_by_product
from riemtorch.manifolds.internals.arguments import Device, Size, as_retraction
from riemtorch.manifolds.internals.axis import keep_or_drop
from riemtorch.manifolds.internals.radius import WithRadius, at_radius
from riemtorch.manifolds.internals.subclasses import shortcut_for


class Sphere(WithRadius):
    """The real or complex vectors with |x| = `radius`, with the Euclidean metric Re Σ conj(u)·v.

    `transp` is parallel transport; with the retraction "normalize", `retr_transp` only projects. Between antipodes,
    where all directions are equally short, `logmap` and the gradient of the distance take the same fixed one. For a
    sphere in a subspace, the buffer `projector` holds the n×n projector onto that subspace.

    Args:
        intersection: An n×k matrix. Points are kept in the span of its columns.
        complement: An n×k matrix. Points are kept orthogonal to its columns. It cannot be combined with
            `intersection`.
        retraction: "normalize" for radius·(x + u)/|x + u| (second order), or "exp" for the exponential map.
        radius: The length of every point.

    Examples:
        >>> sphere = rt.Sphere()
        >>> sphere.projx(torch.tensor([3.0, 4.0]))
        tensor([0.6000, 0.8000])
        >>> sphere.dist(torch.tensor([1.0, 0.0]), torch.tensor([0.0, 1.0]))  # π/2
        tensor(1.5708)
    """

    _no_matrix_products = True
    ndim = 1
    compact = allows_complex = True
    settings = ("retraction", "radius")
    projector: Tensor | None

    def __init__(
        self,
        intersection: Tensor | None = None,
        complement: Tensor | None = None,
        *,
        retraction: str = "normalize",
        radius: float = 1.0,
    ) -> None:
        super().__init__()
        self.retraction = as_retraction(retraction, "normalize", "exp")
        self.reversible = retraction == "exp"
        self.register_buffer("projector", _checked_projector(intersection, complement))
        self.allows_real = self.projector is None or not self.projector.is_complex()
        self._given_projector = self.projector  # no buffer, so that `to_empty` leaves it
        self._set_radius(radius)

    def reset_parameters(self) -> None:
        """Set the projector to the constructor's, as is needed after `to_empty`."""
        if self.projector is not None and self._given_projector is not None:
            self.projector = self._given_projector.to(self.projector)

    @property
    def retraction_order(self) -> float:
        return math.inf if self.retraction == "exp" else 2

    @property
    def _stacking_key(self) -> Hashable:
        return super()._stacking_key if self.projector is None else self

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.projector is None else ", in a subspace")

    def _shape_problem(self, shape: torch.Size) -> str | None:
        if self.projector is not None and shape[-1:] != self.projector.shape[-1:]:
            return f"a point has {len(self.projector)} entries, one for each row of the subspace's matrix"
        return super()._shape_problem(shape)

    @at_radius("x", 1)
    def projx(self, x: Tensor) -> Tensor:
        if self.projector is None:
            return normalize(x)
        inside = self._in_subspace(normalize(x))
        lost = real_dot(inside, inside) <= torch.finfo(x.dtype).eps ** 2
        # Project again, as little but rounding error is left of an x that is all but orthogonal.
        return self._finish(torch.where(lost, self._freest_axis(torch.zeros_like(x)), inside))

    @at_radius("x")
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self._in_subspace(u - real_dot(x, u) * x)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(x, u)

    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self.proju(x, z)

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        products, _ = torch.broadcast_tensors(real_dot(u, u if v is None else v), x[..., :1])
        return keep_or_drop(products, keepdim)

    @at_radius("x u", 1)
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.expmap(x, u) if self.retraction == "exp" else self._finish(x + u)

    @at_radius("x u", 1, 0)
    @shortcut_for("transp")
    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        y = self.retr(x, u)
        if self.retraction == "exp":
            # Along the geodesic itself, which past half a turn is not the shortest way to y.
            square = real_dot(u, u)
            v = v - real_dot(u, v) * (
                series.sin_ratio(square) * x + series.sin_ratio(square / 4) ** 2 / 2 * u
            )
        return y, self.proju(y, v)

    @at_radius("x u", 1)
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        square = real_dot(u, u)
        return self._finish(series.cos(square) * x + series.sin_ratio(square) * u)

    @at_radius("x u", 1)
    def acc(self, x: Tensor, u: Tensor) -> Tensor:
        return -real_dot(u, u) * x

    @at_radius("x egrad")
    @shortcut_for("acc")
    def hessian_at(self, x: Tensor, egrad: Tensor) -> Hessian:
        normal = real_dot(x, egrad)
        return lambda z, response: self._egrad2frame(x, response.addcmul(normal, z, value=-1))

    @at_radius("x y", 1)
    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        w, cosine = self._split(x, y)
        return keep_or_drop(self._angle(x, w, real_dot(w, w), cosine), keepdim)

    @at_radius("x y", 2)
    @shortcut_for("logmap", "inner")
    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        w, cosine = self._split(x, y)
        square, near = real_dot(w, w), cosine > math.sqrt(0.5)
        tan_squared = square / cosine.masked_fill(~near, 1).square()
        of_near = series.atan_ratio(tan_squared).square() * tan_squared
        return keep_or_drop(torch.where(near, of_near, self._angle(x, w, square, cosine).square()), keepdim)

    @at_radius("x y", 1)
    @shortcut_for("dist", "proju")
    def cdist(self, x: Tensor, y: Tensor) -> Tensor:
        return distances_by_product(self, x, y, _squared_sines)

    @at_radius("x y", 1)
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        w, cosine = self._split(x, y)
        square, near = real_dot(w, w), cosine > math.sqrt(0.5)
        near_cosine = cosine.masked_fill(~near, 1)
        return torch.where(
            near,
            series.atan_ratio(square / near_cosine**2) / near_cosine * w,
            self._angle(x, w, square, cosine) * self._heading(x, w),
        )

    @at_radius("x y")
    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        w, cosine = self._split(x, y)
        near, heading = cosine > 0, self._heading(x, w)
        return v - torch.where(
            near,
            real_dot(w, v) * (x + w / (1 + cosine.masked_fill(~near, 1))),
            real_dot(w, v) * x + (1 - cosine) * real_dot(heading, v) * heading,
        )

    _point_defect = at_radius("x")(Manifold._point_defect)
    random_uniform = Manifold.random

    def _blank(self, size: tuple[Size, ...], dtype: torch.dtype | None, device: Device) -> Tensor:
        return super()._blank(size, dtype or self.dtype, device)

    def _in_subspace(self, v: Tensor) -> Tensor:
        return v if self.projector is None else project_rows(self.projector, v)

    def _finish(self, x: Tensor) -> Tensor:
        """Project onto the subspace and normalise, so that rounding errors do not accumulate over steps."""
        return normalize(self._in_subspace(x))

    def _freest_axis(self, x: Tensor) -> Tensor:
        """Return the coordinate axis that has the longest part inside the subspace and orthogonal to x."""
        taken = x.abs().square()
        if self.projector is not None:
            taken = taken - self.projector.diagonal().real.to(taken)
        return (torch.arange(x.shape[-1], device=x.device) == taken.argmin(-1, keepdim=True)).to(x.dtype)

    def _split(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the part of y that is orthogonal to x, and x·y. Projecting y ∓ x keeps digits that y would lose."""
        cosine = real_dot(x, y)
        return self.proju(x, torch.addcmul(y, cosine.detach().sign(), x, value=-1)), cosine

    def _angle(self, x: Tensor, w: Tensor, square: Tensor, cosine: Tensor) -> Tensor:
        """Return the angle from the results of `_split`.

        Between antipodes |w| has no derivative, so it takes that of w's part along the fixed direction.
        """
        sine = safe_sqrt(square)
        if is_tracked(square) and may_be_below(square, _noise(square)):
            fixed = self._fixed_tangent(x.detach())
            along = real_dot(fixed, w) * real_dot(fixed, fixed).clamp_min(_noise(square)).rsqrt()
            sine = torch.where((square <= _noise(square)) & (cosine < 0), with_value(along, sine), sine)
        return torch.atan2(sine, cosine)

    def _fixed_tangent(self, x: Tensor) -> Tensor:
        return 1j * x if x.is_complex() else self.proju(x, self._freest_axis(x))

    def _heading(self, x: Tensor, w: Tensor) -> Tensor:
        """Return w/|w|, or a fixed unit tangent where w is only rounding error."""
        square = real_dot(w, w)
        heading = normalize(torch.where(square > _noise(square), w, self._fixed_tangent(x)))
        # Next to an antipode w is mostly rounding error, which need not be tangent.
        return normalize(self.proju(x, heading))


class SphereExact(Sphere):
    """A `Sphere` whose retraction is the exponential map, as with `retraction="exp"`.

    Args:
        intersection: An n×k matrix. Points are kept in the span of its columns.
        complement: An n×k matrix. Points are kept orthogonal to its columns. It cannot be combined with
            `intersection`.
        radius: The length of every point.

    Examples:
        >>> rt.SphereExact().retr(torch.tensor([1.0, 0.0]), torch.tensor([0.0, 1.0]))  # cos 1, sin 1
        tensor([0.5403, 0.8415])
    """

    settings = ("retraction", "radius")

    def __init__(
        self, intersection: Tensor | None = None, complement: Tensor | None = None, *, radius: float = 1.0
    ) -> None:
        super().__init__(intersection, complement, retraction="exp", radius=radius)


def _noise(square: Tensor) -> float:
    """Return the |w|² that rounding leaves between antipodes whose lengths barely pass the point check."""
    return torch.finfo(square.dtype).eps ** 2.5


def _checked_projector(intersection: Tensor | None, complement: Tensor | None) -> Tensor | None:
    if intersection is not None and complement is not None:
        raise TypeError("intersection and complement each define the subspace: give only one of them")
    name, columns = ("intersection", intersection) if complement is None else ("complement", complement)
    if columns is None:
        return None
    if not isinstance(columns, Tensor):
        raise TypeError(f"{name} must be a tensor of shape (n, k); got {columns!r}")
    if columns.ndim != 2:
        raise ValueError(
            f"{name} must be one n×k matrix; got shape {tuple(columns.shape)}. Give a single direction "
            "as a column, and make one Sphere for each subspace of a batch"
        )
    if columns.requires_grad:
        raise ValueError(f"{name} requires grad, but the subspace is fixed: pass {name}.detach()")
    if columns.is_meta:
        raise ValueError(
            f'{name} is on the meta device, and its values are needed: make it with device="cpu"'
        )
    if not columns.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity: give finite columns")
    projector = projector_onto(columns * 1.0, complement is not None)  # integers become floats
    dimension = round(projector.diagonal().real.float().sum().item())
    if dimension < (1 if columns.is_complex() else 2):
        raise ValueError(
            f"{name} leaves a subspace of dimension {dimension}, in which a unit vector cannot move: "
            f"give {'more' if complement is None else 'fewer'} independent columns"
        )
    return projector


def _squared_sines(x: Tensor, y: Tensor) -> Gaps:
    cosine = normalize(x) @ normalize(y).mT  # a length that is off by a rounding would pass for an angle
    return Gaps(1 - cosine.square(), 1.0, lambda square: torch.atan2(square.sqrt(), cosine))


@register_kernel(Sphere)
def _kernel(manifold: Sphere, shape: torch.Size, dtype: torch.dtype) -> KernelGeometry | None:
    plain = manifold.retraction == "normalize" and manifold.projector is None
    return KernelGeometry(sphere.FORMULAS, Constants(norm=manifold.radius)) if plain else None
