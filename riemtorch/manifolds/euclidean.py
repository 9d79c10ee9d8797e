"""Flat space."""

import math

import torch
from torch import Tensor

from riemtorch.linalg import dot
from riemtorch.manifolds.base import Manifold
from riemtorch.manifolds.formulas.pairwise import Gaps, distances_by_product
from riemtorch.manifolds.internals.arguments import Device, Size, is_whole_number
from riemtorch.manifolds.internals.subclasses import overrides, shortcut_for
from riemtorch.tensors import ManifoldTensor


class Euclidean(Manifold):
    """Unconstrained real or complex arrays, with the metric Re Σ conj(u)·v and the retraction x + u.

    Args:
        ndim: The number of trailing axes that `inner`, `norm` and `dist` sum over. It does not affect optimizers,
            which treat it as they do a plain parameter.

    Examples:
        >>> x, y = torch.zeros(2), torch.tensor([3.0, 4.0])
        >>> rt.Euclidean().dist(x, y), rt.Euclidean(ndim=1).dist(x, y)
        (tensor([3., 4.]), tensor(5.))
    """

    allows_complex = reversible = True
    retraction_order = math.inf
    _no_matrix_products = True
    settings = ("ndim",)

    def __init__(self, ndim: int = 0) -> None:
        super().__init__()
        if not is_whole_number(ndim) or ndim < 0:
            raise ValueError(f"ndim must be a whole number, 0 or more; got {ndim!r}")
        self.ndim = int(ndim)

    @property
    def _is_flat(self) -> bool:
        return not overrides(self, Euclidean, "projx", "proju", "egrad2rgrad", "component_inner", "retr")

    def projx(self, x: Tensor) -> Tensor:
        return x

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u if u.shape == x.shape else u.expand(torch.broadcast_shapes(x.shape, u.shape))

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(x, u)

    def component_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        return self.proju(x, (u.conj() * (u if v is None else v)).real)

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        products = self.component_inner(x, u, v)
        return products.sum(tuple(range(-self.ndim, 0)), keepdim=keepdim) if self.ndim else products

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return x + u

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self.proju(x, self.proju(y, v))

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return x + u

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return y - x

    @shortcut_for("dist", "logmap", "norm", "inner", "component_inner")
    def cdist(self, x: Tensor, y: Tensor) -> Tensor:
        if self.ndim != 1:
            return super().cdist(x, y)
        return distances_by_product(self, x, y, _squared_lengths)

    def acc(self, x: Tensor, u: Tensor) -> Tensor:
        return torch.zeros_like(x + u) if self._is_flat else super().acc(x, u)

    def toward_origin(self, x: Tensor) -> Tensor:
        return -x

    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self.proju(x, z)

    def random(
        self,
        *size: Size,
        mean: float | Tensor = 0.0,
        std: float | Tensor = 1.0,
        dtype: torch.dtype | None = None,
        device: Device = None,
        generator: torch.Generator | None = None,
    ) -> ManifoldTensor:
        """Return a tensor of Gaussian entries with this `mean` and standard deviation `std`."""
        return ManifoldTensor(
            self._blank(size, dtype, device).normal_(generator=generator) * std + mean, self
        )

    random_normal = random

    def _fill_origin(self, zeros: Tensor, seed: int | None) -> None:
        pass


def _squared_lengths(x: Tensor, y: Tensor) -> Gaps:
    squares = dot(x, x) + dot(y, y).mT
    return Gaps(squares - (2 * x) @ y.mT, squares.detach(), torch.sqrt)
