"""Trainable points in a product of spaces, each factor with a learned scale."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

import riemtorch as rt
from riemtorch.embed.fitting.warm_start import WarmStart
from riemtorch.embed.spaces import HYPERBOLIC, SpaceFactor, parts_of
from riemtorch.manifolds.formulas import hyperboloid

# Inner products on the hyperboloid lose e^(2·radius) of float64's precision, which leaves little past this.
MAX_RADIUS = 15.0
_NEAREST = 1e-12  # the distance has no gradient at 0


class Product:
    """One table of points for each factor. The distance is sqrt(Σ (scale · the factor's distance)²).

    Both hyperbolic models are trained on the hyperboloid, and `result` converts to the ball.
    """

    def __init__(
        self,
        factors: Sequence[SpaceFactor],
        tables: Sequence[Tensor],
        scales: Sequence[float],
        device: torch.device,
    ) -> None:
        self.factors = tuple(factors)
        self.tables = [
            rt.ManifoldParameter(table.to(device).contiguous(), _manifold(factor))
            for factor, table in zip(factors, tables, strict=True)
        ]
        self.log_scales = torch.tensor(np.log(scales), dtype=torch.float64, device=device, requires_grad=True)

    @classmethod
    def from_tangents(
        cls,
        factors: Sequence[SpaceFactor],
        tangents: np.ndarray,
        scales: Sequence[float],
        device: torch.device,
    ) -> "Product":
        """Start where the exponential map at the origin takes `tangents`, with `dim` columns for each factor."""
        parts = torch.from_numpy(tangents).double().split([factor.dim for factor in factors], 1)
        return cls(factors, [from_origin(*pair) for pair in zip(factors, parts, strict=True)], scales, device)

    @classmethod
    def from_model(
        cls,
        factors: Sequence[SpaceFactor],
        init: WarmStart,
        scales: Sequence[float],
        rng: np.random.Generator,
        device: torch.device,
    ) -> "Product":
        """Start from an earlier model, with each new node a small step from the point that it was given.

        `scales` serve where it has none.
        """
        tables = []
        for factor, table in zip(factors, map(torch.from_numpy, parts_of(init.points, factors)), strict=True):
            if factor.kind == "poincare":
                table = hyperboloid.point(1.0, 2 * table / (1 - table.square().sum(1, keepdim=True)))
            tables.append(jittered(_manifold(factor), table, init.is_new, rng))
        product = cls(factors, tables, scales if init.scales is None else list(init.scales), device)
        product.confine()
        return product

    def distances(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the distances between two broadcastable tensors of row numbers, with dense gradients."""
        squares = []
        for factor, table in zip(self.factors, self.tables, strict=True):
            a, b = (
                torch.nn.functional.embedding(rows, table.as_subclass(Tensor)) for rows in (first, second)
            )
            squares.append(_squared_distance(factor, a, b))
        return (torch.stack(squares, -1) @ (2 * self.log_scales).exp() + _NEAREST).sqrt()

    @torch.no_grad()
    def confine(self) -> None:
        """Pull hyperbolic points past `MAX_RADIUS` back to it."""
        for factor, table in zip(self.factors, self.tables, strict=True):
            if factor.kind in HYPERBOLIC and (far := table[:, 0] > np.cosh(MAX_RADIUS)).any():
                spatial = table.as_subclass(Tensor)[far, 1:]
                table[far] = hyperboloid.point(
                    1.0, spatial * (np.sinh(MAX_RADIUS) / spatial.norm(dim=1, keepdim=True))
                )

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the points and scales as the model file holds them."""
        tables = [table.detach().as_subclass(Tensor) for table in self.tables]
        tables = [
            table[:, 1:] / (1 + table[:, :1]) if factor.kind == "poincare" else table
            for factor, table in zip(self.factors, tables, strict=True)
        ]
        return torch.cat(tables, 1).cpu().numpy(), self.log_scales.detach().exp().cpu().numpy()


def from_origin(factor: SpaceFactor, tangents: Tensor) -> Tensor:
    """Return the exponential map at the origin, or at the sphere's pole."""
    radii = tangents.norm(dim=1, keepdim=True).clamp_min(1e-300)
    if factor.kind in HYPERBOLIC:
        return hyperboloid.point(1.0, tangents / radii * radii.clamp_max(MAX_RADIUS).sinh())
    return (
        torch.cat([radii.cos(), tangents / radii * radii.sin()], 1) if factor.kind == "sphere" else tangents
    )


def jittered(manifold: rt.Manifold, points: Tensor, rows: np.ndarray, rng: np.random.Generator) -> Tensor:
    """Return the points with these rows moved a short way at random, since equal points get equal gradients."""
    points, some = points.clone(), points[rows]
    noise = manifold.egrad2rgrad(some, torch.from_numpy(rng.standard_normal(some.shape)))
    points[rows] = manifold.expmap(some, 0.1 * noise / manifold.norm(some, noise, keepdim=True))
    return points


def _manifold(factor: SpaceFactor) -> rt.Manifold:
    if factor.kind in HYPERBOLIC:
        return rt.Lorentz()
    return rt.Sphere() if factor.kind == "sphere" else rt.Euclidean(1)


def _squared_distance(factor: SpaceFactor, a: Tensor, b: Tensor) -> Tensor:
    if factor.kind == "euclidean":
        return (a - b).square().sum(-1)
    products = (a * b).sum(-1)
    if factor.kind == "sphere":
        return products.clamp(_NEAREST - 1, 1 - _NEAREST).acos().square()
    return (2 * a[..., 0] * b[..., 0] - products).clamp_min(1 + _NEAREST).acosh().square()
