"""Weighted centroids in closed form: over an axis, over a graph's edges, and of two points.

In every model a centroid is the weighted sum on the hyperboloid, or the sphere, scaled back onto it. At r radii
from the origin the sum's squared Minkowski length is the difference of two numbers that are e²ʳ times as large, so
the sums are in float64.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from riemtorch.linalg import safe_sqrt
from riemtorch.linalg.matrices import working_dtype
from riemtorch.linalg.modes import expands_to
from riemtorch.linalg.precision import widest_float, without_autocast
from riemtorch.linalg.transforms import with_value
from riemtorch.linalg.vectors import at_least
from riemtorch.manifolds import Lorentz, Stereographic
from riemtorch.manifolds.internals.arguments import Device
from riemtorch.manifolds.stereographic.curvature import RIM_ROUNDING, boundary_margin
from riemtorch.manifolds.stereographic.midpoint import reduced_axes
from riemtorch.nn.fused.points import fused_centroid
from riemtorch.nn.layer import HyperbolicLayer, as_integer, as_positive, curvature_of, result_dtype
from riemtorch.nn.squares import squared_norm
from riemtorch.torch_private import transforms_are_active


class Centroid(HyperbolicLayer):
    """Average pooling for points: their weighted centroid over some axes.

    On `Lorentz(k)` the result is

        √k s/√(-⟨s, s⟩),  with s = Σ wᵢxᵢ and ⟨·,·⟩ the Minkowski product.

    From Law, Liao, Snell and Zemel, "Lorentzian Distance Learning for Hyperbolic Representations" (2019). It
    minimises the weighted squared Lorentzian distances, and so is not the Fréchet mean. On the ball, or any
    `Stereographic`, it is the same point in that model: the gyromidpoint of `weighted_midpoint`.

    Args:
        manifold: A `Lorentz`, `PoincareBall` or `Stereographic`.
        reducedim: The axis or axes to pool over.
        dim: The axis of the coordinates. `Centroid(manifold, (2, 3), dim=1)` is global pooling for images.
        keepdim: Whether the pooled axes stay, with size 1.

    Shape:
        The output is the input without the axes `reducedim`. By default (…, N, size) maps to (…, size).

    Examples:
        >>> pool = rt.nn.Centroid(rt.PoincareBall())
        >>> x = torch.tensor([[0.5, 0.0], [-0.5, 0.0]])
        >>> torch.allclose(pool(x), torch.zeros(2), atol=1e-6)
        True
        >>> torch.allclose(pool(x, torch.tensor([True, False])), x[0])
        True
    """

    def __init__(
        self,
        manifold: Lorentz | Stereographic,
        reducedim: int | Sequence[int] = -2,
        *,
        dim: int = -1,
        keepdim: bool = False,
    ) -> None:
        super().__init__(manifold, dim)
        axes = reducedim if isinstance(reducedim, Sequence) else [reducedim]
        self.reducedim, self.keepdim = tuple(as_integer("reducedim", axis) for axis in axes), keepdim
        if not axes:
            raise ValueError("reducedim must name an axis to pool over")

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the centroids.

        Args:
            x: The points.
            weights: Weights or a boolean mask that broadcast to the shape of x less the axis `dim`. Only their ratios
                matter, and weights that sum to zero give the origin. Negative ones extrapolate, and give NaN where that
                leads past infinity.
        """
        points, dtype = self._upcast(x), result_dtype(x)
        axes = reduced_axes(self.reducedim, self.dim, x.ndim)
        pooled = [axis - (axis > self.dim % x.ndim) for axis in axes]
        if len(set(pooled)) < len(pooled):
            raise ValueError(f"reducedim={self.reducedim} names an axis twice")
        batch, first = points.shape[:-1], x.ndim - 1 - len(pooled)

        def merge_axes(values: Tensor) -> Tensor:
            """Merge the pooled axes into one, just before the coordinates."""
            if pooled == [first]:
                return values
            return values.movedim(pooled, list(range(first, x.ndim - 1))).flatten(first, -2)

        if weights is None:
            weights = points.new_ones(())
        _check_weights(self, weights)
        if weights.layout != torch.strided or not expands_to(weights.shape, batch):
            raise ValueError(
                f"weights must be dense, and broadcast to the points' shape {tuple(batch)}; "
                f"got {weights.layout} of shape {tuple(weights.shape)}"
            )
        shares = merge_axes(weights.expand(batch).unsqueeze(-1))
        mean = fused_centroid(_centroid, self.manifold, merge_axes(points), shares)
        if self.dim == -1 and not self.keepdim:
            return self._to_output(mean.squeeze(-2), dtype)
        kept = [1 if axis in pooled else size for axis, size in enumerate(batch)]
        result = self._to_output(mean.reshape(*kept, mean.shape[-1]), dtype)
        return result if self.keepdim else result.squeeze(tuple(axes))

    def extra_repr(self) -> str:
        return f"reducedim={self.reducedim}, dim={self.dim}, keepdim={self.keepdim}"


