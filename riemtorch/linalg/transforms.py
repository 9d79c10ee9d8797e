"""Helpers for derivatives, forward mode and `vmap`.

`torch.compile` refuses an `autograd.Function` that defines `jvp`, so each has a traced form and an eager subclass.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from riemtorch.torch_private import forward_mode_enabled, transforms_are_active


def is_tracked(result: Tensor) -> bool:
    """Return whether a derivative may be taken of this tensor, in forward or reverse mode."""
    if result.requires_grad or transforms_are_active():
        return True
    return not torch.compiler.is_compiling() and forward_ad.unpack_dual(result).tangent is not None


def may_be_differentiated(argument: Tensor) -> bool:
    """Whether a derivative may be taken of what is computed from this argument and any others.

    Unlike `is_tracked`, it goes by the grad mode, not by `requires_grad`, and holds in every compiled graph.
    """
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or transforms_are_active():
        return True
    return forward_ad.unpack_dual(argument).tangent is not None


def with_value(differentiable: Tensor, value: Tensor) -> Tensor:
    """Return `value`, with the derivatives of `differentiable`, a less accurate formula for the same thing."""
    return value.detach() + (differentiable - differentiable.detach())


def with_signature(forward: Any) -> Any:
    """Cache the signature of a Function's `forward`, which torch would otherwise inspect at each call."""
    forward.__signature__ = inspect.signature(forward)
    return forward


@contextmanager
def saved_primals(ctx: Any) -> Iterator[list[Tensor]]:
    """Yield the saved tensors to a `jvp`, with forward mode on. torch turns it off, which makes jvp of jvp zero."""
    with forward_mode_enabled(True):
        yield [forward_ad.unpack_dual(a).primal for a in ctx.saved_tensors]


def map_as_batch(
    function: Callable[..., Tensor],
    size: int,
    axes: Sequence[int | None],
    arguments: Sequence[Any],
    vectors: Sequence[int] = (),
) -> tuple[Tensor, int]:
    """Implement `vmap` by moving the mapped axis to the front, as a batch axis.

    torch's generated rule cannot run `saved_primals`. Tensor arguments are batches of matrices, except that those
    at the positions in `vectors` are batches of vectors.
    """
    tensors = {j: a for j, a in enumerate(arguments) if isinstance(a, Tensor)}
    led = {j: a[None] if (axis := axes[j]) is None else a.movedim(axis, 0) for j, a in tensors.items()}
    ranks = {j: a.ndim + (j in vectors) for j, a in led.items()}
    aligned = {j: a[(slice(None), *[None] * (max(ranks.values()) - ranks[j]))] for j, a in led.items()}
    result = function(*[aligned.get(j, a) for j, a in enumerate(arguments)])
    return result.expand(size, *result.shape[1:]), 0
