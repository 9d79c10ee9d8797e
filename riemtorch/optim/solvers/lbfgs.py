"""Limited-memory BFGS."""

import math
from operator import mul
from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from riemtorch.optim.engine.options import given_options, one_of, whole_number
from riemtorch.optim.solvers.method import Memory, Method, Options
from riemtorch.optim.solvers.objective import Iterate, Objective
from riemtorch.optim.solvers.search import Conditions, Line, armijo, first_guess, strong_wolfe
from riemtorch.optim.solvers.solver import Solver


class LBFGS(Method):
    name = "LBFGS"
    checks: ClassVar = {"history_size": whole_number(1), "line_search_fn": one_of("strong_wolfe", "armijo")}

    def advance(self, objective: Objective, point: Iterate, memory: Memory, options: Options) -> Iterate:
        search = armijo if options["line_search_fn"] == "armijo" else strong_wolfe
        # Rows s₁, y₁, s₂, y₂, …, from the oldest. If they mislead, the gradient alone gets a try.
        for history in (memory.get("history"), None):
            direction = None if history is None else _direction(point, history)
            guess = 1.0 if direction is not None else first_guess(point)
            if history is not None and (excess := history.shape[0] + 2 - 2 * options["history_size"]) > 0:
                history = history[excess:]
            line = Line(objective, point, -point.gradient if direction is None else direction, history)
            if line.slope(0.0) < 0 and (alpha := search(line, guess, Conditions())):
                memory["history"] = _with_new_pair(line, alpha)
                return line.point(alpha)
            if direction is None:
                break
        raise line.failure()


def _with_new_pair(line: Line, alpha: float) -> Tensor:
    """The transported direction and gradient become s and y where they lie, which saves copying the history."""
    history = line.carried(alpha)
    if alpha != 1:
        history[-2].mul_(alpha)
    change = history[-1]
    torch.sub(line.point(alpha).gradient, change, out=change)
    return history


def _direction(point: Iterate, history: Tensor) -> Tensor | None:
    """The two-loop recursion, on the coefficients of the stored vectors. None if no pair shows positive curvature."""
    basis = torch.cat([history, point.gradient.unsqueeze(0)])
    # Anew each time, since a transport need not keep inner products.
    gram, least = point.space.lower(point.x, basis).mm(basis.T).tolist(), point.space.eps
    steps = [
        s
        for s in range(0, len(gram) - 1, 2)
        if gram[s][s + 1] > least * math.sqrt(abs(gram[s][s])) * math.sqrt(abs(gram[s + 1][s + 1]))
        and gram[s + 1][s + 1] > 0
    ]
    if not steps:
        return None
    weights, shares = [0.0] * (len(gram) - 1) + [-1.0], {}
    for s in reversed(steps):
        shares[s] = sum(map(mul, gram[s], weights)) / gram[s][s + 1]
        weights[s + 1] -= shares[s]
    scale = gram[steps[-1]][steps[-1] + 1] / gram[steps[-1] + 1][steps[-1] + 1]
    weights = [scale * weight for weight in weights]
    for s in steps:
        weights[s] += shares[s] - sum(map(mul, gram[s + 1], weights)) / gram[s][s + 1]
    return basis.T.mv(basis.new_tensor(weights))


class RiemannianLBFGS(Solver):
    """Limited-memory BFGS (Liu and Nocedal 1989) on manifolds (Huang, Gallivan and Absil 2015).

    With g the Riemannian gradient, T the transport from x to the new point, and H the BFGS inverse
    that the last `history_size` pairs (s, y) build on (s·y/y·y)·I:

        d = -H·g,   x ← retr(x, α·d) with α from the line search, which tries 1 first
        s = α·T(d),   y = g_new - T(g),   and every earlier pair ← T(pair)

    Pairs with s·y ≤ 0 are left out. `line_search_fn` is "strong_wolfe" or "armijo". See `Solver` for the closure.
    """

    method = LBFGS()

    def __init__(
        self,
        params: ParamsT,
        *,
        max_iter: int = 20,
        tolerance_grad: float = 1e-7,
        history_size: int = 10,
        line_search_fn: str = "strong_wolfe",
    ) -> None:
        super().__init__(params, **given_options(locals()))
