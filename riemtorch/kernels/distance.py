"""Give autograd a distance whose value and gradient come from kernels."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from riemtorch.linalg.readable import holds_plain_numbers

Formula = Callable[[Tensor, Tensor], Tensor]
_ROUNDINGS = 32  # in a float64 gap, with room for the conversion to a distance
_MOST_CANCELLATION = 16  # for float64 points, which have no wider type


def cancelling_share(dtype: torch.dtype) -> float:
    """Return the least ratio of a float64 difference to its terms at which it is still accurate in this dtype."""
    return min(_ROUNDINGS * torch.finfo(torch.float64).eps / torch.finfo(dtype).eps, 1 / _MOST_CANCELLATION)


class DistanceKernels(Protocol):
    """A module of kernels for a distance. Both functions take contiguous points, and the manifold's constant k."""

    def forward(self, x: Tensor, y: Tensor, k: float) -> tuple[Tensor, Tensor | None] | None:
        """Return the distances with anything that `backward` needs, or None if the points are out of its range."""

    def backward(
        self, x: Tensor, y: Tensor, k: float, notes: Any, gradient: Tensor
    ) -> tuple[Tensor, Tensor]: ...


class _Distance(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, y: Tensor, k: float, kernels: DistanceKernels, formula: Formula
    ) -> Tensor:
        found = kernels.forward(x, y, k)
        ctx.save_for_backward(x, y, found[1] if found else None)
        ctx.k, ctx.kernels, ctx.formula = k, kernels if found else None, formula
        return found[0] if found else formula(x, y)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        x, y, notes = ctx.saved_tensors
        if ctx.kernels is None or torch.is_grad_enabled() or not holds_plain_numbers(gradient):
            return *_by_formula(ctx.formula, x, y, gradient), None, None, None
        return (
            *ctx.kernels.backward(x, y, ctx.k, notes, gradient.resolve_neg().contiguous()),
            None,
            None,
            None,
        )


def _by_formula(formula: Formula, x: Tensor, y: Tensor, gradient: Tensor) -> list[Tensor | None]:
    """Differentiate the torch formula with autograd. torch.func would refuse to run inside an activation checkpoint."""
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        points = x.view_as(x), y.view_as(y)  # two tensors, even if x is y
        wanted = [own for own in points if own.requires_grad]
        found = iter(torch.autograd.grad(formula(*points), wanted, gradient, create_graph=keeps_graph))
    return [next(found) if own.requires_grad else None for own in points]


def fused_distances(kernels: DistanceKernels, x: Tensor, y: Tensor, k: float, formula: Formula) -> Tensor:
    """Return the kernels' distances. `formula` is the same in torch, for higher derivatives and declined inputs."""
    return _Distance.apply(x.resolve_neg().contiguous(), y.resolve_neg().contiguous(), k, kernels, formula)
