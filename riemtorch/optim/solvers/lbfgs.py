"""Limited-memory BFGS."""

import functools
import math
from collections.abc import Callable
from operator import mul
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.linalg import vecdot
from torch.optim.optimizer import ParamsT

from riemtorch.optim.engine.options import given_options, one_of, whole_number
from riemtorch.optim.engine.rule import Options
from riemtorch.optim.solvers import kronecker
from riemtorch.optim.solvers.method import Memory, Method
from riemtorch.optim.solvers.objective import Iterate, Objective, Operator
from riemtorch.optim.solvers.search import Conditions, Line, armijo, first_guess, strong_wolfe
from riemtorch.optim.solvers.solver import Solver

_FIRST_FIT = 50  # iterations, in which most easy problems are solved
_ITERATIONS_A_PROBE = 3
_DAMPING = 0.01  # of the least curvature seen, so that a flat direction gets no endless step
_GAIN = 0.7  # a new preconditioner must shrink the mismatch by this factor


class LBFGS(Method):
    name = "LBFGS"
    format_version = 2
    checks: ClassVar = {
        "history_size": whole_number(1),
        "line_search_fn": one_of("strong_wolfe", "armijo"),
        "preconditioner": one_of("kron").or_none(),
    }
    unsaved: ClassVar = Method.unsaved | {"preconditioner": "kron"}

    def advance(self, objective: Objective, point: Iterate, memory: Memory, options: Options) -> Iterate:
        search = armijo if options["line_search_fn"] == "armijo" else strong_wolfe
        own = objective.preconditioner(point, options["precondition"])
        learned = (
            _update_preconditioner(objective, point, memory) if options["preconditioner"] and not own else {}
        )
        precondition: Operator | None = None  # of a stack of vectors
        if own:
            precondition = lambda vectors: torch.stack(list(map(own, vectors)))  # noqa: E731
        elif factors := learned.get("factors"):
            precondition = functools.partial(kronecker.apply, point, factors)
        # The history's rows are s₁, y₁, s₂, y₂, …, from the oldest. If its direction fails, try the gradient's.
        for history in (memory.get("history"), None):
            direction = None if history is None else _direction(point, history, precondition)
            if history is not None and (excess := history.shape[0] + 2 - 2 * options["history_size"]) > 0:
                history = history[excess:]
            if is_plain := direction is None:
                direction = -(own(point.gradient) if own else point.gradient)
            line = Line(objective, point, direction, history)
            if line.slope(0.0) < 0 and (
                alpha := search(line, first_guess(line) if is_plain else 1.0, Conditions())
            ):
                memory.update(learned, history=_with_new_pair(line, alpha))
                if is_plain:
                    memory["factors"] = None
                return line.point(alpha)
            if is_plain:
                break
        raise line.failure()


