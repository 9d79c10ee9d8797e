"""The sphere in stereographic coordinates."""

from typing import ClassVar

from torch import Tensor

from riemtorch.manifolds.internals.tunable import SOFTPLUS, Encoding, Number
from riemtorch.manifolds.stereographic import Stereographic, StereographicExact
from riemtorch.manifolds.stereographic.curvature import Curvature


class SphereProjection(Stereographic):
    """All vectors, as the sphere of curvature k > 0 less one pole. A learned k stays positive.

    The metric is λ² u·v with λ = 2/(1 + k|x|²). The retraction is x + u (first order), which cannot
    cross the pole, or with `retraction="exp"` the exponential map. `transp` is parallel transport.
    Points are kept 8e-6/√k away from the pole in float32, and 1.4e-14/√k in float64.
    """

    positive = True
    encodings: ClassVar[dict[str, Encoding]] = {"isp_k": SOFTPLUS}
    settings = ("k", "retraction")

    def __init__(self, k: Number = 1.0, learnable: bool = False, *, retraction: str = "add") -> None:
        Stereographic.__init__(self, k, learnable, retraction=retraction)

    @property
    def k(self) -> Tensor:
        return self.as_tensor()

    def _curvature(self, like: Tensor) -> Curvature:
        return Curvature(self.number_for(like), 1)


class SphereProjectionExact(SphereProjection, StereographicExact):
    """`SphereProjection` with `retraction="exp"`."""

    settings = ("k", "retraction")

    def __init__(self, k: Number = 1.0, learnable: bool = False) -> None:
        super().__init__(k, learnable, retraction="exp")
