"""Iterations to a relative gap of 1e-6, and the time beside pymanopt, with the same functions from the same start.

Each problem is timed twice: with NumPy derivatives written out, and with torch's autograd.
"""

import argparse
import contextlib
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pymanopt
import torch
from scipy import linalg, stats
from timing import start_report

import riemtorch as rt

GAP, PATIENCE, MOST_ITERATIONS = 1e-6, 15.0, 5_000
COUNTED: dict[str, dict[str, Any]] = {
    "L-BFGS": {},
    "L-BFGS, no preconditioner": {"options": {"preconditioner": None}},
    "Trust regions": {"method": "trust-regions"},
}
TABLES = ("iterations", "times")
OURS = ("lbfgs", "cg", "trust-regions")
THEIRS = ("TrustRegions", "ConjugateGradient", "SteepestDescent")


class Problem(NamedTuple):
    ours: rt.Manifold
    theirs: Any
    start: np.ndarray
    best: float
    cost: Callable[[np.ndarray], float] | None
    jac: Callable[[np.ndarray], np.ndarray] | None
    hessp: Callable[[np.ndarray, np.ndarray], np.ndarray] | None
    torch_cost: Callable[..., torch.Tensor]
    their_start: Any = None


def trace_problem(seed: int, sign: int, weights: np.ndarray, ours: rt.Manifold, theirs: Any) -> Problem:
    rng, values = np.random.default_rng(seed), sign * np.logspace(0, 4, 100)
    basis, start = stats.ortho_group.rvs(100, 2, rng)
    a = basis * values @ basis.T
    a_torch, weights_torch = torch.from_numpy(a), torch.from_numpy(weights)
    return Problem(
        ours,
        theirs,
        start[:, :10].copy(),
        np.sort(values)[:10] @ weights,
        lambda x: (x * (a @ x) * weights).sum(),
        lambda x: 2 * (a @ x) * weights,
        lambda _, u: 2 * (a @ u) * weights,
        lambda x: (x * (a_torch @ x) * weights_torch).sum(),
    )


def brockett(seed: int) -> Problem:
    stiefel = pymanopt.manifolds.Stiefel(100, 10)
    return trace_problem(seed, 1, np.arange(10, 0, -1) / 10, rt.EuclideanStiefel(), stiefel)


def pca(seed: int) -> Problem:
    stiefel = pymanopt.manifolds.Stiefel(100, 10)
    return trace_problem(seed, -1, np.arange(10, 0, -1) / 10, rt.EuclideanStiefel(), stiefel)


def subspace(seed: int) -> Problem:
    return trace_problem(seed, -1, np.ones(10), rt.Grassmann(), pymanopt.manifolds.Grassmann(100, 10))


def procrustes(seed: int) -> Problem:
    """The rotation of 20 dimensions that best takes 100 points to their noisy images."""
    rng = np.random.default_rng(seed)
    a = rng.standard_normal((100, 20))
    b = a @ stats.special_ortho_group.rvs(20, random_state=rng) + 0.1 * rng.standard_normal((100, 20))
    a_torch, b_torch = torch.from_numpy(a), torch.from_numpy(b)
    return Problem(
        rt.SpecialOrthogonal(),
        pymanopt.manifolds.SpecialOrthogonalGroup(20),
        np.eye(20),
        np.square(a @ linalg.orthogonal_procrustes(a, b)[0] - b).sum(),
        lambda x: np.square(a @ x - b).sum(),
        lambda x: 2 * a.T @ (a @ x - b),
        lambda _, u: 2 * a.T @ (a @ u),
        lambda x: (a_torch @ x - b_torch).square().sum(),
    )


