"""Slower stand-ins, built from public functions, for private ones that only save time."""

from collections.abc import Sequence

import torch
from torch import Tensor


def foreach_add_(tensors: Sequence[Tensor], others: Sequence[Tensor] | float) -> None:
    for i, tensor in enumerate(tensors):
        tensor.add_(others[i] if isinstance(others, Sequence) else others)


def foreach_copy_(tensors: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for tensor, source in zip(tensors, sources, strict=True):
        tensor.copy_(source)


def foreach_mul_(tensors: Sequence[Tensor], factor: Tensor) -> None:
    for tensor in tensors:
        tensor.mul_(factor)


def foreach_norm(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor) for tensor in tensors]


def precision_of(backend: str, operation: str) -> str:
    return getattr(getattr(torch.backends, backend), operation).fp32_precision


def is_legacy_batched(tensor: Tensor) -> bool:
    """Return whether this is a dense tensor with no memory of its own, as `is_grads_batched` makes them."""
    try:
        tensor.data_ptr()
    except RuntimeError:
        return tensor.layout is torch.strided
    return False
