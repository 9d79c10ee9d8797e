"""SOAP."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from riemtorch.linalg.modes import gram, multiply
from riemtorch.linalg.roots import eigenpairs, is_finite
from riemtorch.optim.axes import AXIS_CHECKS, has_dense_factor, plan_axes
from riemtorch.optim.engine import Inputs, Kind, Layout, Options, Rule, RuleOptimizer, Slot, State
from riemtorch.optim.engine.options import DECAY_RATE, POSITIVE, given_options, pair_of, whole_number
from riemtorch.optim.moments import MEAN, SQUARE, adam_direction, averaged_square, moment_slots


class SOAPRule(Rule):
    name = "SOAP"
    uses_frames = True
    checks: ClassVar = AXIS_CHECKS | {
        "betas": pair_of(DECAY_RATE),
        "eps": POSITIVE,
        "statistics_beta": DECAY_RATE.or_none(),
        "precondition_frequency": whole_number(1),
    }

    def slots(self, layout: Layout, options: Options) -> dict[str, Slot]:
        sizes, rotated = _plan(layout, options)
        return moment_slots(layout) | {
            f"{name}{axis}": Slot(Kind.TENSOR, (sizes[axis], sizes[axis]))
            for axis in rotated
            for name in ("statistics", "basis")
        }

    def direction(self, inputs: Inputs, state: State, options: Options) -> tuple[Tensor | None, State]:
        sizes, rotated = _plan(inputs.layout, options)
        stored, (beta1, beta2) = inputs.gradient.shape, options["betas"]
        shape = (stored[0], -1, *sizes[1:])  # a sparse step has fewer rows
        gradient = inputs.gradient.reshape(shape)
        beta = beta2 if options["statistics_beta"] is None else options["statistics_beta"]
        statistics = {axis: gram(gradient, axis).lerp_(state[f"statistics{axis}"], beta) for axis in rotated}
        changed = {f"statistics{axis}": value for axis, value in statistics.items()}
        if inputs.fresh:
            return None, changed | {f"basis{axis}": _eigenbasis(value) for axis, value in statistics.items()}

        def rotate(array: Tensor, back: bool = False) -> Tensor:
            for axis in rotated:
                array = multiply(state[f"basis{axis}"] if back else state[f"basis{axis}"].mT, array, axis)
            return array

        step = inputs.step - 1
        mean = state[MEAN].lerp(inputs.gradient, 1 - beta1)
        square = averaged_square(state[SQUARE].reshape(shape), rotate(gradient), beta2)
        update = adam_direction(rotate(mean.reshape(shape)), square, step, (beta1, beta2), options["eps"])
        update = rotate(update, back=True).reshape(stored)
        if step % options["precondition_frequency"] == 0:
            for axis, value in statistics.items():
                changed[f"basis{axis}"], order = _refreshed(value, state[f"basis{axis}"])
                order = order.view(len(order), *[1] * axis, -1, *[1] * (len(sizes) - axis - 1))
                square = square.take_along_dim(order, axis + 1)
        return update, changed | {MEAN: mean, SQUARE: square.reshape(stored)}


def _plan(layout: Layout, options: Options) -> tuple[tuple[int, ...], list[int]]:
    """The sizes that the array is viewed with, and the axes that have a basis."""
    axes = plan_axes(layout, options)
    rotated = (
        [i for i, axis in enumerate(axes) if axis.dense] if has_dense_factor(layout, axes, options) else []
    )
    return tuple(axis.size for axis in axes), rotated


def _eigenbasis(statistics: Tensor) -> Tensor:
    """By descending eigenvalue. Where that fails it is the identity, which later refreshes improve."""
    vectors = eigenpairs(statistics)[1].flip(-1)
    identity = torch.eye(vectors.shape[-1], dtype=vectors.dtype, device=vectors.device)
    return torch.where(is_finite(vectors)[:, None, None], vectors, identity)


def _refreshed(statistics: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """The basis after one step of subspace iteration, and the old place of each of its columns."""
    image = statistics @ basis
    values, order = (basis * image).sum(1).sort(descending=True, stable=True)
    image = (image / values[:, :1, None]).take_along_dim(order[:, None], 2)
    usable = is_finite(image)[:, None, None]  # not if the statistics are zero or have overflowed
    return torch.linalg.qr(torch.where(usable, image, basis.take_along_dim(order[:, None], 2))).Q, order


class SOAP(RuleOptimizer):
    """Adam in the eigenbasis of Shampoo's statistics (Vyas et al. 2025, arXiv:2409.11321).

    With G the Riemannian gradient in frame coordinates, and rot multiplying each axis i by Wᵢ':

        m ← β₁·m + (1 - β₁)·G,   v ← β₂·v + (1 - β₂)·rot(G)²
        x ← retr(x, -lr·from_frame(rot⁻¹(rot(m)/(1 - β₁ᵗ) / (√(v/(1 - β₂ᵗ)) + eps))))
        Sᵢ ← β·Sᵢ + (1 - β)·gramᵢ(G)

    The first step only sets Sᵢ and its eigenvectors Wᵢ, and t counts from the second. At every
    `precondition_frequency`-th, the columns of Wᵢ are sorted by descending diag(Wᵢ'SᵢWᵢ), v is
    permuted with them, and Wᵢ ← qr(SᵢWᵢ).

    Args:
        statistics_beta: β, which by default is β₂.
        max_dense_size: A longer axis is not rotated. Nor are the rows of a sparse gradient.
        max_coupled_points: Nor are the axes that index a table's points, if there are more than this. A plain
            tensor counts as a table if it has over 8 times as many rows as entries in a row.
        merge_size: Neighbouring axes are merged, from the last, while their product is at most this.
        precondition_vectors: Whether to rotate a tensor with only one axis longer than 1.

    See `RuleOptimizer` for the options that all optimizers share. Weight decay is decoupled by default.
    """

    rule = SOAPRule()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        statistics_beta: float | None = None,
        precondition_frequency: int = 10,
        max_dense_size: int = 10_000,
        max_coupled_points: int = 256,
        merge_size: int = 0,
        precondition_vectors: bool = False,
        decoupled_weight_decay: bool = True,
        maximize: bool = False,
        stabilize: int | None = None,
    ) -> None:
        super().__init__(params, **given_options(locals()))