def completion(seed: int) -> Problem:
    """A 200×150 matrix of rank 5 from a fifth of its entries. The cost is 1 plus their mean squared error."""
    rng, manifold = np.random.default_rng(seed), rt.FixedRank(200, 150, 5)
    truth, start = (manifold.to_dense(torch.from_numpy(rng.standard_normal((350, 5)))) for _ in range(2))
    seen, (u, s, vt) = torch.from_numpy(rng.random((200, 150)) < 0.2), np.linalg.svd(start.numpy())
    u, s, vt = u[:, :5], s[:5], vt[:5]

    def cost(*parts: torch.Tensor) -> torch.Tensor:
        dense = manifold.to_dense(*parts) if len(parts) == 1 else parts[0] * parts[1] @ parts[2]
        return 1 + ((dense - truth) * seen).square().sum() / seen.sum()

    theirs = pymanopt.manifolds.FixedRankEmbedded(200, 150, 5)
    return Problem(manifold, theirs, np.vstack([u, vt.T]) * s**0.5, 1.0, None, None, None, cost, (u, s, vt))


def karcher(seed: int, n: int = 10) -> Problem:
    """The mean of 20 matrices S·expm(±W)·S of size n, which is S², of condition 1e4."""
    rng = np.random.default_rng(seed)
    basis, noise = stats.ortho_group.rvs(n, random_state=rng), rng.normal(0, (2.5 / n) ** 0.5, (10, n, n))
    root, spread = basis * np.logspace(0, 2, n) @ basis.T, (noise + noise.mT) / 2
    white = np.linalg.inv(np.linalg.cholesky(root @ linalg.expm(np.concatenate([spread, -spread])) @ root))
    white_torch = torch.from_numpy(white)

    def eigenpairs(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, vectors = np.linalg.eigh(white @ x @ white.mT)
        return values, white.mT @ vectors

    def jac(x: np.ndarray) -> np.ndarray:
        values, frame = eigenpairs(x)
        return (frame * (2 * np.log(values) / values)[:, None] @ frame.mT).mean(0)

    def hessp(x: np.ndarray, u: np.ndarray) -> np.ndarray:
        values, frame = eigenpairs(x)
        slopes, gaps = 2 * np.log(values) / values, values[:, None] - values[..., None] + np.eye(n)
        ratios = (slopes[:, None] - slopes[..., None]) / gaps
        ratios += np.eye(n) * (2 * (1 - np.log(values)) / values**2)[:, None]
        return (frame @ (ratios * (frame.mT @ u @ frame)) @ frame.mT).mean(0)

    return Problem(
        rt.SymmetricPositiveDefinite(),
        pymanopt.manifolds.SymmetricPositiveDefinite(n),
        np.eye(n),
        np.square(spread).sum((1, 2)).mean(),
        lambda x: np.square(np.log(np.linalg.eigvalsh(white @ x @ white.mT))).sum(1).mean(),
        jac,
        hessp,
        lambda x: torch.linalg.eigvalsh(white_torch @ x @ white_torch.mT).log().square().sum(1).mean(),
    )


def karcher50(seed: int) -> Problem:
    return karcher(seed, 50)


def iterations(problem: Problem, settings: dict[str, Any]) -> str:
    """Those until an iterate is within the gap, and in brackets the evaluations and Hessian products."""
    goal = problem.best + GAP * abs(problem.best)

    def stop(intermediate_result: Any) -> None:
        if intermediate_result.fun <= goal:
            raise StopIteration

    start = torch.from_numpy(problem.start)
    result = rt.minimize(
        problem.torch_cost, start, problem.ours, maxiter=MOST_ITERATIONS, callback=stop, **settings
    )
    return f"{result.nit:,} ({result.nfev + result.nhev:,})" if result.fun <= goal else "–"


class Reached(Exception):
    pass


def seconds(problem: Problem, method: str, autograd: bool) -> float:
    """Until any evaluation is within the gap; inf if the solver gives up or takes too long."""
    cost, start = problem.torch_cost if autograd else problem.cost, time.perf_counter()

    def watched(*x: Any) -> Any:
        value = cost(*x)
        if value.item() - problem.best <= GAP * abs(problem.best):
            raise Reached
        if time.perf_counter() - start > PATIENCE:
            raise TimeoutError
        return value

    try:
        with contextlib.suppress(TimeoutError, NotImplementedError):
            (solve_ours if method in OURS else solve_theirs)(problem, watched, method, autograd)
    except Reached:
        return time.perf_counter() - start
    return math.inf


def solve_ours(problem: Problem, cost: Callable[..., Any], method: str, autograd: bool) -> None:
    given = {} if autograd else {"jac": problem.jac, "hessp": problem.hessp}
    start = torch.from_numpy(problem.start) if autograd else problem.start
    rt.minimize(cost, start, problem.ours, method, maxiter=10**6, tol=0, **given)


def solve_theirs(problem: Problem, cost: Callable[..., Any], method: str, autograd: bool) -> None:
    if method == "TrustRegions" and problem.their_start:
        raise NotImplementedError  # its Hessian product fails on a point that is a tuple of factors
    wrap = (pymanopt.function.pytorch if autograd else pymanopt.function.numpy)(problem.theirs)
    given = (
        {}
        if autograd
        else {"euclidean_gradient": wrap(problem.jac), "euclidean_hessian": wrap(problem.hessp)}
    )
    limits = {
        "max_iterations": 10**6,
        "max_cost_evaluations": 10**8,
        "min_gradient_norm": 0,
        "min_step_size": 0,
    }
    optimizer = getattr(pymanopt.optimizers, method)(verbosity=0, **limits)
    optimizer.run(
        pymanopt.Problem(problem.theirs, wrap(cost), **given),
        initial_point=problem.their_start or problem.start,
    )


def measure(
    make: Callable[[int], Problem], autograd: bool, seeds: int, methods: list[str]
) -> dict[str, float]:
    """Medians over seeds. Contenders take turns, each until it has had 25 runs or a second."""
    times: dict[str, list[float]] = {method: [] for method in methods}
    for problem in map(make, range(seeds)):
        runs = {method: [math.inf] if math.inf in found else [] for method, found in times.items()}
        for _ in range(25):
            for method in [method for method in runs if sum(runs[method]) < 1]:
                runs[method].append(seconds(problem, method, autograd))
        for method, found in times.items():
            found.append(statistics.median(runs[method]))
    return {method: statistics.median(found) for method, found in times.items()}


def main() -> None:
    problems = {
        make.__name__: make for make in (brockett, pca, subspace, procrustes, karcher, karcher50, completion)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=problems, nargs="+", default=problems)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tables", choices=TABLES, nargs="+", default=TABLES)
    parser.add_argument("--methods", choices=OURS + THEIRS, nargs="+", default=OURS + THEIRS, help="to time")
    options = parser.parse_args()
    rt.minimize(torch.sum, torch.zeros(1), maxiter=0)  # it imports SciPy's result class
    if "iterations" in options.tables:
        start_report("Problem", *COUNTED)
        torch.set_num_threads(1)  # counts need no more, and it keeps them quick on a busy machine
        for name in options.only:
            seeded = list(map(problems[name], range(options.seeds)))
            cells = [
                ", ".join(iterations(each, settings) for each in seeded) for settings in COUNTED.values()
            ]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if "times" not in options.tables:
        return
    start_report("Problem", "Derivatives", *options.methods, "Best to best")
    for name in options.only:
        for autograd in (False, True) if problems[name](0).cost else (True,):
            times = measure(problems[name], autograd, options.seeds, options.methods)
            cells = [f"{1e3 * value:,.1f} ms" if value < math.inf else "–" for value in times.values()]
            theirs, ours = ([times[m] for m in side if m in times] for side in (THEIRS, OURS))
            ratio = f"{min(theirs) / min(ours):.2f}×" if theirs and ours else ""
            print(
                f"| {name} | {'autograd' if autograd else 'NumPy'} | {' | '.join(cells)} | {ratio} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
