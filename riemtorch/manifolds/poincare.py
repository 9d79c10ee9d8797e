"""The Poincaré ball."""

from typing import ClassVar

import torch
from torch import Tensor

from riemtorch.kernels import Constants, KernelGeometry, register_kernel
from riemtorch.kernels.geometry import ball
from riemtorch.manifolds.internals.tunable import SOFTPLUS, Encoding, Number
from riemtorch.manifolds.stereographic import Stereographic, StereographicExact
from riemtorch.manifolds.stereographic.curvature import Curvature, boundary_margin


class PoincareBall(Stereographic):
    """Hyperbolic space of curvature k = -c, as the ball of vectors with c|x|² < 1.

    The metric is λ² u·v with λ = 2/(1 - c|x|²), and `transp` is parallel transport. It has all the methods of
    `Stereographic`, such as `mobius_add` and `expmap0`.

    Points are kept within a distance of 13.2/√c from the origin in float32, and 33.3/√c in float64. `projx` puts a
    vector from outside at 6.2/√c or 12.2/√c, where a step of ordinary length is not lost to rounding.

    Args:
        c: Minus the curvature: a positive number, or a tensor that broadcasts against the points and has size 1
            along their coordinates.
        learnable: Whether c is a parameter of this module, to be trained. It stays positive.
        retraction: "add" for x + u kept inside the ball (first order), or "exp" for the exponential map.

    Examples:
        >>> ball, x = rt.PoincareBall(), torch.tensor([0.5, 0.0])
        >>> ball.dist(torch.zeros(2), x)  # 2·artanh(1/2) = log 3
        tensor(1.0986)
        >>> ball.mobius_add(x, x)
        tensor([0.8000, 0.0000])
    """

    symbol, positive = "c", True
    encodings: ClassVar[dict[str, Encoding]] = {"isp_c": SOFTPLUS}
    settings = ("c", "retraction")

    def __init__(self, c: Number = 1.0, learnable: bool = False, *, retraction: str = "add") -> None:
        Stereographic.__init__(self, c, learnable, retraction=retraction)

    @property
    def c(self) -> Tensor:
        """Minus the curvature."""
        return self.as_tensor()

    @property
    def k(self) -> Tensor:
        """The curvature, -c."""
        return self.as_tensor(lambda c: -c)

    def _curvature(self, like: Tensor) -> Curvature:
        return Curvature(-self.number_for(like), -1)


class PoincareBallExact(PoincareBall, StereographicExact):
    """A `PoincareBall` whose retraction is the exponential map, as with `retraction="exp"`.

    Args:
        c: Minus the curvature, as in `PoincareBall`.
        learnable: Whether c is a parameter of this module, to be trained.

    Examples:
        >>> rt.PoincareBallExact().retr(torch.zeros(2), torch.tensor([1.0, 0.0]))  # tanh 1
        tensor([0.7616, 0.0000])
    """

    settings = ("c", "retraction")

    def __init__(self, c: Number = 1.0, learnable: bool = False) -> None:
        super().__init__(c, learnable, retraction="exp")


@register_kernel(PoincareBall)
def _kernel(manifold: PoincareBall, shape: torch.Size, dtype: torch.dtype) -> KernelGeometry | None:
    if manifold.retraction != "add" or manifold.batch_shape:
        return None
    c = float(manifold.number)
    return KernelGeometry(ball.FORMULAS, Constants(curvature=c, radius=(1 - boundary_margin(dtype)) / c**0.5))
