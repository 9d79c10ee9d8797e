"""Adam."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from riemtorch.kernels.rule import RowRule
from riemtorch.optim.engine import Inputs, Kind, Layout, Options, Rule, RuleOptimizer, Slot, State
from riemtorch.optim.engine.options import DECAY_RATE, FLAG, NON_NEGATIVE, given_options, pair_of
from riemtorch.optim.moments import adam_direction, denominator

_SLOTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class AdamRule(Rule):
    name = "Adam"
    entrywise = capturable = has_row_rule = True
    writes_curved_state = False
    checks: ClassVar = {"betas": pair_of(DECAY_RATE), "eps": NON_NEGATIVE, "amsgrad": FLAG}

    def slots(self, layout: Layout, options: Options) -> dict[str, Slot]:
        slots = {"exp_avg": Slot(Kind.TANGENT), "exp_avg_sq": Slot(Kind.POINT)}
        return slots | {"max_exp_avg_sq": Slot(Kind.POINT)} if options["amsgrad"] else slots

    def direction(self, inputs: Inputs, state: State, options: Options) -> tuple[Tensor, State]:
        beta1, beta2 = options["betas"]
        mean, square, length = state["exp_avg"], state["exp_avg_sq"], inputs.geometry.square(inputs.gradient)
        if inputs.geometry.flat:
            mean, square = (
                mean.lerp_(inputs.gradient, 1 - beta1),
                square.mul_(beta2).add_(length, alpha=1 - beta2),
            )
        else:
            mean, square = mean.lerp(inputs.gradient, 1 - beta1), square.lerp(length, 1 - beta2)
        del length  # on flat space it is as large as the parameter
        changed = {"exp_avg": mean, "exp_avg_sq": square}
        if options["amsgrad"]:
            square = changed["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], square)
        return adam_direction(mean, square, inputs.clock, (beta1, beta2), options["eps"]), changed

    def row_rule(self, step: int, fresh: bool, options: Options) -> RowRule:
        beta1, beta2 = options["betas"]
        slots = _SLOTS if options["amsgrad"] else _SLOTS[:2]
        return RowRule(
            slots,
            beta1,
            1 - beta1,
            1.0,
            0.0,
            beta2,
            1 - beta2,
            *denominator(1 - beta1**step, 1 - beta2**step, options["eps"]),
            corrects_bias=True,
        )


class RiemannianAdam(RuleOptimizer):
    """Riemannian Adam (Bécigneul and Ganea 2019, arXiv:1810.00760).

    With g the Riemannian gradient and t the parameter's step count:

        m ← β₁·m + (1 - β₁)·g
        v ← β₂·v + (1 - β₂)·component_inner(x, g)      amsgrad divides by the largest v so far
        d = m/(1 - β₁ᵗ) / (√(v/(1 - β₂ᵗ)) + eps)
        x, m ← retr_transp(x, -lr·d, m)

    v is one number a point, and on plain parameters one an entry, where this is `torch.optim.Adam`.
    See `RuleOptimizer` for the options that all optimizers share, and for sparse gradients.
    """

    rule = AdamRule()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        stabilize: int | None = None,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        fused: bool | None = None,
        compile: bool = False,
        capturable: bool = False,
        nonfinite: str | None = None,
    ) -> None:
        super().__init__(params, **given_options(locals()))


class SparseRiemannianAdam(RiemannianAdam):
    """`RiemannianAdam` under another name, whose positional arguments leave out `weight_decay`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, amsgrad=amsgrad, **options)
