"""Derivatives of a minimizer with respect to the problem's data, by the implicit function theorem."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

Operator = Callable[[Tensor], Tensor]


def conjugate_gradients(
    multiply: Operator, target: Tensor, dots: Callable[[Tensor, Tensor], Tensor], tolerance: float
) -> Tensor:
    """Solve a batch of positive definite systems to a relative residual of `tolerance`.

    `multiply` applies the matrices, and `dots` returns one inner product for each system.
    """
    residual = search = target
    solution, square = torch.zeros_like(target), dots(target, target)
    enough = square * tolerance**2
    for _ in range(2 * target.numel() // max(square.numel(), 1)):
        if not (active := square > enough).any():
            break
        image = multiply(search)
        length = torch.where(active, square / dots(search, image), 0)
        solution, residual, previous = solution + length * search, residual - length * image, square
        square = dots(residual, residual)
        search = residual + torch.where(active, square / previous, 0) * search
    return solution + 0 * square  # a target that is not finite must not give zero


class Shift(torch.autograd.Function):
    """Returns zeros whose derivative is that of a minimizer.

    `pull` is minus the gradient of the cost at the minimizer. Its value is zero, but it depends on the data, and a
    change in it moves the minimizer by the inverse Hessian times that change. `solve` multiplies by the inverse
    Hessian.
    """

    @staticmethod
    def forward(ctx: Any, pull: Tensor, solve: Operator) -> Tensor:
        ctx.solve = solve
        ctx.save_for_backward(pull)
        return torch.zeros_like(pull)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Solve.apply(gradient, ctx.solve, *ctx.saved_tensors), None


class _Solve(torch.autograd.Function):
    """The backward pass of `Shift`, which raises an error if it is differentiated again.

    `pull` is an input so that every second derivative reaches this node. `once_differentiable` would miss most of
    them.
    """

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, solve: Operator, pull: Tensor) -> Tensor:
        return solve(gradient)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> NoReturn:
        raise RuntimeError("a converged frechet_mean has no second derivatives: give it a number of `steps`")
