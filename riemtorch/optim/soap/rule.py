"""SOAP's rule."""

from typing import ClassVar

import torch
from torch import Tensor

from riemtorch.linalg.matrices import identity_like
from riemtorch.linalg.modes import add_gram_, multiply
from riemtorch.linalg.readable import can_branch_on
from riemtorch.linalg.roots import eigh_or_nan, is_finite
from riemtorch.optim.axes import AXIS_CHECKS, has_dense_factor, plan_axes
from riemtorch.optim.engine import Clock, Inputs, Kind, Layout, Options, Rule, Slot, State
from riemtorch.optim.engine.options import DECAY_RATE, POSITIVE, pair_of, whole_number
from riemtorch.optim.moments import MEAN, SQUARE, adam_direction, averaged_square, moment_slots

ROTATED_MEAN = "rotated_exp_avg"


class SOAPRule(Rule):
    name = "SOAP"
    uses_frames = divisible = True
    stack_size = 2**18  # it reads more state than it computes with, so copying large tensors does not pay
    checks: ClassVar = AXIS_CHECKS | {
        "betas": pair_of(DECAY_RATE),
        "eps": POSITIVE,
        "statistics_beta": DECAY_RATE.or_none(),
        "precondition_frequency": whole_number(1),
    }

    def slots(self, layout: Layout, options: Options) -> dict[str, Slot]:
        sizes, rotated = plan(layout, options)
        slots = moment_slots(layout)
        if _keeps_mean_rotated(layout):
            slots[ROTATED_MEAN] = slots.pop(MEAN)
        return slots | {
            f"{name}{axis}": Slot(Kind.TENSOR, (sizes[axis], sizes[axis]))
            for axis in rotated
            for name in ("statistics", "basis")
        }

    def direction(self, inputs: Inputs, state: State, options: Options) -> tuple[Tensor | None, State]:
        sizes, rotated = plan(inputs.layout, options)
        stored, (beta1, beta2), clock = inputs.gradient.shape, options["betas"], inputs.clock
        shape = (stored[0], -1, *sizes[1:])  # a sparse step has fewer rows
        gradient = inputs.gradient.reshape(shape)
        if clock.fresh():
            return None, initialize(gradient, state, rotated, options)

        statistics = _accumulated(gradient, state, rotated, options)
        changed = {f"statistics{axis}": value for axis, value in statistics.items()}
        bases = {axis: state[f"basis{axis}"] for axis in rotated}
        rotated_gradient, keeps_rotated = _rotate(gradient, bases), _keeps_mean_rotated(inputs.layout)
        if keeps_rotated:
            mean = rotated_mean = state[ROTATED_MEAN].reshape(shape).lerp_(rotated_gradient, 1 - beta1)
        else:
            mean = state[MEAN].reshape(shape).lerp_(gradient, 1 - beta1)
            rotated_mean = _rotate(mean, bases)
        square = averaged_square(state[SQUARE].reshape(shape), rotated_gradient, beta2)
        update = adam_direction(rotated_mean, square, clock, (beta1, beta2), options["eps"], lag=1)
        update = _rotate(update, bases, back=True)
        if keeps_rotated and 0 in rotated:  # the rotated momentum no longer shows which rows are idle
            history = statistics[0].diagonal(dim1=1, dim2=2).sign()
            update = update.mul_(history.reshape(*history.shape, *[1] * (update.ndim - 2)))
        update = update.reshape(stored)
        if rotated and not keeps_rotated:
            update = inputs.geometry.without_idle_rows(update, mean.reshape(stored))
        if rotated and refreshes_now(clock, options):
            clock.stay_eager()
            for axis, value in statistics.items():
                changed[f"basis{axis}"], order = _refreshed(value, bases[axis])
                square = _reordered(square, order, axis + 1)
            if keeps_rotated:
                mean = _rotate(
                    _rotate(mean, bases, back=True), {axis: changed[f"basis{axis}"] for axis in rotated}
                )
        return update, changed | {
            ROTATED_MEAN if keeps_rotated else MEAN: mean.reshape(stored),
            SQUARE: square.reshape(stored),
        }


def initialize(gradient: Tensor, state: State, rotated: list[int], options: Options) -> State:
    """Return the state after the first step, which sets the statistics and their eigenbases."""
    statistics = _accumulated(gradient, state, rotated, options)
    return {f"statistics{axis}": value for axis, value in statistics.items()} | {
        f"basis{axis}": _eigenbasis(value) for axis, value in statistics.items()
    }


def statistics_beta(options: Options) -> float:
    return options["betas"][1] if options["statistics_beta"] is None else options["statistics_beta"]


def refreshes_now(clock: Clock, options: Options) -> bool:
    return clock.when(lambda step: (step - 1) % options["precondition_frequency"] == 0)


def _accumulated(gradient: Tensor, state: State, rotated: list[int], options: Options) -> dict[int, Tensor]:
    beta = statistics_beta(options)
    return {axis: add_gram_(state[f"statistics{axis}"], gradient, axis, beta, 1 - beta) for axis in rotated}


def _keeps_mean_rotated(layout: Layout) -> bool:
    """Return whether m is stored in the eigenbasis, which saves a third of the rotations.

    It cannot be on a manifold, which must project m, or with sparse gradients, whose absent rows would miss a
    change of basis.
    """
    return layout.batch_axes is None and not layout.sparse


def _rotate(array: Tensor, bases: dict[int, Tensor], back: bool = False) -> Tensor:
    for axis, basis in bases.items():
        array = multiply(basis.mT if back else basis, array, axis)
    return array


def _reordered(array: Tensor, order: Tensor, dim: int) -> Tensor:
    index = order.view(len(order), *[1] * (dim - 1), -1, *[1] * (array.ndim - dim - 1))
    return array.gather(dim, index.expand_as(array))


def plan(layout: Layout, options: Options) -> tuple[tuple[int, ...], list[int]]:
    """Return the sizes that the array is viewed with, and the axes that have a basis."""
    axes = plan_axes(layout, options)
    rotated = (
        [i for i, axis in enumerate(axes) if axis.dense] if has_dense_factor(layout, axes, options) else []
    )
    return tuple(axis.size for axis in axes), rotated


def _eigenbasis(statistics: Tensor) -> Tensor:
    """Return the eigenvectors as rows, by descending eigenvalue.

    Where that fails the result is the identity, which refreshes improve.
    """
    vectors = eigh_or_nan(statistics)[1].mT.flip(1)
    return torch.where(is_finite(vectors)[:, None, None], vectors, identity_like(vectors))


def _refreshed(statistics: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """Return the basis after one step of subspace iteration, and the old position of each of its vectors.

    Vectors are rows, which are cheap to permute and are the columns that LAPACK wants.
    """
    image = basis @ statistics
    values, order = torch.linalg.vecdot(basis, image).sort(descending=True, stable=True)
    # Statistics that are zero or have overflowed are of no use.
    usable = values.sum(1).isfinite() & (values[:, 0] > 0)
    if not (can_branch_on(usable) and usable.all()):
        image, values = (
            torch.where(usable[:, None, None], image, basis),
            values.masked_fill(~usable[:, None], 1),
        )
    rows = order + basis.shape[1] * torch.arange(len(order), device=order.device)[:, None]
    image = image.flatten(0, 1).index_select(0, rows.flatten()).view(basis.shape).div_(values[:, :1, None])
    return torch.linalg.qr(image.mT).Q.mT, order
