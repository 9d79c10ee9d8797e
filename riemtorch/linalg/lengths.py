"""Euclidean distances between all pairs of rows, accurate for nearby rows too."""

import math
from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg.matrices import working_dtype
from riemtorch.linalg.transforms import map_as_batch, saved_primals

_LEAST_TILE = 2**12
_MOST_PAIRS = 2**30  # CUDA launches a block for each pair, and fails at 2³¹


def _cdist(x: Tensor, y: Tensor) -> Tensor:
    """Call `torch.cdist` on differences, halving the result's longest axis until each call is small enough."""
    batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    shape = (*batch, x.shape[-2], y.shape[-2])
    if math.prod(shape) <= _MOST_PAIRS:
        return torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist")
    axis = shape.index(max(shape)) - len(shape)
    x, y = x.expand(*batch, -1, -1), y.expand(*batch, -1, -1)
    of_x = (x, x) if axis == -1 else x.chunk(2, axis)
    of_y = (y, y) if axis == -2 else y.chunk(2, min(axis, -2))
    return torch.cat(list(map(_cdist, of_x, of_y)), axis)


class _PairwiseLengths(torch.autograd.Function):
    """`torch.cdist` with a new backward pass: torch's has no derivative, and on CUDA stores every difference."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, y: Tensor) -> Tensor:
        return _cdist(x, y)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs, output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, y, lengths = ctx.saved_tensors
        weights = grad / lengths.masked_fill(lengths == 0, torch.inf)
        rows = _rows_at_once(lengths, y)
        of_x, of_y = [], torch.zeros_like(y)
        for points, part in zip(x.split(rows, -2), weights.split(rows, -2), strict=True):
            pulls = part.unsqueeze(-1) * (points.unsqueeze(-2) - y.unsqueeze(-3))
            of_x.append(pulls.sum(-2))
            of_y = of_y - pulls.sum(-3)
        return torch.cat(of_x, -2).sum_to_size(x.shape), of_y.sum_to_size(y.shape)


class _EagerLengths(_PairwiseLengths):
    generate_vmap_rule = False

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        _PairwiseLengths.setup_context(ctx, inputs, output)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *arguments: Tensor) -> tuple[Tensor, int]:
        return map_as_batch(pairwise_lengths, info.batch_size, axes, arguments)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        with saved_primals(ctx) as (x, y):
            lengths = pairwise_lengths(x, y)
            rows, others, other_rates = _rows_at_once(lengths, y), y.unsqueeze(-3), tangents[1].unsqueeze(-3)
            products = [
                ((points.unsqueeze(-2) - others) * (rates.unsqueeze(-2) - other_rates)).sum(-1)
                for points, rates in zip(x.split(rows, -2), tangents[0].split(rows, -2), strict=True)
            ]
            return torch.cat(products, -2) / lengths.masked_fill(lengths == 0, torch.inf)


def _rows_at_once(lengths: Tensor, y: Tensor) -> int:
    """Return how many rows of x to process together, so that their differences are no larger than the result."""
    row_entries = lengths.shape[:-2].numel() * y.shape[-2] * y.shape[-1]
    return max(max(lengths.numel(), _LEAST_TILE) // max(row_entries, 1), 1)


def pairwise_lengths(x: Tensor, y: Tensor) -> Tensor:
    """Return the (…, N, M) distances between rows of shapes (…, N, d) and (…, M, d), with no N×M×d temporary."""
    dtype = torch.promote_types(x.dtype, y.dtype)
    wide = working_dtype(dtype)
    function = _PairwiseLengths if torch.compiler.is_compiling() else _EagerLengths
    # torch.compile refuses the same tensor twice, so pass a view of y in case it is x.
    return function.apply(x.to(wide), y.to(wide).view_as(y)).to(dtype)