def _update_preconditioner(objective: Objective, point: Iterate, memory: Memory) -> Memory:
    """Refit the Kronecker preconditioner if that is due.

    Return the iteration count, the next due count and the factors.

    The history is not used in a fit, so it can test one. After a fit that gains little, the wait doubles.
    """
    count, due, factors = memory.get("count", 0) + 1, memory.get("due", _FIRST_FIT), memory.get("factors")
    if count >= due and (probes := kronecker.probe_count(point.space, count // _ITERATIONS_A_PROBE)):
        s, y = memory["history"][::2], memory["history"][1::2]
        damping = _DAMPING * (vecdot(s, y) / vecdot(s, s)).abs().min()
        new = kronecker.fit(point, lambda v: objective.secant(point, v) + damping * v, probes, count)
        due, goal = 2 * count, _mismatch(point, factors, s, y) + math.log(_GAIN)
        if factors and (plain := _mismatch(point, None, s, y)) < goal:
            factors, goal = None, plain + math.log(_GAIN)
        if new and _mismatch(point, new, s, y) < goal:
            factors, due = new, count + _ITERATIONS_A_PROBE * probes
    return {"count": count, "due": due, "factors": factors}


def _mismatch(point: Iterate, factors: list[Tensor] | None, s: Tensor, y: Tensor) -> float:
    """Return the mean logarithm of <s, P⁻¹s>·<y, Py>/<s, y>², which is 0 if P maps each y to a multiple of its s."""
    preconditioned_s = kronecker.apply(point, kronecker.inverse(factors), s) if factors else s
    preconditioned_y = kronecker.apply(point, factors, y) if factors else y
    logs = (
        vecdot(s, preconditioned_s).log() + vecdot(y, preconditioned_y).log() - 2 * vecdot(s, y).abs().log()
    )
    return logs.mean().nan_to_num(math.inf, math.inf, math.inf).item()


def _with_new_pair(line: Line, alpha: float) -> Tensor:
    """Return the transported history with the new pair (s, y).

    Its last two rows, the transported direction and gradient, become s and y in place, which saves a copy.
    """
    history = line.transported(alpha)
    if alpha != 1:
        history[-2].mul_(alpha)
    change = history[-1]
    torch.sub(line.point(alpha).gradient, change, out=change)
    return history


def _direction(point: Iterate, history: Tensor, precondition: Operator | None) -> Tensor | None:
    """Return -H·g by the two-loop recursion, or None if no pair shows positive curvature.

    The recursion runs on the coefficients of the stored vectors, from their Gram matrix.
    """
    basis = torch.cat([history, point.gradient.unsqueeze(0)])
    # The Gram matrix is computed at every iteration, since a transport need not keep inner products.
    lowered = point.space.lower(point.x, basis)
    gram, least = lowered.mm(basis.T).tolist(), point.space.eps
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
    last = steps[-1]
    if precondition is None:
        scale = gram[last][last + 1] / gram[last + 1][last + 1]
        weights, middle, overlaps = [scale * weight for weight in weights], None, [0.0] * len(gram)
    else:
        change = basis[last + 1]
        middle, preconditioned = precondition(torch.stack([basis.T.mv(basis.new_tensor(weights)), change]))
        if not (square := point.inner(change, preconditioned)) > 0:
            return None
        middle = middle * (gram[last][last + 1] / square)
        weights, overlaps = [0.0] * len(gram), lowered.mv(middle).tolist()
    for s in steps:
        weights[s] += shares[s] - (sum(map(mul, gram[s + 1], weights)) + overlaps[s + 1]) / gram[s][s + 1]
    direction = basis.T.mv(basis.new_tensor(weights))
    return direction if middle is None else direction.add_(middle)


class RiemannianLBFGS(Solver):
    """Limited-memory BFGS (Liu and Nocedal 1989) on manifolds (Huang, Gallivan and Absil 2015).

    With g the Riemannian gradient, T the transport from x to the new point, and H the BFGS inverse
    that the last `history_size` pairs (s, y) build on (s·y/y·Py)·P:

        d = -H·g,   x ← retr(x, α·d) with α from the line search, which tries 1 first
        s = α·T(d),   y = g_new - T(g),   and every earlier pair ← T(pair)

    Pairs with s·y ≤ 0 are left out. See `Solver` for the closure.

    Args:
        params: Parameters, or dicts that define parameter groups, as in `torch.optim`. A solver moves them all
            together.
        max_iter: The most iterations in one `step`.
        tolerance_grad: A step ends once the Riemannian gradient's norm is at most this.
        history_size: The number of pairs (s, y) that are kept.
        line_search_fn: "strong_wolfe" or "armijo".
        preconditioner: With "kron", P is the identity for 50 iterations. Then a Kronecker product is fitted now
            and then to the inverse Hessian, from differences of gradients, and becomes P if it explains the pairs
            better. With None, P stays the identity. No checkpoint holds this choice.
        precondition: A function of your own for P. See `Solver`.

    Examples:
        Find the smallest eigenvalue of a matrix.

        >>> a = torch.tensor([3.0, 2.0, 1.0]).diag()
        >>> x = rt.ManifoldParameter(rt.Sphere().random(3))
        >>> solver = rt.optim.RiemannianLBFGS([x])
        >>> round(solver.step(lambda: x @ a @ x).item(), 3)
        1.0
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
        preconditioner: str | None = "kron",
        precondition: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(params, **given_options(locals()))
