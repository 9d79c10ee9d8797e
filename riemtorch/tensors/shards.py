"""Parameters that are DTensors, as under FSDP2. Other tensors pass through unchanged."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from riemtorch.tensors.protocol import manifold_of
from riemtorch.tensors.tensor import ORDINARY_TENSORS


class Cut(NamedTuple):
    """How the ranks along one axis of a mesh divide a tensor."""

    axis: int
    sections: int = 1
    """With more than one, as where FSDP2 shards what tensor parallelism has, each is divided separately."""

    def runs(self, length: int, ranks: int, rank: int) -> list[range]:
        """Return the ranges of positions along the axis that a rank holds."""
        return [_chunk(_chunk(range(length), self.sections, i), ranks, rank) for i in range(self.sections)]


def is_sharded(tensor: Any) -> bool:
    # DTensor's module is slow to import.
    return type(tensor) not in ORDINARY_TENSORS and hasattr(tensor, "device_mesh")


def cuts(param: Any) -> list[Cut | None]:
    """Return how each axis of the mesh shards the parameter, in the order of applying them. None means replicated."""
    return [
        Cut(each.dim, getattr(each, "split_factor", 1)) if hasattr(each, "dim") and size > 1 else None
        for each, size in zip(param.placements, param.device_mesh.shape, strict=True)
    ]


def steps_on_shard(param: Any, whole_tensors: bool) -> bool:
    """Return whether the parameter is sharded so that each process holds whole points, and can step them alone.

    It cannot if the update needs `whole_tensors`.
    """
    if whole_tensors or not is_sharded(param):
        return False
    manifold = manifold_of(param)
    batch_axes = param.ndim - (0 if manifold is None or manifold._is_flat else manifold.ndim)
    return all(axis < batch_axes for axis in _cut_axes(param))


@torch.no_grad()
def whole(tensor: Any) -> Tensor:
    """Return the full tensor, gathering it if it is sharded. All processes must call this together."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


@torch.no_grad()
def own_part(value: Any, param: Any) -> Tensor:
    """Return this process's part of `value`, which may be sharded or whole, when it is sharded like `param`."""
    from torch.distributed.tensor import distribute_tensor

    if not is_sharded(value):
        value = distribute_tensor(value, param.device_mesh, param.placements, src_data_rank=None)
    elif value.placements != param.placements:
        value = value.redistribute(param.device_mesh, param.placements)
    part = value.to_local()
    return (part.wait() if hasattr(part, "wait") else part).detach()


def assign(param: Tensor, value: Tensor) -> None:
    """Copy a full, unsharded value into a parameter."""
    if is_sharded(param):
        own_part(param, param).copy_(own_part(value, param))
    else:
        param.copy_(value)


def map_points_(param: Tensor, function: Callable[[Tensor], Tensor]) -> None:
    """Replace the parameter's points with a function of them. It communicates only if a point spans shards."""
    if not steps_on_shard(param, whole_tensors=False):
        assign(param, function(whole(param)))
    elif (part := own_part(param, param)).numel():
        part.copy_(function(part))


def joined(part: Tensor, param: Any) -> Tensor:
    """Return the DTensor, sharded like `param`, whose local part is `part`. It undoes `own_part` with no copy."""
    from torch.distributed.tensor import DTensor

    cut = _cut_axes(param)
    shape = torch.Size(param.shape[axis] if axis in cut else size for axis, size in enumerate(part.shape))
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part, param.device_mesh, param.placements, shape=shape, stride=stride)


def _chunk(positions: range, chunks: int, index: int) -> range:
    """Return one chunk of the positions, divided as by `torch.chunk`: the last ones are shorter, or empty."""
    size = -(-len(positions) // chunks)
    return positions[index * size : (index + 1) * size]


def _cut_axes(param: Any) -> set[int]:
    return {placement.dim for placement in param.placements if hasattr(placement, "dim")}
