"""The Riemannian geometry of the stereographic model."""

import math
from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from riemtorch.linalg import dot, safe_sqrt
from riemtorch.linalg.lengths import pairwise_lengths
from riemtorch.linalg.masks import may_be_below
from riemtorch.linalg.matrices import at_least_float32
from riemtorch.linalg.readable import can_branch_on
from riemtorch.linalg.transforms import is_tracked
from riemtorch.manifolds.internals.arguments import Device, Size, as_retraction
from riemtorch.manifolds.internals.axis import along_dim, keep_or_drop
from riemtorch.manifolds.internals.subclasses import overrides, shortcut_for
from riemtorch.manifolds.internals.tunable import Number, Tunable
from riemtorch.manifolds.stereographic import mobius
from riemtorch.manifolds.stereographic.curvature import RIM_ROUNDING, Curvature, boundary_margin
from riemtorch.tensors import ManifoldTensor

_STEEPEST = 128  # the gradient of a squared distance at the rim, times 1 + k|x|², with room to spare


class StereographicGeometry(Tunable):
    """The base class of `Stereographic`, with its metric and geodesics. The subclass adds Möbius operations.

    Args:
        number: The value from which the subclass derives the curvature: k, or c for `PoincareBall`.
        learnable: Whether that value is a parameter of this module, to be trained.
        retraction: "add" or "exp", as in `Stereographic`.

    Examples:
        >>> ball = rt.PoincareBall()
        >>> ball.dist0(ball.expmap0(torch.tensor([0.75, 0.0])))  # the metric at the origin doubles lengths
        tensor(1.5000)
    """

    _no_matrix_products = True
    ndim = 1

    def __init__(self, number: Number, learnable: bool, retraction: str) -> None:
        super().__init__(number, learnable)
        self.retraction = as_retraction(retraction, "add", "exp")
        self.reversible = retraction == "exp"

    @abstractmethod
    def _curvature(self, like: Tensor) -> Curvature: ...

    @property
    def retraction_order(self) -> float:
        return math.inf if self.retraction == "exp" else 1

    @along_dim
    def projx(self, x: Tensor) -> Tensor:
        return self._curvature(x).project(x)

    def _starting_points(self, x: Tensor) -> Tensor:
        """Put a vector that is outside the ball at half its radius. Near the rim, points change direction slowly."""
        points = self.projx(x)
        return torch.where(self._curvature(x).exact_room(x) > -RIM_ROUNDING, points, points / 2)

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Round points to a dtype and keep them inside the ball.

        A vector that was well outside stays there, so that a check still finds that it needs projecting.
        """
        x = at_least_float32(x)
        curvature = self._curvature(x)
        return torch.where(curvature.exact_room(x) > -RIM_ROUNDING, curvature.confine(x, dtype), x).to(dtype)

    def _widen(self, x: Tensor) -> Tensor:
        """Cast to float32. Points at the boundary move inward until their gradients fit the old dtype."""
        wide = x.float()
        least = max(2 * boundary_margin(wide.dtype), _STEEPEST / torch.finfo(x.dtype).max)
        room = self._curvature(wide).exact_room(wide).detach()
        return wide * ((1 - least) / (1 - room)).sqrt().masked_fill(
            (room >= least) | (room <= -RIM_ROUNDING), 1
        )

    @along_dim
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return torch.broadcast_tensors(x, u)[1]

    @along_dim
    def lambda_x(self, x: Tensor, *, keepdim: bool = False) -> Tensor:
        """Return the conformal factor λ = 2/(1 + k|x|²), by which the metric scales Euclidean lengths at x."""
        return keep_or_drop(2 / self._room(x), keepdim)

    @along_dim
    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self._curvature(x).exact_room(x, 0.5).square() * u

    @along_dim
    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        return keep_or_drop(dot(u, u if v is None else v) / self._curvature(x).room(x, 0.5).square(), keepdim)

    @shortcut_for("inner")
    def component_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        return dot(u, u if v is None else v) / self._curvature(x).exact_room(x, 0.5).square()

    @along_dim
    def norm(self, x: Tensor, u: Tensor, *, keepdim: bool = False) -> Tensor:
        return safe_sqrt(self.inner(x, u, keepdim=keepdim))

    @along_dim
    def retr(self, x: Tensor, u: Tensor, *, project: bool = True) -> Tensor:
        return (
            self.expmap(x, u, project=project) if self.retraction == "exp" else self._finish(x + u, project)
        )

    @along_dim
    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor, *, project: bool = True) -> tuple[Tensor, Tensor]:
        y = self.retr(x, u) if project else self.retr(x, u, project=False)
        if overrides(self, StereographicGeometry, "transp"):
            return y, self.transp(x, y, v)
        curvature = self._curvature(x)
        return y, _transported(curvature, x, y, v, curvature.exact_room(x), curvature.exact_room(y))

    @along_dim
    def expmap(self, x: Tensor, u: Tensor, *, project: bool = True) -> Tensor:
        curvature = self._curvature(x)
        a = curvature.room(x)
        half = u / a
        square = dot(half, half)
        y = mobius.add(curvature, x, curvature.tan_ratio(square) * half, a, curvature.sec_squared(square))
        return self._finish(y, project)

    @along_dim
    def expmap0(self, u: Tensor, *, project: bool = True) -> Tensor:
        """Return `expmap` at the origin, where the length of u in the metric is 2|u|."""
        return self._finish(self._curvature(u).tan_ratio(dot(u, u)) * u, project)

    @along_dim
    def expmap_transp(
        self, x: Tensor, u: Tensor, v: Tensor, *, project: bool = True
    ) -> tuple[Tensor, Tensor]:
        y = self.expmap(x, u, project=project)
        return y, self.transp(x, y, v)

    @along_dim
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        curvature, e = self._curvature(x), y - x
        a, b = curvature.room(x), curvature.room(y)
        heading, gap = mobius.fraction(curvature, -x, y, a, b)
        ratio = curvature.arc_ratio(dot(e, e) / (a * b), lambda: gap / b)
        return a * ratio / (b.sqrt() * gap.sqrt()) * heading

    @along_dim
    def logmap0(self, x: Tensor) -> Tensor:
        """Return `logmap` from the origin to x."""
        return self._curvature(x).arctan_ratio(dot(x, x)) * x

    def toward_origin(self, x: Tensor) -> Tensor:
        return -self._room(x) * self.logmap0(x)

    @along_dim
    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        curvature, e = self._curvature(x), y - x
        a, b = curvature.room(x), curvature.room(y)
        sine = safe_sqrt(dot(e, e)) / (a.sqrt() * b.sqrt())
        return keep_or_drop(2 * curvature.arc(sine, _half_cos_squared(curvature, x, y, a, b)), keepdim)

    @along_dim
    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        curvature, e = self._curvature(x), y - x
        a, b = curvature.room(x), curvature.room(y)
        # Outside the ball the roots give NaN, where a·b would give a number.
        square = dot(e, e) / (a.sqrt() * b.sqrt()) ** 2
        ratio = curvature.arc_ratio(square, _half_cos_squared(curvature, x, y, a, b))
        return keep_or_drop(4 * square * ratio**2, keepdim)

    @along_dim
    def dist0(self, x: Tensor, *, keepdim: bool = False) -> Tensor:
        """Return the distance from the origin to x."""
        square = dot(x, x)
        return keep_or_drop(2 * safe_sqrt(square) * self._curvature(x).arctan_ratio(square), keepdim)

    def cdist(self, x: Tensor, y: Tensor) -> Tensor:
        if min(x.ndim, y.ndim) < 2 or x.shape[-1] != y.shape[-1] or math.prod(self.batch_shape[-2:]) > 1:
            return super().cdist(x, y)  # which says what is wrong
        curvature = self._curvature(x)
        a, b = curvature.room(x), curvature.room(y)
        sine = pairwise_lengths(x, y) / (a.sqrt() * b.sqrt().mT)
        if not curvature.may_be_positive:
            return 2 * curvature.arc(sine, lambda: 1 - curvature.k * sine.square())
        square = _cos_squared(curvature, pairwise_lengths(x / a, -y / b).square(), a, b.mT)
        if is_tracked(square) and can_branch_on(square) and (square <= torch.finfo(square.dtype).eps).any():
            return super().cdist(x, y)  # only `dist` has a gradient between antipodes
        return 2 * curvature.arc(sine, lambda: square)

    @along_dim
    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        curvature = self._curvature(x)
        return _transported(curvature, x, y, v, curvature.room(x), curvature.room(y))

    @along_dim
    def transp0(self, y: Tensor, u: Tensor) -> Tensor:
        """Move the tangent u from the origin to y by parallel transport."""
        return u * self._room(y)

    @along_dim
    def transp0back(self, y: Tensor, u: Tensor) -> Tensor:
        """Move the tangent u from y to the origin by parallel transport."""
        return u / self._room(y)

    def acc(self, x: Tensor, u: Tensor) -> Tensor:
        return 2 * self._curvature(x).k / self._room(x) * (2 * dot(x, u) * u - dot(u, u) * x)

    def to_frame(self, x: Tensor, u: Tensor) -> Tensor:
        return 2 / self._room(x) * u

    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self._room(x) / 2 * z

    def _egrad2frame(self, x: Tensor, u: Tensor) -> Tensor:
        return self.from_frame(x, u)

    def _project_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return z

    def random(
        self,
        *size: Size,
        mean: Number = 0.0,
        std: Number = 1.0,
        dtype: torch.dtype | None = None,
        device: Device = None,
        generator: torch.Generator | None = None,
    ) -> ManifoldTensor:
        """Return random points: `expmap0` of Gaussian vectors.

        Args:
            *size: The shape of the result: any batch axes, and then a point's.
            mean: The mean of each coordinate of those vectors.
            std: The root mean square of the noise's Euclidean length, whatever the dimension.
            dtype: The dtype of the result.
            device: The device of the result.
            generator: The source of the random numbers. None means torch's global one.
        """
        noise = self._blank(size, dtype, device).normal_(generator=generator)
        tangent = mean + noise * std / math.sqrt(noise.shape[-1])
        return ManifoldTensor(self.expmap0(tangent.to(noise.dtype)), self)

    random_normal = random

    def wrapped_normal(
        self,
        *size: Size,
        mean: Tensor,
        std: Number = 1.0,
        dtype: torch.dtype | None = None,
        device: Device = None,
        generator: torch.Generator | None = None,
    ) -> ManifoldTensor:
        """Draw from the wrapped normal distribution: `expmap` at `mean` of Gaussian tangents.

        Args:
            *size: The shape of the result: any batch axes, and then a point's.
            mean: The point at the distribution's centre.
            std: The standard deviation along each direction, measured in the metric.
            dtype: The dtype of the result.
            device: The device of the result.
            generator: The source of the random numbers. None means torch's global one.
        """
        noise = self._blank(size, dtype or mean.dtype, mean.device if device is None else device)
        noise, mean = (noise.normal_(generator=generator) * std).to(noise.dtype), mean.to(noise)
        mean = mean.expand(torch.broadcast_shapes(mean.shape, noise.shape[-1:]))
        return ManifoldTensor(self.expmap(mean, self.from_frame(mean, noise)), self)

    def _point_defect(self, x: Tensor) -> tuple[Tensor, Tensor]:
        # The set is open, so no tolerance can admit a point of the boundary.
        defect = torch.zeros_like(x[..., :1])
        return defect.masked_fill(self._curvature(x).exact_room(x) <= 0, math.inf), defect

    def _room(self, x: Tensor) -> Tensor:
        return self._curvature(x).room(x)

    def _finish(self, x: Tensor, project: bool) -> Tensor:
        return self._curvature(x).confine(x) if project else x

    def _fill_origin(self, zeros: Tensor, seed: int | None) -> None:
        pass


def _transported(curvature: Curvature, x: Tensor, y: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return b / a * mobius.rotate(curvature, x, y, v, a, b)


def _cos_squared(curvature: Curvature, across: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Return cos² of half the angle between points of a sphere, from |x/a + y/b|², the chord to the antipode."""
    return curvature.k * across + (1 / a + 1 / b - 1) ** 2


def _half_cos_squared(
    curvature: Curvature, x: Tensor, y: Tensor, a: Tensor, b: Tensor
) -> Callable[[], Tensor]:
    def cos_squared() -> Tensor:
        across = x / a + y / b
        square, eps = _cos_squared(curvature, dot(across, across), a, b), torch.finfo(across.dtype).eps
        if not (is_tracked(square) and may_be_below(square, eps)):
            return square
        # Between antipodes that chord has no direction. This form of it has the one that `logmap` takes.
        return torch.where(square <= eps, mobius.fraction(curvature, -x, y, a, b)[1] / b, square)

    return cos_squared