class GraphCentroid(HyperbolicLayer):
    """Aggregate over a graph: node i gets the `Centroid` of the points xⱼ under the weights wᵢⱼ.

    From Chen et al., "Fully Hyperbolic Neural Networks" (2022). The weights need no normalising.
    A node counts itself only through a self-loop, and one with no weight at all gets the origin.

    Args:
        manifold: A `Lorentz`, `PoincareBall` or `Stereographic`.

    Shape:
        The points (…, N, size) of N source nodes map to those (…, M, size) of M target nodes.

    Examples:
        >>> ball = rt.PoincareBall()
        >>> x, edges = ball.random(3, 4), torch.tensor([[0, 1, 2], [1, 2, 0]])  # 0 → 1 → 2 → 0
        >>> y = rt.nn.GraphCentroid(ball)(x, edge_index=edges)
        >>> torch.allclose(y, x.roll(1, 0), atol=1e-6)
        True
    """

    def __init__(self, manifold: Lorentz | Stereographic) -> None:
        super().__init__(manifold)

    def forward(
        self,
        x: Tensor,
        weights: Tensor | None = None,
        *,
        edge_index: Tensor | None = None,
        num_targets: int | None = None,
    ) -> Tensor:
        """Return each target node's centroid. The graph is either a matrix `weights`, or `edge_index`.

        Args:
            x: The source nodes' points.
            weights: An (M, N) matrix, dense or sparse, or a dense batch of them. With `edge_index` it is (…, E), and
                by default ones.
            edge_index: (2, E) indices, with each edge's source j in row 0 and its target i in row 1. Repeated edges
                add up. `torch.compile` takes no sparse tensor, so it needs this form.
            num_targets: M, with `edge_index`. By default it is N.
        """
        points, dtype = self._upcast(x), result_dtype(x)
        if points.ndim < 2:
            raise ValueError(f"GraphCentroid takes points of shape (…, nodes, size); got {tuple(x.shape)}")
        vectors, scale, time = _lifted(self.manifold, points)
        terms = torch.cat([vectors if scale is None else scale * vectors, time, torch.ones_like(time)], -1)
        if weights is not None:
            _check_weights(self, weights)
        with without_autocast(x.device):
            if edge_index is not None:
                _check_edges(edge_index, weights)
                rows = x.shape[-2] if num_targets is None else num_targets
                sums = _sum_over_edges(terms, edge_index[0], edge_index[1], weights, rows)
            elif weights is None or num_targets is not None:
                raise TypeError("GraphCentroid needs either a matrix of weights alone, or edge_index=")
            else:
                sums = _matrix_product(weights, terms)
        space, time, total = sums.split([vectors.shape[-1], 1, 1], -1)
        return self._to_output(
            centroid_from_sums(self.manifold, space, time, total, working_dtype(dtype)), dtype
        )


