"""Shampoo as a rule of the engine."""

from typing import ClassVar

import torch
from torch import Tensor

from riemtorch.linalg.roots import ROOT_METHODS
from riemtorch.optim.axes import AXIS_CHECKS
from riemtorch.optim.engine import Inputs, Kind, Layout, Options, Rule, Slot, State
from riemtorch.optim.engine.options import (
    DECAY_RATE,
    FLAG,
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    one_of,
    whole_number,
)
from riemtorch.optim.moments import MOMENTUM
from riemtorch.optim.shampoo.factors import FactorUpdate, factor_slots
from riemtorch.optim.shampoo.graft import GRAFT_BETA, GRAFTS, graft_direction, graft_history, graft_slots
from riemtorch.optim.shampoo.partition import partition


class ShampooRule(Rule):
    name = "Shampoo"
    uses_frames = divisible = True
    checks: ClassVar = AXIS_CHECKS | {
        "momentum": DECAY_RATE,
        "statistics_beta": FRACTION,
        "statistics_frequency": whole_number(1),
        "precondition_frequency": whole_number(1),
        "async_delay": whole_number(0),
        "start_preconditioning_step": whole_number(0),
        "warmup_steps": whole_number(0).or_none(),
        "matrix_eps": POSITIVE,
        "exponent_multiplier": POSITIVE,
        "root_method": one_of(*ROOT_METHODS),
        "roots_in_float64": FLAG,
        "max_root_failures": whole_number(0),
        "graft": one_of(*GRAFTS),
        "graft_beta": DECAY_RATE,
        "graft_eps": POSITIVE.or_none(),
        "initial_accumulator_value": NON_NEGATIVE,
        "block_size": whole_number(1),
        "block_threshold": whole_number(0),
        "max_any_size": whole_number(0).or_none(),
    }

    def unused_options(self, options: Options) -> dict[str, str]:
        graft = options["graft"]
        changed = {
            "graft_beta": graft not in ("adam", "rmsprop") and options["graft_beta"] != GRAFT_BETA,
            "graft_eps": graft == "sgd" and options["graft_eps"] is not None,
            "initial_accumulator_value": graft == "sgd" and options["initial_accumulator_value"] != 0,
        }
        return {
            name: f"graft={graft!r} has no use for {name}: leave it out" for name in changed if changed[name]
        }

    def slots(self, layout: Layout, options: Options) -> dict[str, Slot]:
        if options["async_delay"] > options["precondition_frequency"]:
            raise ValueError("async_delay must not exceed precondition_frequency: one refresh runs at a time")
        parts, slots = partition(layout, options), graft_slots(layout, options)
        if not parts.batches:
            return slots
        degree = 2 * len(parts.axes) / options["exponent_multiplier"]
        if options["root_method"] == "newton" and degree != round(degree):
            raise ValueError(
                f'root_method="newton" takes whole roots, and exponent_multiplier makes this one of degree '
                f'{degree:.3g}: use root_method="eigh"'
            )
        slots |= factor_slots(parts, layout, options)
        return slots | {MOMENTUM: Slot(Kind.DIRECTION)} if options["momentum"] else slots

    def direction(self, inputs: Inputs, state: State, options: Options) -> tuple[Tensor, State]:
        diagonal, changed = graft_direction(inputs, state, options)
        parts, geometry = partition(inputs.layout, options), inputs.geometry
        if not parts.batches:
            return diagonal, changed
        factors = FactorUpdate(parts, inputs, state, options)
        factors.accumulate()
        factors.refresh_roots()
        changed |= factors.changed
        if inputs.clock.when(lambda step: not _weight(step, options)):
            return diagonal, changed
        weight = inputs.clock.number(lambda step: _weight(step, options))

        history = graft_history(diagonal, changed, options)
        update = geometry.project_direction(geometry.without_idle_rows(factors.precondition(), history))
        if options["momentum"]:
            update = changed[MOMENTUM] = update.lerp(state[MOMENTUM], options["momentum"])
        norms = geometry.norms(update)
        usable = (norms != 0).to(norms.dtype) * weight  # it is zero until the first roots are installed
        share = usable
        if options["graft"] != "none":
            share = torch.where(
                norms == 0, 0, usable * geometry.norms(geometry.project_direction(diagonal)) / norms
            )
        return geometry.scale(update, share).add_(geometry.scale(diagonal, 1 - usable)), changed


def _weight(step: int, options: Options) -> float:
    """Return Shampoo's share of the direction at this step. The rest is the graft's."""
    start = options["start_preconditioning_step"]
    warmup = start if options["warmup_steps"] is None else options["warmup_steps"]
    return min(max((step - start) / max(warmup, 1), 0.0), 1.0)
