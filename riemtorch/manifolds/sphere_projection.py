"""The sphere in stereographic coordinates."""

from typing import ClassVar

from torch import Tensor

from riemtorch.manifolds.internals.tunable import SOFTPLUS, Encoding, Number
from riemtorch.manifolds.stereographic import Stereographic, StereographicExact
from riemtorch.manifolds.stereographic.curvature import Curvature


class SphereProjection(Stereographic):
    """The sphere of curvature k > 0 in stereographic coordinates. Every vector is a point; one pole is left out.

    The metric is λ² u·v with λ = 2/(1 + k|x|²), and `transp` is parallel transport. It has all the methods of
    `Stereographic`. Points are kept 8e-6/√k away from the missing pole in float32, and 1.4e-14/√k in float64.

    Args:
        k: The curvature: a positive number, or a tensor that broadcasts against the points and has size 1 along
            their coordinates.
        learnable: Whether k is a parameter of this module, to be trained. It stays positive.
        retraction: "add" for x + u (first order), which cannot cross the pole, or "exp" for the exponential map.

    Examples:
        >>> rt.SphereProjection().dist(torch.zeros(2), torch.tensor([1.0, 0.0]))  # π/2, from a pole to the equator
        tensor(1.5708)
    """

    positive = True
    encodings: ClassVar[dict[str, Encoding]] = {"isp_k": SOFTPLUS}
    settings = ("k", "retraction")

    def __init__(self, k: Number = 1.0, learnable: bool = False, *, retraction: str = "add") -> None:
        Stereographic.__init__(self, k, learnable, retraction=retraction)

    @property
    def k(self) -> Tensor:
        """The curvature."""
        return self.as_tensor()

    def _curvature(self, like: Tensor) -> Curvature:
        return Curvature(self.number_for(like), 1)


class SphereProjectionExact(SphereProjection, StereographicExact):
    """A `SphereProjection` whose retraction is the exponential map, as with `retraction="exp"`.

    Args:
        k: The curvature, as in `SphereProjection`.
        learnable: Whether k is a parameter of this module, to be trained.

    Examples:
        >>> rt.SphereProjectionExact().retr(torch.zeros(2), torch.tensor([1.0, 0.0]))  # tan 1
        tensor([1.5574, 0.0000])
    """

    settings = ("k", "retraction")

    def __init__(self, k: Number = 1.0, learnable: bool = False) -> None:
        super().__init__(k, learnable, retraction="exp")
