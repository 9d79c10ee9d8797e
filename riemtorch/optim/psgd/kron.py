"""Kronecker products."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from riemtorch.linalg.matrices import identity_like
from riemtorch.linalg.modes import fibres, from_fibres, multiply, per_array
from riemtorch.linalg.triangular import solve_triangular
from riemtorch.optim.engine import Layout, Randomness, State
from riemtorch.optim.psgd import bounded
from riemtorch.optim.psgd.group import LieGroup, Settings, Step, register_group
from riemtorch.optim.psgd.symmetry import rotate_toward_symmetry, spectral_norm_from_below

BALANCE_PROBABILITY = 0.01
# A longer factor is fitted without forming n×n Gram matrices where that is cheaper, and rotated only sometimes.
_LONG = 256
_ROTATION_PROBABILITY = 0.1


@register_group("kron")
class Kronecker(LieGroup):
    """Q = Q₁ ⊗ Q₂ ⊗ …, with a factor for each axis longer than 1.

    A factor is dense within `max_dense_size` and `max_dense_bytes`, and otherwise diagonal, as is
    the one along the rows of a sparse gradient. With Aᵢ and Bᵢ the Gram matrices of a and b along
    axis i, and E = (Aᵢ - Bᵢ)·rate/|Aᵢ + Bᵢ|:

        inverse_free:  a = Ph, b = v,      Qᵢ ← rotate(Qᵢ - E·Qᵢ)
        triangular:    a = Qh, b = Q'⁻¹v,  Qᵢ ← Qᵢ - triu(E)·Qᵢ

    The rotation costs n³ and keeps Q'Q, so a factor longer than 256 takes it at one fit in ten.

    "bounded" is the inverse-free update, after P has been shrunk as a whole if a has a mean square above 3. It
    takes |Aᵢ| + |Bᵢ| from above in place of an estimate from below, and rotates less often from a length of 128.

    Args:
        layout: The shape, dtype and sparsity of the arrays.
        settings: The user's options. It reads `update`, `max_dense_size` and `max_dense_bytes`.

    Examples:
        >>> p = rt.optim.psgd.Preconditioner((3, 50), "kron", max_dense_size=10)
        >>> p.state["q0"].shape, p.state["q1"].shape  # a dense and a diagonal factor
        (torch.Size([1, 3, 3]), torch.Size([1, 50]))
    """

    settings_used = ("update", "max_dense_size", "max_dense_bytes")

    def __init__(self, layout: Layout, settings: Settings) -> None:
        super().__init__(layout, settings)
        self.row_state = ("q0",) if layout.sparse else ()
        self.needs_probe = self.triangular = settings.update == "triangular"
        rows, rest = (layout.shape[:1], layout.shape[1:]) if layout.sparse else ((), layout.shape)
        self.sizes = (*rows, *(size for size in rest if size != 1)) or (1,)
        longest = min(settings.max_dense_size, math.isqrt(settings.max_dense_bytes // layout.dtype.itemsize))
        self.dense = [axis >= len(rows) and 1 < size <= longest for axis, size in enumerate(self.sizes)]

    def initialize(self, like: Tensor, randomness: Randomness) -> State:
        state = {}
        for axis, (size, dense) in enumerate(zip(self.sizes, self.dense, strict=True)):
            ones = like.new_ones(len(like), size)
            state[f"q{axis}"], state[f"bound{axis}"] = (
                ones.diag_embed() if dense else ones,
                torch.zeros_like(like),
            )
        return state

    def apply(self, state: State, g: Tensor) -> Tensor:
        return _precondition(self._factors(state), self._squeezed(g)).reshape(g.shape)

    def fit(self, state: State, v: Tensor | None, h: Tensor, step: Step) -> State:
        factors, a, b = self._factors(state), self._squeezed(h), None if v is None else self._squeezed(v)
        if self.triangular and b is not None:
            for axis, q in enumerate(factors):
                a, b = multiply(q, a, axis), _divide_by_transpose(q, b, axis)
        else:
            a = _precondition(factors, a)
        fit_all = bounded.fit_factors if self.settings.update == "bounded" else self._fit_factors
        bounds, fitted = [state[f"bound{axis}"] for axis in range(len(factors))], {}
        for axis, pair in enumerate(fit_all(factors, bounds, a, b, step)):
            fitted[f"q{axis}"], fitted[f"bound{axis}"] = pair
        if step.randomness.coin(BALANCE_PROBABILITY):
            fitted |= _balanced({f"q{i}": fitted[f"q{i}"] for i in range(len(self.row_state), len(factors))})
        return fitted

    def _fit_factors(
        self, factors: list[Tensor], bounds: list[Tensor], a: Tensor, b: Tensor | None, step: Step
    ) -> Iterator[tuple[Tensor, Tensor]]:
        has_long = any(q.ndim == 3 and q.shape[1] > _LONG for q in factors) and not self.triangular
        rotates_long = has_long and step.randomness.coin(_ROTATION_PROBABILITY)
        for axis, (q, bound) in enumerate(zip(factors, bounds, strict=True)):
            fit_factor = self._fit_dense if self.dense[axis] else _fit_diagonal
            q, bound = fit_factor(q, bound, fibres(a, axis), None if b is None else fibres(b, axis), step)
            rotates = self.dense[axis] and not self.triangular and (rotates_long or q.shape[1] <= _LONG)
            yield rotate_toward_symmetry(q, step.randomness) if rotates else q, bound

    def _fit_dense(
        self, q: Tensor, bound: Tensor, a: Tensor, b: Tensor | None, step: Step
    ) -> tuple[Tensor, Tensor]:
        samples = a.shape[1] if b is None else 2 * a.shape[1]
        if not self.triangular and a.shape[2] > max(_LONG, 2 * samples):
            return _fit_from_few_samples(q, bound, a, b, step)
        of_a = a.mT @ a
        of_b = a.shape[1] * identity_like(a) if b is None else b.mT @ b
        size, bound = step.size(bound, spectral_norm_from_below(of_a + of_b, step.randomness))
        excess = size[:, None, None] * (of_a - of_b)
        return torch.baddbmm(q, excess.triu() if self.triangular else excess, q, alpha=-1), bound

    def _factors(self, state: State) -> list[Tensor]:
        return [state[f"q{axis}"] for axis in range(len(self.sizes))]

    def _squeezed(self, array: Tensor) -> Tensor:
        return array.reshape(len(array), -1, *self.sizes[1:])  # a sparse step has fewer rows


def _fit_from_few_samples(
    q: Tensor, bound: Tensor, a: Tensor, b: Tensor | None, step: Step
) -> tuple[Tensor, Tensor]:
    """Take the inverse-free update in O(n²·samples), where A and B have low rank or B is a multiple of the identity."""
    rows, of_identity = (a, a.shape[1]) if b is None else (torch.cat([a, b], 1), 0)
    size, bound = step.size(bound, spectral_norm_from_below(rows @ rows.mT, step.randomness) + of_identity)
    size = size[:, None, None]
    signed = size * (a if b is None else torch.cat([a, -b], 1))
    return (q * (1 + size * of_identity)).baddbmm_(signed.mT, rows @ q, alpha=-1), bound


def _fit_diagonal(q: Tensor, bound: Tensor, a: Tensor, b: Tensor | None, step: Step) -> tuple[Tensor, Tensor]:
    of_a, of_b = a.square().sum(1), a.shape[1] if b is None else b.square().sum(1)
    size, bound = step.size(bound, (of_a + of_b).amax(1))
    return q * (1 - size[:, None] * (of_a - of_b)), bound


def _balanced(factors: State) -> State:
    """Rescale the factors to one magnitude with the same product, so that none drifts toward overflow."""
    if len(factors) < 2:
        return {}
    peaks = torch.stack([q.abs().flatten(1).amax(1) for q in factors.values()])
    gains = peaks.log().mean(0).exp() / peaks
    return {name: q * per_array(gain, q.ndim) for (name, q), gain in zip(factors.items(), gains, strict=True)}


def _precondition(factors: list[Tensor], array: Tensor) -> Tensor:
    for axis, q in enumerate(factors):
        if q.ndim == 2:
            array = multiply(q.square(), array, axis)
        elif q.shape[1] ** 2 < array.shape[1:].numel():
            array = multiply(q.mT.bmm(q), array, axis)
        else:
            array = multiply(q.mT, multiply(q, array, axis), axis)
    return array


def _divide_by_transpose(factor: Tensor, array: Tensor, axis: int) -> Tensor:
    if factor.ndim == 2:
        return multiply(factor.reciprocal(), array, axis)
    solved = solve_triangular(factor, fibres(array, axis), upper=True, left=False)
    return from_fibres(solved, array, axis)
