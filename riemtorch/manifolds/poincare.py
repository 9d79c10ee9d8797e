"""The Poincaré ball."""

from typing import ClassVar

import torch
from torch import Tensor

from riemtorch.kernels import Constants, KernelGeometry, register_kernel
from riemtorch.kernels.geometry import ball
from riemtorch.manifolds.internals.tunable import SOFTPLUS, Encoding, Number
from riemtorch.manifolds.stereographic import Stereographic, StereographicExact
from riemtorch.manifolds.stereographic.curvature import Curvature, boundary_margin

__all__ = ["PoincareBall", "PoincareBallExact", "boundary_margin"]


class PoincareBall(Stereographic):
    """The vectors with c|x|² < 1: hyperbolic space of curvature k = -c. A learned c stays positive.

    The metric is λ² u·v with λ = 2/(1 - c|x|²). The retraction is x + u kept inside the ball
    (first order), or with `retraction="exp"` the exponential map. `transp` is parallel transport.
    Points are kept within 13.2/√c of the origin in float32, and 33.3/√c in float64. `projx` puts a
    vector from outside at 6.2/√c or 12.2/√c, where a step of ordinary length does not round away.
    """

    symbol, positive = "c", True
    encodings: ClassVar[dict[str, Encoding]] = {"isp_c": SOFTPLUS}
    settings = ("c", "retraction")

    def __init__(self, c: Number = 1.0, learnable: bool = False, *, retraction: str = "add") -> None:
        Stereographic.__init__(self, c, learnable, retraction=retraction)

    @property
    def c(self) -> Tensor:
        """-k."""
        return self.as_tensor()

    @property
    def k(self) -> Tensor:
        return self.as_tensor(lambda c: -c)

    def _curvature(self, like: Tensor) -> Curvature:
        return Curvature(-self.number_for(like), -1)


class PoincareBallExact(PoincareBall, StereographicExact):
    """`PoincareBall` with `retraction="exp"`."""

    settings = ("c", "retraction")

    def __init__(self, c: Number = 1.0, learnable: bool = False) -> None:
        super().__init__(c, learnable, retraction="exp")


@register_kernel(PoincareBall)
def _kernel(manifold: PoincareBall, shape: torch.Size, dtype: torch.dtype) -> KernelGeometry | None:
    if manifold.retraction != "add" or manifold.batch_shape:
        return None
    c = float(manifold.number)
    return KernelGeometry(ball.FORMULAS, Constants(curvature=c, radius=(1 - boundary_margin(dtype)) / c**0.5))
