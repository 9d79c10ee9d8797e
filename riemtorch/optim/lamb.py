"""LAMB."""

import math
from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from riemtorch.kernels.rule import RowRule, Trust
from riemtorch.optim.engine import Inputs, Layout, Options, Rule, RuleOptimizer, Slot, State
from riemtorch.optim.engine.options import (
    BOUND,
    DECAY_RATE,
    FLAG,
    NON_NEGATIVE,
    POSITIVE,
    given_options,
    pair_of,
)
from riemtorch.optim.moments import MEAN, SQUARE, moment_slots, next_moments


class LAMBRule(Rule):
    name = "LAMB"
    uses_frames = True
    entrywise = capturable = has_row_rule = True
    applies_decay = True
    checks: ClassVar = {
        "betas": pair_of(DECAY_RATE),
        "eps": POSITIVE,
        "bias_correction": FLAG,
        "lower_bound": NON_NEGATIVE.or_none(),
        "upper_bound": BOUND.or_none(),
        "rescale_grad": POSITIVE,
        "clip_gradient": BOUND.or_none(),
        "min_radius": NON_NEGATIVE,
    }

    def check_combination(self, options: Options) -> None:
        if (options["lower_bound"] or 0) > (options["upper_bound"] or math.inf):
            raise ValueError("lower_bound must not exceed upper_bound")

    def unused_options(self, options: Options) -> dict[str, str]:
        return {
            name: f"with bias_correction=True the weight's norm is not bounded: leave {name} out, "
            "or set bias_correction=False"
            for name in ("lower_bound", "upper_bound")
            if options["bias_correction"] and options[name] is not None
        }

    def gradient_scale(self, options: Options) -> float:
        return options["rescale_grad"]

    def slots(self, layout: Layout, options: Options) -> dict[str, Slot]:
        return moment_slots(layout)

    def direction(self, inputs: Inputs, state: State, options: Options) -> tuple[Tensor, State]:
        geometry, gradient, (beta1, beta2) = inputs.geometry, inputs.gradient, options["betas"]
        if (clip := options["clip_gradient"]) is not None:
            gradient = gradient.clamp(-clip, clip)
        moments = next_moments(state, gradient, (beta1, beta2))
        radii = geometry.radii() if geometry.flat else geometry.radii().clamp_min(options["min_radius"])
        if options["bias_correction"]:
            # The first correction is folded into the root.
            first, second = inputs.clock.correction(beta1) ** 2, inputs.clock.correction(beta2)
            spread = (moments[SQUARE] * (first / second)).add_(first * options["eps"]).sqrt_()
        else:
            spread = moments[SQUARE].sqrt().add_(options["eps"])
            radii = radii.clamp(options["lower_bound"] or 0, options["upper_bound"])
        update = geometry.project_direction(moments[MEAN] / spread)
        if options["weight_decay"] and options["decoupled_weight_decay"]:
            update = update.add(geometry.outward(), alpha=options["weight_decay"])
        norms = geometry.norms(update)
        return geometry.scale(update, torch.where((radii == 0) | (norms == 0), 1, radii / norms)), moments

    def row_rule(self, step: int, fresh: bool, options: Options) -> RowRule:
        (beta1, beta2), eps = options["betas"], options["eps"]
        first, second = 1 - beta1**step, 1 - beta2**step
        scale, floor, inner_floor = (
            (first / second**0.5, 0.0, eps * second) if options["bias_correction"] else (1.0, eps, 0.0)
        )
        least, most = (
            (None, None) if options["bias_correction"] else (options["lower_bound"], options["upper_bound"])
        )
        trust = Trust(
            inner_floor,
            options["clip_gradient"] or math.inf,
            least or 0.0,
            most or math.inf,
            options["rescale_grad"],
        )
        return RowRule((MEAN, SQUARE), beta1, 1 - beta1, 1.0, 0.0, beta2, 1 - beta2, scale, floor, trust)


class LAMB(RuleOptimizer):
    """Adam with a step in proportion to each tensor's norm (You et al. 2020, arXiv:1904.00962).

    With g the Riemannian gradient of rescale_grad·loss in frame coordinates, clamped to ±clip_gradient:

        m ← β₁·m + (1 - β₁)·g,   v ← β₂·v + (1 - β₂)·g²
        bias_correction:   u = m/(1 - β₁ᵗ) / √(v/(1 - β₂ᵗ) + eps) + weight_decay·x,   r = |x|
        otherwise:         u = m/(√v + eps) + weight_decay·x,   r = clamp(|x|, lower_bound, upper_bound)
        x ← retr(x, -lr·from_frame(u)·r/|u|),   with 1 for the ratio if either norm is 0

    On a manifold u is projected onto the tangent space, the x in u is -toward_origin(x), and |x| is
    the distance from the origin, as a root sum of squares over points and at least `min_radius`.
    With no origin, as on a sphere, it is the ambient norm. Under a sparse gradient both norms cover
    its rows alone. Weight decay is decoupled by default.

    Args:
        params: Parameters, or dicts that define parameter groups, as in `torch.optim`.
        lr: The learning rate.
        betas: β₁ and β₂, the decay rates of the two moments.
        eps: Keeps the denominator above 0.
        bias_correction: Chooses between the two formulas above.
        lower_bound: The least r, if `bias_correction` is False.
        upper_bound: The largest r, if `bias_correction` is False.
        rescale_grad: A factor on the gradient.
        clip_gradient: The largest magnitude of a gradient's entry; None for no limit.
        min_radius: The least |x| on a manifold, so that points at the origin can leave it.
        weight_decay, decoupled_weight_decay, maximize, stabilize, fused, compile, capturable, nonfinite:
            Shared by all optimizers; see `RuleOptimizer`.

    Examples:
        Find the largest eigenvalue of a matrix.

        >>> a = torch.tensor([3.0, 2.0, 1.0]).diag()
        >>> x = rt.ManifoldParameter(rt.Sphere().random(3))
        >>> optimizer = rt.optim.LAMB([x], lr=0.02)
        >>> for _ in range(60):
        ...     optimizer.zero_grad()
        ...     (-x @ a @ x).backward()
        ...     optimizer.step()
        >>> round((x @ a @ x).item(), 1)
        3.0
    """

    rule = LAMBRule()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        bias_correction: bool = True,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
        rescale_grad: float = 1.0,
        clip_gradient: float | None = None,
        min_radius: float = 1.0,
        decoupled_weight_decay: bool = True,
        maximize: bool = False,
        stabilize: int | None = None,
        fused: bool | None = None,
        compile: bool = False,
        capturable: bool = False,
        nonfinite: str | None = None,
    ) -> None:
        super().__init__(params, **given_options(locals()))
