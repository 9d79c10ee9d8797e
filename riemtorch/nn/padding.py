"""Hold the padding rows of tables still, whichever optimizer steps them.

A zero gradient is not enough: weight decay, a preconditioner that mixes rows, and the rounding of a
retraction all move a row that has one. So each is saved before the step, and put back after it.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from riemtorch.linalg.precision import without_autocast
from riemtorch.manifolds.internals.operations import operations_allowed
from riemtorch.tensors import manifold_of, shards


class _SavedRow(NamedTuple):
    weight: Tensor
    position: slice | Tensor
    """The padding row's index in the part of the weight that this process holds."""
    row: Tensor


_TABLES: weakref.WeakSet[nn.Embedding] = weakref.WeakSet()
_SAVED: weakref.WeakKeyDictionary[Optimizer, list[_SavedRow]] = weakref.WeakKeyDictionary()


def protect_padding_row(table: nn.Embedding) -> None:
    """Have the table's padding row, if it has one, restored after every optimizer's step."""
    if table.padding_idx is not None:
        _install_hooks()
        _TABLES.add(table)


def padding_rows(weight: Tensor) -> list[int]:
    """Return the indices of this parameter's padding rows."""
    tables = [table for table in list(_TABLES) if table.weight is weight]
    return [table.padding_idx for table in tables if table.padding_idx is not None]


@functools.cache
def _install_hooks() -> tuple[RemovableHandle, RemovableHandle]:
    return (
        register_optimizer_step_pre_hook(functools.partial(_outside_graphs, _save)),
        register_optimizer_step_post_hook(functools.partial(_outside_graphs, _restore)),
    )


def _outside_graphs(action: Callable[[Optimizer], None], optimizer: Optimizer, *_: Any) -> None:
    """Run `action` as an optimizer's hook, in eager mode even if the step is compiled."""
    if _TABLES:
        (torch.compiler.disable(action) if torch.compiler.is_compiling() else action)(optimizer)


@torch.no_grad()
def _save(optimizer: Optimizer) -> None:
    stepped = {id(param) for group in optimizer.param_groups for param in group["params"]}
    saved = []
    for table in list(_TABLES):
        weight = table.weight
        if id(weight) in stepped and table.padding_idx is not None:
            position = _position(weight, table.padding_idx)
            saved.append(_SavedRow(weight, position, _own_part(weight)[position].clone()))
    _SAVED[optimizer] = saved


@torch.no_grad()
def _restore(optimizer: Optimizer) -> None:
    for weight, position, row in _SAVED.pop(optimizer, ()):
        manifold = manifold_of(weight)
        is_whole = not shards.is_sharded(weight) or shards.steps_on_shard(weight, whole_tensors=False)
        if manifold is not None and manifold.learnable and is_whole and row.numel():
            with without_autocast(row.device), operations_allowed():
                row = manifold.refit(row)  # the step may have changed the curvature
        # Writing through `.data` leaves the version alone, so no optimizer checks the points again.
        _own_part(weight).data[position] = row


def _own_part(weight: Tensor) -> Tensor:
    return shards.own_part(weight, weight) if shards.is_sharded(weight) else weight


def _position(weight: Tensor, index: int) -> slice | Tensor:
    """Return an index that selects the row `index` in this process's shard, or nothing if another holds it."""
    if not shards.is_sharded(weight):
        return slice(index, index + 1)
    is_padding = torch.arange(len(weight), device=weight.device) == index
    own = shards.own_part(is_padding.view(-1, *[1] * (weight.ndim - 1)).expand(weight.shape), weight)
    return own[..., None].flatten(1).any(1)
