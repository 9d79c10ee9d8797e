"""The stereographic model with its gyrovector algebra."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from riemtorch.linalg import dot, safe_sqrt
from riemtorch.manifolds.internals.axis import along_dim, keep_or_drop, with_rank
from riemtorch.manifolds.internals.tunable import AS_IS, Encoding, Number
from riemtorch.manifolds.stereographic import mobius
from riemtorch.manifolds.stereographic.curvature import Curvature
from riemtorch.manifolds.stereographic.geometry import StereographicGeometry
from riemtorch.manifolds.stereographic.midpoint import midpoint, reduced_axes

# Flat space is a sphere of infinite radius. In `sproj` and its inverse this one stands in.
_FLAT_RADIUS = 2.0**24


class Stereographic(StereographicGeometry):
    """The space of constant curvature k, of either sign or zero, as the vectors with 1 + k|x|² > 0.

    For k < 0 that is the Poincaré ball. For k > 0 it is a sphere, without the pole that it is projected from. The
    metric is λ² u·v with λ = 2/(1 + k|x|²), so at k = 0 distances are 2|x - y|. `transp` is parallel transport.

    Most methods take `dim`, the axis of the coordinates. Those that take `project` end by moving their result
    inside the ball; with `project=False` it may round onto the boundary.

    Args:
        k: The curvature: a number, or a tensor that broadcasts against the points and has size 1 along their
            coordinates.
        learnable: Whether k is a parameter of this module, to be trained. It may cross zero.
        retraction: "add" for x + u kept inside the ball (first order), or "exp" for the exponential map, which is
            the one to use near a sphere's missing pole.

    Examples:
        >>> spaces = rt.Stereographic(k=torch.tensor([[-1.0], [0.0], [1.0]]))
        >>> spaces.dist0(torch.tensor([0.5, 0.0]))  # 2·artanh(1/2), 1, 2·arctan(1/2)
        tensor([1.0986, 1.0000, 0.9273])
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
        """The radius 1/√|k| of the ball or sphere."""
        return self.as_tensor(lambda k: math.inf if isinstance(k, float) and k == 0 else abs(k) ** -0.5)

    @along_dim
    def mobius_add(self, x: Tensor, y: Tensor, *, project: bool = True) -> Tensor:
        """Return the Möbius sum x ⊕ y: the image of y under the translation that takes the origin to x."""
        curvature = self._curvature(x)
        return self._finish(mobius.add(curvature, x, y, curvature.room(x), curvature.room(y)), project)

    @along_dim
    def mobius_sub(self, x: Tensor, y: Tensor, *, project: bool = True) -> Tensor:
        """Return the Möbius difference x ⊕ -y."""
        return self.mobius_add(x, -y, project=project)

    @along_dim
    def mobius_coadd(self, x: Tensor, y: Tensor, *, project: bool = True) -> Tensor:
        """Return the Möbius cosum x ⊞ y = x ⊕ gyr[x, -y]y. It is commutative, and `mobius_sub` undoes it."""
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
        """Return the Möbius codifference x ⊞ -y, which undoes `mobius_add`."""
        return self.mobius_coadd(x, -y, project=project)

    @along_dim
    def mobius_scalar_mul(self, r: Number, x: Tensor, *, project: bool = True) -> Tensor:
        """Return r ⊗ x: the point on the ray through x that is r times as far from the origin."""
        return self.expmap0(r * self.logmap0(x), project=project)

    @along_dim
    def mobius_pointwise_mul(self, w: Tensor, x: Tensor, *, project: bool = True) -> Tensor:
        """Return `expmap0(w * logmap0(x))`, which is `mobius_matvec` with the diagonal matrix of w."""
        return self.mobius_scalar_mul(w, x, project=project)

    def mobius_matvec(self, m: Tensor, x: Tensor, *, dim: int = -1, project: bool = True) -> Tensor:
        """Return `expmap0(m @ logmap0(x))`, for a matrix m of shape (out, in) or a batch of them."""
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
        """Return `expmap0(fn(logmap0(x), *args, **kwargs))`."""
        return self.expmap0(fn(self.logmap0(x, dim=dim), *args, **kwargs), dim=dim, project=project)

    def mobius_fn_apply_chain(
        self, x: Tensor, *fns: Callable[[Tensor], Tensor], project: bool = True, dim: int = -1
    ) -> Tensor:
        """Apply the functions in turn, between one `logmap0` and one `expmap0`."""
        u = self.logmap0(x, dim=dim)
        for fn in fns:
            u = fn(u)
        return self.expmap0(u, dim=dim, project=project) if fns else x

    @along_dim
    def gyration(self, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
        """Return gyr[x, y]z, where gyr[x, y] is the rotation with x ⊕ (y ⊕ z) = (x ⊕ y) ⊕ gyr[x, y]z."""
        curvature = self._curvature(x)
        return mobius.rotate(curvature, -y, x, z, curvature.room(y), curvature.room(x))

    @along_dim
    def antipode(self, x: Tensor) -> Tensor:
        """Return the point that is farthest from x if k > 0, and -x otherwise."""
        return self._curvature(x).antipode(x)

    @along_dim
    def geodesic(self, t: Number, x: Tensor, y: Tensor) -> Tensor:
        """Return the point at time t of the shortest geodesic that is at x when t = 0, and at y when t = 1."""
        t = t if isinstance(t, Tensor) else x.new_full((), t)
        # Hyperbolic geodesics diverge, and rounding errors with them, so start from the nearer end.
        turned = (t > 0.5) & (self._curvature(x).k < 0)
        start, end = torch.where(turned, y, x), torch.where(turned, x, y)
        return self.expmap(start, torch.where(turned, 1 - t, t) * self.logmap(start, end))

    @along_dim
    def geodesic_unit(self, t: Number, x: Tensor, u: Tensor, *, project: bool = True) -> Tensor:
        """Return the point at distance t from x in the direction of u."""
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
        """Return the distance from x to the geodesic hyperplane through p with normal a.

        Args:
            x: The points.
            p: A point of the hyperplane.
            a: The normal vector at `p`, of any length.
            keepdim: Whether the result keeps the axis of the coordinates, with size 1.
            signed: Whether the distance is negative on the side that `a` points away from.
            scaled: Whether to multiply the distance by the Euclidean length of `a`.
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
        """Return the weighted gyromidpoint of points, an average that has a closed form.

        Args:
            xs: The points.
            weights: Weights that broadcast against `xs` without its axis `dim`. None means equal weights.
            reducedim: The axes to average over, along which k must not vary. None means all but `dim`.
            dim: The axis of the coordinates.
            keepdim: Whether the result keeps the axes `reducedim`, with size 1.
            lincomb: Whether to multiply the midpoint by the sum of the weights, with `mobius_scalar_mul`.
            posweight: Whether to read a negative weight as a positive one on the antipode. Otherwise weights of
                mixed sign may have no midpoint inside the ball, and then give a point at its boundary.
            project: Whether to move a result that has rounded onto the boundary back inside.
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
        """Project x from the sphere or hyperboloid of this radius, along the axis of its last coordinate."""
        curvature, height = self._curvature(x), x[..., -1:] / self._embedding_radius(x)
        # 1 + height cancels toward the pole, so there the mirror image is projected, and inverted.
        lower = (height < -0.5) & (curvature.k > 0)
        point = x[..., :-1] / (1 + torch.where(lower, -height, height))
        return curvature.choose(lambda: torch.where(lower, -curvature.antipode(point), point), lambda: point)

    @along_dim
    def inv_sproj(self, x: Tensor) -> Tensor:
        """Map x to the sphere or hyperboloid of this radius, with one more coordinate. It undoes `sproj`."""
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
    """A `Stereographic` whose retraction is the exponential map, as with `retraction="exp"`.

    Args:
        k: The curvature, as in `Stereographic`.
        learnable: Whether k is a parameter of this module, to be trained.

    Examples:
        >>> rt.StereographicExact(k=-1.0).retr(torch.zeros(2), torch.tensor([1.0, 0.0]))  # tanh 1
        tensor([0.7616, 0.0000])
    """

    settings: ClassVar[tuple[str, ...]] = ("k", "retraction")

    def __init__(self, k: Number = 0.0, learnable: bool = False) -> None:
        super().__init__(k, learnable, retraction="exp")


def _length_or_one(u: Tensor) -> Tensor:
    length = safe_sqrt(dot(u, u))
    return length.masked_fill(length == 0, 1)
