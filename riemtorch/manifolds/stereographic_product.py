"""Products of constant-curvature spaces, with their gyrovector algebra."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg import safe_sqrt
from riemtorch.manifolds.internals.arguments import Device, Size
from riemtorch.manifolds.internals.tunable import Number
from riemtorch.manifolds.product import ProductManifold, factorwise
from riemtorch.manifolds.scaled import Scaled
from riemtorch.manifolds.stereographic import Stereographic
from riemtorch.tensors import ManifoldTensor


class StereographicProductManifold(ProductManifold):
    """A `ProductManifold` of `Stereographic` factors, with Möbius operations that act on each factor.

    Gu et al. 2019, "Learning mixed-curvature representations in product spaces".

    Args:
        *manifolds_with_shape: For each factor, a pair of a `Stereographic` manifold, which may be `Scaled`, and its
            dimension.

    Examples:
        >>> product = rt.StereographicProductManifold((rt.PoincareBall(), 1), (rt.SphereProjection(), 1))
        >>> product.expmap0(torch.tensor([1.0, 1.0]))  # tanh 1, tan 1
        tensor([0.7616, 1.5574])
    """

    def __init__(self, *manifolds_with_shape: tuple[Any, Size]) -> None:
        super().__init__(*manifolds_with_shape)
        for manifold, shape in zip(self.manifolds, self.shapes, strict=True):
            while isinstance(manifold, Scaled):
                manifold = manifold.base
            if not isinstance(manifold, Stereographic) or len(shape) != 1:
                raise TypeError(
                    f"each factor must be one vector of a Stereographic manifold; got {manifold!r} with "
                    f"shape {shape}. Use ProductManifold for others"
                )

    mobius_add, mobius_sub = map(factorwise, ("mobius_add", "mobius_sub"))
    mobius_coadd, mobius_cosub = map(factorwise, ("mobius_coadd", "mobius_cosub"))
    mobius_pointwise_mul, expmap0 = map(factorwise, ("mobius_pointwise_mul", "expmap0"))
    transp0 = factorwise("transp0")

    def transp0back(
        self, x: Tensor | None = None, u: Tensor | None = None, *, y: Tensor | None = None
    ) -> Tensor:
        """Move the tangent u from x to the origin. The point may also be passed as `y`, as in the factors."""
        arguments: Any = (y if x is None else x, u)
        return self._pack(self._each("transp0back", *arguments), *arguments)

    def logmap0(self, x: Tensor, *, project: bool = True) -> Tensor:
        """Return `logmap` from the origin to x. `project` is ignored, since the result is not a point."""
        return self._pack(self._each("logmap0", x), x)

    def gyration(self, x: Tensor, y: Tensor, z: Tensor, *, project: bool = True) -> Tensor:
        """Return gyr[x, y]z in each factor. `project` is ignored, since the result is not a point."""
        return self._pack(self._each("gyration", x, y, z), x, y, z)

    def antipode(self, x: Tensor, *, project: bool = True) -> Tensor:
        """Return the antipode in each factor: the farthest point on a sphere, and -x elsewhere."""
        antipode = self._pack(self._each("antipode", x), x)
        return self.projx(antipode) if project else antipode

    def dist0(self, x: Tensor, *, keepdim: bool = False) -> Tensor:
        """Return the distance from the origin to x."""
        return safe_sqrt(self._total([part.square() for part in self._each("dist0", x)], keepdim))

    def dist2plane(
        self,
        x: Tensor,
        p: Tensor,
        a: Tensor,
        *,
        keepdim: bool = False,
        signed: bool = False,
        scaled: bool = False,
    ) -> Tensor:
        """Return the distance to the product of the factors' hyperplanes. That has no sides, so `signed` is refused."""
        if signed:
            raise ValueError("a product of hyperplanes has no sides: take signed distances in each factor")
        parts = self._each("dist2plane", x, p, a, scaled=scaled)
        return safe_sqrt(self._total([part.square() for part in parts], keepdim))

    def mobius_scalar_mul(self, r: Number, x: Tensor, *, project: bool = True) -> Tensor:
        """Return r ⊗ x: the point r times as far from the origin."""
        return self.expmap0(r * self.logmap0(x), project=project)

    def mobius_matvec(self, m: Tensor, x: Tensor, *, project: bool = True) -> Tensor:
        """Multiply each factor by its own diagonal block of the square matrix m. The other blocks are ignored."""
        parts = [
            manifold.mobius_matvec(self.take_submanifold_matrix(m, i), part, project=project)
            for i, (manifold, part) in enumerate(zip(self.manifolds, self.unpack_tensor(x), strict=True))
        ]
        return torch.cat(parts, -1)

    def take_submanifold_matrix(self, x: Tensor, i: int, reshape: bool = True) -> Tensor:
        """Return the i-th factor's diagonal block of the matrix x. `reshape` is ignored."""
        return self.take_submanifold_value(self.take_submanifold_value(x, i).mT, i).mT

    def mobius_fn_apply(
        self, fn: Callable[..., Tensor], x: Tensor, *args: Any, project: bool = True, **kwargs: Any
    ) -> Tensor:
        """Apply `fn(u, *args, **kwargs)` to each factor's tangent u at the origin, one factor at a time."""
        return self.mobius_fn_apply_chain(x, lambda u: fn(u, *args, **kwargs), project=project)

    def mobius_fn_apply_chain(
        self, x: Tensor, *fns: Callable[[Tensor], Tensor], project: bool = True
    ) -> Tensor:
        """Apply the functions in turn to each factor's tangent, between one `logmap0` and one `expmap0`."""
        parts = self._each("logmap0", x)
        for fn in fns:
            parts = list(map(fn, parts))
        return self.expmap0(torch.cat(parts, -1), project=project)

    def geodesic(self, t: Number, x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
        """Return the point at time t of the geodesic from x (t = 0) to y (t = 1). `dim` must be the last axis."""
        if dim not in (-1, max(x.ndim, y.ndim) - 1):
            raise ValueError(f"a product's coordinates are along the last axis; got dim={dim}")
        split = zip(self.manifolds, self.unpack_tensor(x), self.unpack_tensor(y), strict=True)
        return torch.cat([manifold.geodesic(t, start, end) for manifold, start, end in split], -1)

    def geodesic_unit(self, t: Number, x: Tensor, u: Tensor, *, project: bool = True) -> Tensor:
        """Return the point at distance t from x in the direction of u, in the product's metric."""
        length = self.norm(x, u, keepdim=True)
        return self.expmap(x, t * u / length.masked_fill(length == 0, 1), project=project)

    def wrapped_normal(
        self,
        *size: Size,
        mean: Tensor,
        std: Number = 1,
        dtype: torch.dtype | None = None,
        device: Device = None,
        generator: torch.Generator | None = None,
    ) -> ManifoldTensor:
        """Draw each factor's `wrapped_normal` about its part of `mean`. `std` is a number, or one per coordinate."""
        blank = self._blank(size, dtype or mean.dtype, device or mean.device)
        spreads = torch.as_tensor(std, dtype=blank.dtype, device=blank.device).expand_as(blank)
        parts = [
            manifold.wrapped_normal(
                spread.shape, mean=centre, std=spread, dtype=blank.dtype, generator=generator
            )
            for manifold, centre, spread in zip(
                self.manifolds, *map(self.unpack_tensor, (mean, spreads)), strict=True
            )
        ]
        return ManifoldTensor(torch.cat(parts, -1), self)
