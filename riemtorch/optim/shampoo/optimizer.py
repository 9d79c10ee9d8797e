"""The Shampoo optimizer."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from riemtorch.optim.engine import RuleOptimizer
from riemtorch.optim.engine.options import given_options
from riemtorch.optim.shampoo.graft import GRAFT_BETA
from riemtorch.optim.shampoo.rule import ShampooRule


class Shampoo(RuleOptimizer):
    """A full-matrix AdaGrad factor for each axis.

    It is the method of Gupta et al. 2018, arXiv:1802.09568, in the form of Anil et al. 2021, arXiv:2002.09018.

    With G the Riemannian gradient in frame coordinates, for each block of it and each of its k axes:

        Sᵢ = the bias-corrected moving average of gramᵢ(G), or its sum if statistics_beta = 1
        U = G multiplied along each axis by (Sᵢ + matrix_eps·I)^(-exponent_multiplier/2k)
        M ← momentum·M + (1 - momentum)·U,   D = the graft's direction, averaged in the same way
        d = w·M·|D|/|M| + (1 - w)·D,   w = clamp((t - start_preconditioning_step)/warmup_steps, 0, 1)
        x ← retr(x, -lr·from_frame(d))

    The norms cover the whole tensor, or the rows of a sparse gradient, and only tangent directions.
    Old roots can amplify a new direction without bound, so U is cut to the largest norm that fresh
    ones could give (unless `exponent_multiplier` is set, which leaves no such bound).

    Weight decay is decoupled by default.

    Args:
        params: Parameters, or dicts that define parameter groups, as in `torch.optim`.
        lr: The learning rate.
        momentum: The decay rate of M and D.
        graft: The diagonal optimizer whose step length is used: "adagrad", "rmsprop", "adam", "sgd", or "none"
            for no rescaling.
        graft_beta: The decay rate of the graft's second moment v, for "adam" and "rmsprop".
        graft_eps: The graft divides by √v + graft_eps. By default it divides by √(v + 1e-30) for AdaGrad, and
            otherwise by √v + 1e-8.
        initial_accumulator_value: The value at which v starts.
        statistics_beta: The decay rate of Sᵢ; 1 keeps a plain sum.
        statistics_frequency: The steps between updates of Sᵢ.
        precondition_frequency: The steps between updates of the inverse roots.
        async_delay: If not 0, roots are computed on a background thread and installed this many steps later, at
            most `precondition_frequency`. The graft steps alone until the first roots arrive.
        start_preconditioning_step: The graft steps alone for this many steps.
        warmup_steps: The steps over which w then rises to 1; by default `start_preconditioning_step`.
        matrix_eps: Added to the diagonal of Sᵢ before its root is taken.
        exponent_multiplier: A factor on the roots' exponent.
        root_method: "eigh", or "newton" for the coupled Newton iteration.
        roots_in_float64: Always compute roots in float64. Otherwise that is only a second try, when one fails.
        max_root_failures: If a root fails in float64 too, the last one is kept with a warning. After this many
            failures in a row, `step` raises once it is complete.
        block_size: An axis longer than this and than `block_threshold` is cut into blocks of this size and a remainder.
        block_threshold: An axis up to this length is never cut.
        merge_size: Neighboring axes are merged, from the last, while their product is at most this.
        max_dense_size: An axis longer than this gets a diagonal factor. So do the rows of a sparse gradient.
        max_coupled_points: The axes that index a table's points get diagonal factors if it has more points than
            this. A plain tensor counts as a table if it has over 8 times as many rows as entries in a row.
        max_any_size: A tensor with an axis longer than this is left to the graft, as is one with no dense factor.
        precondition_vectors: If False, a tensor with only one axis longer than 1 is left to the graft.
        distributed: True or a process group, whose processes then divide the state and the work.
        weight_decay, decoupled_weight_decay, maximize, stabilize, compile, nonfinite:
            Shared by all optimizers; see `RuleOptimizer`.

    Examples:
        Find the two leading eigenvectors of a matrix, whose eigenvalues add up to 7.

        >>> a = torch.tensor([4.0, 3.0, 2.0, 1.0]).diag()
        >>> x = rt.ManifoldParameter(rt.Stiefel().random(4, 2))
        >>> optimizer = rt.optim.Shampoo([x], lr=0.2, momentum=0.5, precondition_frequency=1)
        >>> for _ in range(50):
        ...     optimizer.zero_grad()
        ...     (-(x.T @ a @ x).trace()).backward()
        ...     optimizer.step()
        >>> round((x.T @ a @ x).trace().item(), 1)
        7.0
    """

    rule = ShampooRule()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.03,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        *,
        graft: str = "adagrad",
        graft_beta: float = GRAFT_BETA,
        graft_eps: float | None = None,
        initial_accumulator_value: float = 0.0,
        statistics_beta: float = 0.95,
        statistics_frequency: int = 1,
        precondition_frequency: int = 20,
        async_delay: int = 0,
        start_preconditioning_step: int = 0,
        warmup_steps: int | None = None,
        matrix_eps: float = 1e-12,
        exponent_multiplier: float = 1.0,
        root_method: str = "eigh",
        roots_in_float64: bool = False,
        max_root_failures: int = 3,
        block_size: int = 1024,
        block_threshold: int = 0,
        merge_size: int = 0,
        max_dense_size: int = 4096,
        max_coupled_points: int = 256,
        max_any_size: int | None = None,
        precondition_vectors: bool = True,
        decoupled_weight_decay: bool = True,
        maximize: bool = False,
        stabilize: int | None = None,
        compile: bool = False,
        nonfinite: str | None = None,
        distributed: "bool | torch.distributed.ProcessGroup" = False,
    ) -> None:
        super().__init__(params, **given_options(locals()))
