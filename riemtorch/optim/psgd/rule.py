"""PSGD as a rule of the engine."""

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from riemtorch.linalg.modes import per_array
from riemtorch.optim.engine import Clock, Inputs, Joint, Kind, Layout, Options, Randomness, Rule, Slot, State
from riemtorch.optim.engine.options import (
    BOUND,
    DECAY_RATE,
    FLAG,
    FRACTION,
    NON_NEGATIVE,
    Check,
    one_of,
    pair_of,
    whole_number,
)
from riemtorch.optim.moments import MOMENTUM
from riemtorch.optim.psgd import learning
from riemtorch.optim.psgd.group import GROUPS, SETTING_CHECKS, make_group, unused_settings

PEAK_OVER_RMS = 5
_POSITIONS = pair_of(whole_number(0))
DEFAULTS_BY_FIT: dict[str, dict[str, Any]] = {
    "whiten": {
        "lr": 0.01,
        "momentum": 0.9,
        "preconditioner_lr": 0.5,
        "whiten": "gradient",
        "max_rms": 2.0,
        "max_step": math.inf,
    },
    "newton": {"lr": 0.01, "momentum": 0.95, "preconditioner_lr": 0.25, "max_rms": math.inf, "max_step": 1.0},
}


class PSGDRule(Rule):
    name = "PSGD"
    uses_frames = divisible = True
    stack_size = 2**22  # its many products run best in batches
    differentiates_closure = True
    checks: ClassVar = learning.LEARNING_CHECKS | {
        "fit": one_of("whiten", "newton"),
        "whiten": one_of("gradient", "momentum").or_none(),
        "momentum": DECAY_RATE,
        "max_rms": BOUND.or_none(),
        "max_step": BOUND.or_none(),
        "min_update_probability": FRACTION,
        "update_hold_steps": whole_number(1),
        "update_decay": NON_NEGATIVE,
        "span": FLAG.or_none(),
        "affine_pairs": Check(
            lambda pairs: isinstance(pairs, tuple | list) and all(map(_POSITIONS.accepts, pairs)),
            "a list of (weight, bias) pairs",
        ),
        "seed": whole_number(0),
    }

    def unused_options(self, options: Options) -> dict[str, str]:
        unused = unused_settings(options)
        if options["fit"] == "newton" and options["whiten"] is not None:
            unused["whiten"] = 'fit="newton" whitens nothing: leave whiten= out'
        return unused

    def joints(self, layouts: Sequence[Layout], options: Options) -> list[Joint]:
        name, pairs = options["preconditioner"], options["affine_pairs"]
        if not (GROUPS[name].flattens if options["span"] is None else options["span"]):
            return _affine_joints(layouts, pairs)
        if not GROUPS[name].flattens:
            spanning = " or ".join(repr(other) for other, group in GROUPS.items() if group.flattens)
            raise ValueError(f"preconditioner={name!r} cannot span parameters: use {spanning}")
        if pairs:
            raise ValueError("affine_pairs adds nothing where one preconditioner spans all: set span=False")
        dtypes = dict.fromkeys(layout.dtype for layout in layouts)
        return [
            Joint(tuple(i for i, layout in enumerate(layouts) if layout.dtype == dtype)) for dtype in dtypes
        ]

    def slots(self, layout: Layout, options: Options) -> dict[str, Slot]:
        slots = _preconditioner_slots(layout, *(options[name] for name in SETTING_CHECKS))
        return slots | {MOMENTUM: Slot(Kind.FRAME)} if options["momentum"] else slots

    def needs_closure(self, options: Options) -> bool:
        return options["fit"] == "newton"

    def wants_curvature(self, step: int, options: Options) -> bool:
        return _fits_at(step, options)

    def direction(self, inputs: Inputs, state: State, options: Options) -> tuple[Tensor, State]:
        group, gradient = make_group(inputs.layout, options), inputs.gradient
        clock, fresh = inputs.clock, inputs.clock.fresh()
        beta = momentum_at(clock, options)
        mean = gradient.lerp(state[MOMENTUM], beta) if options["momentum"] else gradient
        learned = {name: value for name, value in state.items() if name != MOMENTUM}
        if fresh:
            start = learning.initialize(group, gradient, options, inputs.randomness)
            learned |= {name: value for name, value in start.items() if name not in group.row_state}

        whitens = option("whiten", options) if options["fit"] == "whiten" else None
        pair: tuple[Tensor | None, Tensor] | None = inputs.curvature
        if whitens and whitens_now(clock, options):
            pair = None, mean if whitens == "momentum" else gradient
        if pair is not None:
            project = None if inputs.geometry.flat else inputs.geometry.project
            learned = learning.fit(group, learned, *pair, options, clock, inputs.randomness, project)

        direction = inputs.geometry.without_idle_rows(learning.apply(group, learned, mean), mean)
        direction = _limit_rms(direction, option("max_rms", options))
        if whitens == "momentum":
            direction = direction * step_factor(options)
        if (longest := option("max_step", options)) < math.inf:
            direction = _limit_norm(direction, longest, clock.lr)
        changed = {name: value for name, value in learned.items() if value is not state[name]}
        return direction, changed | {MOMENTUM: mean} if options["momentum"] else changed


