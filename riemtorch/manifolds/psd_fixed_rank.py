"""Positive semidefinite matrices of one rank."""

import math

import torch
from torch import Tensor

from riemtorch.linalg import polar_factor, safe_sqrt, skew, sym
from riemtorch.linalg.definite import is_definite
from riemtorch.linalg.gram import frobenius, lyapunov_solver
from riemtorch.linalg.inverses import inverse
from riemtorch.linalg.matrices import identity_like
from riemtorch.linalg.precision import float64_device
from riemtorch.linalg.transforms import with_value
from riemtorch.manifolds.factored import Factored
from riemtorch.manifolds.internals.subclasses import shortcut_for

_NOISE = 16 * torch.finfo(torch.float64).eps  # in Y'X, for factors of norm 1


class PSDFixedRank(Factored):
    """The positive semidefinite n×n matrices X = YY' of one rank, stored as the n×rank factor Y.

    YW is the same point for every orthogonal W. Tangents have Y'U symmetric, and the metric is
    tr(U'V), whose distance is that of Bures and Wasserstein. The retraction Y + U is the exponential
    map; it is the shortest path while Y'(Y + U) stays positive definite. `transp` projects.
    Only `to_dense` and `from_dense` touch an n×n matrix; all else costs O(n·rank²). `logmap`, `transp`
    and the distances align the factors in float64, on the CPU if the device lacks that.

    Journée, Bach, Absil and Sepulchre, arXiv:0807.4423.

    Args:
        n: The size of the matrices.
        rank: The rank, at most n.

    Examples:
        >>> manifold = rt.PSDFixedRank(2, rank=1)
        >>> y = torch.tensor([[3.0], [4.0]])
        >>> manifold.to_dense(y).tolist()
        [[9.0, 12.0], [12.0, 16.0]]
        >>> manifold.dist(y, -2 * y)  # -2y is the same point as 2y
        tensor(5.)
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
        return _like_pair(_chord(x, y), x, y)

    @shortcut_for("logmap", "inner", "norm")
    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return safe_sqrt(PSDFixedRank.dist2(self, x, y, keepdim=keepdim))

    @shortcut_for("logmap", "inner")
    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        # Rounded last, since at the cut locus the alignment's derivative would blow that rounding up.
        return _like_pair(_chord(x, y).square().sum((-2, -1), keepdim=keepdim), x, y)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self.proju(y, v + v @ _like_pair(_aligned(x, y)[2], x, y).mT)

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        y = self.retr(x, u)
        return y, self.proju(y, v)  # a horizontal step needs no alignment

    def _factorize(self, matrix: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(sym(matrix))
        return (vectors * values[..., None, :].clamp_min(0).sqrt()).flip(-1)[..., : self.rank]


def _like_pair(result: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return result.to(torch.promote_types(x.dtype, y.dtype)).to(x.device)


def _chord(x: Tensor, y: Tensor) -> Tensor:
    """Return YW - X, for the orthogonal W that makes it shortest."""
    x, y, turn = _aligned(x, y)
    return (y - x) + y @ turn


def _aligned(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return X, Y and W - I in float64, for the orthogonal W that brings YW nearest to X.

    Y'X squares the condition number, which would leave float32 no digits for the weak columns.
    """
    is_double = torch.float64 in (x.dtype, y.dtype)
    x, y = (point.to(float64_device(point.device)).double() for point in (x, y))
    scale, gap = frobenius(x) * frobenius(y), (y - x).detach()
    turn = polar_factor(y.mT @ x / scale, noise=_NOISE) - identity_like(x)
    # Rounding in the overlap must not make matters worse, least of all at x = y.
    value = turn.detach().masked_fill(frobenius(gap) <= frobenius(gap + y @ turn), 0)
    return x, y, with_value(turn, _refined(x.detach(), y.detach(), value, scale) if is_double else value)


def _refined(x: Tensor, y: Tensor, turn: Tensor, scale: Tensor) -> Tensor:
    """Return W - I to full relative accuracy, even when it is small, by Newton steps toward a symmetric X'YW."""
    identity, overlap, gap = identity_like(x), y.mT @ x, y - x
    turn = turn - (identity + turn) @ (turn + turn.mT + turn.mT @ turn) / 2  # orthogonal to those digits
    cosines = sym(overlap + turn.mT @ overlap)
    # Where many W are as good, the steps would wander among them.
    solve, is_unique = lyapunov_solver(cosines, scale), is_definite(cosines - _NOISE * scale * identity)
    for _ in range(2):
        spin = skew(solve(-2 * skew(x.mT @ (gap + y @ turn)))).masked_fill(~is_unique, 0)
        turn = turn + (identity + turn) @ (inverse(identity - spin / 2) @ spin)
    return turn
