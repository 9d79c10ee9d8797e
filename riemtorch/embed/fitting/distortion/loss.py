"""The mean of |distance / path - 1| between nodes and their partners, and its gradient for the nodes.

Every node takes its turn as a partner, so the gradient for the partners would add only noise. It is written
out because autograd would keep a dozen float64 tables of pairs. Inner products are taken in float64, which the
hyperboloid needs, and all that follows in float32.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from riemtorch.embed.spaces import HYPERBOLIC, SpaceFactor

_HUBER_WIDTH = 0.01  # relative errors below this count as squares, so that the gradient fades at the optimum
# The weight of a pair that no path joins, which costs only while it is nearer than the mean path.
_UNCONNECTED_WEIGHT = 0.03


class Terms(NamedTuple):
    errors: Tensor
    """The sum of the relative errors."""
    pairs: Tensor
    """How many pairs a path joins."""
    points: list[Tensor]
    """For each factor the Euclidean gradient of the sum, divided by the factor's scale."""
    log_scales: Tensor


def evaluate(
    factors: Sequence[SpaceFactor],
    scales: Sequence[float],
    nodes: Sequence[Tensor],
    partners: Sequence[Tensor],
    paths: Tensor,
    shortest: float = 0.0,
) -> Terms:
    """Return the loss and its gradients.

    Each factor has (..., n, width) nodes and (..., m, width) partners, and `paths` is (..., n, m).

    A path below `shortest` pulls no harder than one of that length.
    """
    parts = [_squares(f.kind, x, y) for f, x, y in zip(factors, nodes, partners, strict=True)]
    squares = torch.full_like(paths, 1e-20)
    for (square, _), scale in zip(parts, scales, strict=True):
        squares.add_(square, alpha=scale**2)
    distances = squares.sqrt_()
    inverses = paths.reciprocal().nan_to_num_(posinf=0.0)  # a node and itself
    joined = inverses.sign()
    errors = (distances * inverses).sub_(joined)
    slopes = (
        (errors / _HUBER_WIDTH)
        .clamp_(-1, 1)
        .mul_(inverses.clamp_max_(1 / shortest) if shortest else inverses)
    )
    if (unjoined := paths.isinf()).any():
        slopes.add_((distances - 1).clamp_max_(0).mul_(unjoined), alpha=_UNCONNECTED_WEIGHT)
    slopes.div_(distances)

    gradients, for_scales = [], []
    for factor, scale, x, y, (square, rate) in zip(factors, scales, nodes, partners, parts, strict=True):
        for_scales.append(square.mul_(slopes).sum() * scale**2)
        weights = (slopes if rate is None else rate.mul_(slopes)).double()
        gradient = -(weights @ y)
        if factor.kind in HYPERBOLIC:
            gradient[..., 0].neg_()
        elif factor.kind == "euclidean":
            gradient += weights.sum(-1, keepdim=True) * x
        gradients.append(gradient.mul_(scale))
    return Terms(errors.abs_().sum(), joined.sum(), gradients, torch.stack(for_scales).double())


def _squares(kind: str, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the squared distances, and where there is curvature d / sinh d or d / sin d."""
    if kind == "euclidean":
        norms = x.square().sum(-1, keepdim=True) + y.square().sum(-1).unsqueeze(-2)
        return norms.sub_(x @ y.mT, alpha=2).float().clamp_min_(0), None
    mirrored = -y
    if kind == "sphere":
        versines = (x @ mirrored.mT).add_(1).float().clamp_(1e-20, 2 - 1e-6)
        arcs = (versines / 2).sqrt_().asin_().mul_(2)
        return arcs.square(), arcs.div_((2 - versines).mul_(versines).sqrt_())
    mirrored[..., 0] = y[..., 0]
    excess = (x @ mirrored.mT).sub_(1).float().clamp_min_(1e-20)  # cosh d - 1
    sinhs = (excess + 2).mul_(excess).sqrt_()
    arcs = excess.add_(sinhs).log1p_()
    return arcs.square(), arcs.div_(sinhs)