class HyperbolicResidual(HyperbolicLayer):
    """A residual connection: the `Centroid` of a block's input x and output y, under the weights 1 and |w|.

    From He, Yang and Ying, "Lorentzian Residual Neural Networks" (2025). The result lies between x and y, so it is
    like their mean and not their sum. On `Lorentz` the paper's optional rescaling is
    `HyperbolicActivation(manifold, lambda s: gamma * s)`.

    Args:
        manifold: A `Lorentz`, `PoincareBall` or `Stereographic`.
        weight: The initial w, a positive number.
        learnable: Whether w is trained, as the parameter `weight`.
        dim: The axis of the coordinates.
        device: The device of a learned w.
        dtype: The dtype of a learned w.

    Shape:
        x and y are points (…, size) whose other axes broadcast. The output has their common shape.

    Examples:
        >>> lorentz = rt.Lorentz()
        >>> x, y = lorentz.random(2, 8, 4)
        >>> z = rt.nn.HyperbolicResidual(lorentz)(x, y)
        >>> torch.allclose(lorentz.dist(z, x), lorentz.dist(z, y), atol=1e-4)
        True
    """

    def __init__(
        self,
        manifold: Lorentz | Stereographic,
        weight: float = 1.0,
        learnable: bool = False,
        *,
        dim: int = -1,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(manifold, dim)
        self._initial = as_positive("weight", weight)
        self.weight: Any = (
            nn.Parameter(torch.full((), self._initial, device=device, dtype=dtype))
            if learnable
            else self._initial
        )

    def reset_parameters(self, *, keep_manifold: bool = False) -> None:
        """Initialise a learned w, and a learned curvature unless `keep_manifold` is set."""
        super().reset_parameters(keep_manifold=keep_manifold)
        if isinstance(self.weight, Tensor):
            nn.init.constant_(self.weight, self._initial)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        first, second = self._upcast(x), self._upcast(y)
        if first.shape[-1] != second.shape[-1]:
            raise ValueError(
                f"HyperbolicResidual joins points of one size; got {first.shape[-1]} and {second.shape[-1]}"
            )
        dtype = torch.promote_types(result_dtype(x), result_dtype(y))
        (xs, x_scale, x_time), (ys, y_scale, y_time) = (_lifted(self.manifold, a) for a in (first, second))
        weight = (
            self.weight.to(xs.dtype).abs()
            if isinstance(self.weight, Tensor)
            else xs.new_full((), self.weight)
        )
        space = torch.addcmul(
            xs if x_scale is None else x_scale * xs, weight if y_scale is None else weight * y_scale, ys
        )
        mean = centroid_from_sums(
            self.manifold, space, x_time + weight * y_time, 1 + weight, working_dtype(dtype)
        )
        return self._to_output(mean, dtype)


def _centroid(manifold: Lorentz | Stereographic, points: Tensor, weights: Tensor) -> Tensor:
    """Return the centroid (…, 1, size) of points (…, N, size) under weights (…, N, 1)."""
    vectors, scale, time = _lifted(manifold, points)
    weights = weights.to(time.dtype)
    with without_autocast(points.device):
        space = (weights if scale is None else weights * scale).mT @ vectors
    time, total = (weights * time).sum(-2, keepdim=True), weights.sum(-2, keepdim=True)
    return centroid_from_sums(manifold, space, time, total, points.dtype)


def centroid_from_sums(
    manifold: Lorentz | Stereographic,
    space: Tensor,
    time: Tensor,
    total: Tensor,
    dtype: torch.dtype,
    *,
    nonnegative: bool = False,
) -> Tensor:
    """Return the centroid, from the weighted sums of the spatial coordinates, of the times in radii, and of 1.

    `nonnegative` promises that no weight is negative, so that only rounding can make the sum too short.
    """
    # Dividing by the total weight gives a mean in the ambient space. With no weight, take the origin.
    curvature, empty = curvature_of(manifold, space), total == 0
    inverse = total.masked_fill(empty, 1).reciprocal().masked_fill(empty, 0)
    time, space_square = (time * inverse).masked_fill(empty, 1), squared_norm(space) * inverse * inverse
    time_square, eps = time.square(), torch.finfo(time.dtype).eps
    # In hyperbolic space the mean's squared length is 1 for a single point, and more for several. Where that excess
    # is lost in the rounding of `time_square`, use 1.
    square = time_square + curvature.k * space_square
    spread = (square.detach() - 1) / time_square.detach()
    is_rounding = spread < 4 * eps if nonnegative else (spread < 4 * eps) & (spread > -(eps**0.75))
    square = with_value(square, square.masked_fill(is_rounding, 1))
    if isinstance(manifold, Lorentz):
        ratio = square.masked_fill(time < 0, math.nan).rsqrt()
        time = (manifold.number_for(space) + ratio.square() * space_square).sqrt()
        return torch.cat([time.to(dtype), (ratio * inverse * space).to(dtype)], -1)

    # The stereographic projection divides by time + length. On a sphere that cancels where the time is negative, so
    # the opposite point is projected instead, and its antipode taken. Antipodes sum to 0, which gives the origin.
    beyond = ((time < 0) | (square < 0)) & (curvature.k <= 0)
    height = (time.abs() + safe_sqrt(square)).masked_fill(beyond, math.nan)
    ratio = height.masked_fill(height == 0, 1).reciprocal()
    excess = ratio.square() * space_square * (curvature.k / -((1 - boundary_margin(dtype)) ** 2))
    mean = ratio * excess.clamp_min(1).rsqrt() * inverse * space
    return curvature.choose(
        lambda: torch.where(time < 0, -curvature.antipode(mean.to(dtype)), mean.to(dtype)),
        lambda: mean.to(dtype),
    )


def _lifted(manifold: Lorentz | Stereographic, x: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    """Map points to the hyperboloid or sphere. Return, in float64, vectors, a scale, and the time coordinate in radii.

    The spatial coordinates are the vectors times the scale, which is None on `Lorentz`.
    """
    vectors = (x[..., 1:] if isinstance(manifold, Lorentz) else x).to(widest_float(x.device))
    curvature = curvature_of(manifold, vectors)
    square = curvature.k * squared_norm(vectors)
    if isinstance(manifold, Lorentz):
        return vectors, None, (1 - square).sqrt()
    # As in the ball's operations, a vector that rounding left on the rim is just inside, and one further out is NaN.
    room = (1 + square).masked_fill(square <= -1 - RIM_ROUNDING, math.nan)
    scale = 2 / room.masked_fill(room <= 0, 2 * boundary_margin(x.dtype))
    time = curvature.choose(lambda: scale - 1, lambda: (1 + scale.square() * at_least(-square, 0)).sqrt())
    return vectors, scale, time


def _matrix_product(weights: Tensor, terms: Tensor) -> Tensor:
    is_dense = weights.layout == torch.strided
    if weights.ndim < 2 or weights.shape[-1] != terms.shape[-2] or not (is_dense or weights.ndim == 2):
        raise ValueError(
            f"weights must be a matrix with a column for each of the {terms.shape[-2]} nodes, or a dense batch of "
            f"them; got shape {tuple(weights.shape)}"
        )
    if is_dense or (terms.ndim == 2 and not weights.requires_grad and not transforms_are_active()):
        return weights.to(terms.dtype) @ terms
    # torch's sparse product takes no batch, and would make the weights' gradient as a dense matrix first.
    weights = weights.to_sparse_coo().coalesce()
    targets, sources = weights.indices()
    return _sum_over_edges(terms, sources, targets, weights.values(), weights.shape[0])


def _sum_over_edges(
    terms: Tensor, sources: Tensor, targets: Tensor, weights: Tensor | None, rows: int
) -> Tensor:
    messages = terms.index_select(-2, sources)
    if weights is not None:
        messages = weights.to(terms.dtype).unsqueeze(-1) * messages
    return messages.new_zeros(*messages.shape[:-2], rows, terms.shape[-1]).index_add(-2, targets, messages)


def _check_weights(layer: nn.Module, weights: Any) -> None:
    if not isinstance(weights, Tensor) or not (weights.is_floating_point() or weights.dtype == torch.bool):
        found = weights.dtype if isinstance(weights, Tensor) else type(weights).__name__
        hint = ". Pass a list of edges as edge_index=" if isinstance(layer, GraphCentroid) else ""
        raise TypeError(f"weights must be a floating-point or boolean tensor; got {found}{hint}")


def _check_edges(edge_index: Any, weights: Tensor | None) -> None:
    if not isinstance(edge_index, Tensor) or edge_index.dtype not in (torch.int64, torch.int32):
        found = edge_index.dtype if isinstance(edge_index, Tensor) else type(edge_index).__name__
        raise TypeError(f"edge_index must be an int64 or int32 tensor; got {found}")
    if edge_index.ndim != 2 or edge_index.shape[0] != 2:
        raise ValueError(f"edge_index must have shape (2, edges); got {tuple(edge_index.shape)}")
    if weights is not None and (
        weights.layout != torch.strided or weights.shape[-1:] != edge_index.shape[1:]
    ):
        raise ValueError(
            f"with edge_index, weights must be dense, with an entry for each of the {edge_index.shape[1]} edges; "
            f"got shape {tuple(weights.shape)}"
        )
