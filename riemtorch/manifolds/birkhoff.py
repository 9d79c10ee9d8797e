"""Doubly stochastic matrices."""

import math
from numbers import Real

import torch
from torch import Tensor

from riemtorch.linalg.balancing import balance, potential_solver
from riemtorch.manifolds.formulas.fisher import Fisher
from riemtorch.manifolds.internals.arguments import is_whole_number

# Each pass leaves a small fraction of the last one's error, also where weak links make the solve inexact.
_PROJECTION_PASSES = 4


class BirkhoffPolytope(Fisher):
    """The positive n×n matrices whose rows and columns sum to 1, with the Fisher metric Σ U∘V/X.

    The retraction (first order) multiplies X, entry by entry, by exp(2·asinh(U/2X)). It and `projx`, which
    takes |X|, then scale the rows and columns by Sinkhorn and Newton steps; both are twice differentiable. `transp`
    keeps U/√X and projects. Geodesics have no closed form. Every operation costs O(n³).

    Douik and Hassibi, arXiv:1802.02628.

    Args:
        max_iter: The most steps of one scaling, of which every fifth is Newton's. A CPU stops once the sums are
            right to rounding error. Other devices take all the steps, to avoid a synchronization.
        tol: The most by which a sum may miss 1, if that is stricter than the point check. If `max_iter` runs out
            first, the surplus is moved between columns, so the result is still a point.
        eps: The floor for entries. It is never less than 32/n machine epsilons.

    Examples:
        >>> rt.BirkhoffPolytope().projx(torch.tensor([[9.0, 2.0], [1.0, 2.0]]))
        tensor([[0.7500, 0.2500],
                [0.2500, 0.7500]])
    """

    ndim = 2
    settings = ("max_iter", "tol", "eps")
    random_naive = Fisher.random

    def __init__(self, max_iter: int = 100, tol: float = 1e-5, eps: float = 1e-12) -> None:
        super().__init__()
        if not is_whole_number(max_iter) or max_iter < 1:
            raise ValueError(f"max_iter must be a positive integer; got {max_iter!r}")
        for name, value, limit in (("tol", tol, math.inf), ("eps", eps, 1)):
            if not isinstance(value, Real) or not 0 <= value < limit:
                raise ValueError(f"{name} must be a number in [0, {limit}); got {value!r}")
        self.max_iter: int = int(max_iter)
        self.tol: float = float(tol)
        self.eps: float = float(eps)

    def _shape_problem(self, shape: torch.Size) -> str | None:
        if len(shape) >= 2 and shape[-2] != shape[-1]:
            return "a point is square; if only the rows must sum to 1, use Simplex"
        if len(shape) >= 2 and self.eps * shape[-1] > 1:
            return "a row's entries cannot all reach eps; lower it"
        return super()._shape_problem(shape)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        weights = self._weights(x)
        solve = potential_solver(weights)
        for _ in range(_PROJECTION_PASSES):
            u = u - weights * solve(u)
        return u

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        # Projecting v itself would lengthen it without bound as entries shrink.
        return self.from_frame(y, self.to_frame(x, v))

    def _point_defect(self, x: Tensor) -> tuple[Tensor, Tensor]:
        errors = torch.maximum((x.sum(-1, keepdim=True) - 1).abs(), (x.sum(-2, keepdim=True) - 1).abs())
        return errors + x.clamp_max(0).abs(), torch.ones_like(errors)

    def _floor(self, x: Tensor) -> float:
        # With less between two blocks, the sums could not tell how much flows from one to the other.
        return max(self.eps, 32 * torch.finfo(x.dtype).eps / x.shape[-1])

    def _restore_sums(self, rows: Tensor) -> Tensor:
        self.assert_check_point(rows)
        # A faint column is scaled up before the floor can level it.
        rows = rows.clamp_min(torch.finfo(rows.dtype).tiny)
        columns = rows / rows.sum(-2, keepdim=True)
        return balance(self._weights(columns), self.max_iter, self.tol, self._floor(rows))
