"""An update rule in the form that the kernels run, and the limits beyond which a point is skipped."""

from collections.abc import Mapping
from typing import Any, NamedTuple

LONGEST_GRADIENT = 1e16
"""A point with a longer gradient is skipped: the square would swamp a second moment for good, or overflow it."""
LARGEST_GROWTH = 2e4
"""A point is also skipped if its largest coordinate, taken as at least 1, would grow by more than this factor.
On Lorentz that is a step of length 10."""


class Trust(NamedTuple):
    """The settings of a trust ratio, as in LAMB.

    g is multiplied by `gradient_scale` and clamped to ±clip, and `inner_floor` is added to v under the root.
    The direction gains the decoupled decay, and is then scaled to the length clamp(|x|, least, most).
    """

    inner_floor: float = 0.0
    clip: float = 0.0
    least: float = 0.0
    most: float = 0.0
    gradient_scale: float = 1.0


class RowRule(NamedTuple):
    """The coefficients of an update that the fused kernels can run, for `Rule.row_rule`.

    With g the Riemannian gradient of one point, the direction d is:

        m ← keep·m + intake·g
        v ← square_keep·v + square_intake·|g|²
        d = (from_momentum·m + from_gradient·g) / (scale·√v + floor)

    Args:
        slots: The state's keys for m, v and the running maximum of v, as far as they are used. Without v nothing
            is divided.
        keep: The old m's weight in the new one.
        intake: The gradient's weight in m.
        from_momentum: The weight of m in the direction.
        from_gradient: The gradient's weight in the direction.
        square_keep: The old v's weight in the new one.
        square_intake: The squared gradient's weight in v.
        scale: The factor on √v in the denominator.
        floor: Added to the denominator.
        trust: The settings of a trust ratio, as LAMB has. Such a rule runs on flat space alone.
        corrects_bias: Whether the step count t enters as in Adam: `scale` has the factor (1 - keepᵗ)/√(1 -
            square_keepᵗ), and `floor` the factor 1 - keepᵗ. A kernel that has t only on the device then applies
            those itself.

    Examples:
        >>> heavy_ball = rt.optim.engine.RowRule(("momentum_buffer",), keep=0.9, intake=1.0, from_momentum=1.0)
        >>> sgd = rt.optim.RiemannianSGD([torch.zeros(2, requires_grad=True)], momentum=0.9)
        >>> sgd.rule.row_rule(step=2, fresh=False, options=sgd.defaults) == heavy_ball
        True
    """

    slots: tuple[str, ...] = ()
    keep: float = 0.0
    intake: float = 0.0
    from_momentum: float = 0.0
    from_gradient: float = 0.0
    square_keep: float = 0.0
    square_intake: float = 0.0
    scale: float = 0.0
    floor: float = 0.0
    trust: Trust | None = None
    corrects_bias: bool = False


class Coefficients(NamedTuple):
    """All numbers of one step: those of the engine's options, then of the `RowRule` and of its `Trust`."""

    lr: float
    sign: float
    decay: float
    """The coupled weight decay."""
    outward: float
    """The decoupled weight decay."""
    pull: float
    """lr times the decoupled decay."""
    shrink: float
    """1 - pull, rounded once."""
    keep: float
    intake: float
    from_momentum: float
    from_gradient: float
    square_keep: float
    square_intake: float
    scale: float
    floor: float
    inner_floor: float
    clip: float
    least: float
    most: float


_NO_TRUST = Trust()


def coefficients(rule: RowRule, options: Mapping[str, Any], lr: float) -> Coefficients:
    decay, trust = options["weight_decay"], rule.trust or _NO_TRUST
    decay, outward = (0.0, decay) if options["decoupled_weight_decay"] else (decay, 0.0)
    sign = -trust.gradient_scale if options["maximize"] else trust.gradient_scale
    return Coefficients(lr, sign, decay, outward, lr * outward, 1 - lr * outward, *rule[1:-2], *trust[:-1])
