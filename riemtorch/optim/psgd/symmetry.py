"""What the inverse-free update needs of a dense factor: its norm, and a pull toward symmetry."""

import torch
from torch import Tensor

from riemtorch.optim.engine import Randomness

_STARTS, POWER_STEPS = 32, 2
SHORTEST = 1e-12  # factors are of the order of 1, so a skew part of this norm is nothing
LONGEST_TURN = 1 / 8


def spectral_norm_from_below(matrix: Tensor, randomness: Randomness) -> Tensor:
    """Return a close lower bound on the spectral norm of symmetric or skew matrices, by subspace iteration."""
    tiny = torch.finfo(matrix.dtype).tiny
    shortest = torch.finfo(matrix.dtype).eps ** 2  # the norm of a shorter row may underflow
    largest = matrix.abs().amax((1, 2))
    matrix = matrix / largest.clamp_min(tiny)[:, None, None]
    rows = matrix
    if matrix.shape[1] > _STARTS:  # or else its own rows are the better start
        index = torch.linalg.vector_norm(matrix, dim=2, keepdim=True).argmax(1, keepdim=True)
        longest = matrix.take_along_dim(index, 1)
        noise = randomness.normal(matrix, (len(matrix), _STARTS, matrix.shape[2]))
        rows = torch.addcmul(longest, noise, (noise @ longest.mT).sign())
    for _ in range(2):
        rows = rows @ matrix
        rows = (rows / torch.linalg.vector_norm(rows, dim=2, keepdim=True).clamp_min(shortest)) @ matrix
    return largest * torch.linalg.vector_norm(rows, dim=2).amax(1)


def _norm_by_power_method(skew: Tensor) -> Tensor:
    """Return a looser lower bound on the spectral norm, from the longest row. It draws no random numbers."""
    index = torch.linalg.vector_norm(skew, dim=2, keepdim=True).argmax(1, keepdim=True)
    row = skew.take_along_dim(index, 1)
    for _ in range(POWER_STEPS):
        row = (row / torch.linalg.vector_norm(row, dim=2, keepdim=True).clamp_min(SHORTEST)).bmm(skew)
    return torch.linalg.vector_norm(row, dim=(1, 2)).clamp_min(SHORTEST)


def rotate_toward_symmetry(q: Tensor, randomness: Randomness | None = None) -> Tensor:
    """Rotate Q so as to raise its trace, which leaves Q'Q all but unchanged.

    The inverse-free update is a descent direction only while Q is near its symmetric form.
    """
    skew = q.mT - q
    norm = _norm_by_power_method(skew) if randomness is None else spectral_norm_from_below(skew, randomness)
    skew = skew / norm.clamp_min(torch.finfo(q.dtype).tiny)[:, None, None]
    once = skew @ q
    twice = skew @ once
    slope, bend = (m.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] for m in (once, twice))
    angle = torch.where(bend < 0, -slope / bend, LONGEST_TURN).clamp_max(LONGEST_TURN)
    return torch.addcmul(q, angle, torch.addcmul(once, angle, twice, value=0.5))
