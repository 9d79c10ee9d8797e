"""Stochastic gradient descent."""

from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from riemtorch.kernels.rule import RowRule
from riemtorch.optim.engine import Inputs, Kind, Layout, Options, Rule, RuleOptimizer, Slot, State
from riemtorch.optim.engine.options import FLAG, FRACTION, NON_NEGATIVE, given_options


class SGDRule(Rule):
    name = "SGD"
    entrywise = capturable = has_row_rule = True
    writes_curved_state = False
    checks: ClassVar = {"momentum": NON_NEGATIVE, "dampening": FRACTION, "nesterov": FLAG}

    def check_combination(self, options: Options) -> None:
        if options["nesterov"] and (not options["momentum"] or options["dampening"]):
            raise ValueError("nesterov=True needs momentum above 0 and dampening=0")

    def slots(self, layout: Layout, options: Options) -> dict[str, Slot]:
        return {"momentum_buffer": Slot(Kind.TANGENT)} if options["momentum"] else {}

    def direction(self, inputs: Inputs, state: State, options: Options) -> tuple[Tensor, State]:
        gradient, momentum = inputs.gradient, options["momentum"]
        if not momentum:
            return gradient, {}
        buffer = (momentum * state["momentum_buffer"]).add_(
            gradient, alpha=_intake(bool(options["dampening"]) and inputs.clock.fresh(), options)
        )
        return gradient.add(buffer, alpha=momentum) if options["nesterov"] else buffer, {
            "momentum_buffer": buffer
        }

    def row_rule(self, step: int, fresh: bool, options: Options) -> RowRule:
        momentum = options["momentum"]
        if not momentum:
            return RowRule(from_gradient=1.0)
        from_momentum, from_gradient = (momentum, 1.0) if options["nesterov"] else (1.0, 0.0)
        return RowRule(("momentum_buffer",), momentum, _intake(fresh, options), from_momentum, from_gradient)


def _intake(fresh: bool, options: Options) -> float:
    return 1.0 if fresh else 1.0 - options["dampening"]


class RiemannianSGD(RuleOptimizer):
    """Riemannian SGD (Bonnabel 2013, arXiv:1111.5280), with the momentum of `torch.optim.SGD`.

    With g the Riemannian gradient:

        b ← momentum·b + (1 - dampening)·g        b ← g at the first step
        d = g + momentum·b if nesterov, else b
        x, b ← retr_transp(x, -lr·d, b)

    See `RuleOptimizer` for the options that all optimizers share, and for sparse gradients.
    """

    rule = SGDRule()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        stabilize: int | None = None,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        fused: bool | None = None,
        compile: bool = False,
        capturable: bool = False,
        nonfinite: str | None = None,
    ) -> None:
        super().__init__(params, **given_options(locals()))


class SparseRiemannianSGD(RiemannianSGD):
    """`RiemannianSGD` under another name, whose positional arguments leave out `weight_decay`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        nesterov: bool = False,
        stabilize: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, momentum, dampening, nesterov=nesterov, stabilize=stabilize, **options)
