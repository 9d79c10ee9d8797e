"""Distances between all pairs of points, in bounded memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from riemtorch.devices import is_capturing
from riemtorch.kernels.distance import cancelling_share
from riemtorch.linalg.precision import widest_float
from riemtorch.linalg.readable import can_read
from riemtorch.torch_private import transforms_are_active

# Entries of a tile's temporaries: enough to amortise a call, and few enough for the cache.
_LEAST_TILE, _CPU_TILE, _ACCELERATOR_TILE = 2**12, 2**19, 2**25


class Gaps(NamedTuple):
    """A measure of distance for all pairs, as one matrix product gives it."""

    values: Tensor
    """Differences that vanish where a distance is 0 or has no derivative."""
    scales: Tensor | float
    """The size of the terms that cancel in them."""
    to_distances: Callable[[Tensor], Tensor]


def pairwise_distances(manifold: Any, x: Tensor, y: Tensor) -> Tensor:
    """Call `manifold.dist` on tiles of pairs, none larger than the result. The backward pass computes each again."""
    axis, pairs = -manifold.ndim - 1, _pairs_at_once(manifold, x, y)
    pairs = max(pairs // max(torch.broadcast_shapes(x.shape[:axis], y.shape[:axis]).numel(), 1), 1)
    # Square tiles repeat the least of the work that depends on one point alone.
    columns = max(min(y.shape[axis], max(int(pairs**0.5), pairs // max(x.shape[axis], 1))), 1)

    def tile(a: Tensor, b: Tensor) -> Tensor:
        return _checkpointed(manifold, manifold.dist, a.unsqueeze(axis), b.unsqueeze(axis - 1))

    others = y.split(columns, axis)
    return torch.cat(
        [torch.cat([tile(a, b) for b in others], -1) for a in x.split(pairs // columns, axis)], -2
    )


def distances_by_product(
    manifold: Any, x: Tensor, y: Tensor, gaps_of: Callable[[Tensor, Tensor], Gaps]
) -> Tensor:
    """Return distances of vectors from a float64 product, and from `manifold.dist` where that has lost digits.

    Finding those waits once for a device. Where that is not possible, as in a graph, all pairs do.
    """
    dtype = torch.promote_types(x.dtype, y.dtype)
    readable = can_read(x) and can_read(y) and not is_capturing()
    if not (readable and dtype.is_floating_point and widest_float(x.device) is torch.float64):
        return pairwise_distances(manifold, x, y)
    at_once = _pairs_at_once(manifold, x, y)
    gaps = gaps_of(x.double(), y.double())
    doubtful = ~(gaps.values > cancelling_share(dtype) * gaps.scales)
    if not doubtful.any():
        return gaps.to_distances(gaps.values).to(dtype)
    *batch, rows, columns = doubtful.shape

    def of_pairs(xs: Tensor, ys: Tensor, places: Tensor) -> Tensor:
        column = places // (rows * columns) * columns + places % columns
        return manifold.dist(xs.index_select(0, places // columns), ys.index_select(0, column))

    xs, ys = (points.expand(*batch, -1, -1).flatten(0, -2) for points in (x, y))
    chunks = doubtful.flatten().nonzero()[:, 0].split(at_once)
    accurate = torch.cat([_checkpointed(manifold, of_pairs, xs, ys, places) for places in chunks]).to(dtype)
    others = gaps.to_distances(gaps.values.masked_fill(doubtful, 1)).to(dtype)
    return others.masked_scatter(doubtful, accurate)


def _pairs_at_once(manifold: Any, x: Tensor, y: Tensor) -> int:
    """Return how many pairs' points take no more room than the result. Raise for shapes that make no pairs."""
    axis = -manifold.ndim - 1
    if min(x.ndim, y.ndim) < -axis or x.shape[x.ndim + axis + 1 :] != y.shape[y.ndim + axis + 1 :]:
        raise ValueError(
            f"cdist takes two lists of points of one shape, each with {manifold.ndim} axes; "
            f"got {tuple(x.shape)} and {tuple(y.shape)}"
        )
    count = torch.broadcast_shapes(x.shape[:axis], y.shape[:axis]).numel() * x.shape[axis] * y.shape[axis]
    budget = min(max(count, _LEAST_TILE), _CPU_TILE if x.is_cpu else _ACCELERATOR_TILE)
    return max(budget // max(x.shape[x.ndim + axis + 1 :].numel(), 1), 1)


def _checkpointed(
    manifold: Any, distances: Callable[..., Tensor], x: Tensor, y: Tensor, *rest: Tensor
) -> Tensor:
    """Call `distances`, and keep only its arguments for the backward pass."""
    records = torch.is_grad_enabled() and (x.requires_grad or y.requires_grad or manifold.learnable)
    if records and not transforms_are_active():  # torch.func takes no checkpoint
        return checkpoint(distances, x, y, *rest, use_reentrant=False, preserve_rng_state=False)
    return distances(x, y, *rest)
