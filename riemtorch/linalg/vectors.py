"""Operations along the last axis."""

import torch
from torch import Tensor


def dot(u: Tensor, v: Tensor) -> Tensor:
    """Sum u·v over the last axis, which is kept with size 1."""
    return (u * v).sum(-1, keepdim=True)


def real_dot(u: Tensor, v: Tensor) -> Tensor:
    """`dot` with complex entries taken as pairs of real ones: Re Σ conj(u)·v."""
    return dot(u.conj(), v).real


def add_multiple(base: Tensor | float, factor: Tensor | float, u: Tensor) -> Tensor:
    """base + factor·u, in one operation where the factor is a number."""
    if isinstance(factor, Tensor):
        return base + factor * u
    return base.add(u, alpha=factor) if isinstance(base, Tensor) else torch.rsub(u, base, alpha=-factor)


def add_quotient(base: Tensor, factor: Tensor | float, u: Tensor, divisor: Tensor) -> Tensor:
    """base + factor·u/divisor, likewise."""
    return (
        base + factor * (u / divisor)
        if isinstance(factor, Tensor)
        else base.addcdiv(u, divisor, value=factor)
    )


def as_reals(x: Tensor) -> Tensor:
    """A complex vector as a real one of twice the length."""
    return torch.view_as_real(x.resolve_conj()).flatten(-2) if x.is_complex() else x


def safe_sqrt(square: Tensor) -> Tensor:
    """The square root, with a zero gradient at 0 in place of an infinite one. NaN stays NaN."""
    vanishes = square <= 0
    return square.masked_fill(vanishes, 1).sqrt().masked_fill(vanishes, 0)


def normalize(x: Tensor) -> Tensor:
    """Scale to unit length without overflow or underflow. Zero becomes the first basis vector."""
    if x.is_complex():
        unit = normalize(as_reals(x))
        return torch.complex(unit[..., ::2], unit[..., 1::2])
    largest = x.detach().abs().amax(-1, keepdim=True)
    is_zero = largest == 0
    is_first = torch.arange(x.shape[-1], device=x.device) == 0
    x = (x / largest.masked_fill(is_zero, 1)).masked_fill(is_zero & is_first, 1)
    return x / torch.linalg.vector_norm(x, dim=-1, keepdim=True)
