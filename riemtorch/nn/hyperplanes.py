"""Signed distances from points to hyperplanes, by matrix products, for the ball and Lorentz of curvature -c.

A hyperplane passes through a point p, with a normal that is carried there from the origin. Then sinh(√c d) is the
Minkowski product of x with that normal. Near the hyperplane its error is x's rounding times p's time coordinate.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from riemtorch.linalg import dot
from riemtorch.linalg.lengths import pairwise_lengths
from riemtorch.linalg.masks import may_hold
from riemtorch.linalg.precision import widest_float
from riemtorch.manifolds.internals.tunable import Number
from riemtorch.nn.asinh import asinh
from riemtorch.nn.squares import squared_norm

# Up to this time coordinate of p, float64 inputs take the fast matrix product, which loses 7 bits at most.
FARTHEST_TIME = 128


class _Lifted(NamedTuple):
    """Points of either model as (time, √c·factor·vectors), on the hyperboloid of curvature -1."""

    vectors: Tensor
    factor: Number
    time: Tensor


def _lift(on_ball: bool, c: Number, vectors: Tensor, squares: Tensor) -> _Lifted:
    if not on_ball:
        return _Lifted(vectors, 1.0, (1 + c * squares).sqrt())
    conformal = 2 / (1 - c * squares)
    return _Lifted(vectors, conformal, conformal - 1)


def normal_lengths(weight: Tensor) -> Tensor:
    """Return the length of each row. A zero row counts as 1, so that it has a gradient."""
    squares = squared_norm(weight)
    return squares.masked_fill(squares < torch.finfo(weight.dtype).tiny, 1).sqrt()


def plane_distances(on_ball: bool, c: Number, x: Tensor, points: Tensor, directions: Tensor) -> Tensor:
    """Return the (N, M) distances of N points from M hyperplanes with unit normals `directions`.

    On the ball all points must be inside.
    """
    dtype, wide = x.dtype, widest_float(x.device)
    spatial = [(tensor if on_ball else tensor[:, 1:]).to(wide) for tensor in (x, points)]
    inputs, anchors = (_lift(on_ball, c, vectors, squared_norm(vectors)) for vectors in spatial)
    directions = directions.to(wide)
    offsets = dot(anchors.vectors, directions)
    times = anchors.factor * offsets
    if on_ball and dtype == wide and may_hold(anchors.time > FARTHEST_TIME):
        # From x - p the error is only that of rounding x, however far p is.
        bends = pairwise_lengths(*spatial).square() * (c / 2 * times).mT
        products = inputs.vectors @ directions.mT - offsets.mT - bends
    else:
        normals = torch.addcmul(directions, c * anchors.factor / (1 + anchors.time) * times, anchors.vectors)
        products = torch.addr(inputs.vectors @ normals.mT, (inputs.time / inputs.factor)[:, 0], -times[:, 0])
    root = c**0.5
    if isinstance(root, Tensor):  # its gradient is a difference, which cancels where space is nearly flat
        return (asinh(products * (root * inputs.factor)) / root).to(dtype)
    scale = root * inputs.factor
    return asinh(products.to(dtype) * (scale.to(dtype) if isinstance(scale, Tensor) else scale)) / root
