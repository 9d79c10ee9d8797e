"""Linear layers from hyperbolic space to hyperbolic space."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from riemtorch.linalg.masks import may_be_below
from riemtorch.linalg.precision import full_precision
from riemtorch.linalg.readable import can_branch_on
from riemtorch.manifolds import Lorentz, PoincareBall, Stereographic
from riemtorch.manifolds.internals.arguments import Device
from riemtorch.manifolds.stereographic.curvature import boundary_margin
from riemtorch.nn.fused.mobius import mobius_affine
from riemtorch.nn.layer import PointLayer, rounded
from riemtorch.nn.squares import squared_norm
from riemtorch.tensors import ManifoldParameter, shards


class MobiusLinear(PointLayer):
    """A linear layer for points of the Poincaré ball.

    y = (W ⊗ x) ⊕ b, where W ⊗ x = exp₀(W log₀ x) and ⊕ is Möbius addition.

    From Ganea, Bécigneul and Hofmann, "Hyperbolic Neural Networks" (2018). At curvature 0 it is `nn.Linear`.
    `weight` is a plain matrix that starts as that layer's does. `bias` is a point that starts at the origin.

    An input on or beyond the rim is moved inside by `projx`. Map Euclidean features by `ToManifold` first.

    Args:
        in_features: The number of an input point's coordinates.
        out_features: The number of an output point's coordinates.
        manifold: The `PoincareBall`, or any `Stereographic`, of both input and output.
        bias: Whether to learn b.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Shape:
        Points (…, in_features) map to points (…, out_features).

    Examples:
        >>> ball = rt.PoincareBall()
        >>> y = rt.nn.MobiusLinear(4, 3, ball)(ball.random(8, 4))
        >>> y.shape, ball.check_point_on_manifold(y)
        (torch.Size([8, 3]), True)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        manifold: Stereographic,
        bias: bool = True,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, manifold, PoincareBall, Stereographic)
        self.out_features = self._point_size("out_features", out_features)
        self.weight = self._new_weight(self.out_features, self.in_features, device=device, dtype=dtype)
        self.bias = ManifoldParameter(self.weight.new_empty(self.out_features), manifold) if bias else None
        self.reset_parameters(keep_manifold=True)

    def _initialise(self) -> None:
        shards.assign(self.weight, self._draw_weight())
        if self.bias is not None:
            self._place_at_origin(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        manifold = self.manifold
        with self._upcast(x) as (x, dtype), full_precision(x.device):
            weight = self.weight.to(x.dtype)
            # A cast of the module may have rounded the bias onto the rim.
            bias = None if self.bias is None else manifold.projx(self.bias.to(x.dtype))
            if (curvature := manifold._curvature(x)).sign == -1:
                x, square = _inside_ball(manifold, x)
                y = mobius_affine(square, functional.linear(x, weight), bias, -curvature.k)
            else:
                y = manifold.mobius_matvec(weight, manifold.projx(x))
                y = y if bias is None else manifold.mobius_add(y, bias)
            return rounded(manifold, y, dtype)

    def extra_repr(self) -> str:
        return _describe(self)


class LorentzLinear(PointLayer):
    """A linear layer for points of the hyperboloid.

    y = (√(k + |Wx + b|²), Wx + b), on the hyperboloid of `Lorentz(k)`.

    The fully hyperbolic layer of Chen et al., "Fully Hyperbolic Neural Networks" (2022), with their φ an
    affine map. W reads the time coordinate too, so it can express Lorentz boosts as well as rotations.
    Both sizes count the time coordinate: `weight` is (out_features - 1, in_features), and `bias` is a plain
    vector of out_features - 1 entries. The bias and W's first column start at 0, so the origin maps to the origin.

    The input's time coordinate is computed anew from its spatial ones.

    Args:
        in_features: The number of an input point's coordinates.
        out_features: The number of an output point's coordinates.
        manifold: The `Lorentz` manifold of both input and output.
        bias: Whether to learn b.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Shape:
        Points (…, in_features) map to points (…, out_features).

    Examples:
        >>> lorentz = rt.Lorentz()
        >>> y = rt.nn.LorentzLinear(5, 3, lorentz)(lorentz.random(8, 5))
        >>> y.shape, lorentz.check_point_on_manifold(y)
        (torch.Size([8, 3]), True)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        manifold: Lorentz,
        bias: bool = True,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, manifold, Lorentz)
        self.out_features = self._point_size("out_features", out_features)
        self.weight = self._new_weight(self.out_features - 1, self.in_features, device=device, dtype=dtype)
        self.bias = nn.Parameter(self.weight.new_empty(self.out_features - 1)) if bias else None
        self.reset_parameters(keep_manifold=True)

    def _initialise(self) -> None:
        # The time coordinate is about √k, so its column would act as a large bias where space is flat.
        shards.assign(self.weight, functional.pad(self._draw_weight()[:, 1:], (1, 0)))
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        with self._upcast(x) as (x, dtype):
            k, bias = self.manifold.number_for(x), None if self.bias is None else self.bias.to(x.dtype)
            spatial = functional.linear(_with_time(k, x[..., 1:]), self.weight.to(x.dtype), bias)
            return rounded(self.manifold, _with_time(k, spatial), dtype)

    def extra_repr(self) -> str:
        return _describe(self)


def _inside_ball(ball: Stereographic, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `projx(x)` and its squared norm. On a CPU the projection is skipped if no point needs it."""
    if can_branch_on(x):
        square = squared_norm(x)
        if not may_be_below(1 + ball._curvature(x).k * square.detach(), 2 * boundary_margin(x.dtype)):
            return x, square
    x = ball.projx(x)
    return x, squared_norm(x)


def _with_time(k: float | Tensor, spatial: Tensor) -> Tensor:
    """Return the points of `Lorentz(k)` that have these spatial coordinates."""
    return torch.cat([(k + squared_norm(spatial)).sqrt(), spatial], -1)


def _describe(layer: MobiusLinear | LorentzLinear) -> str:
    return (
        f"in_features={layer.in_features}, out_features={layer.out_features}, bias={layer.bias is not None}"
    )
