"""The Levi-Civita connection of a manifold that gives only its projection and metric."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def geodesic_acceleration(manifold: Any, x: Tensor, u: Tensor) -> Tensor:
    """Return γ''(0) for the geodesic with γ(0) = x and γ'(0) = u.

    Extend u to the field U(y) = proju(y, u). Its integral curve has acceleration DU[u], and the
    geodesic's differs from that by ∇ᵤU, which Koszul's formula gives against every field W:

        <∇ᵤU, W> = U<U, W> - W<U, U>/2 - <U, DW[U] - DU[W]>
    """
    x, u = (tensor.contiguous() for tensor in torch.broadcast_tensors(x, u))

    def derivative(function: Callable[[Tensor], Tensor], along: Tensor) -> Tensor:
        return torch.func.jvp(function, (x,), (along,))[1]

    def field(tangent: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda y: manifold.proju(y, tangent)

    def product(a: Tensor, b: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda y: manifold.inner(y, manifold.proju(y, a), manifold.proju(y, b)).sum()

    def koszul(ambient: Tensor) -> Tensor:
        w = manifold.proju(x, ambient)
        bracket = derivative(field(w), u) - derivative(field(u), w)
        return (
            derivative(product(u, w), u)
            - derivative(product(u, u), w) / 2
            - manifold.inner(x, u, bracket).sum()
        )

    return derivative(field(u), u) - manifold.egrad2rgrad(x, torch.func.grad(koszul)(torch.zeros_like(x)))
