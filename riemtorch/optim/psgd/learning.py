"""What every group's fit shares: the initial scale and damping.

The preconditioner is gain·P, where the group's P starts near the identity. With the scale kept
apart, factors stay near 1 whatever the size of the gradients, and rows that a sparse gradient has
not yet touched need no initialising. A gain of 0 means that no h so far was nonzero, and counts as 1.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg.masks import may_hold
from riemtorch.linalg.modes import per_array
from riemtorch.linalg.readable import can_branch_on
from riemtorch.optim.engine import Clock, Options, Randomness, State
from riemtorch.optim.engine.options import DECAY_RATE, FRACTION, NON_NEGATIVE, POSITIVE
from riemtorch.optim.moments import MOMENTUM
from riemtorch.optim.psgd.group import SETTING_CHECKS, LieGroup, Step

GAIN = "gain"
RETREAT = 1e-3
_TURNS = (5**0.5 - 1) / 2, 2**0.5 - 1
LEARNING_CHECKS = SETTING_CHECKS | {
    "preconditioner_lr": FRACTION,
    "bound_decay": DECAY_RATE,
    "damping": NON_NEGATIVE,
    "initial_scale": POSITIVE.or_none(),
}


def initialize(group: LieGroup, like: Tensor, options: Options, randomness: Randomness) -> State:
    gain = like.new_full((len(like),), (options["initial_scale"] or 0.0) ** 2)
    state = group.initialize(gain, randomness)
    if taken := state.keys() & {GAIN, MOMENTUM}:
        raise ValueError(f"{type(group).__name__} has state {min(taken)!r}, a name that PSGD uses: rename it")
    return state | {GAIN: gain}


def apply(group: LieGroup, state: State, g: Tensor) -> Tensor:
    return group.apply(state, g * per_array(state[GAIN].masked_fill(state[GAIN] == 0, 1), g.ndim))


def fit(
    group: LieGroup,
    state: State,
    v: Tensor | None,
    h: Tensor,
    options: Options,
    clock: Clock,
    randomness: Randomness,
    project: Callable[[Tensor], Tensor] | None = None,
) -> State:
    """Return the state after one step on (v, h), or with v=None toward whitening h.

    `project` makes the noise tangent.
    """
    is_probe = v is None and (group.needs_probe or project is not None)
    only_damps = not is_probe and group.settings.update == "bounded"
    noise = _cheap_noise(h, clock) if only_damps else randomness.normal(h)
    noise = noise if project is None else project(noise)
    if is_probe:
        v = noise  # whitening against the identity would blow P up where h is always zero
    magnitude = h.abs()
    peak = magnitude.reshape(len(h), -1).amax(1)
    # An h of zeros, as from a masked loss, would only drive P toward 1/damping.
    informative = (peak > 0) & (peak < math.inf)
    starting = informative & (state[GAIN] == 0)
    gain = state[GAIN]
    if may_hold(starting):
        gain = torch.where(starting, _starting_gain(v, h, peak, options["damping"]), gain)
    damped = torch.addcmul(h, noise, magnitude.mul_(torch.finfo(h.dtype).eps).add_(options["damping"]))
    step = Step(options["preconditioner_lr"], options["bound_decay"], randomness, clock)
    fitted = group.fit(state, v, damped.mul_(per_array(gain, h.ndim)), step)  # type: ignore[arg-type]
    # An exploding h overflows the fit's squares. Then the factors are kept, and the gain shrinks for the next fit.
    finite = torch.stack([new.reshape(len(h), -1).sum(1) for new in fitted.values()]).isfinite().all(0)
    accepted = finite & informative
    if can_branch_on(accepted) and accepted.all():
        return state | fitted | {GAIN: gain}
    kept = {
        name: torch.where(per_array(accepted, new.ndim), new, state[name]) for name, new in fitted.items()
    }
    return state | kept | {GAIN: torch.where(informative & ~finite, gain * RETREAT, gain)}


def phases(clock: Clock) -> tuple[Any, Any]:
    """Return the step's two angles for `_cheap_noise`. Over the steps they cover all pairs evenly."""
    first, second = (clock.number(lambda step, turn=turn: step * turn % 1 * math.tau) for turn in _TURNS)  # type: ignore[misc]
    return first, second


def _cheap_noise(like: Tensor, clock: Clock) -> Tensor:
    """Return a product of cosines in place of random noise.

    Damping needs only entries that are uncorrelated over the steps, and a random draw would cost a tenth of the fit.
    """
    sizes = like.shape[1:2].numel(), like.shape[2:].numel()
    rows, columns = (
        (torch.arange(1, size + 1, dtype=like.dtype, device=like.device) * phase).cos()
        for size, phase in zip(sizes, phases(clock), strict=True)
    )
    return rows.outer(2 * columns).view(like.shape[1:]).expand_as(like)


def _starting_gain(v: Tensor | None, h: Tensor, peak: Tensor, damping: float) -> Tensor:
    """Return the first gain, mean(v²)^(1/2)·(mean(h⁴) + damping⁴)^(-1/4)."""
    h = h.reshape(len(h), -1)
    unit = peak.clamp_min(damping)  # fourth powers would overflow or vanish without it
    spread = ((h / unit[:, None]).square_().square_().mean(1) + (damping / unit) ** 4) ** 0.25 * unit
    probe = 1 if v is None else v.reshape(len(v), -1).square().mean(1).sqrt()
    return probe / spread
