"""What the manifolds of probabilities share."""

from abc import abstractmethod

import torch
from torch import Tensor

from riemtorch.linalg.masks import may_hold
from riemtorch.linalg.transforms import with_value
from riemtorch.linalg.vectors import at_least
from riemtorch.manifolds.base import Manifold

_LANDING = 1e-3  # the least entry of a projected point that had zeros, over that of the uniform one


class Fisher(Manifold):
    """Positive arrays with fixed sums, under the Fisher metric Σ u·v/x. The origin is uniform.

    The retraction multiplies x by exp(2·asinh(u/2x)) and restores the sums (first order). That is
    the usual exp(u/x) up to third-order terms, but it grows only as (u/x)². A step of length ℓ can
    have u/x = ℓ/√x, and near the boundary the exponential of that would throw x to another vertex.

    Entries below a floor are read as the floor, so that one which has all but vanished can grow again.
    """

    @abstractmethod
    def _floor(self, x: Tensor) -> float:
        """Return the least value that an entry is read as, for points of at least single precision."""

    @abstractmethod
    def _restore_sums(self, rows: Tensor) -> Tensor:
        """Scale an array whose rows sum to 1 onto the manifold."""

    def projx(self, x: Tensor) -> Tensor:
        """Scale |x|. If it has zeros, mix in up to 0.1% of the uniform point.

        On the floor, a loss such as -log x has so steep a gradient that Adam would crawl long after.
        """
        y, axes = self.refit(x), tuple(range(-self.ndim, 0))
        on_a_face = (x == 0).any(axes, keepdim=True)
        if not may_hold(on_a_face):
            return y
        least = y.detach().amin(axes, keepdim=True) * x.shape[-1]
        share = (_LANDING - least).clamp_min(0) * on_a_face
        return y + share * (1 / x.shape[-1] - y)

    def refit(self, x: Tensor) -> Tensor:
        sizes = x.abs()
        sizes = sizes.clamp_min(torch.finfo(sizes.dtype).tiny)
        return self._point(sizes / sizes.detach().amax(-1, keepdim=True), x.dtype)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        weights = self._weights(x)
        growth = 2 * torch.asinh(u / weights / 2)
        return self._point(weights * (growth - growth.detach().amax(-1, keepdim=True)).exp(), x.dtype)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        weights = self._weights(x)
        # A row's mean has no effect, and would leave its rounding error in a small gradient.
        return self.proju(x, weights * (u - (weights * u).sum(-1, keepdim=True)))

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        products = u / self._weights(x) * (u if v is None else v)
        return products.sum(tuple(range(-self.ndim, 0)), keepdim=keepdim)

    def acc(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(x, u / self._weights(x) * u / 2)

    def to_frame(self, x: Tensor, u: Tensor) -> Tensor:
        return u / self._weights(x).sqrt()

    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self.proju(x, z * self._weights(x).sqrt())

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        limits = torch.finfo(dtype)
        # The normal numbers of float16 end at 6e-5, which would upset the sums.
        return at_least(x.to(dtype), limits.tiny * (limits.eps if dtype == torch.float16 else 1))

    def _weights(self, x: Tensor) -> Tensor:
        # An entry below the floor keeps its gradient, or a vertex would look like a minimum.
        return with_value(x, at_least(x.detach(), self._floor(x)))

    def _point(self, sizes: Tensor, dtype: torch.dtype) -> Tensor:
        return self.cast(self._restore_sums(sizes / sizes.sum(-1, keepdim=True)), dtype)

    def _fill_origin(self, zeros: Tensor, seed: int | None) -> None:
        zeros.fill_(1 / zeros.shape[-1])
