"""Convergence curves of every optimizer, and its steps to a target on three seeds.

Each has its default options and no weight decay. Its lr, on a grid of half decades, and whether that
decays a hundredfold over the budget, are tuned on a fourth seed.
"""

import argparse
import itertools
import json
import math
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import problems
import torch
from matplotlib import pyplot

import riemtorch as rt

SEEDS, TUNING_SEED = (0, 1, 2), 3


class Case(NamedTuple):
    make: Callable[[int], problems.Problem]
    target: float
    budget: int
    left_out: tuple[str, ...] = ()


CASES = {
    "Rayleigh": Case(problems.rayleigh, 1e-6, 2000),
    "Brockett": Case(problems.brockett, 1e-3, 2000),
    "PCA": Case(problems.pca, 1e-6, 600),
    "Karcher mean": Case(problems.karcher, 1e-6, 500),
    "Tree, ball": Case(problems.tree, 5e-3, 800),
    "Tree, Lorentz": Case(partial(problems.tree, model="lorentz"), 5e-3, 800),
    "Rosenbrock": Case(problems.rosenbrock, 1e-8, 2000),
    "Decomposition": Case(problems.tensor_decomposition, 1e-4, 800),
    # Double backward through the LSTM would make Newton's search take longer than all the others.
    "Delayed XOR": Case(partial(problems.delayed_xor, long_memory=True), 0.1, 400, ("PSGD Newton",)),
    "Network": Case(problems.network, 1e-3, 800),
}
# Each with the lr that its search starts from.
OPTIMIZERS: dict[str, tuple[Callable[..., torch.optim.Optimizer], float]] = {
    "SGD": (partial(rt.optim.RiemannianSGD, momentum=0.9), 1e-3),
    "Adam": (rt.optim.RiemannianAdam, 0.1),
    "LAMB": (rt.optim.LAMB, 0.01),
    "Muon": (rt.optim.Muon, 0.1),
    "Shampoo": (rt.optim.Shampoo, 0.1),
    "SOAP": (partial(rt.optim.SOAP, precondition_vectors=True), 0.01),
    "PSGD": (rt.optim.PSGD, 0.01),
    "PSGD Newton": (partial(rt.optim.PSGD, fit="newton"), 1.0),
    "KFAC": (rt.optim.KFAC, 0.1),
}


class Run(NamedTuple):
    steps: float
    """Infinite if the target was missed."""
    best: float
    errors: list[float]


def run(case: Case, name: str, lr: float, decay: float, seed: int, limit: float = math.inf) -> Run:
    problem = case.make(seed)
    optimizer = OPTIMIZERS[name][0](
        problem.model if name == "KFAC" else problem.params, lr=lr, weight_decay=0.0
    )

    def with_backward() -> torch.Tensor:
        optimizer.zero_grad()
        loss = problem.loss()
        loss.backward()
        return loss

    errors: list[float] = []
    while len(errors) <= min(case.budget, limit):
        try:
            loss = optimizer.step(problem.loss if "Newton" in name else with_backward)
        except RuntimeError:  # a factorisation met a diverged point
            break
        error = problem.error(loss.item())
        if not math.isfinite(error):
            break
        errors.append(error)
        if error <= case.target:
            return Run(len(errors) - 1, error, errors)
        optimizer.param_groups[0]["lr"] *= decay ** (1 / case.budget)
    return Run(math.inf, min(errors, default=math.inf), errors)


def tune(case: Case, name: str) -> tuple[float, float]:
    """Walk the grid up and then down, each until two rates in a row bring no gain."""
    best, choice = Run(math.inf, math.inf, []), (OPTIMIZERS[name][1], 1.0)
    for exponents in (itertools.count(0), itertools.count(-1, -1)):
        misses = 0
        for exponent in exponents:
            misses += 1
            for decay in (1.0, 0.01):
                lr = OPTIMIZERS[name][1] * 10 ** (exponent / 2)
                if (trial := run(case, name, lr, decay, TUNING_SEED, best.steps)) < best:
                    best, choice, misses = trial, (lr, decay), 0
            if misses == 2:
                break
    return choice


def tuned_runs(title: str, name: str, folder: Path | None) -> list[Run]:
    """Best first."""
    file = None if folder is None else folder / f"{title}, {name}.json"
    if file is not None and file.exists():
        return [Run(*fields) for fields in json.loads(file.read_text())["runs"]]
    lr, decay = tune(CASES[title], name)
    runs = sorted(run(CASES[title], name, lr, decay, seed) for seed in SEEDS)
    if file is not None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"lr": lr, "decay": decay, "runs": runs}))
    return runs


def summary(runs: list[Run]) -> str:
    """The median's steps, or a dash and its best error. A star marks a miss on one seed."""
    steps = statistics.median(each.steps for each in runs)
    if steps == math.inf:
        return f"– ({statistics.median(each.best for each in runs):.1g})"
    return f"{steps}{'*' if max(each.steps for each in runs) == math.inf else ''}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), help="problems to run")
    parser.add_argument("--out", default="convergence.png", help="where to draw the median runs")
    parser.add_argument("--keep", type=Path, help="a folder that keeps finished runs, to go on from later")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # these problems are too small to share
    torch.set_flush_denormal(True)
    warnings.simplefilter("ignore")  # the search tries rates that diverge
    figure, panels = pyplot.subplots(
        math.ceil(len(arguments.only) / 2),
        2,
        figsize=(10, 1 + 1.3 * len(arguments.only)),
        layout="constrained",
    )
    print(f"| Problem, target, budget | {' | '.join(OPTIMIZERS)} |\n{'|---' * (len(OPTIMIZERS) + 1)}|")
    lines = {}
    for title, panel in zip(arguments.only, panels.flat, strict=False):
        case, cells = CASES[title], []
        for index, name in enumerate(OPTIMIZERS):
            if name in case.left_out or (name == "KFAC" and case.make(0).model is None):  # it needs layers
                cells.append("")
                continue
            runs = tuned_runs(title, name, arguments.keep)
            (lines[name],) = panel.semilogy(
                list(itertools.accumulate(runs[1].errors, min)), color=f"C{index}"
            )
            cells.append(summary(runs))
        panel.axhline(case.target, color="gray", linestyle=":")
        panel.set(title=title, xlabel="steps", ylabel="best error so far", ylim=(case.target / 3, None))
        print(f"| {title}, {case.target:g}, {case.budget} | {' | '.join(cells)} |", flush=True)
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=5)
    figure.savefig(arguments.out, dpi=80)


if __name__ == "__main__":
    main()
