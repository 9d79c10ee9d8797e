"""The hyperboloid model of hyperbolic space."""

import functools
from math import inf, nan, sqrt  # here `math` names the submodule
from typing import Any, ClassVar

import torch
from torch import Tensor

from riemtorch.kernels import Constants, KernelGeometry, register_kernel
from riemtorch.kernels.geometry import lorentz
from riemtorch.kernels.lorentz import all_distances, paired_distances
from riemtorch.linalg import dot, safe_sqrt, series
from riemtorch.linalg.matrices import at_least_float32
from riemtorch.manifolds.formulas import hyperboloid
from riemtorch.manifolds.formulas.pairwise import Gaps, distances_by_product
from riemtorch.manifolds.internals.arguments import Device, Size
from riemtorch.manifolds.internals.axis import along_dim, keep_or_drop
from riemtorch.manifolds.internals.subclasses import overrides, shortcut_for
from riemtorch.manifolds.internals.tunable import AS_IS, SOFTPLUS, Number, Tunable
from riemtorch.manifolds.stereographic.curvature import boundary_margin, off_the_rim
from riemtorch.tensors import ManifoldTensor
from riemtorch.tensors.tensor import ORDINARY_TENSORS


class Lorentz(Tunable):
    """Hyperbolic space of curvature -1/k, as the hyperboloid of vectors (x₀, x) with x₀ = √(k + |x|²).

    A point of d-dimensional space has d + 1 coordinates, with the time coordinate x₀ first. The metric is the
    Minkowski product u·v - u₀v₀. The retraction is the exponential map, and `transp` is parallel transport.
    `to_frame` gives d coordinates. Most methods take `dim`, the axis of the coordinates.

    Everything is computed from the spatial coordinates, and the time coordinates of points and tangents follow from
    them. So results are always on the hyperboloid, and the methods' `project` is ignored.

    Args:
        k: The squared radius: a positive number, or a tensor that broadcasts against the points and has size 1
            along their coordinates.
        learnable: Whether k is a parameter of this module, to be trained. It stays positive.

    Examples:
        >>> lorentz = rt.Lorentz()
        >>> x = lorentz.expmap0(torch.tensor([0.0, 1.5, 0.0]))
        >>> x  # cosh 1.5, sinh 1.5, 0
        tensor([2.3524, 2.1293, 0.0000])
        >>> lorentz.dist(lorentz.origin(3), x)
        tensor(1.5000)
    """

    _no_matrix_products = True
    ndim = 1
    symbol = "k"
    settings = ("k",)
    encodings: ClassVar = {"k": AS_IS, "isp_k": SOFTPLUS}
    reversible = True
    retraction_order = inf

    def __init__(self, k: Number = 1.0, learnable: bool = False) -> None:
        super().__init__(k, learnable)

    @property
    def k(self) -> Tensor:
        """The squared radius. The curvature is -1/k."""
        return self.as_tensor()

    def _shape_problem(self, shape: torch.Size) -> str | None:
        if len(shape) and shape[-1] < 2:
            return "the last axis holds a time coordinate and d spatial ones, so give it size d + 1"
        return super()._shape_problem(shape)

    @along_dim
    def projx(self, x: Tensor) -> Tensor:
        return hyperboloid.point(*self._split(x))

    @along_dim
    def proju(self, x: Tensor, u: Tensor | None = None, *, v: Tensor | None = None) -> Tensor:
        """Project u onto the tangent space at x, orthogonally in the Minkowski product. It may be passed as `v`."""
        vector: Any = v if u is None else u
        return self._projected(x, vector, self._defect(x, vector, 4, 0))

    @along_dim
    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        k, xs = self._split(x)
        return hyperboloid.riemannian_gradient(k, xs, u)

    @along_dim
    def inner(self, x: Tensor | None, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        """Return the Minkowski product of any two vectors. x may be None; giving it is more accurate for tangents."""
        v = u if v is None else v
        if x is None:
            return keep_or_drop(dot(u[..., 1:], v[..., 1:]) - u[..., :1] * v[..., :1], keepdim)
        off_u, off_v = self._defect(x, u), self._defect(x, v)
        normal = off_u * v[..., :1] + off_v * u[..., :1] - off_u * off_v
        return keep_or_drop(self.component_inner(x, u, v) - normal, keepdim)

    def component_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        k, xs, us = self._split(x, u)
        return hyperboloid.inner(k, xs, us, us if v is None or v is u else v[..., 1:])

    @along_dim
    def norm(self, x: Tensor | None = None, u: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        """Return the length of a tangent. `norm(u)` works too, but is less accurate far from the origin."""
        if x is not None and u is not None:
            return keep_or_drop(safe_sqrt(self.component_inner(x, u)), keepdim)
        return safe_sqrt(self.inner(None, x if u is None else u, keepdim=keepdim))

    @along_dim
    def retr(self, x: Tensor, u: Tensor, *, norm_tan: bool = False, project: bool = True) -> Tensor:
        return self.expmap(x, u, norm_tan=norm_tan)

    @along_dim
    def expmap(self, x: Tensor, u: Tensor, *, norm_tan: bool = True, project: bool = True) -> Tensor:
        """Return the end of the geodesic that leaves x with velocity u.

        With `norm_tan`, u is first projected onto the tangent space. Otherwise its time coordinate is ignored.
        """
        k, xs, us = self._split(x, self._projected(x, u, self._defect(x, u)) if norm_tan else u)
        return hyperboloid.point(k, hyperboloid.geodesic_end(k, xs, us))

    @along_dim
    def expmap_transp(
        self, x: Tensor, u: Tensor, v: Tensor, *, project: bool = True
    ) -> tuple[Tensor, Tensor]:
        # `shortcut_for` would pass on `project`, which the general method does not take.
        if overrides(self, Lorentz, "expmap", "transp"):
            return super().expmap_transp(x, u, v)
        return hyperboloid.geodesic_transport(*self._split(x, u, v))

    @along_dim
    @shortcut_for("retr")
    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self.expmap_transp(x, u, v)

    @along_dim
    def geodesic_unit(self, t: Number, x: Tensor, u: Tensor, *, project: bool = True) -> Tensor:
        """Return the point at distance t from x in the direction of u."""
        length = self.norm(x, u, keepdim=True)
        return self.expmap(x, t * u / length.masked_fill(length == 0, 1), norm_tan=False)

    @along_dim
    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        if not isinstance(self._fixed, float) or not _are_ordinary(x, y):
            return keep_or_drop(self._distance(x, y), keepdim)
        return keep_or_drop(paired_distances(x, y, float(self.number), self._distance), keepdim)

    @along_dim
    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        k, xs, ys = self._split(x, y)
        gap = hyperboloid.gap(k, xs, ys)
        return keep_or_drop(2 * k * (gap * series.asinh_ratio(gap / 2) ** 2), keepdim)

    @shortcut_for("dist")
    def cdist(self, x: Tensor, y: Tensor) -> Tensor:
        if self.batch_shape:
            return super().cdist(x, y)
        by_product = functools.partial(distances_by_product, self, gaps_of=self._gaps)
        if not isinstance(self._fixed, float) or not _are_ordinary(x, y) or min(x.ndim, y.ndim) < 2:
            return by_product(x, y)
        return all_distances(x, y, float(self.number), by_product)

    @along_dim
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        k, xs, ys = self._split(x, y)
        gap = hyperboloid.gap(k, xs, ys)
        ratio = series.asinh_ratio(gap / 2) / (1 + gap / 2).sqrt()
        return hyperboloid.tangent(k, xs, ratio * (ys - xs) - ratio * gap * xs)

    @along_dim
    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        k, xs, ys, vs = self._split(x, y, v)
        return hyperboloid.tangent(k, ys, hyperboloid.transport(k, xs, ys, vs))

    @along_dim
    def inner0(self, v: Tensor, *, keepdim: bool = False) -> Tensor:
        """Return the Minkowski product of v with the origin (√k, 0, …, 0)."""
        return keep_or_drop(-(self.number_for(v) ** 0.5) * v[..., :1], keepdim)

    @along_dim
    def dist0(self, x: Tensor, *, keepdim: bool = False) -> Tensor:
        """Return the distance from the origin to x."""
        k, xs = self._split(x)
        return keep_or_drop(k**0.5 * torch.asinh(safe_sqrt(dot(xs, xs) / k)), keepdim)

    @along_dim
    def expmap0(self, u: Tensor, *, project: bool = True) -> Tensor:
        """Return `expmap` at the origin. The time coordinate of u is taken to be 0."""
        k, us = self._split(u)
        return hyperboloid.point(k, series.sinh_ratio(dot(us, us) / k) * us)

    @along_dim
    def logmap0(self, y: Tensor) -> Tensor:
        """Return `logmap` from the origin to y."""
        k, ys = self._split(y)
        return _at_origin(series.asinh_ratio(dot(ys, ys) / k) * ys)

    @along_dim
    def logmap0back(self, x: Tensor) -> Tensor:
        """Return `logmap` from x to the origin."""
        k, xs = self._split(x)
        square = dot(xs, xs) / k
        return hyperboloid.tangent(k, xs, -series.asinh_ratio(square) * (1 + square).sqrt() * xs)

    @along_dim
    def transp0(self, y: Tensor, u: Tensor) -> Tensor:
        """Move the tangent u from the origin to y by parallel transport."""
        return self.from_frame(y, u[..., 1:])

    @along_dim
    def transp0back(self, x: Tensor, u: Tensor) -> Tensor:
        """Move the tangent u from x to the origin by parallel transport."""
        return _at_origin(self.to_frame(x, u))

    @along_dim
    def to_poincare(self, x: Tensor) -> Tensor:
        """Map points isometrically to `PoincareBall(c=1/k)`. One that is too far for the dtype ends at the boundary."""
        k, xs = self._split(at_least_float32(x))
        unit = xs / (k**0.5 + hyperboloid.time(k, xs))
        excess = (dot(unit, unit) / (1 - boundary_margin(x.dtype)) ** 2).clamp_min(1).sqrt()
        return (k**0.5 * unit / excess).to(x.dtype)

    @along_dim
    def from_poincare(self, x: Tensor) -> Tensor:
        """Map points of `PoincareBall(c=1/k)` to the hyperboloid. A vector outside the ball gives NaN."""
        k = self.number_for(x)
        room = off_the_rim(1 - dot(x, x) / k)
        return hyperboloid.point(k, 2 * x / room.masked_fill(room <= 0, nan))

    def interpolate(self, x: Tensor, y: Tensor, fraction: float) -> Tensor:
        """Return the point at this fraction of the way from x to y.

        It is a weighted sum of the two, since a long `expmap` from a far point toward the origin loses all its
        digits.
        """
        angle = self.dist(x, y, keepdim=True) / self.number_for(x) ** 0.5
        angle = angle.clamp_min(torch.finfo(x.dtype).eps)

        def weight(share: float) -> Tensor:
            """sinh(share·angle)/sinh(angle), with no overflow."""
            return torch.exp((share - 1) * angle) * torch.expm1(-2 * share * angle) / torch.expm1(-2 * angle)

        return self.projx(weight(1 - fraction) * x + weight(fraction) * y)

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Round points to a dtype. float16 overflows at distance 11.8, so a farther point moves in along its ray."""
        if dtype is not torch.float16:
            return x.to(dtype)
        return (x / (x[..., :1].detach() / (0.995 * torch.finfo(dtype).max)).clamp_min(1)).to(dtype)

    def toward_origin(self, x: Tensor) -> Tensor:
        return self.logmap0back(x)

    def acc(self, x: Tensor, u: Tensor) -> Tensor:
        return self.component_inner(x, u) / self.number_for(x) * x

    def to_frame(self, x: Tensor, u: Tensor) -> Tensor:
        return hyperboloid.unboost(*self._split(x, u))

    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        k, xs = self._split(x)
        return hyperboloid.tangent(k, xs, hyperboloid.boost(k, xs, z))

    def _egrad2frame(self, x: Tensor, u: Tensor) -> Tensor:
        k, xs = self._split(x)
        return hyperboloid.boost(k, xs, hyperboloid.spatial_gradient(k, xs, u))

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
            mean: The mean of each spatial coordinate of those vectors.
            std: The root mean square of the noise's length, whatever the dimension.
            dtype: The dtype of the result.
            device: The device of the result.
            generator: The source of the random numbers. None means torch's global one.
        """
        noise = self._blank(size, dtype, device).normal_(generator=generator)
        return ManifoldTensor(self.expmap0(mean + noise * std / sqrt(noise.shape[-1] - 1)), self)

    random_normal = random

    def _tangent_defect(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        k, xs, us = self._split(x, u)
        time = hyperboloid.time(k, xs)
        return u[..., :1] - dot(xs, us) / time, dot(xs.abs(), us.abs()) / time

    def _distance(self, x: Tensor, y: Tensor) -> Tensor:
        k, xs, ys = self._split(x, y)
        return 2 * k**0.5 * torch.asinh(safe_sqrt(hyperboloid.gap(k, xs, ys) / 2))

    def _gaps(self, x: Tensor, y: Tensor) -> Gaps:
        """Return cosh(d/√k) - 1 for all pairs, by a matrix product."""
        k, xs, ys = self._split(x, y)
        x_time, y_time = hyperboloid.time(k, xs) / k, hyperboloid.time(k, ys)
        products = torch.cat([x_time, xs / -k], -1) @ torch.cat([y_time, ys], -1).mT
        return Gaps(
            products - 1,
            x_time.detach() * y_time.detach().mT,
            lambda gap: k**0.5 * torch.log1p(gap + gap.sqrt() * (gap + 2).sqrt()),
        )

    def _split(self, x: Tensor, *others: Tensor) -> tuple[Any, ...]:
        """Return k, and each argument's spatial coordinates."""
        k, spatial = self.number_for(x), [vector[..., 1:] for vector in (x, *others)]
        if isinstance(k, Tensor) and k.ndim:  # formulas that stack or join vectors need them in its shape
            spatial = [torch.broadcast_tensors(vector, k)[0] for vector in spatial]
        return k, *spatial

    def _defect(self, x: Tensor, u: Tensor, roundings: int = 64, units: int = 1) -> Tensor:
        """Return u₀ minus the value that would make u tangent at x, or 0 if that is only rounding error.

        Callers multiply it by about x₀², which must not amplify rounding error. The tolerance is `roundings` times
        eps, relative to the size of u plus that of `units` unit tangents.
        """
        defect, magnitude = self._tangent_defect(x, u)
        noise = roundings * torch.finfo(u.dtype).eps * (magnitude + units * x[..., :1])
        return defect - defect.detach() * (defect.abs() <= noise)

    def _projected(self, x: Tensor, u: Tensor, defect: Tensor) -> Tensor:
        k, xs, us = self._split(x, u)
        return hyperboloid.tangent(k, xs, us - defect * hyperboloid.time(k, xs) / k * xs)

    def _fill_origin(self, zeros: Tensor, seed: int | None) -> None:
        zeros.copy_(self.projx(zeros).detach())


def _at_origin(us: Tensor) -> Tensor:
    return torch.nn.functional.pad(us, (1, 0))


def _are_ordinary(x: Tensor, y: Tensor) -> bool:
    return type(x) in ORDINARY_TENSORS and type(y) in ORDINARY_TENSORS


@register_kernel(Lorentz)
def _kernel(manifold: Lorentz, shape: torch.Size, dtype: torch.dtype) -> KernelGeometry | None:
    if manifold.batch_shape:
        return None
    return KernelGeometry(lorentz.FORMULAS, Constants(curvature=float(manifold.number)))
