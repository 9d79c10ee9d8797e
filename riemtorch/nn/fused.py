"""What the layers with CPU kernels share."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg.precision import holds_plain_numbers
from riemtorch.manifolds.internals.tunable import Number


@functools.cache
def kernels(name: str) -> Any:
    return importlib.import_module(f"riemtorch.kernels.cpu.{name}")  # it imports numba


def suit_kernels(*values: Number) -> bool:
    if torch.jit.is_tracing():  # it would keep a kernel's result as a constant
        return False
    return all(own.is_cpu and holds_plain_numbers(own) for own in values if isinstance(own, Tensor))


def laid_out(*tensors: Tensor) -> list[Tensor]:
    """Saved tensors need it again, since a hook may have changed their layout."""
    return [tensor.resolve_neg().contiguous() for tensor in tensors]


def needs_formula(gradient: Tensor) -> bool:
    """A kernel gives neither higher derivatives nor batches of gradients."""
    return torch.is_grad_enabled() or not holds_plain_numbers(gradient)


def by_formula(
    formula: Callable[..., Tensor], arguments: Sequence[Number], needs: Sequence[bool], gradient: Tensor
) -> list[Tensor | None]:
    """The arguments' gradients, by autograd."""
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep the paths apart, if one of these was computed from another.
        views: list[Any] = [own.view_as(own) if isinstance(own, Tensor) else own for own in arguments]
        result = formula(*views).to(gradient.dtype)
    wanted = [own for own, needed in zip(views, needs, strict=True) if needed]
    found = iter(torch.autograd.grad(result, wanted, gradient, create_graph=keeps_graph))
    return [next(found) if needed else None for needed in needs]
