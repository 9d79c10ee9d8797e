"""The Siegel disc."""

import torch
from torch import Tensor

from riemtorch.linalg import sym
from riemtorch.linalg.definite import SOUND, is_definite, margin, solve_lower
from riemtorch.linalg.differences import ScalarFunction
from riemtorch.linalg.matrices import identity_like
from riemtorch.linalg.spectral import Spectrum, singular_triplets
from riemtorch.linalg.transforms import with_value
from riemtorch.manifolds.siegel.base import SiegelManifold

_PROJECTED_RADIUS = 0.999
_SHRINK = ScalarFunction(lambda square: (square / _PROJECTED_RADIUS**2).clamp_min(1).rsqrt())


class BoundedDomain(SiegelManifold):
    """The Siegel disc: the complex symmetric matrices Z for which A = I - ZZ* is positive definite.

    The metric is 4·Re tr(A⁻¹UA⁻ᵀV*), and the origin is 0. The Cayley transform maps it isometrically to
    `UpperHalf`, and at size 1 it is the Poincaré disc. `SiegelManifold` gives the formulas for the arguments.

    Args:
        metric: The distance that `dist` computes: "riem", "fone", "finf", "fmin" or "wsum". Optimizers use "riem".
        rank: The size of the matrices, or None for any size. "wsum" needs it.
        retraction: "rational" (second order), or "exp" for the exponential map.

    Examples:
        >>> rt.BoundedDomain().dist(torch.tensor([[0j]]), torch.tensor([[0.5j]]))  # 2·artanh(1/2) = log 3
        tensor(1.0986)
    """

    settings = ("metric_name", "rank", "retraction")
    definite_part_name = "I - ZZ*"

    def projx(self, z: Tensor) -> Tensor:
        """Return sym(Z) if that is inside by more than rounding. Otherwise its singular values are capped at 0.999."""
        self.assert_check_point(z)
        z = sym(z)
        left, values, right = singular_triplets(z)
        shrunk = Spectrum(z @ z.mH, values.square(), left).map(_SHRINK) @ z
        lowered = left * values.clamp_max(_PROJECTED_RADIUS)[..., None, :] @ right
        return torch.where(self._is_inside(z), z, sym(with_value(shrunk, lowered)))

    def _starting_points(self, z: Tensor) -> Tensor:
        """Put a matrix that is outside by more than rounding halfway to the rim, as the Poincaré ball does."""
        points = self.projx(z)
        return torch.where(torch.linalg.matrix_norm(sym(z), 2, keepdim=True) > 1.01, points / 2, points)

    def _definite_part(self, x: Tensor) -> Tensor:
        """Return A/2, so that the frames include the metric's factor of 4."""
        return (identity_like(x) - x @ x.mH) / 2

    def _twist(self, z: Tensor, lower: Tensor) -> Tensor:
        return solve_lower(lower.conj(), z.conj() @ lower)

    def _is_inside(self, x: Tensor) -> Tensor:
        return self._has_room(sym(x), SOUND)

    def _keep_inside(self, z: Tensor) -> Tensor:
        return torch.where(self._has_room(z, 1), z, z * (1 - 2 * margin(z.shape[-1], z.dtype)))

    def _has_room(self, z: Tensor, share: float) -> Tensor:
        """Return whether I - ZZ* is positive definite by an absolute margin, since its rounding error is absolute."""
        rounding = share * margin(z.shape[-1], z.dtype)
        return is_definite(self._definite_part(z.detach()) - rounding * identity_like(z))

    def _fill_origin(self, zeros: Tensor, seed: int | None) -> None:
        pass
