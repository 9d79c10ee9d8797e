"""Multinomial logistic regression in hyperbolic space."""

import torch
from torch import Tensor
from torch.nn import functional

from riemtorch.linalg import dot, safe_sqrt
from riemtorch.linalg.precision import widest_float
from riemtorch.manifolds import Lorentz, PoincareBall, Stereographic
from riemtorch.manifolds.base import Device
from riemtorch.nn.layer import PointLayer, as_count
from riemtorch.tensors import ManifoldParameter, shards


class HyperbolicClassifier(PointLayer):
    """Logits 2|a|·d(x, H), one for each class, where d is the signed distance to the class's hyperplane H.

    From Ganea, Bécigneul and Hofmann, "Hyperbolic Neural Networks" (2018). H passes through p, a row of
    `points`. Its normal is a, a row of `weight`, carried there from the origin. On `PoincareBall(c)`

        d = asinh(2√c ⟨z, a⟩ / ((1 - c|z|²)|a|)) / √c,  with z = -p ⊕ x,

    and as c → 0 the logit tends to 4⟨x - p, a⟩. Any `Stereographic` will do. On `Lorentz(k)`, where
    `in_features` counts the time coordinate and `weight` has no column for it,

        d = √k asinh(⟨n, x⟩ / √k),  with n the unit normal at p and ⟨·,·⟩ the Minkowski product.

    The same `weight` gives the same logits in both models, if `points` and x are mapped by `to_poincare`.
    It maps (…, in_features) to (…, num_classes). The hyperplanes start through the origin.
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
        with self._widened(x) as (x, dtype):
            distances, lengths = self._measure(x)
            return (2 * lengths * distances).to(dtype)

    def signed_distances(self, x: Tensor) -> Tensor:
        """(…, num_classes) distances to the hyperplanes, positive on the side that the normal points to."""
        with self._widened(x) as (x, dtype):
            return self._measure(x)[0].to(dtype)

    def _measure(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The distances, and the normals' lengths. That of a zero normal counts as 1, so that it has a gradient."""
        manifold, weight = self.manifold, self.weight.to(x.dtype)
        points = manifold.projx(self.points.to(x.dtype))
        lengths = safe_sqrt(dot(weight, weight))
        lengths = lengths.masked_fill(lengths == 0, 1)
        if isinstance(manifold, Lorentz):
            distances = _lorentz_distances(manifold, x, points, weight / lengths)
        else:
            distances = manifold.dist2plane(x.unsqueeze(-2), points, weight, signed=True)
        return distances, lengths.squeeze(-1)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, num_classes={self.num_classes}"


def _lorentz_distances(manifold: Lorentz, x: Tensor, points: Tensor, directions: Tensor) -> Tensor:
    """In float64, since for x near a point at radius r the product's terms are e²ʳ times its value."""
    dtype, wide = x.dtype, widest_float(x.device)
    x, points = manifold.projx(x.to(wide)), manifold.projx(points.to(wide))
    normals, radius = manifold.from_frame(points, directions.to(wide)), manifold.number_for(x) ** 0.5
    products = functional.linear(x, torch.cat([-normals[:, :1], normals[:, 1:]], -1))
    return (radius * torch.asinh(products / radius)).to(dtype)
