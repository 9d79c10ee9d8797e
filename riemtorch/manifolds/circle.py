"""Complex numbers of modulus 1."""

import math

import torch
from torch import Tensor

from riemtorch.linalg.vectors import normalize
from riemtorch.manifolds.base import Manifold
from riemtorch.manifolds.internals.arguments import as_retraction


class ComplexCircle(Manifold):
    """Complex arrays whose entries have modulus 1. Each entry is a point, with the metric Re conj(u)·v.

    `transp` is parallel transport.

    Args:
        retraction: "normalize" for (x + u)/|x + u| (second order), or "exp" for the exponential map.

    Examples:
        >>> circle = rt.ComplexCircle()
        >>> circle.dist(torch.tensor([1 + 0j]), torch.tensor([1j]))  # π/2
        tensor([1.5708])
    """

    _no_matrix_products = True
    ndim = 0
    compact = reversible = allows_complex = True
    allows_real = False
    settings = ("retraction",)

    def __init__(self, *, retraction: str = "normalize") -> None:
        super().__init__()
        self.retraction = as_retraction(retraction, "normalize", "exp")

    @property
    def retraction_order(self) -> float:
        return math.inf if self.retraction == "exp" else 2

    def projx(self, x: Tensor) -> Tensor:
        return normalize(x[..., None])[..., 0]

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return 1j * x * _turning_rate(x, u)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(x, u)

    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self.proju(x, z)

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        return torch.broadcast_tensors((u.conj() * (u if v is None else v)).real, x)[0]

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.expmap(x, u) if self.retraction == "exp" else self.projx(x + u)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return 1j * y * _turning_rate(x, v)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self.projx(x * torch.exp(1j * _turning_rate(x, u)))

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return 1j * x * _angle(x, y)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return _angle(x, y).abs()

    def acc(self, x: Tensor, u: Tensor) -> Tensor:
        return -self.inner(x, u) * x

    def _fill_origin(self, zeros: Tensor, seed: int | None) -> None:
        zeros.fill_(1)


def _turning_rate(x: Tensor, u: Tensor) -> Tensor:
    return (x.conj() * u).imag


def _angle(x: Tensor, y: Tensor) -> Tensor:
    """Return the signed angle from x to y. The difference y - x keeps the digits that conj(x)·y loses."""
    return torch.atan2(_turning_rate(x, y - x), (x.conj() * y).real)
