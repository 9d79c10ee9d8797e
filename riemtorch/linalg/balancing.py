"""Scale the rows and columns of positive square matrices so that each sums to 1."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg.readable import can_branch_on
from riemtorch.linalg.triangular import cholesky_solve

_NEWTON_PERIOD = 5
_LONGEST_STEP = 8.0  # in the logarithm of a column's scale


def potential_solver(weights: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function from U to the P = α1' + 1β' for which weights∘P has the row and column sums of U.

    The weights must be nearly doubly stochastic. The relative error is up to eps/(n·least weight).
    """
    row_sums = weights.sum(-1, keepdim=True)
    shares = weights / row_sums
    # α + c and β - c give the same P, so the Laplacian is singular. Adding 11'/n picks one solution.
    lower = torch.linalg.cholesky_ex(_laplacian(shares.mT @ weights) + 1 / weights.shape[-1]).L

    def solve(u: Tensor) -> Tensor:
        rows = u.sum(-1, keepdim=True)
        beta = cholesky_solve(lower, u.mT.sum(-1, keepdim=True) - shares.mT @ rows)
        return rows / row_sums - shares @ beta + beta.mT

    return solve


def balance(a: Tensor, max_iter: int, tol: float, floor: float) -> Tensor:
    """Return the doubly stochastic matrix diag(r)·A·diag(c). Derivatives clamp its entries to at least `floor`."""
    balanced = torch.ops.riemtorch.balance(a.detach(), max_iter, tol)
    # These steps leave the value alone, and each makes one more order of its derivatives right.
    solve, y = potential_solver(balanced.clamp_min(floor)), balanced * (a / a.detach())
    for _ in range(2):
        y = y * solve(balanced - y).exp()
    return y


def _iterate(a: Tensor, max_iter: int, tol: float) -> Tensor:
    """Run Sinkhorn's iteration. It is slow near a permutation matrix, so every fifth step is a Newton step."""
    eps = torch.finfo(a.dtype).eps
    y = _unit_rows(a)
    for done in range(0, max_iter, _NEWTON_PERIOD):
        unfinished = _column_error(y) > min(tol, 8 * eps)
        if can_branch_on(y) and not unfinished.any():
            break
        better = _newton_step(y)
        for _ in range(min(_NEWTON_PERIOD, max_iter - done) - 1):
            better = _unit_rows(better / better.sum(-2, keepdim=True))
        y = torch.where(unfinished, better, y)
    return torch.where(_column_error(y) > min(tol, eps ** (2 / 3) / 2), _spread_excess(y), y).contiguous()


def _newton_step(y: Tensor) -> Tensor:
    """Take a Newton step on Σᵢ log Σⱼ yᵢⱼ·exp(βⱼ) - Σⱼ βⱼ, which is convex and least where the columns sum to 1."""
    lack = 1 - y.mT.sum(-1, keepdim=True)
    # By the maximum principle this damping bounds the step, however singular the Laplacian is.
    damping = lack.abs() / _LONGEST_STEP + 4 * torch.finfo(y.dtype).eps
    lower = torch.linalg.cholesky_ex(_laplacian(y.mT @ y) + torch.diag_embed(damping[..., 0])).L
    step = cholesky_solve(lower, lack)
    # The line search tries all its lengths at once.
    trials = (step - step.mean(-2, keepdim=True)) * 2 ** -torch.arange(-1, 6, dtype=y.dtype, device=y.device)
    trials = trials.clamp(-_LONGEST_STEP, _LONGEST_STEP)
    changes = ((y @ trials.expm1()).log1p() - trials).sum(-2, keepdim=True)
    best = trials.take_along_dim(changes.argmin(-1, keepdim=True), -1)
    return _unit_rows(y * best.mT.exp())


def _spread_excess(y: Tensor) -> Tensor:
    """Move mass within rows, from overfull columns to the others (Altschuler et al., arXiv:1705.09634)."""
    sums = y.sum(-2, keepdim=True)
    kept, lack = y / sums.clamp_min(1), (1 - sums).clamp_min(0)
    shares = lack / lack.sum(-1, keepdim=True).clamp_min(torch.finfo(y.dtype).tiny)
    return kept + (y - kept).sum(-1, keepdim=True) * shares


def _laplacian(links: Tensor) -> Tensor:
    """Return the graph Laplacian. Its diagonal is summed from the other entries, since 1 minus an entry cancels."""
    links = links - torch.diag_embed(links.diagonal(dim1=-2, dim2=-1))
    return torch.diag_embed(links.sum(-1)) - links


def _unit_rows(y: Tensor) -> Tensor:
    return y / y.sum(-1, keepdim=True)


def _column_error(y: Tensor) -> Tensor:
    return (y.sum(-2, keepdim=True) - 1).abs().amax(-1, keepdim=True)


def _vmap_rule(info: Any, axes: tuple[int, ...], a: Tensor, max_iter: int, tol: float) -> tuple[Tensor, int]:
    return torch.ops.riemtorch.balance(a.movedim(axes[0], 0), max_iter, tol), 0


# As an operator the loop is one node of a compiled graph, not thousands.
torch.library.define("riemtorch::balance", "(Tensor a, int max_iter, float tol) -> Tensor")
torch.library.impl("riemtorch::balance", "default", _iterate)
torch.library.register_fake("riemtorch::balance", lambda a, max_iter, tol: a.new_empty(a.shape))
torch.library.register_vmap("riemtorch::balance", _vmap_rule)
