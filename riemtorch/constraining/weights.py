"""Constrain weights in two phases: `prepare` does all that can fail, and `commit` then changes the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from riemtorch.linalg.precision import full_precision
from riemtorch.tensors import ManifoldParameter, remember_manifolds
from riemtorch.tensors.projection import refuse_degenerate_zeros
from riemtorch.tensors.table import attach_manifold, detach_manifold, move_manifold_to


class PreparedWeight(NamedTuple):
    """A weight, its new manifold, and its projected values."""

    weight: nn.Parameter
    manifold: Any
    points: Tensor | None
    """None keeps the weight's values."""


@contextmanager
def explained(context: str) -> Iterator[None]:
    """Put `context` before the message of any TypeError or ValueError that is raised inside."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{context}: {error}") from None


def require_ordinary(weight: nn.Parameter) -> None:
    """Raise an error for a lazy parameter, or for a subclass such as a sharded or quantized one."""
    if nn.parameter.is_lazy(weight):
        raise ValueError("it has no shape yet: run one forward pass, then constrain it")
    if type(weight) not in (nn.Parameter, ManifoldParameter):
        raise TypeError(
            f"it is a {type(weight).__name__}; only an nn.Parameter can be constrained or unconstrained, "
            "so do that before sharding or quantizing"
        )


def refuse_ddp(model: nn.Module) -> None:
    """Raise an error if the model is wrapped in DDP, which would not average a learned manifold that is added now."""
    if any(isinstance(part, nn.parallel.DistributedDataParallel) for part in model.modules()):
        raise ValueError("DDP would not average a learned manifold that is added now: constrain, then wrap")


def embedding_layers(model: nn.Module) -> list[nn.Embedding | nn.EmbeddingBag]:
    """Return the model's embedding layers."""
    return [layer for layer in model.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]


def prepare(
    weight: nn.Parameter, manifold: Any, tables: list[Any], keep_points: bool = False
) -> PreparedWeight:
    """Check a weight and compute its projection. With `keep_points`, one that is on the manifold keeps its values."""
    manifold.assert_check_point(weight)
    for table in tables:
        if manifold.ndim and any(param is weight for param in table.parameters(recurse=False)):
            _check_table(table, manifold)
    if weight.is_meta:
        return PreparedWeight(weight, manifold, None)
    if not weight.isfinite().all():
        raise ValueError("it holds NaN or infinity; initialise it first")
    move_manifold_to(manifold, weight.device)
    if keep_points and manifold.check_point_on_manifold(weight):
        return PreparedWeight(weight, manifold, None)
    with torch.no_grad(), full_precision(weight.device):
        refuse_degenerate_zeros(weight.detach(), manifold)
        return PreparedWeight(weight, manifold, manifold._starting_points(weight))


@torch.no_grad()
def commit(model: nn.Module, changes: list[PreparedWeight]) -> None:
    """Copy the projected values into the weights, and attach their manifolds."""
    for weight, manifold, points in changes:
        if points is not None:
            weight.copy_(points)
        detach_manifold(weight)
        attach_manifold(weight, manifold)
    remember_manifolds(model)


def _check_table(table: nn.Embedding | nn.EmbeddingBag, manifold: Any) -> None:
    if table.max_norm is not None:
        raise ValueError("max_norm rescales rows off the manifold; use max_norm=None")
    if table.sparse and manifold.ndim > 1:
        raise ValueError(
            f"on {manifold!r} the table is one point, which sparse rows would cut; use sparse=False"
        )
