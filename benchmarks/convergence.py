"""Convergence curves of every optimizer, and its steps to a target on three seeds.

Each has its default options and no weight decay. Its lr, on a grid of half decades, and whether that
decays a hundredfold over the budget, are tuned on the worse of two other seeds.
"""

import argparse
import itertools
import json
import math
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import problems
import torch
from matplotlib import pyplot

import riemtorch as rt

SEEDS, TUNING_SEEDS = (0, 1, 2), (3, 4)
DECAY = 0.01
REACH = 12  # half decades from the lr that a walk starts at
PLATEAU = 1.25  # errors within this factor are a tie
NEAR_TIE = 1.1  # and so are numbers of steps within this one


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
    "SGD": (partial(rt.optim.RiemannianSGD, momentum=0.9), 10**-3.5),
    "Adam": (rt.optim.RiemannianAdam, 0.1),
    "LAMB": (rt.optim.LAMB, 0.1),
    "Muon": (rt.optim.Muon, 0.1),
    "Shampoo": (rt.optim.Shampoo, 0.1),
    "SOAP": (partial(rt.optim.SOAP, precondition_vectors=True), 10**-1.5),
    "PSGD": (rt.optim.PSGD, 10**-1.5),
    "PSGD Newton": (partial(rt.optim.PSGD, fit="newton"), 1.0),
    "KFAC": (rt.optim.KFAC, 0.1),
}


class Run(NamedTuple):
    steps: float
    """Infinite if the target was missed."""
    best: float
    errors: list[float]
    """The last is infinite if the run diverged."""


def run(case: Case, name: str, lr: float, decay: float, seed: int, limit: float = math.inf) -> Run:
    torch.manual_seed(seed)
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
            with torch.no_grad():
                error = problem.error(loss.item())
        except RuntimeError:  # a factorisation met a diverged point
            error = math.inf
        if not math.isfinite(error):
            errors.append(math.inf)
            break
        errors.append(error)
        if error <= case.target:
            return Run(len(errors) - 1, error, errors)
        optimizer.param_groups[0]["lr"] *= decay ** (1 / case.budget)
    return Run(math.inf, min(errors), errors)


class Score(NamedTuple):
    """Less is better."""

    steps: float = math.inf
    error: float = math.inf
    """The least reached, or infinite if the run diverged."""

    def clearly_beats(self, other: "Score") -> bool:
        return self < Score(other.steps, other.error / PLATEAU)


def walk(score: Callable[[float], Score], start: float) -> float:
    """The best lr on the grid. It goes up, or if that brings nothing down, until a loss or two ties."""
    scores = {start: score(start)}
    for sign in (1, -1) if scores[start] < Score() else (-1,):
        ties = 0
        for distance in range(1, REACH):
            best, lr = min(scores.values()), start * 10 ** (sign * distance / 2)
            scores[lr] = score(lr)
            ties = 0 if best == Score() or scores[lr].clearly_beats(best) else ties + 1
            if ties == 2 or (ties and (best.steps < math.inf or best.clearly_beats(scores[lr]))):
                break
        if min(scores.values()).clearly_beats(scores[start]):
            break
    return min(scores, key=scores.__getitem__)


def tune(case: Case, name: str) -> tuple[float, float]:
    """The lr and decay that do best on the worse seed. A run stops once it has more steps than the best.

    Each schedule has its own walk: a constant lr that just misses the target would otherwise hide
    that decaying ones get better as they grow.
    """
    best, choice = Score(), (OPTIMIZERS[name][1], DECAY)
    missed: list[tuple[Score, float, float]] = []

    def on_seed(lr: float, decay: float, seed: int) -> Score:
        trial = run(case, name, lr, decay, seed, best.steps)
        return Score(trial.steps, trial.best) if trial.errors[-1] < math.inf else Score()

    def confirmed(first: Score, lr: float, decay: float) -> Score:
        nonlocal best, choice
        worse = max(first, on_seed(lr, decay, TUNING_SEEDS[1]))
        if worse < best:
            best, choice = worse, (lr, decay)
        return worse

    def score(lr: float, decay: float) -> Score:
        first = on_seed(lr, decay, TUNING_SEEDS[0])
        if first.steps < best.steps:
            return confirmed(first, lr, decay)
        missed.append((first, lr, decay))
        return first

    decaying = walk(partial(score, decay=DECAY), OPTIMIZERS[name][1])
    walk(partial(score, decay=1.0), decaying / 10**0.5)
    for first, lr, decay in sorted(missed):  # a miss needs its second seed only if nothing did better
        if best.steps == math.inf and first.clearly_beats(best):
            confirmed(first, lr, decay)
    return bolder(case, name, *choice, best.steps)


def bolder(case: Case, name: str, lr: float, decay: float, steps: float) -> tuple[float, float]:
    """Take the next larger decaying lr if it is nearly as quick. The smaller may be lucky not to stall at a saddle."""
    larger = lr * 10**0.5
    trials = (run(case, name, larger, decay, seed, NEAR_TIE * steps) for seed in TUNING_SEEDS)
    ties = decay < 1 and steps < math.inf and all(trial.steps < math.inf for trial in trials)
    return larger if ties else lr, decay


def tuned_runs(title: str, name: str, folder: Path | None) -> list[Run]:
    """Best first."""
    file = None if folder is None else folder / f"{title}, {name}.json"
    if file is not None and file.exists():
        return [Run(*fields) for fields in json.loads(file.read_text())["runs"]]
    start = time.process_time()
    lr, decay = tune(CASES[title], name)
    runs = sorted(run(CASES[title], name, lr, decay, seed) for seed in SEEDS)
    if file is not None:
        file.parent.mkdir(parents=True, exist_ok=True)
        seconds = time.process_time() - start
        file.write_text(json.dumps({"lr": lr, "decay": decay, "seconds": seconds, "runs": runs}))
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
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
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
    names = arguments.optimizers
    print(f"| Problem, target, budget | {' | '.join(names)} |\n{'|---' * (len(names) + 1)}|")
    lines = {}
    for title, panel in zip(arguments.only, panels.flat, strict=False):
        case, cells = CASES[title], []
        for index, name in enumerate(names):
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
