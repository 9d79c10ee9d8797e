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

Responder = Callable[[Points], Points]
"""From velocities to the derivative of the Euclidean gradient along them."""
Operator = Callable[[Tensor], Tensor]
"""A linear map of the vectors at one point."""
NOISE = 100  # values that differ by fewer roundings than this say nothing


class Halt(Exception):
    """A method cannot go on. The message says why."""


class BudgetSpent(Halt):
    """Nothing more may be evaluated."""


class Iterate:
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
        # The squares may have overflowed, or have vanished and so feign a critical point.
        largest = vector.abs().max().item() if len(vector) else 0.0
        return largest and largest * math.sqrt(max(self.inner(vector / largest, vector / largest), 0))

    def inner(self, a: Tensor, b: Tensor) -> float:
        return self.space.inner(self.x, a, b)


class Objective(ABC):
    def __init__(self, space: Space, most_evaluations: float = math.inf) -> None:
        self.space, self._most_evaluations = space, most_evaluations
        self.evaluations = self.hessian_products = 0
        self.best: Iterate | None = None
        self.measured_noise = 0.0
        self.vetted: float | None = None
        """The value at the last point from which no escape to a lower one was found."""
        self.regained: float | None = None
        """The value at the last point on a rim to which a run from further inside came back."""

    @abstractmethod
    def compute(self, x: Points) -> tuple[float, Points]:
        """The value and the Euclidean gradient."""

    def exact_responder(self, x: Points) -> Responder | None:
        """None where only differences of gradients are to be had."""
        return None

    @abstractmethod
    def call(self, function: Callable[..., Any], x: Points, tangents: Points, name: str) -> Points:
        """A user's function of a point and a tangent, with the shapes of its result checked."""

    def preconditioner(self, point: Iterate, function: Callable[..., Any] | None) -> Operator | None:
        """A user's `precondition` as a map of vectors, which checks every result."""
        if function is None:
            return None
        space, x = self.space, point.x

        def product(vector: Tensor) -> Tensor:
            # The test of the sign must see neither underflow nor the normal part that rounding leaves.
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
        """The least difference from its value that is not put down to rounding."""
        return max(NOISE * self.space.eps * abs(point.value), self.measured_noise)

    def at(self, x: Points) -> Iterate:
        self.count_evaluation()
        point = Iterate(self.space, x, *self.compute(x))
        if point.finite and (self.best is None or point.value < self.best.value):
            self.best = point
        return point

    def after(self, point: Iterate, step: Tensor, luggage: Tensor | None = None) -> tuple[Iterate, Any]:
        """The iterate there, and the transported luggage. The cost never sees a point that has overflowed."""
        y, carried = self.space.move(point.x, step, luggage)
        finite = all(math.isfinite(part.sum().item()) for part in y)
        return self.at(y) if finite else Iterate(self.space, y, math.nan, y), carried

    def count_evaluation(self) -> None:
        if self.evaluations >= self._most_evaluations:
            raise BudgetSpent(f"the budget of {self.evaluations:,} evaluations is spent")
        self.evaluations += 1

    def hessian(self, point: Iterate) -> Callable[[Tensor], Tensor]:
        """The product with the Riemannian Hessian. It holds until the next evaluation elsewhere."""
        space, x = self.space, point.x
        try:
            respond = self.exact_responder(x)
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
        """The change of the gradient over a short step, per unit of the vector. It needs only a transport."""
        length = self._short_step(point, vector)
        near, carried = self.after(point, vector * length, point.gradient.unsqueeze(0))
        return (near.gradient - carried[0]) / length if near.finite else torch.full_like(vector, math.nan)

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


def double_backward(leaves: list[Tensor], gradients: list[Tensor]) -> Responder | None:
    """From gradients that have their graph. None if the cost has no second derivative, or a NaN for one."""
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


def as_stored(x: Tensor, like: Tensor) -> Tensor:
    """The inverse of `as_real`."""
    return torch.view_as_complex(x.contiguous()) if like.is_complex() else x
