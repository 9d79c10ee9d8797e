"""Positive semidefinite matrices of one rank."""

import math

import torch
from torch import Tensor

from riemtorch.linalg import polar_factor, skew, sym
from riemtorch.linalg.gram import frobenius, lyapunov_solver
from riemtorch.linalg.inverses import inverse
from riemtorch.linalg.matrices import identity_like
from riemtorch.manifolds.factored import Factored


class PSDFixedRank(Factored):
    """The positive semidefinite n×n matrices X = YY' of this rank, stored as the n×rank factor Y.

    YW is the same point for every orthogonal W. Tangents have Y'U symmetric, and the metric is
    tr(U'V), whose distance is that of Bures and Wasserstein. The retraction Y + U is the exponential
    map; it is the shortest path while Y'(Y + U) stays positive definite. `transp` projects.
    Only `to_dense` and `from_dense` touch an n×n matrix; all else costs O(n·rank²).

    Journée, Bach, Absil and Sepulchre, arXiv:0807.4423.
    """

    settings = ("n", "rank")
    reversible = True
    retraction_order = math.inf

    def __init__(self, n: int, rank: int) -> None:
        super().__init__(rank, n=n)
        (self.n,) = self._heights

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        solve = lyapunov_solver(x.mT @ x, frobenius(x) ** 2)
        for _ in range(2):  # the second pass restores the digits that Y'Y loses
            u = u - x @ skew(solve(2 * skew(x.mT @ u)))
        return u

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(x, u)

    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self.proju(x, z)

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        products, _ = torch.broadcast_tensors(u * (u if v is None else v), x)
        return products.sum((-2, -1), keepdim=keepdim)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.expmap(x, u)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return x + u

    def geodesic_flow(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        y = self.expmap(x, u)
        return y, u.expand_as(y)

    def acc(self, x: Tensor, u: Tensor) -> Tensor:
        return torch.zeros_like(x + u)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return (y - x) + y @ _alignment(x, y)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self.proju(y, v + v @ _alignment(x, y).mT)

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        y = self.retr(x, u)
        return y, self.proju(y, v)  # a horizontal step needs no alignment

    def _factorize(self, matrix: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(sym(matrix))
        return (vectors * values[..., None, :].clamp_min(0).sqrt()).flip(-1)[..., : self.rank]


def _alignment(x: Tensor, y: Tensor) -> Tensor:
    """W - I, for the orthogonal W that brings yW nearest to x. Without the I it keeps its digits when small."""
    identity, overlap = identity_like(x), y.detach().mT @ x.detach()
    turn, gap = polar_factor(overlap) - identity, y - x
    turn = turn - (identity + turn) @ (turn + turn.mT + turn.mT @ turn) / 2  # orthogonal to those digits
    # Rounding in the overlap must not make matters worse, least of all at x = y.
    turn = turn.masked_fill(frobenius(gap) <= frobenius(gap + y @ turn), 0)
    # Each step toward a symmetric x'yW refines the value, and makes one more order of its derivatives right.
    solve = lyapunov_solver(sym(overlap + turn.mT @ overlap), frobenius(x) * frobenius(y))
    for _ in range(2):
        spin = skew(solve(-2 * skew(x.mT @ (gap + y @ turn))))
        turn = turn + (identity + turn) @ (inverse(identity - spin / 2) @ spin)
    return turn
