"""Arrays that keep the norm that they have."""

import math
from typing import Any

import torch
from torch import Tensor

from riemtorch.kernels import KernelGeometry, register_kernel
from riemtorch.kernels.geometry import fixed_norm
from riemtorch.linalg.masks import nan_where
from riemtorch.linalg.rounding import round_keeping_norm
from riemtorch.linalg.vectors import dot, normalize
from riemtorch.manifolds.base import Hessian, Manifold
from riemtorch.manifolds.checks import ROUNDING
from riemtorch.manifolds.internals.arguments import is_whole_number
from riemtorch.manifolds.internals.subclasses import shortcut_for
from riemtorch.manifolds.sphere import Sphere
from riemtorch.tensors import ManifoldTensor

_LONGEST_STEP = 2.0**40  # in units of the point's largest entry; its square is finite in float32


class FixedNorm(Manifold):
    """Real arrays that keep their norm: each lies on the sphere whose radius is the norm that it has.

    Every array is a point, so `projx` changes nothing, and a pretrained weight keeps its values. A zero array
    cannot move. The metric is the Euclidean one, the retraction is (x + u)·|x|/|x + u| (second order), and
    transport is that of `Sphere`. `random` and `origin` give points of norm 1.

    No path joins points whose norms differ by more than rounding, so `logmap` and `dist` are NaN for them.
    `interpolate` interpolates the direction and the norm separately.

    Args:
        ndim: The number of trailing axes that the norm is taken over: 1 for each row, or 2 for a whole matrix.

    Examples:
        >>> rt.FixedNorm().retr(torch.tensor([3.0, 0.0]), torch.tensor([0.0, 4.0]))  # its norm is still 3
        tensor([1.8000, 2.4000])
    """

    _no_matrix_products = True
    compact = True
    settings = ("ndim",)
    retraction_order = property(lambda self: 2)

    def __init__(self, ndim: int = 1) -> None:
        super().__init__()
        if not is_whole_number(ndim) or ndim < 1:
            raise ValueError(f"ndim must be a positive integer; got {ndim!r}")
        self.ndim, self.sphere = int(ndim), Sphere()

    def __repr__(self) -> str:
        return f"{self.name}({self.extra_repr()})"

    def projx(self, x: Tensor) -> Tensor:
        return x.clone()

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        direction, norm = self._polar(x)
        return self._like(x, self.sphere.proju(direction, self._flat(u)) * (norm != 0))

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(x, u)

    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self.proju(x, z)

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        value = self.sphere.inner(*map(self._flat, (x, u, u if v is None else v)), keepdim=True)
        return self._per_point(value, keepdim)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """Return (x + u)·|x|/|x + u|.

        It is computed as x plus a change. The norm is stored nowhere, so biased rounding of it would accumulate.
        """
        point, step = self._flat(x), self._flat(u)
        largest = point.detach().abs().amax(-1, keepdim=True)
        unit = largest.masked_fill(largest == 0, 1)
        shortening = (_LONGEST_STEP * unit / step.detach().abs().amax(-1, keepdim=True)).clamp_max(1)
        step = step * (shortening * (largest != 0))
        a, b = point / unit, step / unit
        growth = dot(b.add(a, alpha=2), b) / dot(a, a).masked_fill(largest == 0, 1)  # |x + u|²/|x|² - 1
        stretch = (1 + growth).sqrt()
        return self._like(x, point + torch.addcmul(step, growth / (1 + stretch), point, value=-1) / stretch)

    @shortcut_for("transp")
    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        y = self.retr(x, u)
        return y, self.proju(y, v)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        (start, _), (end, norm) = self._polar(x), self._polar(y)
        return self._like(x, self.sphere.transp(start, end, self._flat(v)) * (norm != 0))

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        direction, norm = self._polar(x)
        return self._like(x, norm * self.sphere.expmap(direction, _over(self._flat(u), norm)))

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        start, end, radius = self._on_one_sphere(x, y)
        return self._like(x, radius * self.sphere.logmap(start, end))

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        start, end, radius = self._on_one_sphere(x, y)
        return self._per_point(radius * self.sphere.dist(start, end, keepdim=True), keepdim)

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        start, end, radius = self._on_one_sphere(x, y)
        return self._per_point(radius.square() * self.sphere.dist2(start, end, keepdim=True), keepdim)

    def interpolate(self, x: Tensor, y: Tensor, fraction: float) -> Tensor:
        (start, first), (end, second) = self._polar(x), self._polar(y)
        start, end = torch.where(first == 0, end, start), torch.where(second == 0, start, end)
        return self._like(x, first.lerp(second, fraction) * self.sphere.interpolate(start, end, fraction))

    def acc(self, x: Tensor, u: Tensor) -> Tensor:
        direction, norm = self._polar(x)
        return self._like(x, norm * self.sphere.acc(direction, _over(self._flat(u), norm)))

    @shortcut_for("acc")
    def hessian_at(self, x: Tensor, egrad: Tensor) -> Hessian:
        direction, norm = self._polar(x)
        normal = self._per_point(_over(dot(direction, self._flat(egrad)), norm), keepdim=True)
        return lambda z, response: self._egrad2frame(x, response.addcmul(normal, z, value=-1))

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Round x to a dtype. In half precision a few entries round the other way, so that the norm does not drift."""
        if dtype.itemsize >= min(x.dtype.itemsize, 4):
            return x.to(dtype)
        return self._like(x, round_keeping_norm(self._flat(x), dtype))

    def random(self, *size: Any, **options: Any) -> ManifoldTensor:
        return ManifoldTensor(self._of_norm_one(super().random(*size, **options).detach()), self)

    def _fill_origin(self, zeros: Tensor, seed: int | None) -> None:
        super()._fill_origin(zeros, seed)
        zeros.copy_(self._of_norm_one(zeros))

    def _of_norm_one(self, x: Tensor) -> Tensor:
        return self._like(x, self.sphere.projx(self._flat(x)))

    def _flat(self, x: Tensor) -> Tensor:
        return x.flatten(-self.ndim)

    def _like(self, x: Tensor, flat: Tensor) -> Tensor:
        return flat.unflatten(-1, x.shape[-self.ndim :])

    def _per_point(self, value: Tensor, keepdim: bool) -> Tensor:
        return value.unflatten(-1, [1] * self.ndim) if keepdim else value.squeeze(-1)

    def _polar(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each point's direction, flattened to a vector, and its norm."""
        direction = normalize(self._flat(x))
        return direction, dot(direction, self._flat(x))

    def _on_one_sphere(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the directions of x and y and their common norm, which is NaN if their norms differ."""
        (start, first), (end, second) = self._polar(x), self._polar(y)
        radius = (first + second) / 2
        return start, end, nan_where((first - second).abs() > ROUNDING * radius, radius)


def _over(value: Tensor, norm: Tensor) -> Tensor:
    return value / norm.masked_fill(norm == 0, math.inf)


@register_kernel(FixedNorm)
def _kernel(manifold: FixedNorm, shape: torch.Size, dtype: torch.dtype) -> KernelGeometry:
    return KernelGeometry(fixed_norm.FORMULAS)
