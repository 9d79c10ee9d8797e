"""Optimizers that know no manifolds: AdamW's time against parametrizations, and how far others converge."""

import argparse
import re
import statistics
from collections.abc import Callable
from functools import partial

import geotorch
import problems
import pytorch_optimizer
import schedulefree
import torch
from timing import interleaved_medians, start_report, table_row
from torch import nn
from torch.nn.utils.parametrizations import orthogonal

import riemtorch as rt

CONSTRAINTS: dict[str, Callable[[nn.Module], object]] = {
    "no constraint": lambda layer: None,
    "torch, Householder": partial(orthogonal, orthogonal_map="householder"),
    "torch, Householder, no base": partial(
        orthogonal, orthogonal_map="householder", use_trivialization=False
    ),
    "torch, Cayley": partial(orthogonal, orthogonal_map="cayley"),
    "geotorch": partial(geotorch.orthogonal, tensor_name="weight"),
    "riemtorch": partial(rt.constrain, name="weight", manifold=rt.Stiefel()),
}
OPTIMIZERS = {
    "AdamW": partial(torch.optim.AdamW, lr=0.1, weight_decay=0),
    "Lion": partial(pytorch_optimizer.Lion, lr=0.03),
    "Adan": partial(pytorch_optimizer.Adan, lr=0.1),
    "Prodigy": pytorch_optimizer.Prodigy,
    "DAdaptAdam": pytorch_optimizer.DAdaptAdam,
    "Schedule-free AdamW": schedulefree.AdamWScheduleFree,
    "Schedule-free wrapper of RiemannianSGD": lambda params: schedulefree.ScheduleFreeWrapper(
        rt.optim.RiemannianSGD(params)
    ),
}
PROBLEMS = {
    "PCA, Stiefel": problems.pca,
    "Karcher mean, SPD": problems.karcher,
    "Tree, ball": problems.tree,
    "Tree, Lorentz": partial(problems.tree, model="lorentz"),
}
STEPS = 600


def training_step(constrain: Callable[[nn.Module], object]) -> Callable[[], None]:
    """Forward, backward and AdamW. The loss is linear in the weights, so that little else is timed."""
    layers = nn.ModuleList(nn.Linear(32, 128, bias=False) for _ in range(64))
    for layer in layers:
        constrain(layer)
    optimizer, slopes = torch.optim.AdamW(layers.parameters()), torch.randn(64, 128, 32)

    def step() -> None:
        optimizer.zero_grad()
        (torch.stack([layer.weight for layer in layers]) * slopes).sum().backward()
        optimizer.step()

    return step


def speed() -> None:
    *columns, _ = CONSTRAINTS
    start_report("Workload", *columns, "riemtorch", "Ratio", "Target")
    steps = {name: training_step(constrain) for name, constrain in CONSTRAINTS.items()}
    times = interleaved_medians(steps, lambda _: None, rounds=7, calls=3)
    table_row("64 of 128×32", times, tuple(columns), 3, rival=min(columns[1:], key=times.__getitem__))


def final_error(make: Callable[..., torch.optim.Optimizer], problem: problems.Problem) -> float:
    optimizer = make(problem.params)
    getattr(optimizer, "train", lambda: None)()
    rate = optimizer.param_groups[0]["lr"]
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = rate * (1 - step / STEPS)
        optimizer.zero_grad()
        problem.loss().backward()
        optimizer.step()
    for param in problem.params:
        param.manifold.assert_check_point_on_manifold(param)
    return abs(problem.error(problem.loss().item()))


def convergence() -> None:
    start_report("Optimizer", *PROBLEMS)
    torch.set_num_threads(1)  # these problems are too small to share
    for name, make in OPTIMIZERS.items():
        cells = []
        for problem in PROBLEMS.values():
            try:
                cells.append(
                    f"{statistics.median(final_error(make, problem(seed)) for seed in range(3)):.1g}"
                )
            except TypeError as error:
                if not re.search("cannot (be kept|keep)", str(error)):
                    raise
                cells.append("refused")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("speed", "convergence"))
    only = parser.parse_args().only
    for part in (speed, convergence):
        if only in (None, part.__name__):
            part()
