"""Distances between all pairs of points, in bounded memory."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# Entries of a tile's temporaries: enough to amortise a call, and few enough for the cache.
_LEAST_TILE, _CPU_TILE, _ACCELERATOR_TILE = 2**12, 2**19, 2**25


def pairwise_distances(manifold: Any, x: Tensor, y: Tensor) -> Tensor:
    """`manifold.dist` on tiles of pairs, none larger than the result. The backward pass computes each again."""
    axis = -manifold.ndim - 1
    if min(x.ndim, y.ndim) < -axis or x.shape[x.ndim + axis + 1 :] != y.shape[y.ndim + axis + 1 :]:
        raise ValueError(
            f"cdist takes two lists of points of one shape, each with {manifold.ndim} axes; "
            f"got {tuple(x.shape)} and {tuple(y.shape)}"
        )
    batch = torch.broadcast_shapes(x.shape[:axis], y.shape[:axis]).numel()
    budget = min(
        max(batch * x.shape[axis] * y.shape[axis], _LEAST_TILE), _CPU_TILE if x.is_cpu else _ACCELERATOR_TILE
    )
    pairs = max(budget // max(batch * x.shape[x.ndim + axis + 1 :].numel(), 1), 1)
    # Square tiles repeat the least of the work that depends on one point alone.
    columns = max(min(y.shape[axis], max(int(pairs**0.5), pairs // max(x.shape[axis], 1))), 1)
    differentiated = torch.is_grad_enabled() and (x.requires_grad or y.requires_grad or manifold.learnable)

    def tile(a: Tensor, b: Tensor) -> Tensor:
        a, b = a.unsqueeze(axis), b.unsqueeze(axis - 1)
        if differentiated:
            return checkpoint(manifold.dist, a, b, use_reentrant=False, preserve_rng_state=False)
        return manifold.dist(a, b)

    others = y.split(columns, axis)
    return torch.cat(
        [torch.cat([tile(a, b) for b in others], -1) for a in x.split(pairs // columns, axis)], -2
    )
