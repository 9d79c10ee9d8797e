"""Multinomial logistic regression in hyperbolic space."""

import torch
from torch import Tensor

from riemtorch.linalg.precision import full_precision, widest_float
from riemtorch.manifolds import Lorentz, PoincareBall, Stereographic
from riemtorch.manifolds.internals.arguments import Device
from riemtorch.nn.fused.logits import fused_logits
from riemtorch.nn.hyperplanes import normal_lengths, plane_distances
from riemtorch.nn.layer import PointLayer, as_count, curvature_of
from riemtorch.tensors import ManifoldParameter, shards


class HyperbolicClassifier(PointLayer):
    """Multinomial logistic regression for points of hyperbolic space.

    A class's logit is 2|a|·d(x, H), where d is the signed distance to the class's hyperplane H.

    From Ganea, Bécigneul and Hofmann, "Hyperbolic Neural Networks" (2018). H passes through p, a row of
    `points`. Its normal is a, a row of `weight`, carried there from the origin. On `PoincareBall(c)`

        d = asinh(2√c ⟨z, a⟩ / ((1 - c|z|²)|a|)) / √c,  with z = -p ⊕ x,

    and as c → 0 the logit tends to 4⟨x - p, a⟩. Any `Stereographic` will do. On `Lorentz(k)`, where
    `in_features` counts the time coordinate and `weight` has no column for it,

        d = √k asinh(⟨n, x⟩ / √k),  with n the unit normal at p and ⟨·,·⟩ the Minkowski product.

    The same `weight` gives the same logits in both models, if `points` and x are mapped by `to_poincare`.
    The hyperplanes start through the origin.

    Args:
        in_features: The number of a point's coordinates.
        num_classes: The number of logits.
        manifold: A `PoincareBall`, `Stereographic` or `Lorentz`.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Shape:
        Points (…, in_features) map to logits (…, num_classes).

    Examples:
        >>> ball = rt.PoincareBall()
        >>> logits = rt.nn.HyperbolicClassifier(4, 3, ball)(ball.random(8, 4))
        >>> logits.shape
        torch.Size([8, 3])
        >>> torch.nn.functional.cross_entropy(logits, torch.randint(3, (8,))).backward()
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        manifold: Stereographic | Lorentz,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, manifold, PoincareBall, Stereographic, Lorentz)
        self.num_classes = as_count("num_classes", num_classes)
        dimension = self.in_features - isinstance(manifold, Lorentz)
        self.weight = self._new_weight(self.num_classes, dimension, device=device, dtype=dtype)
        self.points = ManifoldParameter(self.weight.new_empty(self.num_classes, self.in_features), manifold)
        self.reset_parameters(keep_manifold=True)

    def _initialise(self) -> None:
        shards.assign(self.weight, self._draw_weight())
        self._place_at_origin(self.points)

    def forward(self, x: Tensor) -> Tensor:
        return self._score(x, as_logits=True)

    def signed_distances(self, x: Tensor) -> Tensor:
        """Return the distances (…, num_classes) to the hyperplanes, positive on the side that the normal points to."""
        return self._score(x, as_logits=False)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, num_classes={self.num_classes}"

    def _score(self, x: Tensor, as_logits: bool) -> Tensor:
        with self._upcast(x) as (x, dtype), full_precision(x.device):
            if x.ndim == 2:
                return self._score_rows(x, as_logits).to(dtype)
            found = self._score_rows(x.reshape(-1, self.in_features), as_logits)
            return found.to(dtype).reshape(*x.shape[:-1], self.num_classes)

    def _score_rows(self, x: Tensor, as_logits: bool) -> Tensor:
        """Return the logits, or the signed distances, of a matrix of points."""
        manifold, weight, points = self.manifold, self.weight.to(x.dtype), self.points.to(x.dtype)
        curvature, on_ball = curvature_of(manifold, x), not isinstance(manifold, Lorentz)
        if as_logits and curvature.sign == -1:
            logits = fused_logits(on_ball, -curvature.k, x, points, weight)
            if logits is not None:
                return logits
        if on_ball:
            x, points = manifold.projx(x), manifold.projx(points)
        lengths = normal_lengths(weight)
        if curvature.sign == -1:
            c = -curvature_of(manifold, x.new_empty(0, dtype=widest_float(x.device))).k
            distances = plane_distances(on_ball, c, x, points, weight / lengths)
        else:
            distances = manifold.dist2plane(x.unsqueeze(-2), points, weight, signed=True)
        return 2 * lengths.T * distances if as_logits else distances
