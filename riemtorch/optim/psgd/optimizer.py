"""The PSGD optimizer."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from riemtorch.optim.engine import RuleOptimizer
from riemtorch.optim.engine.options import given_options
from riemtorch.optim.psgd.affine import as_pairs, positions_of
from riemtorch.optim.psgd.backend import KroneckerBackend
from riemtorch.optim.psgd.group import Settings
from riemtorch.optim.psgd.rule import DEFAULTS_BY_FIT, PSGDRule

_SETTINGS = Settings()


class PSGD(RuleOptimizer):
    """Preconditioned SGD, with P = Q'Q learned on a Lie group (Li, arXiv:1512.04202 and 2402.11858).

    With g the Riemannian gradient in frame coordinates, v a random frame array and t the step:

        m ← β·m + (1 - β)·g,  β = min(momentum, 1 - 1/t)
        Q takes one step down E[h'Ph + v'P⁻¹v], with probability
            max(exp(-update_decay·max(t - update_hold_steps, 0)), min_update_probability)
        x ← retr(x, -lr·from_frame(clip(P·m)))

    `fit="whiten"` takes h = m or g, so that P → E[hh']^(-1/2). `fit="newton"` takes h = Hess·v, so
    that P → |Hess|⁻¹, and needs `step(closure)`. The product is exact if the closure only returns
    the loss, and a difference of gradients if it calls `backward`.

    The defaults of `momentum` and `preconditioner_lr` follow the `fit` given here, not a group's.
    Weight decay is decoupled by default.

    Args:
        params: Parameters, or dicts that define parameter groups, as in `torch.optim`.
        lr: The learning rate, 0.01 if None. For whitening it means what it does for Adam.
        preconditioner: The Lie group: "kron", "diag", "dense", "lra", "xmat" or a registered name.
        fit: "whiten" to fit P to the gradients, or "newton" to fit it to Hessian-vector products.
        momentum: The decay rate of m; if None, 0.9 for whitening and 0.95 for Newton.
        whiten: What is whitened: "gradient" (if None) or "momentum".
        preconditioner_lr: The share of Q's error that one fit removes at most; 0.5 for whitening, 0.25 for Newton.
        update: "inverse_free" or "triangular", for "kron", "diag" and "dense". Whitening with "kron" has
            "bounded" as its default, which is stable and cheaper; all else has "inverse_free".
        max_dense_size: An axis longer than this gets a diagonal Kronecker factor.
        max_dense_bytes: A Kronecker factor larger than this becomes diagonal, and "dense" refuses such a size.
        rank: The number of columns of U and V in "lra".
        span: Use one preconditioner for all of a group's parameters; the default for "dense", "lra" and "xmat".
        affine_pairs: (weight, bias) pairs to precondition as [W | b]; see `affine_pairs`.
        initial_scale: Q starts as this times the identity. By default the first nonzero h decides.
        damping: Noise of this size is added to h, which keeps P below about 1/damping.
        bound_decay: How slowly a fit's step size recovers from an outlier; 0.999 suits rare gradients.
        max_rms: Bounds the root mean square of P·m, and its entries at 5 times that; 2 for whitening.
        max_step: Bounds the length of a step, for each preconditioner; 1 for Newton.
        min_update_probability: The least probability that a step fits Q.
        update_hold_steps: Q is fitted at every one of this many first steps.
        update_decay: The rate per step at which that probability then falls.
        seed: With the step count, it determines all of the optimizer's random numbers.
        distributed: True or a process group, whose processes then divide the state and the work.
        weight_decay, decoupled_weight_decay, maximize, stabilize, fused, compile, nonfinite:
            Shared by all optimizers; see `RuleOptimizer`.

    Examples:
        Find the smallest eigenvalue of an ill-conditioned matrix, from Hessian-vector products.

        >>> a = torch.tensor([100.0, 10.0, 1.0]).diag()
        >>> x = rt.ManifoldParameter(rt.Sphere().random(3))
        >>> optimizer = rt.optim.PSGD([x], lr=0.3, fit="newton", momentum=0.0)
        >>> for _ in range(60):
        ...     loss = optimizer.step(lambda: x @ a @ x)
        >>> round(loss.item(), 2)
        1.0
    """

    rule = PSGDRule()
    backends = (*RuleOptimizer.backends[:-1], KroneckerBackend(), RuleOptimizer.backends[-1])

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        preconditioner: str = "kron",
        fit: str = "whiten",
        *,
        momentum: float | None = None,
        whiten: str | None = None,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = True,
        preconditioner_lr: float | None = None,
        update: str | None = None,
        max_dense_size: int = _SETTINGS.max_dense_size,
        max_dense_bytes: int = _SETTINGS.max_dense_bytes,
        rank: int = _SETTINGS.rank,
        span: bool | None = None,
        affine_pairs: Iterable[tuple[Tensor, Tensor]] = (),
        initial_scale: float | None = None,
        damping: float = 1e-9,
        bound_decay: float = 0.9,
        max_rms: float | None = None,
        max_step: float | None = None,
        min_update_probability: float = 0.1,
        update_hold_steps: int = 500,
        update_decay: float = 0.001,
        seed: int = 0,
        maximize: bool = False,
        stabilize: int | None = None,
        fused: bool | None = None,
        compile: bool = False,
        nonfinite: str | None = None,
        distributed: "bool | torch.distributed.ProcessGroup" = False,
    ) -> None:
        options = given_options(locals()) | {"affine_pairs": ()}
        usual = DEFAULTS_BY_FIT["newton" if fit == "newton" else "whiten"]
        options |= {
            name: usual[name] for name in ("lr", "momentum", "preconditioner_lr") if options[name] is None
        }
        self._unplaced_pairs = as_pairs(affine_pairs)
        super().__init__(params, **options)
        if self._unplaced_pairs:
            raise ValueError(
                "affine_pairs names parameters that the optimizer was not given: leave those pairs out"
            )

    def complete_group(self, group: dict[str, Any]) -> None:
        """Store pairs as positions in the group, which a checkpoint can hold."""
        group["affine_pairs"] = tuple(self._pair_positions(group))

    def _pair_positions(self, group: dict[str, Any]) -> Iterator[tuple[int, int]]:
        for pair in as_pairs(group["affine_pairs"]):
            if (positions := positions_of(pair, group["params"])) is None:
                raise ValueError("a group's affine_pairs must be parameters of that group")
            yield positions
        shared, self._unplaced_pairs = getattr(self, "_unplaced_pairs", []), []
        for pair in shared:
            if (positions := positions_of(pair, group["params"])) is None:
                self._unplaced_pairs.append(pair)
            else:
                yield positions
