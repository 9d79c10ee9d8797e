"""KFAC as a rule of the engine."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from riemtorch.linalg.inverses import inverse_from_cholesky
from riemtorch.linalg.modes import multiply, per_array
from riemtorch.linalg.roots import inverse_root, is_finite
from riemtorch.optim.engine import Geometry, Inputs, Joint, Kind, Layout, Options, Rule, Slot, State
from riemtorch.optim.engine.options import (
    BOUND,
    DECAY_RATE,
    NON_NEGATIVE,
    POSITIVE,
    Check,
    pair_of,
    whole_number,
)
from riemtorch.optim.moments import MOMENTUM, adam_update, moment_slots

_SIDES = ("outputs", "inputs")


class Sizes(NamedTuple):
    """The shape of a layer's [W | b]: one outputs × inputs matrix for each group of a convolution."""

    groups: int
    outputs: int
    inputs: int


def _is_layer(entry: Any) -> bool:
    """Check an entry of the option `layers`.

    It holds the three `Sizes`, and the positions in their group of the weight and of a joined bias.
    """
    return (
        isinstance(entry, tuple | list) and len(entry) in (4, 5) and all(map(whole_number(0).accepts, entry))
    )


class KFACRule(Rule):
    name = "KFAC"
    format_version = 2
    first_unit: float | None = None
    """The loss's unit at the first step. Each optimizer has a rule of its own, to hold it."""
    uses_frames = True
    structural_options = ("layers",)
    checks: ClassVar = {
        "momentum": DECAY_RATE,
        "damping": POSITIVE,
        "factor_decay": DECAY_RATE,
        "factor_frequency": whole_number(1),
        "inverse_frequency": whole_number(1),
        "kl_clip": BOUND.or_none(),
        "cg_steps": whole_number(1),
        "max_dense_size": whole_number(0),
        "adam_betas": pair_of(DECAY_RATE),
        "adam_eps": POSITIVE,
        "adam_lr_ratio": NON_NEGATIVE,
        "layers": Check(
            lambda value: isinstance(value, tuple | list) and all(map(_is_layer, value)), "as KFAC set it"
        ),
    }

    def joints(self, layouts: Sequence[Layout], options: Options) -> list[Joint]:
        return [Joint(tuple(entry[3:]), role=Sizes(*entry[:3])) for entry in options["layers"]]

    def slots(self, layout: Layout, options: Options) -> dict[str, Slot]:
        if not isinstance(layout.role, Sizes):
            return moment_slots(layout)
        if layout.sparse:
            raise ValueError(
                "a layer's factors couple all rows, so it takes no sparse gradient: list it in exclude"
            )
        slots = {MOMENTUM: Slot(Kind.FRAME), "factor_weight": Slot(Kind.TENSOR)}
        for side, size in zip(_SIDES, layout.role[1:], strict=True):
            shape = (layout.role.groups, size, size)[: 3 if size <= options["max_dense_size"] else 2]
            slots |= {f"{side}_{name}": Slot(Kind.TENSOR, shape) for name in ("factor", "damped", "inverse")}
        return slots

    def direction(self, inputs: Inputs, state: State, options: Options) -> tuple[Tensor, State]:
        sizes, geometry = inputs.layout.role, inputs.geometry
        first_unit = self.first_unit or 1.0
        if not isinstance(sizes, Sizes):
            return adam_update(state, inputs, {**options, "adam_eps": options["adam_eps"] * first_unit})

        unit = inputs.observed["growth"].clamp_min(1) * first_unit
        changed = _averaged_factors(state, inputs.observed, options["factor_decay"])
        clock = inputs.clock
        if clock.fresh() or clock.when(lambda step: (step - 1) % options["inverse_frequency"] == 0):
            clock.stay_eager()
            changed |= _inverses(inputs, state | changed, unit, options["damping"])
        state = state | changed

        def times(name: str) -> Callable[[Tensor], Tensor]:
            return lambda frame: _kronecker(
                state[f"outputs_{name}"], state[f"inputs_{name}"], frame, geometry
            )

        momentum = options["momentum"]
        changed[MOMENTUM] = inputs.gradient.lerp(state[MOMENTUM], momentum)
        mean = geometry.scale(changed[MOMENTUM], 1 / (unit * clock.correction(momentum)))
        if geometry.flat:
            update = times("inverse")(mean)
        else:
            update = _conjugate_gradients(times("damped"), times("inverse"), mean, geometry, options)
        update = geometry.without_idle_rows(update, mean)
        if options["kl_clip"] is not None:
            change = clock.lr**2 * _dots(update, mean)
            update = geometry.scale(update, (change / options["kl_clip"]).clamp_min(1).rsqrt())
        return update, changed


