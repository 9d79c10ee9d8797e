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
    A sparse gradient updates only its own rows.

    Args:
        params: Parameters, or dicts that define parameter groups, as in `torch.optim`.
        lr: The learning rate.
        betas: β₁ and β₂, the decay rates of the two moments.
        eps: Added to the denominator.
        amsgrad: Divide by the largest second moment so far.
        weight_decay, decoupled_weight_decay, maximize, stabilize, fused, compile, capturable, nonfinite:
            Shared by all optimizers; see `RuleOptimizer`.

    Examples:
        Find the largest eigenvalue of a matrix.

        >>> a = torch.tensor([3.0, 2.0, 1.0]).diag()
        >>> x = rt.ManifoldParameter(rt.Sphere().random(3))
        >>> optimizer = rt.optim.RiemannianAdam([x], lr=0.05)
        >>> for _ in range(60):
        ...     optimizer.zero_grad()
        ...     (-x @ a @ x).backward()
        ...     optimizer.step()
        >>> round((x @ a @ x).item(), 1)
        3.0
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
    """`RiemannianAdam` under geoopt's name for sparse gradients, which both classes accept.

    The only difference is that `weight_decay` is not a positional argument.

    Args:
        params: Parameters, or dicts that define parameter groups, as in `torch.optim`.
        lr: The learning rate.
        betas: β₁ and β₂, the decay rates of the two moments.
        eps: Added to the denominator.
        amsgrad: Divide by the largest second moment so far.
        **options: The other keywords of `RiemannianAdam`.

    Examples:
        >>> table = rt.ManifoldParameter(rt.Sphere().random(4, 3))
        >>> before = table.detach().clone()
        >>> optimizer = rt.optim.SparseRiemannianAdam([table], lr=0.1)
        >>> torch.nn.functional.embedding(torch.tensor([1]), table, sparse=True).sum().backward()
        >>> optimizer.step()
        >>> (table != before).any(1).tolist()  # only the row that was used has moved
        [False, True, False, False]
    """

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
