"""Helpers for the autograd functions that call CPU kernels."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg.readable import holds_plain_numbers
from riemtorch.manifolds.internals.tunable import Number


@functools.cache
def kernels(name: str) -> Any:
    """Import a module of CPU kernels on first use, since that loads numba."""
    return importlib.import_module(f"riemtorch.kernels.cpu.{name}")


def can_use_kernels(*values: Number) -> bool:
    """Return whether all the tensors are ordinary CPU tensors, whose memory a kernel can read."""
    if torch.jit.is_tracing():  # it would keep a kernel's result as a constant
        return False
    return all(own.is_cpu and holds_plain_numbers(own) for own in values if isinstance(own, Tensor))


def contiguous(*tensors: Tensor) -> list[Tensor]:
    """Return the tensors in the layout that kernels read. Saved tensors need it too, as hooks may repack them."""
    return [tensor.resolve_neg().contiguous() for tensor in tensors]


def needs_formula(gradient: Tensor) -> bool:
    """Return whether the backward pass is itself differentiated or batched, which kernels do not support."""
    return torch.is_grad_enabled() or not holds_plain_numbers(gradient)


def formula_gradients(
    formula: Callable[..., Tensor], arguments: Sequence[Number], needs: Sequence[bool], gradient: Tensor
) -> list[Tensor | None]:
    """Differentiate `formula(*arguments)` with autograd. An argument that `needs` marks False gets None."""
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep the paths apart, if one of these was computed from another.
        views: list[Any] = [own.view_as(own) if isinstance(own, Tensor) else own for own in arguments]
        result = formula(*views).to(gradient.dtype)
    wanted = [own for own, needed in zip(views, needs, strict=True) if needed]
    found = iter(torch.autograd.grad(result, wanted, gradient, create_graph=keeps_graph))
    return [next(found) if needed else None for needed in needs]


def as_float(curvature: Number) -> float:
    """Return a fixed or learned curvature as the Python number that a kernel takes."""
    return curvature.item() if isinstance(curvature, Tensor) else curvature


def save_with_curvature(ctx: Any, curvature: Number, *tensors: Tensor | None) -> None:
    """Call `ctx.save_for_backward`, with a curvature that is a tensor if it is learned and else a number."""
    is_tensor = isinstance(curvature, Tensor)
    ctx.fixed_curvature = None if is_tensor else curvature
    ctx.save_for_backward(curvature if is_tensor else None, *tensors)


def saved_with_curvature(ctx: Any) -> tuple[Any, ...]:
    """Return the arguments of `save_with_curvature`: the curvature, then the tensors."""
    curvature, *tensors = ctx.saved_tensors
    return ctx.fixed_curvature if curvature is None else curvature, *tensors


def curvature_gradient(terms: Tensor, curvature: Tensor) -> Tensor:
    """Sum a kernel's float64 terms into a gradient of the curvature's dtype and shape."""
    return terms.sum().to(curvature.dtype).reshape(curvature.shape)
