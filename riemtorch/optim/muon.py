"""Muon."""

import math
from typing import ClassVar, Literal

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
from riemtorch.optim.moments import MOMENTUM, adam_update, moment_slots
from riemtorch.optim.spectral import newton_schulz, steepest_change

# A value of `use_muon`, not an option of its own: torch.distributed.checkpoint refuses a checkpoint that lacks a key.
STEEPEST = "steepest"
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
        "use_muon": Check(
            lambda value: FLAG.accepts(value) or one_of(STEEPEST).accepts(value),
            f"True, False or {STEEPEST!r}",
        ),
        "adam_betas": pair_of(DECAY_RATE),
        "adam_eps": POSITIVE,
        "adam_lr_ratio": NON_NEGATIVE,
    }

    def slots(self, layout: Layout, options: Options) -> dict[str, Slot]:
        return {MOMENTUM: Slot(Kind.FRAME)} if _is_orthogonalised(layout, options) else moment_slots(layout)

    def direction(self, inputs: Inputs, state: State, options: Options) -> tuple[Tensor, State]:
        gradient, layout, geometry = inputs.gradient, inputs.layout, inputs.geometry
        if not _is_orthogonalised(layout, options):
            return adam_update(state, inputs, options)
        momentum, matrices = options["momentum"], geometry.matrices()
        mean = state[MOMENTUM].lerp_(gradient, 1 - momentum)
        update = gradient.lerp(mean, momentum) if options["nesterov"] else mean
        if options["use_muon"] == STEEPEST and not geometry.flat:
            update = matrices.frame_of(steepest_change(matrices.slopes(update), matrices, layout, options))
        else:
            update = matrices.write(newton_schulz(matrices.read(update), options))
        if (
            layout.batch_axes or 0
        ) > 1:  # the iteration keeps zero rows at zero, but not zero points within a row
            update = geometry.without_idle_rows(update, mean)
        return update * _scale(layout, options), {MOMENTUM: mean}


def _is_orthogonalised(layout: Layout, options: Options) -> bool:
    return bool(options["use_muon"]) and layout.matrix is not None and not layout.sparse


def _scale(layout: Layout, options: Options) -> float:
    outputs, inputs = layout.matrix or (1, 1)
    if options["adjust_lr_fn"] == "match_rms_adamw":
        return 0.2 * math.sqrt(max(outputs, inputs))
    return math.sqrt(max(1, outputs / inputs))


class Muon(RuleOptimizer):
    """Momentum, orthogonalised by Newton-Schulz steps. On plain matrices it is `torch.optim.Muon`.

    It follows Jordan et al. 2024, "Muon: an optimizer for hidden layers in neural networks".

    With G the Riemannian gradient in frame coordinates, and (a, b, c) = ns_coefficients:

        M ← momentum·M + (1 - momentum)·G
        X = (1 - momentum)·G + momentum·M if nesterov, else M;   X ← X/max(|X|, eps)
        ns_steps times:  A = XX',  X ← a·X + (b·A + c·A²)·X         on X' if X is tall
        x ← retr(x, -lr·s·from_frame(X))

    s is √max(1, rows/columns), or 0.2·√max(rows, columns) with `adjust_lr_fn="match_rms_adamw"`.
    The rows are a weight's outputs and the columns all the rest, even where its manifold holds the transpose.
    Each block of a weight, and each point that is a matrix, is a matrix of its own.

    On a manifold that X is no tangent, and projecting it spoils its singular values. With
    `use_muon="steepest"` the step is instead along the tangent U of spectral norm 1 that maximises
    the slope ("manifold Muon"). Plain parameters are not affected.

    Weight decay is decoupled by default. Vectors, scalars and the rows of sparse gradients are left to Adam.

    Args:
        params: Parameters, or dicts that define parameter groups, as in `torch.optim`.
        lr: The learning rate.
        momentum: The decay rate of M.
        nesterov: Use Nesterov momentum.
        ns_coefficients: (a, b, c) of the Newton-Schulz iteration.
        eps: The least norm by which X is divided.
        ns_steps: The number of Newton-Schulz iterations.
        adjust_lr_fn: None or "original" for the first s above, "match_rms_adamw" for the second.
        ns_bfloat16: Iterate in bfloat16, as torch does. False is faster on a CPU without bfloat16 products.
        use_muon: False gives a group to Adam, as is usual for embeddings and output layers. "steepest" solves for
            the direction within the tangent space, at several times the cost.
        adam_betas: Adam's `betas`, for the parameters that are left to it.
        adam_eps: Adam's `eps`.
        adam_lr_ratio: Adam's learning rate, as a multiple of `lr`.
        weight_decay, decoupled_weight_decay, maximize, stabilize, compile, capturable, nonfinite:
            Shared by all optimizers; see `RuleOptimizer`.

    Examples:
        Find the two leading eigenvectors of a matrix, whose eigenvalues add up to 7.

        >>> a = torch.tensor([4.0, 3.0, 2.0, 1.0]).diag()
        >>> x = rt.ManifoldParameter(rt.Stiefel().random(4, 2))
        >>> optimizer = rt.optim.Muon([x], lr=0.05, momentum=0.5)
        >>> for _ in range(80):
        ...     optimizer.zero_grad()
        ...     (-(x.T @ a @ x).trace()).backward()
        ...     optimizer.step()
        >>> round((x.T @ a @ x).trace().item(), 1)
        7.0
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
        use_muon: bool | Literal["steepest"] = True,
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
