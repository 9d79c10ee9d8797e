"""The diagonal rule whose step length Shampoo borrows."""

import torch
from torch import Tensor

from riemtorch.optim.engine import Inputs, Kind, Layout, Options, Slot, State
from riemtorch.optim.moments import adam_direction, averaged_square

GRAFTS = ("adagrad", "adam", "rmsprop", "sgd", "none")
GRAFT_BETA = 0.999
_TINY = 1e-30


def graft_slots(layout: Layout, options: Options) -> dict[str, Slot]:
    accumulator, mean = _names(options)
    averages_gradients = options["graft"] in ("adam", "sgd")
    slots = {mean: Slot(Kind.FRAME if averages_gradients else Kind.DIRECTION)} if options["momentum"] else {}
    if options["graft"] != "sgd":
        slots[accumulator] = Slot(Kind.ROW, layout.shape, float(options["initial_accumulator_value"]))
    return slots


def graft_direction(inputs: Inputs, state: State, options: Options) -> tuple[Tensor, State]:
    gradient, kind, momentum = inputs.gradient, options["graft"], options["momentum"]
    # With no graft, the steps that Shampoo leaves out take its diagonal form, which has its scale.
    beta = 1.0 if kind == "adagrad" else options["statistics_beta" if kind == "none" else "graft_beta"]
    accumulator, mean = _names(options)
    changed: State = {}

    def averaged(value: Tensor) -> Tensor:
        if momentum:
            value = changed[mean] = value.lerp(state[mean], momentum)
        return value

    if kind == "sgd":
        return averaged(gradient), changed
    if beta == 1:
        square = changed[accumulator] = torch.addcmul(state[accumulator], gradient, gradient)
    else:
        square = changed[accumulator] = averaged_square(state[accumulator], gradient, beta)
    eps = options["graft_eps"]
    if kind == "adam":
        eps = 1e-8 if eps is None else eps
        return adam_direction(averaged(gradient), square, inputs.clock, (momentum, beta), eps), changed
    if kind == "none" and beta < 1:
        square = square / inputs.clock.correction(beta)
    if eps is None and kind != "rmsprop":
        return averaged(gradient * (square + _TINY).rsqrt_()), changed
    return averaged(gradient / square.sqrt().add_(1e-8 if eps is None else eps)), changed


def graft_history(direction: Tensor, changed: State, options: Options) -> Tensor:
    """Return an array that is zero where the gradient has always been zero.

    Without momentum it is the accumulator's root.
    """
    if options["momentum"] or options["graft"] == "sgd" or options["initial_accumulator_value"]:
        return direction
    return changed[_names(options)[0]].sqrt()


def _names(options: Options) -> tuple[str, str]:
    """Return the names of the accumulator and the momentum.

    They differ by graft, since none can take over another's state.
    """
    return f"graft_{options['graft']}_accumulator", f"graft_{options['graft']}_momentum"
