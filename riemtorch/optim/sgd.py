"""Stochastic gradient descent."""

from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from riemtorch.kernels.rule import RowRule
from riemtorch.optim.engine import Inputs, Kind, Layout, Options, Rule, RuleOptimizer, Slot, State
from riemtorch.optim.engine.options import FLAG, FRACTION, NON_NEGATIVE, given_options
from riemtorch.optim.moments import MOMENTUM


class SGDRule(Rule):
    name = "SGD"
    entrywise = capturable = has_row_rule = True
    writes_curved_state = False
    checks: ClassVar = {"momentum": NON_NEGATIVE, "dampening": FRACTION, "nesterov": FLAG}

    def check_combination(self, options: Options) -> None:
        if options["nesterov"] and (not options["momentum"] or options["dampening"]):
            raise ValueError("nesterov=True needs momentum above 0 and dampening=0")

    def slots(self, layout: Layout, options: Options) -> dict[str, Slot]:
        return {MOMENTUM: Slot(Kind.TANGENT)} if options["momentum"] else {}

    def direction(self, inputs: Inputs, state: State, options: Options) -> tuple[Tensor, State]:
        gradient, momentum = inputs.gradient, options["momentum"]
        if not momentum:
            return gradient, {}
        buffer = (momentum * state[MOMENTUM]).add_(
            gradient, alpha=_gradient_weight(bool(options["dampening"]) and inputs.clock.fresh(), options)
        )
        return gradient.add(buffer, alpha=momentum) if options["nesterov"] else buffer, {MOMENTUM: buffer}

    def row_rule(self, step: int, fresh: bool, options: Options) -> RowRule:
        momentum = options["momentum"]
        if not momentum:
            return RowRule(from_gradient=1.0)
        from_momentum, from_gradient = (momentum, 1.0) if options["nesterov"] else (1.0, 0.0)
        return RowRule((MOMENTUM,), momentum, _gradient_weight(fresh, options), from_momentum, from_gradient)


def _gradient_weight(fresh: bool, options: Options) -> float:
    return 1.0 if fresh else 1.0 - options["dampening"]


class RiemannianSGD(RuleOptimizer):
    """Riemannian SGD (Bonnabel 2013, arXiv:1111.5280), with the momentum of `torch.optim.SGD`.

    With g the Riemannian gradient:

        b ← momentum·b + (1 - dampening)·g        b ← g at the first step
        d = g + momentum·b if nesterov, else b
        x, b ← retr_transp(x, -lr·d, b)

    A sparse gradient updates only its own rows.

    Args:
        params: Parameters, or dicts that define parameter groups, as in `torch.optim`.
        lr: The learning rate.
        momentum: The decay rate of the buffer b; 0 keeps no buffer.
        dampening: The share of each gradient that is left out of the buffer.
        nesterov: Use Nesterov momentum, which needs `momentum` above 0 and no dampening.
        weight_decay, decoupled_weight_decay, maximize, stabilize, fused, compile, capturable, nonfinite:
            Shared by all optimizers; see `RuleOptimizer`.

    Examples:
        Find the largest eigenvalue of a matrix.

        >>> a = torch.tensor([3.0, 2.0, 1.0]).diag()
        >>> x = rt.ManifoldParameter(rt.Sphere().random(3))
        >>> optimizer = rt.optim.RiemannianSGD([x], lr=0.1, momentum=0.5)
        >>> for _ in range(30):
        ...     optimizer.zero_grad()
        ...     (-x @ a @ x).backward()
        ...     optimizer.step()
        >>> round((x @ a @ x).item(), 1)
        3.0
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
    """`RiemannianSGD` under geoopt's name for sparse gradients, which both classes accept.

    The only difference is that `weight_decay` is not a positional argument.

    Args:
        params: Parameters, or dicts that define parameter groups, as in `torch.optim`.
        lr: The learning rate.
        momentum: The decay rate of the momentum buffer; 0 keeps no buffer.
        dampening: The share of each gradient that is left out of the buffer.
        nesterov: Use Nesterov momentum.
        stabilize: Project the points and momentum again at every n-th step.
        **options: The other keywords of `RiemannianSGD`.

    Examples:
        >>> table = rt.ManifoldParameter(rt.Sphere().random(4, 3))
        >>> before = table.detach().clone()
        >>> optimizer = rt.optim.SparseRiemannianSGD([table], lr=0.1)
        >>> torch.nn.functional.embedding(torch.tensor([1]), table, sparse=True).sum().backward()
        >>> optimizer.step()
        >>> (table != before).any(1).tolist()  # only the row that was used has moved
        [False, True, False, False]
    """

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
