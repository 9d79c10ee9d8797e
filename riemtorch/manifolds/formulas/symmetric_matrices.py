"""What manifolds share that are open sets of the real or complex symmetric matrices."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from riemtorch.linalg import sym
from riemtorch.linalg.definite import is_soundly_definite
from riemtorch.linalg.matrices import real_trace_product
from riemtorch.manifolds.base import Manifold
from riemtorch.manifolds.internals.arguments import Device, Size
from riemtorch.tensors import ManifoldTensor


class SymmetricMatrices(Manifold):
    """The symmetric X for which `_definite_part(X)` is positive definite. Tangents and frames are symmetric."""

    ndim = 2
    definite_part_name: str
    retraction: str

    @abstractmethod
    def _definite_part(self, x: Tensor) -> Tensor: ...

    @property
    def retraction_order(self) -> float:
        return math.inf if self.retraction == "exp" else 2

    def _shape_problem(self, shape: torch.Size) -> str | None:
        if len(shape) >= 2 and shape[-2] != shape[-1]:
            return "a point is a square matrix"
        return super()._shape_problem(shape)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return sym(torch.broadcast_tensors(u, x)[0])

    def _project_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self.proju(x, z)

    def _point_defect(self, x: Tensor) -> tuple[Tensor, Tensor]:
        # No tolerance admits a point of the boundary, where nothing is defined.
        return (sym(x) - x).abs().masked_fill(~self._is_inside(x), math.inf), self._largest_entry(x)

    def random(
        self,
        *size: Size,
        dtype: torch.dtype | None = None,
        device: Device = None,
        generator: torch.Generator | None = None,
    ) -> ManifoldTensor:
        """Return Gaussian steps from the origin, scaled so that large matrices are conditioned like 8×8 ones."""
        origin = self.origin(*size, dtype=dtype, device=device).detach()
        noise = torch.empty_like(origin).normal_(generator=generator) * min(
            0.5, math.sqrt(2 / origin.shape[-1])
        )
        return ManifoldTensor(self.expmap(origin, self.from_frame(origin, noise)), self)

    def _is_inside(self, x: Tensor) -> Tensor:
        return is_soundly_definite(self._definite_part(sym(x)))

    def _point_problem(self, x: Tensor, atol: float | None, rtol: float | None) -> str | None:
        problem = super()._point_problem(x, atol, rtol)
        if problem and not self._form_problem(x) and x.isfinite().all() and not self._is_inside(x).all():
            return (
                f"the point is not on {self!r}: {self.definite_part_name} is not positive definite, "
                "or is within rounding of singular"
            )
        return problem


def saturation(square: Tensor, limit: float) -> Tensor:
    """Given WW*, return the factor 1 - O(|W|⁴) that brings every singular value of W below the limit."""
    # Dividing by the peak keeps the fourth powers finite, and leaves the result as it is.
    peak = square.detach().abs().amax((-2, -1), keepdim=True).clamp_min(1)
    scaled = square / (peak * limit**2)
    return (peak**-2 + real_trace_product(scaled, scaled)) ** -0.25 * peak.rsqrt()
