"""Optimization problems with a known goal. Each maker takes a seed."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import riemtorch as rt


@dataclass
class Problem:
    params: list[Tensor]
    loss: Callable[[], Tensor]
    error: Callable[[float], float] = float
    """From a loss to what the target is set on."""
    model: nn.Module | None = None


def brockett(seed: int, sign: int = 1) -> Problem:
    """±tr(X'AXN) over 100×10 orthonormal X, with A of condition 1e4. The error is the relative gap."""
    torch.manual_seed(seed)
    eigenvalues = sign * torch.logspace(0, 4, 100, dtype=torch.float64)
    basis = rt.Stiefel().random(100, 100, dtype=torch.float64)
    matrix, weights = basis * eigenvalues @ basis.T, torch.arange(10, 0, -1, dtype=torch.float64) / 10
    x = rt.ManifoldParameter(rt.EuclideanStiefel().random(100, 10, dtype=torch.float64))
    best = float(eigenvalues.sort().values[:10] @ weights)
    return Problem([x], lambda: (x * (matrix @ x) * weights).sum(), lambda value: (value - best) / abs(best))


def pca(seed: int) -> Problem:
    """Brockett's largest eigenvalues, which are well separated."""
    return brockett(seed, sign=-1)


def rosenbrock(seed: int) -> Problem:
    """50 independent pairs, from 0. Only the optimizer's own randomness depends on the seed."""
    x = nn.Parameter(torch.zeros(100, dtype=torch.float64))
    return Problem([x], lambda: (100 * (x[1::2] - x[::2] ** 2) ** 2 + (1 - x[::2]) ** 2).sum())


def tensor_decomposition(seed: int) -> Problem:
    """Recover a 20×50×100 tensor of rank 10 by least squares, from a Gaussian start."""
    torch.manual_seed(seed)

    def build(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return (a[:, None] * b).flatten(0, 1) @ c.T

    truth = build(*(torch.randn(size, 10, dtype=torch.float64) for size in (20, 50, 100)))
    factors: list[Tensor] = [
        nn.Parameter(torch.randn(size, 10, dtype=torch.float64)) for size in (20, 50, 100)
    ]
    return Problem(factors, lambda: (build(*factors) - truth).square().sum())


def delayed_xor(seed: int, long_memory: bool = False, length: int = 50, batch: int = 128) -> Problem:
    """An LSTM of 30 units gives the XOR of two marked ±1 inputs: one in the first 10%, one in 10-50%.

    It starts from torch's weights and a forget-gate bias of 1, so that an early input has all but
    faded by the end. With `long_memory` that bias is 3, and input weights have variance 1/inputs.
    """
    torch.manual_seed(seed)
    lstm, head = nn.LSTM(2, 30), nn.Linear(30, 1)
    lstm.bias_hh_l0.data[30:60] += 3 if long_memory else 1
    if long_memory:
        nn.init.normal_(lstm.weight_ih_l0, std=0.5**0.5)
    model, columns = nn.ModuleList([lstm, head]), torch.arange(batch)

    def loss() -> Tensor:
        bits, marks = torch.randint(2, (length, batch)) * 2.0 - 1, torch.zeros(length, batch)
        first, second = (
            torch.randint(length // 10, (batch,)),
            torch.randint(length // 10, length // 2, (batch,)),
        )
        marks[first, columns] = marks[second, columns] = 1
        logits = head(lstm(torch.stack([bits, marks], 2))[0][-1])[:, 0]
        return nn.functional.softplus(bits[first, columns] * bits[second, columns] * logits).mean()

    return Problem(list(model.parameters()), loss, model=model)
