"""The stereographic model with its gyrovector algebra."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from riemtorch.linalg import dot, safe_sqrt
from riemtorch.manifolds.base import keep_or_drop
from riemtorch.manifolds.internals.axis import along_dim, with_rank
from riemtorch.manifolds.internals.tunable import AS_IS, Encoding, Number
from riemtorch.manifolds.stereographic import mobius
from riemtorch.manifolds.stereographic.curvature import Curvature
from riemtorch.manifolds.stereographic.geometry import StereographicGeometry
from riemtorch.manifolds.stereographic.midpoint import midpoint, reduced_axes

# Flat space is a sphere of infinite radius. In `sproj` and its inverse this one stands in.
_FLAT_RADIUS = 2.0**24


class Stereographic(StereographicGeometry):
    """The vectors with 1 + k|x|² > 0: the space of constant curvature k, of either sign or zero.

    For k < 0 that is the Poincaré ball, and for k > 0 a sphere less the pole that it is projected
    from. The metric is λ² u·v with λ = 2/(1 + k|x|²), so at k = 0 distances are 2|x - y|. The
    retraction is x + u kept inside the rim (first order), or with `retraction="exp"` the exponential map, which
    is the one to use around a sphere's pole. `transp` is parallel transport. A learned k may cross zero.

    k may be a batch that broadcasts against the points. `dim` names the axis of the coordinates. `project=False`
    leaves out the final step back inside the rim, so that a result may round onto the rim.
    """

    _no_matrix_products = True
    symbol, positive = "k", False
    encodings: ClassVar[dict[str, Encoding]] = {"k": AS_IS}
    settings: ClassVar[tuple[str, ...]] = ("k", "retraction")

    def __init__(self, k: Number = 0.0, learnable: bool = False, *, retraction: str = "add") -> None:
        super().__init__(k, learnable, retraction)

    @property
    def k(self) -> Tensor:
        """The curvature."""
        return super().__getattr__("k") if self._fixed is None else self.as_tensor()

    @property
    def radius(self) -> Tensor:
        """1/√|k|."""
        return self.as_tensor(lambda k: math.inf if isinstance(k, float) and k == 0 else abs(k) ** -0.5)

    @along_dim
    def mobius_add(self, x: Tensor, y: Tensor, *, project: bool = True) -> Tensor:
        """x ⊕ y: the image of y under the translation that takes the origin to x."""
        curvature = self._curvature(x)
        return self._finish(mobius.add(curvature, x, y, curvature.room(x), curvature.room(y)), project)

    @along_dim
    def mobius_sub(self, x: Tensor, y: Tensor, *, project: bool = True) -> Tensor:
        """x ⊕ -y."""
        return self.mobius_add(x, -y, project=project)

    @along_dim
    def mobius_coadd(self, x: Tensor, y: Tensor, *, project: bool = True) -> Tensor:
        """x ⊞ y = x ⊕ gyr[x, -y]y, which is commutative, and which `mobius_sub` undoes."""
        curvature = self._curvature(x)
        xx, yy = curvature.k * dot(x, x), curvature.k * dot(y, y)
        a, b = curvature.room(x), curvature.room(y)
        denominator = curvature.choose(lambda: 1 - xx * yy, lambda: a + b - a * b)
        at_pole = denominator == 0
        return self._finish(
            (b * x + a * y) / denominator.masked_fill(at_pole, torch.finfo(x.dtype).eps), project
        )

    @along_dim
    def mobius_cosub(self, x: Tensor, y: Tensor, *, project: bool = True) -> Tensor:
        """x ⊞ -y, which undoes `mobius_add`."""
        return self.mobius_coadd(x, -y, project=project)

    @along_dim
    def mobius_scalar_mul(self, r: Number, x: Tensor, *, project: bool = True) -> Tensor:
        """r ⊗ x: the point r times as far from the origin."""
        return self.expmap0(r * self.logmap0(x), project=project)

    @along_dim
    def mobius_pointwise_mul(self, w: Tensor, x: Tensor, *, project: bool = True) -> Tensor:
        """`mobius_matvec` with the diagonal matrix of w."""
        return self.mobius_scalar_mul(w, x, project=project)

    def mobius_matvec(self, m: Tensor, x: Tensor, *, dim: int = -1, project: bool = True) -> Tensor:
        """Apply an (out, in) matrix, or a batch of them, in the tangent space at the origin."""
        if m.ndim < 2 or (m.ndim > 2 and dim not in (-1, x.ndim - 1)):
            raise ValueError(
                f"m must be a matrix, or with dim=-1 a batch of them; got shape {tuple(m.shape)} and dim={dim}"
            )
        dim = dim if dim < 0 else dim - x.ndim
        space = self._with_last(dim, x.ndim)
        u = space.logmap0(x.movedim(dim, -1))
        if m.ndim > 2:
            return space.expmap0((m @ u.unsqueeze(-1)).squeeze(-1), project=project)
        return space.expmap0(u @ m.mT, project=project).movedim(-1, dim)

    def mobius_fn_apply(
        self,
        fn: Callable[..., Tensor],
        x: Tensor,
        *args: Any,
        dim: int = -1,
        project: bool = True,
        **kwargs: Any,
    ) -> Tensor:
        """Apply `fn(·, *args, **kwargs)` in the tangent space at the origin."""
        return self.expmap0(fn(self.logmap0(x, dim=dim), *args, **kwargs), dim=dim, project=project)

    def mobius_fn_apply_chain(
        self, x: Tensor, *fns: Callable[[Tensor], Tensor], project: bool = True, dim: int = -1
    ) -> Tensor:
        """Apply the functions in turn, on one visit to the tangent space at the origin."""
        u = self.logmap0(x, dim=dim)
        for fn in fns:
            u = fn(u)
        return self.expmap0(u, dim=dim, project=project) if fns else x

    @along_dim
    def gyration(self, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
        """gyr[x, y]z: the rotation for which x ⊕ (y ⊕ z) = (x ⊕ y) ⊕ gyr[x, y]z."""
        curvature = self._curvature(x)
        return mobius.rotate(curvature, -y, x, z, curvature.room(y), curvature.room(x))

    @along_dim
    def antipode(self, x: Tensor) -> Tensor:
        """The farthest point on a sphere, and -x if k ≤ 0."""
        return self._curvature(x).antipode(x)

    @along_dim
    def geodesic(self, t: Number, x: Tensor, y: Tensor) -> Tensor:
        """The shortest geodesic that is at x when t = 0, and at y when t = 1."""
        t = t if isinstance(t, Tensor) else x.new_full((), t)
        # Hyperbolic geodesics diverge, and rounding errors with them, so start from the nearer end.
        turned = (t > 0.5) & (self._curvature(x).k < 0)
        start, end = torch.where(turned, y, x), torch.where(turned, x, y)
        return self.expmap(start, torch.where(turned, 1 - t, t) * self.logmap(start, end))

    @along_dim
    def geodesic_unit(self, t: Number, x: Tensor, u: Tensor, *, project: bool = True) -> Tensor:
        """The point at distance t from x in the direction of u."""
        return self.expmap(x, t * self.from_frame(x, u / _length_or_one(u)), project=project)

    @along_dim
    def dist2plane(
        self,
        x: Tensor,
        p: Tensor,
        a: Tensor,
        *,
        keepdim: bool = False,
        signed: bool = False,
        scaled: bool = False,
    ) -> Tensor:
        """The distance from x to the geodesic hyperplane through p with normal a.

        If `signed` it is negative on the side that a points away from. `scaled` multiplies it by √(a·a).
        """
        curvature, length = self._curvature(x), _length_or_one(a)
        room, normal = curvature.room(x), a / length
        heading, gap = mobius.fraction(curvature, -p, x, curvature.room(p), room)
        offset = 2 * heading / room
        sine = dot(offset, normal)

        def cos_squared() -> Tensor:
            within = offset - sine * normal
            return (2 * gap / room - 1) ** 2 + curvature.k * dot(within, within)

        distance = curvature.arc(sine, cos_squared)
        distance = distance if signed else distance.abs()
        return keep_or_drop(distance * length if scaled else distance, keepdim)

    def weighted_midpoint(
        self,
        xs: Tensor,
        weights: Tensor | None = None,
        *,
        reducedim: int | Sequence[int] | None = None,
        dim: int = -1,
        keepdim: bool = False,
        lincomb: bool = False,
        posweight: bool = False,
        project: bool = True,
    ) -> Tensor:
        """The gyromidpoint over the axes `reducedim`, by default all but `dim`.

        `weights` broadcasts against xs less its axis `dim`. `lincomb` multiplies the midpoint, by ⊗, with
        their sum. `posweight` reads a negative weight as a positive one on the antipode. Without it,
        weights of mixed sign may have their midpoint beyond infinity, and then give a point at the rim.
        """
        weights = xs.new_ones(()) if weights is None else weights.to(xs.dtype)
        rank = max(xs.ndim, weights.ndim + 1, len(self.batch_shape))
        xs, weights = with_rank(xs, rank).movedim(dim, -1), with_rank(weights, rank - 1).unsqueeze(-1)
        axes, space = reduced_axes(reducedim, dim, rank), self._with_last(dim, rank)
        if any(((1,) * rank + self.batch_shape)[axis - rank] != 1 for axis in axes):
            raise ValueError(
                f"points of different curvatures have no midpoint: {self.symbol} has shape {self.batch_shape}, "
                f"so leave the axes along which it varies out of reducedim={reducedim}"
            )
        if posweight:
            negative = weights < 0
            xs, weights = (
                torch.where(negative, space.antipode(xs), xs),
                torch.where(negative, -weights, weights),
            )
        point, total = midpoint(
            space._curvature(xs), xs, weights, [axis - (axis > dim % rank) for axis in axes]
        )
        if lincomb:
            point = space.mobius_scalar_mul(total, space._finish(point, True), project=False)
        point = space._finish(point, project).movedim(-1, dim)
        return point if keepdim else point.squeeze(tuple(axes))

    @along_dim
    def sproj(self, x: Tensor) -> Tensor:
        """The point for x on the sphere or hyperboloid of this radius, with x's last coordinate along the axis."""
        curvature, height = self._curvature(x), x[..., -1:] / self._embedding_radius(x)
        # 1 + height cancels toward the pole, so there the mirror image is projected, and inverted.
        lower = (height < -0.5) & (curvature.k > 0)
        point = x[..., :-1] / (1 + torch.where(lower, -height, height))
        return curvature.choose(lambda: torch.where(lower, -curvature.antipode(point), point), lambda: point)

    @along_dim
    def inv_sproj(self, x: Tensor) -> Tensor:
        """The inverse of `sproj`, with one coordinate more."""
        factor = self.lambda_x(x, keepdim=True)
        return torch.cat([factor * x, (factor - 1) * self._embedding_radius(x)], -1)

    def _curvature(self, like: Tensor) -> Curvature:
        return Curvature.of(self.number_for(like))

    def _embedding_radius(self, like: Tensor) -> Number:
        k = self._curvature(like).k
        if isinstance(k, Tensor):
            return k.abs().masked_fill(k == 0, 1).rsqrt().masked_fill(k == 0, _FLAT_RADIUS)
        return abs(k) ** -0.5 if k else _FLAT_RADIUS


class StereographicExact(Stereographic):
    """`Stereographic` with `retraction="exp"`."""

    settings: ClassVar[tuple[str, ...]] = ("k", "retraction")

    def __init__(self, k: Number = 0.0, learnable: bool = False) -> None:
        super().__init__(k, learnable, retraction="exp")


def _length_or_one(u: Tensor) -> Tensor:
    length = safe_sqrt(dot(u, u))
    return length.masked_fill(length == 0, 1)
