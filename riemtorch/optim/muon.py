"""Muon."""

import math
from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from riemtorch.optim.engine import Inputs, Kind, Layout, Options, Rule, RuleOptimizer, Slot, State
from riemtorch.optim.engine.options import (
    DECAY_RATE,
    FLAG,
    NON_NEGATIVE,
    POSITIVE,
    Check,
    given_options,
    number,
    one_of,
    pair_of,
    whole_number,
)
from riemtorch.optim.moments import adam_update, moment_slots

MOMENTUM = "momentum_buffer"
_FINITE = number(math.isfinite, "a finite number")


class MuonRule(Rule):
    name = "Muon"
    uses_frames = capturable = True
    checks: ClassVar = {
        "momentum": DECAY_RATE,
        "nesterov": FLAG,
        "ns_coefficients": Check(
            lambda value: (
                isinstance(value, tuple | list) and len(value) == 3 and all(map(_FINITE.accepts, value))
            ),
            "three finite numbers",
        ),
        "eps": POSITIVE,
        "ns_steps": whole_number(0),
        "adjust_lr_fn": one_of("original", "match_rms_adamw").or_none(),
        "ns_bfloat16": FLAG,
        "use_muon": FLAG,
        "adam_betas": pair_of(DECAY_RATE),
        "adam_eps": POSITIVE,
        "adam_lr_ratio": NON_NEGATIVE,
    }

    def slots(self, layout: Layout, options: Options) -> dict[str, Slot]:
        return {MOMENTUM: Slot(Kind.FRAME)} if _matrix_shape(layout, options) else moment_slots(layout)

    def direction(self, inputs: Inputs, state: State, options: Options) -> tuple[Tensor, State]:
        gradient, momentum = inputs.gradient, options["momentum"]
        shape = _matrix_shape(inputs.layout, options)
        if shape is None:
            return adam_update(state, inputs, options)
        mean = state[MOMENTUM].lerp_(gradient, 1 - momentum)
        update = gradient.lerp(mean, momentum) if options["nesterov"] else mean
        update = (
            _newton_schulz(update.reshape(-1, *shape), options).to(gradient.dtype).reshape(gradient.shape)
        )
        if (inputs.layout.batch_axes or 0) > 1:  # the iteration keeps a row of zeros, but not a part of one
            update = inputs.geometry.without_idle_rows(update, mean)
        if options["adjust_lr_fn"] == "match_rms_adamw":
            return update * (0.2 * math.sqrt(max(shape))), {MOMENTUM: mean}
        return update * math.sqrt(max(1, shape[0] / shape[1])), {MOMENTUM: mean}


def _matrix_shape(layout: Layout, options: Options) -> tuple[int, int] | None:
    """The matrices that the array is read as, or None if Adam takes it."""
    shape = layout.shape
    if not options["use_muon"] or layout.sparse or len(shape) - layout.complex < 2:
        return None
    if layout.batch_axes and len(shape) - layout.complex - layout.batch_axes >= 2:
        shape = shape[layout.batch_axes :]
    return shape[0], math.prod(shape[1:])


def _newton_schulz(matrices: Tensor, options: Options) -> Tensor:
    a, b, c = options["ns_coefficients"]
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.bfloat16() if options["ns_bfloat16"] else matrices
    x = x.mT if tall else x
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp_min(options["eps"])
    for _ in range(options["ns_steps"]):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon(RuleOptimizer):
    """Momentum, orthogonalised by Newton-Schulz steps (Jordan et al. 2024, "Muon: an optimizer for
    hidden layers in neural networks"). On plain matrices it is `torch.optim.Muon`.

    With G the Riemannian gradient in frame coordinates, and (a, b, c) = ns_coefficients:

        M ← momentum·M + (1 - momentum)·G
        X = (1 - momentum)·G + momentum·M if nesterov, else M;   X ← X/max(|X|, eps)
        ns_steps times:  A = XX',  X ← a·X + (b·A + c·A²)·X         on X' if X is tall
        x ← retr(x, -lr·s·from_frame(X))

    s is √max(1, rows/columns), or 0.2·√max(rows, columns) with `adjust_lr_fn="match_rms_adamw"`.
    A tensor is read as its first axis by the rest; points that are matrices are each one matrix.

    Args:
        ns_bfloat16: Iterate in bfloat16, as torch does. False is faster on a CPU without bfloat16 products.
        use_muon: False gives a group to Adam, as is usual for embeddings and output layers.
        adam_betas, adam_eps, adam_lr_ratio: For Adam, which also takes vectors, scalars and the rows
            of sparse gradients, with a learning rate of adam_lr_ratio·lr.

    See `RuleOptimizer` for the options that all optimizers share. Weight decay is decoupled by default.
    """

    rule = MuonRule()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        ns_bfloat16: bool = True,
        use_muon: bool = True,
        adam_betas: tuple[float, float] = (0.9, 0.999),
        adam_eps: float = 1e-8,
        adam_lr_ratio: float = 1.0,
        decoupled_weight_decay: bool = True,
        maximize: bool = False,
        stabilize: int | None = None,
        compile: bool = False,
        capturable: bool = False,
        nonfinite: str | None = None,
    ) -> None:
        super().__init__(params, **given_options(locals()))
