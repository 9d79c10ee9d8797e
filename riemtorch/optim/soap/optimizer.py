"""The SOAP optimizer."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from riemtorch.optim.engine import RuleOptimizer
from riemtorch.optim.engine.options import given_options
from riemtorch.optim.soap.backend import EigenbasisBackend
from riemtorch.optim.soap.rule import SOAPRule


class SOAP(RuleOptimizer):
    """Adam in the eigenbasis of Shampoo's statistics (Vyas et al. 2025, arXiv:2409.11321).

    With G the Riemannian gradient in frame coordinates, and rot multiplying each axis i by Wᵢ':

        m ← β₁·m + (1 - β₁)·G,   v ← β₂·v + (1 - β₂)·rot(G)²
        x ← retr(x, -lr·from_frame(rot⁻¹(rot(m)/(1 - β₁ᵗ) / (√(v/(1 - β₂ᵗ)) + eps))))
        Sᵢ ← β·Sᵢ + (1 - β)·gramᵢ(G)

    The first step only sets Sᵢ and its eigenvectors Wᵢ, and t counts from the second. At every
    `precondition_frequency`-th, the columns of Wᵢ are sorted by descending diag(Wᵢ'SᵢWᵢ), v is
    permuted with them, and Wᵢ ← qr(SᵢWᵢ).

    Weight decay is decoupled by default.

    Args:
        params: Parameters, or dicts that define parameter groups, as in `torch.optim`.
        lr: The learning rate.
        betas: β₁ and β₂, the decay rates of Adam's moments.
        eps: Added to Adam's denominator.
        statistics_beta: β, which by default is β₂.
        precondition_frequency: The steps between updates of the eigenvectors.
        max_dense_size: An axis longer than this is not rotated. The rows of a sparse gradient never are.
        max_coupled_points: The axes that index a table's points are not rotated if it has more points than this.
            A plain tensor counts as a table if it has over 8 times as many rows as entries in a row.
        merge_size: Neighboring axes are merged, from the last, while their product is at most this.
        precondition_vectors: Whether to rotate a tensor with only one axis longer than 1.
        distributed: True or a process group, whose processes then divide the state and the work.
        weight_decay, decoupled_weight_decay, maximize, stabilize, fused, compile, nonfinite:
            Shared by all optimizers; see `RuleOptimizer`.

    Examples:
        Find the two leading eigenvectors of a matrix, whose eigenvalues add up to 7.

        >>> a = torch.tensor([4.0, 3.0, 2.0, 1.0]).diag()
        >>> x = rt.ManifoldParameter(rt.Stiefel().random(4, 2))
        >>> optimizer = rt.optim.SOAP([x], lr=0.05, betas=(0.7, 0.95))
        >>> for _ in range(80):
        ...     optimizer.zero_grad()
        ...     (-(x.T @ a @ x).trace()).backward()
        ...     optimizer.step()
        >>> round((x.T @ a @ x).trace().item(), 1)
        7.0
    """

    rule = SOAPRule()
    backends = (*RuleOptimizer.backends[:-1], EigenbasisBackend(), RuleOptimizer.backends[-1])

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        statistics_beta: float | None = None,
        precondition_frequency: int = 10,
        max_dense_size: int = 10_000,
        max_coupled_points: int = 256,
        merge_size: int = 0,
        precondition_vectors: bool = False,
        decoupled_weight_decay: bool = True,
        maximize: bool = False,
        stabilize: int | None = None,
        fused: bool | None = None,
        compile: bool = False,
        nonfinite: str | None = None,
        distributed: "bool | torch.distributed.ProcessGroup" = False,
    ) -> None:
        super().__init__(params, **given_options(locals()))
