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


def brockett(seed: int, sign: int = 1, columns: int = 10) -> Problem:
    """±tr(X'AXN) over orthonormal X of 100 rows, with A of condition 1e4. The error is the relative gap."""
    torch.manual_seed(seed)
    eigenvalues = sign * torch.logspace(0, 4, 100, dtype=torch.float64)
    basis = rt.Stiefel().random(100, 100, dtype=torch.float64)
    matrix, weights = (
        basis * eigenvalues @ basis.T,
        torch.arange(columns, 0, -1, dtype=torch.float64) / columns,
    )
    manifold, shape = (rt.EuclideanStiefel(), (100, columns)) if columns > 1 else (rt.Sphere(), (100,))
    x = rt.ManifoldParameter(manifold.random(shape, dtype=torch.float64))
    best = float(eigenvalues.sort().values[:columns] @ weights)
    return Problem([x], lambda: (x * (matrix @ x) * weights).sum(), lambda value: (value - best) / abs(best))


def rayleigh(seed: int) -> Problem:
    """Brockett's smallest eigenvalue, on the sphere."""
    return brockett(seed, columns=1)


def pca(seed: int) -> Problem:
    """Brockett's largest eigenvalues, which are well separated."""
    return brockett(seed, sign=-1)


def karcher(seed: int) -> Problem:
    """The mean of 20 matrices S·expm(±W)·S of size 10, which is S², of condition 1e4. It starts at I."""
    torch.manual_seed(seed)
    basis = rt.Stiefel().random(10, 10, dtype=torch.float64)
    root = basis * torch.logspace(0, 2, 10, dtype=torch.float64) @ basis.T
    spread = 0.5 * rt.linalg.sym(torch.randn(10, 10, 10, dtype=torch.float64))
    whiteners = torch.linalg.cholesky(root @ torch.matrix_exp(torch.cat([spread, -spread])) @ root).inverse()
    x = rt.ManifoldParameter(torch.eye(10, dtype=torch.float64), rt.SymmetricPositiveDefinite())
    best = float(spread.square().sum((1, 2)).mean())
    return Problem(
        [x],
        lambda: torch.linalg.eigvalsh(whiteners @ x @ whiteners.mT).log().square().sum(1).mean(),
        lambda value: (value - best) / best,
    )


def tree(seed: int, model: str = "ball") -> Problem:
    """Embed a ternary tree of depth 3 in 5 dimensions, from 128 pairs a step. The error covers all pairs."""
    torch.manual_seed(seed)
    lineage = torch.eye(40, dtype=torch.float64)
    for node in range(1, 40):
        lineage[node] += lineage[(node - 1) // 3]
    first, second = torch.triu_indices(40, 40, 1)
    hops = (lineage[first] - lineage[second]).abs().sum(1)
    manifold, size = (rt.PoincareBall(), 5) if model == "ball" else (rt.Lorentz(), 6)
    origin = manifold.origin(40, size, dtype=torch.float64)
    start = manifold.from_frame(origin, 0.1 * torch.randn(40, 5, dtype=torch.float64))
    x = rt.ManifoldParameter(manifold.expmap(origin, start), manifold)

    def distortion(pairs: Tensor | slice) -> Tensor:
        return (manifold.dist(x[first[pairs]], x[second[pairs]]) / hops[pairs] - 1).square().mean()

    return Problem(
        [x], lambda: distortion(torch.randint(len(hops), (128,))), lambda _: distortion(slice(None)).item()
    )


def network(seed: int) -> Problem:
    """Fit a tanh network 32-16-4 with one of 32-32-4, on batches of 128 inputs of condition 1e4."""
    torch.manual_seed(seed)
    teacher, model = (nn.Sequential(nn.Linear(32, n), nn.Tanh(), nn.Linear(n, 4)) for n in (16, 32))
    mixing = torch.logspace(0, -2, 32)[:, None] * rt.Stiefel().random(32, 32)

    def loss() -> Tensor:
        causes = torch.randn(128, 32)
        with torch.no_grad():
            targets = teacher(causes)
        return (model(causes @ mixing) - targets).square().mean()

    return Problem(list(model.parameters()), loss, model=model)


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