def momentum_at(clock: Clock, options: Options) -> Any:
    return clock.number(lambda step: min(1 - 1 / step, options["momentum"]))


def whitens_now(clock: Clock, options: Options) -> bool:
    return clock.fresh() or clock.when(lambda step: _fits_at(step, options))


def step_factor(options: Options) -> float:
    """Return the factor by which momentum shrinks noise.

    Whitening the momentum undoes that, so its step is scaled by this factor.
    """
    momentum = options["momentum"] if option("whiten", options) == "momentum" else 0
    return math.sqrt((1 - momentum) / (1 + momentum))


def update_probability(step: int, options: Options) -> float:
    waned = math.exp(-options["update_decay"] * max(step - options["update_hold_steps"], 0))
    return max(waned, options["min_update_probability"])


def _fits_at(step: int, options: Options) -> bool:
    # One coin for all parameters, since a Hessian product costs the same for one as for all.
    return Randomness(options["seed"], step).coin(update_probability(step, options))


def option(name: str, options: Options) -> Any:
    """Return an option's value, or if that is None its default for the group's `fit`."""
    return DEFAULTS_BY_FIT[options["fit"]][name] if options[name] is None else options[name]


def _preconditioner_slots(layout: Layout, *settings: Any) -> dict[str, Slot]:
    return _slots_of_group(GROUPS[settings[0]], layout, settings)


@functools.lru_cache(maxsize=1024)
def _slots_of_group(kind: type, layout: Layout, settings: tuple[Any, ...]) -> dict[str, Slot]:
    """Return the slots of a Lie group's state.

    `kind` is only part of the cache's key, since a name can be registered again.
    """
    options = dict(zip(SETTING_CHECKS, settings, strict=True), initial_scale=None)
    group = make_group(layout, options)
    state = learning.initialize(
        group, torch.empty(1, dtype=layout.dtype, device="meta"), options, Randomness()
    )
    return {
        name: Slot(Kind.ROW, value.shape[1:], 1.0)
        if name in group.row_state
        else Slot(Kind.TENSOR, value.shape[1:])
        for name, value in state.items()
    }


def _affine_joints(layouts: Sequence[Layout], pairs: Sequence[tuple[int, int]]) -> list[Joint]:
    positions = [position for pair in pairs for position in pair]
    if len(set(positions)) < len(positions) or max(positions, default=-1) >= len(layouts):
        raise ValueError("affine_pairs must name parameters of the group, each at most once")
    for weight, bias in pairs:
        shape, bias_shape = layouts[weight].shape, layouts[bias].shape
        if not shape or not shape[0] or shape[:1] != bias_shape[:1]:
            raise ValueError(
                f"affine_pairs joins frames of shapes {shape} and {bias_shape}, whose first axes differ: "
                "leave that pair out"
            )
    return [Joint(tuple(pair), layouts[pair[0]].shape[0]) for pair in pairs]


def _limit_norm(direction: Tensor, limit: float, lr: Any = 1) -> Tensor:
    norm = torch.linalg.vector_norm(direction.reshape(len(direction), -1), dim=1)
    return direction * per_array((limit / (lr * norm)).clamp_max(1), direction.ndim)


def _limit_rms(direction: Tensor, limit: float) -> Tensor:
    if limit == math.inf:
        return direction
    shrunk = _limit_norm(direction, limit * math.sqrt(direction.shape[1:].numel()))
    return shrunk.clamp_(-PEAK_OVER_RMS * limit, PEAK_OVER_RMS * limit)
