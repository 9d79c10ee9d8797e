"""A cost with its derivatives, and the points at which it has been evaluated."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from riemtorch.optim.engine.params.member import as_real
from riemtorch.optim.solvers.space import Points, Space

EuclideanHessian = Callable[[Points], Points]
"""A function from velocities of the points to the derivative of the Euclidean gradient along them."""
Operator = Callable[[Tensor], Tensor]
"""A linear map of the vectors at one point."""
NOISE = 100  # values that differ by less than this many times eps, relatively, count as equal


class SolverStop(Exception):
    """Raised when a method cannot go on. The message says why."""


class BudgetExhausted(SolverStop):
    """Raised when the limit on evaluations is reached."""


class Iterate:
    """A point with the cost and Euclidean gradient there. `gradient` is the Riemannian one, as a flat vector."""

    def __init__(self, space: Space, x: Points, value: float, egrad: Points) -> None:
        self.space, self.x, self.value, self.egrad = space, x, value, egrad
        self.finite = math.isfinite(value) and all(math.isfinite(g.sum().item()) for g in egrad)

    @cached_property
    def gradient(self) -> Tensor:
        return self.space.gradient(self.x, self.egrad)

    @cached_property
    def grad_norm(self) -> float:
        return self.norm(self.gradient) if self.finite else math.nan

    def norm(self, vector: Tensor) -> float:
        if 1e-30 < (square := self.inner(vector, vector)) < math.inf:
            return math.sqrt(square)
        # The squares may have overflowed, or have underflowed so that the point would look critical.
        largest = vector.abs().max().item() if len(vector) else 0.0
        return largest and largest * math.sqrt(max(self.inner(vector / largest, vector / largest), 0))

    def inner(self, a: Tensor, b: Tensor) -> float:
        return self.space.inner(self.x, a, b)


class Objective(ABC):
    """A cost on a `Space`. It counts evaluations, and remembers the lowest point seen."""

    def __init__(self, space: Space, max_evaluations: float = math.inf) -> None:
        self.space, self._max_evaluations = space, max_evaluations
        self.evaluations = self.hessian_products = 0
        self.best: Iterate | None = None
        self.measured_noise = 0.0
        self.confirmed_minimum: float | None = None
        """The cost at the last point from which restarts further inside found nothing lower."""
        self.boundary_minimum: float | None = None
        """The cost at the last point on the boundary to which a restart from further inside came back."""

    @abstractmethod
    def compute(self, x: Points) -> tuple[float, Points]:
        """Return the cost and its Euclidean gradient."""

    def exact_hessian(self, x: Points) -> EuclideanHessian | None:
        """Return the exact Euclidean Hessian's product at x, or None if only differences of gradients are available."""
        return None

    @abstractmethod
    def call(self, function: Callable[..., Any], x: Points, tangents: Points, name: str) -> Points:
        """Call a user's function of a point and a tangent, and check the shapes of its result."""

    def preconditioner(self, point: Iterate, function: Callable[..., Any] | None) -> Operator | None:
        """Wrap a user's `precondition` as a map of flat vectors, which checks every result."""
        if function is None:
            return None
        space, x = self.space, point.x

        def product(vector: Tensor) -> Tensor:
            # Project and normalise first, so that neither a normal part nor underflow spoils the test of the sign.
            vector = space.project(x, vector)
            if not 0 < (length := point.norm(vector)) < math.inf:
                return vector
            unit = vector / length
            found = self.call(function, x, space.tangents(x, unit), "precondition")
            if not all(part.isfinite().all() for part in found):
                raise ValueError("precondition gave NaN or infinity for a finite tangent")
            image = space.vector(x, found)
            if not (overlap := point.inner(unit, image)) > 0:
                raise ValueError(
                    "precondition must be positive definite in the manifold's metric, but "
                    f"<u, precondition(x, u)> is {overlap:.3g} for a tangent u of length 1. "
                    "If it is so in theory, rounding has spoilt it, as at a nearly singular x"
                )
            return image * length

        return product

    def noise(self, point: Iterate) -> float:
        """Return the least change in the cost at this point that is not put down to rounding."""
        return max(NOISE * self.space.eps * abs(point.value), self.measured_noise)

    def at(self, x: Points) -> Iterate:
        """Evaluate the cost and its gradient at x."""
        self.count_evaluation()
        point = Iterate(self.space, x, *self.compute(x))
        if point.finite and (self.best is None or point.value < self.best.value):
            self.best = point
        return point

    def after(self, point: Iterate, step: Tensor, to_transport: Tensor | None = None) -> tuple[Iterate, Any]:
        """Return the iterate after this step, and the vectors transported to it.

        A point that overflows is not evaluated.
        """
        y, transported = self.space.move(point.x, step, to_transport)
        finite = all(math.isfinite(part.sum().item()) for part in y)
        return self.at(y) if finite else Iterate(self.space, y, math.nan, y), transported

    def count_evaluation(self) -> None:
        if self.evaluations >= self._max_evaluations:
            raise BudgetExhausted(f"the budget of {self.evaluations:,} evaluations is spent")
        self.evaluations += 1

    def hessian(self, point: Iterate) -> Callable[[Tensor], Tensor]:
        """Return the product with the Riemannian Hessian. It is valid until the cost is evaluated at another point."""
        space, x = self.space, point.x
        try:
            respond = self.exact_hessian(x)
        except NotImplementedError:  # a sparse gradient has no graph
            respond = None
        multiply = space.hessian(x, point.egrad)

        def product(vector: Tensor) -> Tensor:
            self.hessian_products += 1
            frames = space.split(vector)
            responses = respond(space.velocities(x, frames)) if respond else self._differences(point, vector)
            return multiply(frames, responses)

        return product

    def secant(self, point: Iterate, vector: Tensor) -> Tensor:
        """Approximate the Hessian's product by the gradient's change over a short step. It needs only a transport."""
        length = self._short_step(point, vector)
        near, transported = self.after(point, vector * length, point.gradient.unsqueeze(0))
        return (near.gradient - transported[0]) / length if near.finite else torch.full_like(vector, math.nan)

    def _short_step(self, point: Iterate, vector: Tensor) -> float:
        # Flat coordinates may be so large that a step of the usual length would round away.
        flat = [x for x, member in zip(point.x, self.space.members, strict=True) if member.flat and x.numel()]
        reach = math.sqrt(self.space.eps) * max([1.0, *(x.abs().max().item() for x in flat)])
        return reach / (math.sqrt(max(point.inner(vector, vector), 0)) or 1)

    def _differences(self, point: Iterate, vector: Tensor) -> Points:
        length = self._short_step(point, vector)
        self.count_evaluation()
        moved = self.compute(self.space.move(point.x, vector * length)[0])[1]
        return [(after - before) / length for after, before in zip(moved, point.egrad, strict=True)]


def double_backward(leaves: list[Tensor], gradients: list[Tensor]) -> EuclideanHessian | None:
    """Return the Hessian's product, from gradients that have their graph.

    The result is None if double backward fails or gives NaN.
    """
    curved = [i for i, gradient in enumerate(gradients) if gradient.requires_grad]
    with torch.enable_grad():
        outputs = [as_real(gradients[i]) for i in curved]

    def respond(velocities: Points) -> Points:
        if not curved:
            return list(map(torch.zeros_like, velocities))
        along = [velocities[i] for i in curved]
        found = torch.autograd.grad(outputs, leaves, along, retain_graph=True, materialize_grads=True)
        return list(map(as_real, found))

    try:
        trial = respond([torch.ones_like(as_real(leaf)) for leaf in leaves])
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return None
    return respond if all(response.isfinite().all() for response in trial) else None
