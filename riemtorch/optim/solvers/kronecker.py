"""A Kronecker preconditioner for the solvers, fitted to a few Hessian products.

It minimises PSGD's criterion Σ h'Ph + v'P⁻¹v, for h = Hess·v, over P = left ⊗ right. With one factor fixed, the
other has a closed form, so a fixed Hessian needs a handful of products where PSGD takes hundreds of steps.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from riemtorch.linalg.lu import lu_inverse
from riemtorch.linalg.precision import float64_device
from riemtorch.linalg.triangular import solve_triangular
from riemtorch.optim.engine import Randomness
from riemtorch.optim.solvers.objective import Iterate
from riemtorch.optim.solvers.space import Space

_LEAST_PROBES = 16
_MOST_NUMBERS = 2**24  # entries of all probes together, unless `_LEAST_PROBES` of them already have more
_SAMPLES = 2  # for each row of a dense factor
_LARGEST_DENSE = 512
_RIDGE = 1e-12


def probe_count(space: Space, most: int) -> int:
    """Return the number of Hessian products that a fit needs, for the dense factors that `most` products allow.

    It is 0, for no fit, if a manifold has no frame: there the metric is the preconditioner.
    """
    if not (space.all_framed and all(space.sizes)):
        return 0
    most = min(most, _MOST_NUMBERS // sum(space.sizes))
    sides = [(size, other) for shape in space.shapes for size, other in (_sides(shape), _sides(shape)[::-1])]
    needs = [math.ceil(_SAMPLES * size / other) for size, other in sides if _is_dense(most, size, other)]
    return max([_LEAST_PROBES, *needs])


def fit(point: Iterate, hessian: Callable[[Tensor], Tensor], count: int, seed: int) -> list[Tensor] | None:
    """Return each member's left and right factor, or None if they are not finite. A diagonal one is a column."""
    space = point.space
    probes = space.project(point.x, Randomness(seed).normal(point.gradient, (count, len(point.gradient))))
    responses = torch.stack(list(map(hessian, probes)))
    if not responses.isfinite().all():
        return None
    factors = []
    for v, h in zip(space.split(probes), space.split(responses), strict=True):
        shape = len(v), *_sides(v.shape[1:])
        wide = (array.reshape(shape).to(float64_device(v.device)).double() for array in (v, h))
        factors += [factor.to(v.dtype).to(v.device) for factor in _fit_sides(*wide)]
    return factors if all(factor.isfinite().all() for factor in factors) else None


def apply(point: Iterate, factors: list[Tensor], vectors: Tensor) -> Tensor:
    """Return the preconditioned vectors, projected onto the tangent space."""
    stack = vectors.shape[:-1]
    pieces = [
        _times(right, _times(left, piece.reshape(*stack, len(left), len(right))).mT).mT
        for piece, left, right in zip(point.space.split(vectors), factors[::2], factors[1::2], strict=True)
    ]
    return point.space.project(point.x, point.space.join(pieces, stack))


def inverse(factors: list[Tensor]) -> list[Tensor]:
    return [f.reciprocal() if f.shape[1] == 1 else lu_inverse(f) for f in factors]


def _sides(shape: torch.Size) -> tuple[int, int]:
    return (shape[:-1].numel(), shape[-1]) if shape else (1, 1)


def _is_dense(probes: int, size: int, other: int) -> bool:
    return 1 < size <= _LARGEST_DENSE and _SAMPLES * size <= probes * other


def _times(factor: Tensor, matrices: Tensor) -> Tensor:
    return factor * matrices if factor.shape[1] == 1 else factor @ matrices


def _fit_sides(v: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """Return the left and right factor, by fitting the shorter side, the longer, and the shorter again."""
    if v.shape[1] < v.shape[2]:
        return _fit_sides(v.mT, h.mT)[::-1]
    right, right_inverse = _fit_rows(v.mT, v.mT, h.mT, h.mT)
    left, left_inverse = _fit_rows(v, _times(right_inverse, v.mT).mT, h, _times(right, h.mT).mT)
    return left, _fit_rows(v.mT, _times(left_inverse, v).mT, h.mT, _times(left, h).mT)[0]


def _fit_rows(v: Tensor, weighted_v: Tensor, h: Tensor, weighted_h: Tensor) -> tuple[Tensor, Tensor]:
    """Return the P with P·B·P = A, for A = Σ v·weighted_v' and B = Σ h·weighted_h', and its inverse."""
    if not _is_dense(*v.shape):
        a, b = ((x * y).sum((0, 2))[:, None] for x, y in ((v, weighted_v), (h, weighted_h)))
        diagonal = ((a + _RIDGE * a.mean()) / (b + _RIDGE * b.mean())).sqrt()
        return diagonal, diagonal.reciprocal()
    a, b = (torch.einsum("kij,klj->il", x, y) for x, y in ((v, weighted_v), (h, weighted_h)))
    for gram in (a, b):
        gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
    lower = torch.linalg.cholesky_ex(a).L
    values, vectors = torch.linalg.eigh((lower.T @ b @ lower).nan_to_num(0, 0, 0))
    roots = values.clamp_min(_RIDGE * values[-1]).sqrt()
    basis, dual = lower @ vectors, solve_triangular(lower.T, vectors, upper=True)
    return basis / roots @ basis.T, dual * roots @ dual.T
