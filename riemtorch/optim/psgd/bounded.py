"""The bounded update of Kronecker factors: the inverse-free one, made stable and cheap for whitening."""

import torch
from torch import Tensor

from riemtorch.linalg.modes import fibres, per_array
from riemtorch.optim.engine import Clock, Randomness
from riemtorch.optim.psgd.group import Step
from riemtorch.optim.psgd.symmetry import rotate_toward_symmetry

# A whitened sample has a mean square near 1. The allowance covers the larger spread of a sample with few entries.
LARGEST_MEAN_SQUARE, ALLOWANCE = 3, 16
MOST_SHRINKING = 0.5  # in one fit, so that a single outlier undoes little
LONG, _ROTATION_PROBABILITY = 128, 0.1  # a rotation costs n³


def rotates_long_factors(clock: Clock) -> bool:
    """Return whether long factors are rotated at this step.

    It is the same for all parameters, however they are stacked.
    """
    return clock.when(lambda step: Randomness(step).coin(_ROTATION_PROBABILITY))


def fit_factors(
    factors: list[Tensor], bounds: list[Tensor], a: Tensor, b: Tensor | None, step: Step
) -> list[tuple[Tensor, Tensor]]:
    """Return each factor with its bound, after a step on a = Ph and the probe b, or on white noise if that is None.

    With few samples a factor grows in all directions at once, but shrinks only along those samples. So if a is
    too large as a whole, P is first shrunk as a whole.
    """
    count = a.shape[1:].numel()
    length = torch.linalg.vector_norm(a.reshape(len(a), -1), dim=1)
    if b is not None:  # a is to match the probe, which a user may have given a mean square above 1
        length = length / (torch.linalg.vector_norm(b.reshape(len(b), -1), dim=1) / count**0.5).clamp_min(1)
    shrink = ((LARGEST_MEAN_SQUARE * count + ALLOWANCE) ** 0.5 / length).clamp_(MOST_SHRINKING, 1)
    of_a, of_b = _Grams(a * per_array(shrink, a.ndim)), None if b is None else _Grams(b)
    scale = shrink ** (0.5 / len(factors))
    rotates_long = any(q.ndim == 3 and q.shape[1] > LONG for q in factors) and rotates_long_factors(
        step.clock
    )
    fitted = []
    for axis, (q, bound) in enumerate(zip(factors, bounds, strict=True)):
        samples = count // q.shape[1]
        if q.ndim == 2:
            plus, minus = of_a.diagonal(axis), samples if of_b is None else of_b.diagonal(axis)
            size, bound = step.size(bound, (plus + minus).amax(1))
            fitted.append((q * (scale[:, None] * (1 - size[:, None] * (plus - minus))), bound))
            continue
        size, bound = step.size(bound, of_a.norm(axis) + (samples if of_b is None else of_b.norm(axis)))
        size = size * scale
        new = q * (scale if of_b is not None else scale.add(size, alpha=samples)).view(-1, 1, 1)
        of_a.add_product_(new, axis, q, size.view(-1, 1, 1), -1)
        if of_b is not None:
            of_b.add_product_(new, axis, q, size.view(-1, 1, 1), 1)
        fitted.append((rotate_toward_symmetry(new) if rotates_long or q.shape[1] <= LONG else new, bound))
    return fitted


class _Grams:
    """An array's Gram matrices along its axes. One of low rank is never formed."""

    def __init__(self, array: Tensor) -> None:
        self._array = array
        self._small: dict[int, tuple[Tensor, Tensor]] = {}

    def diagonal(self, axis: int) -> Tensor:
        return fibres(self._array, axis).square().sum(1)

    def norm(self, axis: int) -> Tensor:
        return self._small_gram(axis)[1]

    def add_product_(self, total: Tensor, axis: int, q: Tensor, size: Tensor, sign: int) -> None:
        """total ← total + sign·size·Gram·q."""
        rows = fibres(self._array, axis)
        if rows.shape[1] < rows.shape[2]:
            total.baddbmm_(rows.mT, rows.bmm(q).mul_(size), alpha=sign)
        elif rows.shape[1] == rows.shape[2] and axis != self._source(axis):
            total.baddbmm_(rows.mT.bmm(rows).mul_(size), q, alpha=sign)
        else:
            total.baddbmm_(self._small_gram(axis)[0] * size, q, alpha=sign)

    def _source(self, axis: int) -> int:
        """Return the axis whose Gram matrix gives this axis's norm.

        The two Gram matrices of a matrix have the same norm, so the smaller serves.
        """
        shape = self._array.shape
        return int(shape[2] <= shape[1]) if len(shape) == 3 else axis

    def _small_gram(self, axis: int) -> tuple[Tensor, Tensor]:
        """Return the smaller of X'X and XX', for X the vectors along the axis, and a bound on its spectral norm."""
        if (axis := self._source(axis)) not in self._small:
            rows = fibres(self._array, axis)
            gram = rows.bmm(rows.mT) if rows.shape[1] < rows.shape[2] else rows.mT.bmm(rows)
            self._small[axis] = gram, _spectral_norm_from_above(gram)
        return self._small[axis]


def _spectral_norm_from_above(gram: Tensor) -> Tensor:
    """Return (Σ λ⁸)^(1/8), an upper bound on the spectral norm, for a batch of positive semidefinite matrices."""
    if gram.shape[1] == 1:
        return gram.view(-1)
    largest = gram.amax((1, 2), keepdim=True).clamp_min_(torch.finfo(gram.dtype).tiny)
    power = gram / largest
    power = power.bmm(power)
    return torch.linalg.vector_norm(power.bmm(power), dim=(1, 2)).pow_(0.25).mul_(largest.view(-1))
