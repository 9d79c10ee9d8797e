"""The groups of rotations of real and of complex space."""

import torch
from torch import Tensor

from riemtorch.linalg.matrices import at_least_float32, skew_hermitian
from riemtorch.linalg.orthogonal import polar_factor
from riemtorch.manifolds.base import Manifold
from riemtorch.manifolds.formulas.orthonormal import either_is_outside, is_reflection
from riemtorch.manifolds.stiefel import EuclideanStiefel


class Rotations(EuclideanStiefel):
    """The base class of `Unitary` and `SpecialOrthogonal`, on which a geodesic joins every pair of points.

    Tangents are stored as XA, with A skew-Hermitian. Where X*Y rotates a plane by π, so that both directions are
    equally short, a fixed one is taken.
    """

    second_order = ("polar", "cayley")

    def __init__(self, *, retraction: str = "qr") -> None:
        super().__init__(retraction=retraction)

    def _shape_problem(self, shape: torch.Size) -> str | None:
        if len(shape) >= 2 and shape[-2] != shape[-1]:
            return "a point is a square matrix; use Stiefel for a rectangular one"
        return super()._shape_problem(shape)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        # Tangent however large the normal part of u, whose rounding error could flip a determinant.
        return x @ skew_hermitian(x.mH @ u)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(x, u)

    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self.proju(x, z)

    def interpolate(self, x: Tensor, y: Tensor, fraction: float) -> Tensor:
        return Manifold.interpolate(self, x, y, fraction)


class Unitary(Rotations):
    """The complex n×n matrices with X*X = I, with the Euclidean metric Re tr(U*V).

    For real matrices of either determinant, use a square `Stiefel`.

    Args:
        retraction: "qr" (first order), "polar" or "cayley" (second order), or "exp", as on `Stiefel`.

    Examples:
        >>> x = rt.Unitary().random(3, 3)
        >>> torch.allclose(x.mH @ x, torch.eye(3, dtype=torch.complex64), atol=1e-5)
        True
    """

    allows_real = False
    settings = ("retraction",)


class SpecialOrthogonal(Rotations):
    """The rotations: real n×n matrices with X'X = I and det X = 1, with the Euclidean metric tr(U'V).

    A rotation of one plane by θ is at distance √2·θ from the identity.

    Args:
        retraction: "qr" (first order), "polar" or "cayley" (second order), or "exp", as on `Stiefel`. Each keeps
            the determinant.

    Examples:
        >>> quarter_turn = torch.tensor([[0.0, -1.0], [1.0, 0.0]])
        >>> rt.SpecialOrthogonal().dist(torch.eye(2), quarter_turn)  # √2·π/2
        tensor(2.2214)
    """

    allows_complex = False
    settings = ("retraction",)

    def projx(self, x: Tensor) -> Tensor:
        return polar_factor(x, special=True)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        if self.retraction in ("cayley", "exp"):
            return super().retr(x, u)
        # det(X + U) > 0 needs a U that is tangent to within 1, which a long one in half precision is not.
        return super().retr(x, self.proju(x, u))

    def _point_defect(self, x: Tensor) -> tuple[Tensor, Tensor]:
        defect, magnitude = super()._point_defect(x)
        return defect.abs() + 2 * is_reflection(x), magnitude

    def _point_problem(self, x: Tensor, atol: float | None, rtol: float | None) -> str | None:
        problem = super()._point_problem(x, atol, rtol)
        if problem and self.check_point(x) and is_reflection(at_least_float32(x)).any():
            return f"{problem}, and its determinant is negative: negate one column, or call projx"
        return problem

    def _have_no_geodesic(self, x: Tensor, y: Tensor) -> Tensor:
        return either_is_outside(x, y) | is_reflection(x) | is_reflection(y)
