"""Linear subspaces."""

import math

import torch
from torch import Tensor

from riemtorch.linalg.angles import matrix_atan2
from riemtorch.linalg.inverses import definite_inverse
from riemtorch.linalg.masks import nan_where
from riemtorch.linalg.matrices import (
    add_product,
    hermitian,
    identity_like,
    real_trace_product,
)
from riemtorch.linalg.orthogonal import polar_factor
from riemtorch.manifolds.base import Hessian, Manifold
from riemtorch.manifolds.formulas import orthonormal
from riemtorch.manifolds.internals.arguments import as_retraction
from riemtorch.manifolds.internals.subclasses import shortcut_for


class Grassmann(Manifold):
    """The p-dimensional subspaces of real or complex n-space, each stored as an orthonormal n×p basis X.

    XR is the same point for any unitary R, so a loss should depend on XX* alone. Tangents have X*U = 0 and the
    metric Re tr(U*V), which makes `dist` the 2-norm of the principal angles. `transp` is parallel transport;
    `retr_transp` only projects, or after a Cayley step rotates.

    Edelman, Arias and Smith, arXiv:physics/9806030.

    Args:
        retraction: "qr", "polar", "cayley" or "exp", as on `Stiefel`. As subspaces all agree with `expmap` to
            second order, but as a basis "qr" does so only to first order.

    Examples:
        >>> plane = torch.eye(3)[:, :2]
        >>> rt.Grassmann().dist(plane, plane.flip(1)) < 1e-5  # another basis of the same plane
        tensor(True)
        >>> rt.Grassmann().dist(plane, torch.eye(3)[:, 1:])  # π/2
        tensor(1.5708)
    """

    ndim = 2
    compact = allows_complex = True
    settings = ("retraction",)

    def __init__(self, *, retraction: str = "qr") -> None:
        super().__init__()
        self.retraction = as_retraction(retraction, *orthonormal.RETRACTIONS)
        self.reversible = retraction == "cayley"

    @property
    def retraction_order(self) -> float:
        return {"qr": 1, "exp": math.inf}.get(self.retraction, 2)

    def _shape_problem(self, shape: torch.Size) -> str | None:
        return orthonormal.shape_problem(shape) or super()._shape_problem(shape)

    def projx(self, x: Tensor) -> Tensor:
        return polar_factor(x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return add_product(u, x, x.mH @ u, alpha=-1)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(x, u)

    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self.proju(x, z)

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        return orthonormal.per_point(real_trace_product(u, u if v is None else v), x, keepdim)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.expmap(x, u) if self.retraction == "exp" else orthonormal.retract(self.retraction, x, u)

    @shortcut_for("transp")
    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        y, v = orthonormal.cayley_transport(x, u, v) if self.retraction == "cayley" else (self.retr(x, u), v)
        return y, self.proju(y, v)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return orthonormal.geodesic_end(x, u, orthonormal.CANONICAL_WEIGHT)

    def acc(self, x: Tensor, u: Tensor) -> Tensor:
        return -x @ (u.mH @ u)

    @shortcut_for("acc")
    def hessian_at(self, x: Tensor, egrad: Tensor) -> Hessian:
        bending = orthonormal.bending(x, egrad, 1.0)
        return lambda z, response: self._egrad2frame(x, bending(self._tangent_of(x, z), response))

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        turn, cosine = _align(x, y)
        # The difference keeps the digits of nearby bases. If it is large, one projection leaves too much.
        return matrix_atan2(self.proju(x, self.proju(x, y - x)) @ turn.mH, cosine)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        turn, cosine = _align(x, y)
        aligned = y @ turn.mH
        weights = definite_inverse(identity_like(cosine) + cosine) @ (aligned.mH @ v)
        return (v - (x + aligned) @ weights) @ turn

    def _point_defect(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return orthonormal.point_defect(x)

    def _fill_origin(self, zeros: Tensor, seed: int | None) -> None:
        orthonormal.fill_origin(zeros)


def _align(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the R for which YR* is the basis nearest to X, and X*YR*, whose eigenvalues are the angles' cosines."""
    overlap = nan_where(orthonormal.either_is_outside(x, y), x.mH @ y)
    turn = polar_factor(overlap, noise=torch.finfo(overlap.dtype).eps ** 0.75)  # at right angles any will do
    return turn, hermitian(overlap @ turn.mH)
