"""The Siegel upper half space."""

import torch
from torch import Tensor

from riemtorch.linalg import sym
from riemtorch.linalg.definite import keep_definite, make_definite
from riemtorch.linalg.matrices import identity_like
from riemtorch.manifolds.siegel.base import SiegelManifold


class UpperHalf(SiegelManifold):
    """The Siegel upper half space: the complex symmetric matrices Z = X + iY with Y positive definite.

    The metric is Re tr(Y⁻¹UY⁻¹V*), and the origin is iI. At size 1 it is the hyperbolic half plane.
    `SiegelManifold` gives the formulas for the arguments.

    Args:
        metric: The distance that `dist` computes: "riem", "fone", "finf", "fmin" or "wsum". Optimizers use "riem".
        rank: The size of the matrices, or None for any size. "wsum" needs it.
        retraction: "rational" (second order), or "exp" for the exponential map.

    Examples:
        >>> rt.UpperHalf().dist(torch.tensor([[1j]]), torch.tensor([[3j]]))  # log 3
        tensor(1.0986)
    """

    settings = ("metric_name", "rank", "retraction")
    definite_part_name = "its imaginary part"

    def projx(self, z: Tensor) -> Tensor:
        self.assert_check_point(z)
        return torch.complex(sym(z.real), make_definite(z.imag))

    def _definite_part(self, x: Tensor) -> Tensor:
        return x.imag

    def _twist(self, z: Tensor, lower: Tensor) -> Tensor:
        return 1j * identity_like(z)

    def _keep_inside(self, z: Tensor) -> Tensor:
        return torch.complex(z.real, keep_definite(z.imag, z.imag.dtype))

    def _fill_origin(self, zeros: Tensor, seed: int | None) -> None:
        zeros.diagonal(dim1=-2, dim2=-1).fill_(1j)