def _averaged_factors(state: State, observed: State, decay: float) -> State:
    """Return the updated moving sums of the factors. Dividing by `factor_weight` turns them into averages."""
    if "weight" not in observed:
        return {}
    intake = (1 - decay) * observed["weight"]
    changed = {"factor_weight": state["factor_weight"].lerp(torch.ones_like(intake), intake)}
    for side in _SIDES:
        new = observed[side]
        changed[f"{side}_factor"] = state[f"{side}_factor"].lerp(new, per_array(intake, new.ndim))
    return changed


def _inverses(inputs: Inputs, state: State, unit: Tensor, damping: float) -> State:
    weight = state["factor_weight"]
    for index in (
        (weight == 0).nonzero()[:, 0].tolist()
        if inputs.clock.fresh() and "weight" not in inputs.observed
        else ()
    ):
        inputs.services.report(
            index,
            UserWarning,
            "it has a gradient, but KFAC saw no pass through its layer, and takes plain gradient steps "
            "until it does. If the model uses the weight without calling the layer, list that in exclude",
        )
    factors, means = {}, {}
    for side in _SIDES:
        total = state[f"{side}_factor"]
        dense = total.ndim == 4
        ones = total.new_ones(total.shape[-1])
        seen = per_array(weight, total.ndim)
        divisor = seen * per_array(unit, total.ndim).square() if side == "outputs" else seen
        factors[side] = torch.where(seen > 0, total / divisor, ones.diag() if dense else ones)
        means[side] = (factors[side].diagonal(dim1=2, dim2=3) if dense else factors[side]).mean(2)
    balance = (means["inputs"] / means["outputs"]).sqrt()
    balance = torch.where((balance > 0) & (balance < math.inf), balance, 1)[..., None]
    changed: State = {}
    for side, ridge in zip(_SIDES, (math.sqrt(damping) / balance, math.sqrt(damping) * balance), strict=True):
        factor = factors[side]
        if factor.ndim == 3:
            damped = factor + ridge
            inverse = damped.reciprocal()
        else:
            damped = factor + ridge.expand(factor.shape[:3]).diag_embed()
            inverse = _inverse(damped)
        changed |= {f"{side}_damped": damped, f"{side}_inverse": inverse}
    return changed


def _inverse(a: Tensor) -> Tensor:
    lower, info = torch.linalg.cholesky_ex(a)
    inverse = inverse_from_cholesky(lower)
    failed = (info != 0) | ~is_finite(inverse)  # rounding error can outweigh a small damping
    if failed.any():
        inverse[failed] = inverse_root(a[failed], 1, 0.0)
    return inverse


def _kronecker(outputs: Tensor, inputs: Tensor, frame: Tensor, geometry: Geometry) -> Tensor:
    """Multiply the frame array, viewed as [W | b], by a factor on each side, and return it as a frame array."""
    arrays = geometry.lift(frame)
    outputs, inputs = outputs.flatten(0, 1), inputs.flatten(0, 1)
    columns = [array.reshape(*outputs.shape[:2], -1) for array in arrays]
    product = multiply(inputs, multiply(outputs, torch.cat(columns, 2), 0), 1)
    pieces = product.split([column.shape[2] for column in columns], 2)
    return geometry.lower([piece.reshape(array.shape) for piece, array in zip(pieces, arrays, strict=True)])


def _dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).reshape(len(a), -1).sum(1)


def _conjugate_gradients(
    curvature: Callable[[Tensor], Tensor],
    precondition: Callable[[Tensor], Tensor],
    residual: Tensor,
    geometry: Geometry,
    options: Options,
) -> Tensor:
    """Solve (curvature + damping)·d = residual within the tangent space.

    Projecting the unconstrained solution would move amplified flat directions into steep ones.
    """
    scale = geometry.norms(residual).clamp_min(torch.finfo(residual.dtype).tiny)
    residual = geometry.scale(residual, 1 / scale)  # so that no product overflows or vanishes
    solution, search = torch.zeros_like(residual), precondition(residual)
    alignment = _dots(residual, search)
    # Once converged, further steps would only divide rounding errors by each other.
    noise = alignment * (64 * torch.finfo(residual.dtype).eps) ** 2
    for remaining in reversed(range(options["cg_steps"])):
        image = curvature(search) + options["damping"] * search
        length = torch.where(alignment <= noise, 0, alignment / _dots(search, image))
        solution = solution + geometry.scale(search, length)
        if remaining:
            residual = residual - geometry.scale(image, length)
            preconditioned = precondition(residual)
            alignment, previous = _dots(residual, preconditioned), alignment
            search = preconditioned + geometry.scale(
                search, torch.where(previous <= noise, 0, alignment / previous)
            )
    return geometry.scale(solution, scale)
