"""Operations along the last axis."""

import torch
from torch import Tensor


def dot(u: Tensor, v: Tensor) -> Tensor:
    """Return the sum of u·v over the last axis, which is kept with size 1. Nothing is conjugated.

    Args:
        u: Vectors of shape (…, n).
        v: Vectors that broadcast against `u`.

    Examples:
        >>> rt.linalg.dot(torch.tensor([1.0, 2.0]), torch.tensor([3.0, 4.0]))
        tensor([11.])
    """
    return (u * v).sum(-1, keepdim=True)


def real_dot(u: Tensor, v: Tensor) -> Tensor:
    """Return Re Σ conj(u)·v, which is `dot` with each complex entry read as two real ones."""
    return dot(u.conj(), v).real


def add_multiple(base: Tensor | float, factor: Tensor | float, u: Tensor) -> Tensor:
    """Return base + factor·u, in one operation if the factor is a Python number."""
    if isinstance(factor, Tensor):
        return base + factor * u
    return base.add(u, alpha=factor) if isinstance(base, Tensor) else torch.rsub(u, base, alpha=-factor)


def add_quotient(base: Tensor, factor: Tensor | float, u: Tensor, divisor: Tensor) -> Tensor:
    """Return base + factor·u/divisor, in one operation if the factor is a Python number."""
    return (
        base + factor * (u / divisor)
        if isinstance(factor, Tensor)
        else base.addcdiv(u, divisor, value=factor)
    )


def as_reals(x: Tensor) -> Tensor:
    """View a complex vector as a real one of twice the length. A real vector is returned as it is."""
    return torch.view_as_real(x.resolve_conj()).flatten(-2) if x.is_complex() else x


def safe_sqrt(square: Tensor) -> Tensor:
    """Return the square root, with a gradient of 0 at 0, where that of `torch.sqrt` is infinite.

    Args:
        square: A real tensor. Negative entries count as 0, and NaN stays NaN.

    Examples:
        >>> square = torch.tensor([0.0, 4.0], requires_grad=True)
        >>> rt.linalg.safe_sqrt(square).sum().backward()
        >>> square.grad
        tensor([0.0000, 0.2500])
    """
    vanishes = square <= 0
    return square.masked_fill(vanishes, 1).sqrt().masked_fill(vanishes, 0)


def normalize(x: Tensor) -> Tensor:
    """Scale vectors to unit length, without overflow or underflow. Zero becomes the first basis vector.

    Args:
        x: Real or complex vectors of shape (…, n).

    Examples:
        >>> rt.linalg.normalize(torch.tensor([[3e30, 4e30], [0.0, 0.0]]))
        tensor([[0.6000, 0.8000],
                [1.0000, 0.0000]])
    """
    if x.is_complex():
        unit = normalize(as_reals(x))
        return torch.complex(unit[..., ::2], unit[..., 1::2])
    largest = x.detach().abs().amax(-1, keepdim=True)
    is_zero = largest == 0
    is_first = torch.arange(x.shape[-1], device=x.device) == 0
    x = (x / largest.masked_fill(is_zero, 1)).masked_fill(is_zero & is_first, 1)
    return x / torch.linalg.vector_norm(x, dim=-1, keepdim=True)


def at_least(x: Tensor, bound: float) -> Tensor:
    """Return `x.clamp_min(bound)` with x's derivative at the bound itself, where torch 2.16 gives 0."""
    return x.masked_fill(x < bound, bound)
