"""Cartesian products."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from riemtorch.linalg import safe_sqrt
from riemtorch.manifolds.base import Manifold
from riemtorch.manifolds.internals.arguments import Device, Size, as_shape
from riemtorch.manifolds.internals.axis import keep_or_drop
from riemtorch.manifolds.internals.tunable import refuse_batch
from riemtorch.tensors import ManifoldTensor, manifold_of
from riemtorch.tensors.protocol import require_manifold

Shapes = Sequence[tuple[int, ...]]


def factorwise(name: str) -> Any:
    """Return a method that calls each factor's method of this name on its parts, and packs the results."""

    def method(self: "ProductManifold", *args: Tensor, **options: Any) -> Tensor:
        named = [value for value in options.values() if isinstance(value, Tensor)]
        return self._pack(self._each(name, *args, **options), *args, *named)

    method.__name__ = name
    return method


def _with_carried(name: str) -> Any:
    def method(self: "ProductManifold", x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        points, carried = zip(*self._each(name, x, u, v), strict=True)
        return self._pack(points, x, u), self._pack(carried, x, u, v)

    method.__name__ = name
    return method


def _slices(shapes: list[tuple[int, ...]]) -> list[slice]:
    ends = itertools.accumulate(map(math.prod, shapes), initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


class Factors(nn.ModuleList):
    """The list of a product's factors. It is a class of our own, so that safe loading need not allow torch's."""


class ProductManifold(Manifold):
    """The Cartesian product of manifolds. A point is its parts, flattened and concatenated along the last axis.

    The metric is the sum of the factors' metrics, and each factor retracts by itself. Adam keeps a second moment
    for each.

    Args:
        *manifolds_with_shape: For each factor, a pair of a real manifold and the shape of its part. A part may hold
            several of that manifold's points.

    Examples:
        >>> product = rt.ProductManifold((rt.Sphere(), 2), (rt.Euclidean(), 1))
        >>> x = product.projx(torch.tensor([3.0, 4.0, 5.0]))
        >>> product.unpack_tensor(x)
        (tensor([0.6000, 0.8000]), tensor([5.]))
    """

    _no_matrix_products = True
    ndim = 1

    def __init__(self, *manifolds_with_shape: tuple[Manifold, Size]) -> None:
        super().__init__()
        if not manifolds_with_shape or not all(
            isinstance(p, tuple | list) and len(p) == 2 for p in manifolds_with_shape
        ):
            raise ValueError(
                "a product takes one or more pairs of a manifold and a shape, such as (Sphere(), 3)"
            )
        self.shapes = [tuple(as_shape((shape,))) for _, shape in manifolds_with_shape]
        self._frame_shapes = [
            _frame_shape(manifold, shape)
            for (manifold, _), shape in zip(manifolds_with_shape, self.shapes, strict=True)
        ]
        self.manifolds: Any = Factors(manifold for manifold, _ in manifolds_with_shape)
        self.slices = _slices(self.shapes)
        self.n_manifolds, self.n_elements = len(self.shapes), self.slices[-1].stop
        self.compact, self.reversible = self._all("compact"), self._all("reversible")

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["slices"]  # which torch.load(weights_only=True) refuses
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"slices": _slices(state["shapes"])})

    projx, proju, egrad2rgrad, refit = map(factorwise, ("projx", "proju", "egrad2rgrad", "refit"))
    retr, transp, expmap, logmap = map(factorwise, ("retr", "transp", "expmap", "logmap"))
    acc, _velocity, toward_origin = map(factorwise, ("acc", "_velocity", "toward_origin"))
    _widen, _starting_points = map(factorwise, ("_widen", "_starting_points"))
    retr_transp, expmap_transp = map(_with_carried, ("retr_transp", "expmap_transp"))

    _has_frame = property(lambda self: self._all("_has_frame"))
    _has_origin = property(lambda self: self._all("_has_origin"))
    retraction_order = property(lambda self: min(manifold.retraction_order for manifold in self.manifolds))

    @property
    def _stacking_key(self) -> Hashable:
        # A user's subclass may have settings of its own, besides its factors.
        kind = type(self) if type(self).__module__.startswith("riemtorch.") else super()._stacking_key
        return kind, *self.shapes, *(manifold._stacking_key for manifold in self.manifolds)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, zip(self.manifolds, self.shapes, strict=True)))})"

    def _shape_problem(self, shape: torch.Size) -> str | None:
        return None if shape[-1:] == (self.n_elements,) else f"the last axis must have size {self.n_elements}"

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        return self._total(self._each("inner", x, u, u if v is None else v), keepdim)

    def geodesic_flow(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        points, tangents = zip(*self._each("geodesic_flow", x, u), strict=True)
        return self._pack(points, x, u), self._pack(tangents, x, u)

    def interpolate(self, x: Tensor, y: Tensor, fraction: float) -> Tensor:
        return self._pack(self._each("interpolate", x, y, fraction=fraction), x, y)

    def component_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        v = u if v is None else v
        return self._pack(self._each("component_inner", x, u, v), x, u, v)

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self._total(self._each("dist2", x, y), keepdim)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return safe_sqrt(self.dist2(x, y, keepdim=keepdim))

    def to_frame(self, x: Tensor, u: Tensor) -> Tensor:
        return _pack(self._each("to_frame", x, u), self._frame_shapes, x, u)

    def _egrad2frame(self, x: Tensor, u: Tensor) -> Tensor:
        return _pack(self._each("_egrad2frame", x, u), self._frame_shapes, x, u)

    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self._pack([manifold.from_frame(*parts) for manifold, *parts in self._with_frames(x, z)], x, z)

    def _project_frame(self, x: Tensor, z: Tensor) -> Tensor:
        projected = [manifold._project_frame(*parts) for manifold, *parts in self._with_frames(x, z)]
        return _pack(projected, self._frame_shapes, x, z)

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self._pack(self._each("cast", x, dtype=dtype), x)

    def _point_defect(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return _joined_defects(self._each("_point_defect", x))

    def _tangent_defect(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        return _joined_defects(self._each("_tangent_defect", x, u))

    def take_submanifold_value(self, x: Tensor, i: int, reshape: bool = True) -> Tensor:
        """Return one factor's part of a point or tangent.

        Args:
            x: A tensor of shape (…, n_elements).
            i: The index of the factor.
            reshape: Whether the part gets the factor's shape. Otherwise it stays flat.
        """
        return self.unpack_tensor(x)[i] if reshape else x[..., self.slices[i]]

    def unpack_tensor(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """Split a point or tangent into the factors' parts, each in its own shape."""
        if problem := self._shape_problem(tensor.shape):
            raise ValueError(f"{self!r} cannot unpack shape {tuple(tensor.shape)}: {problem}")
        return _unpack(tensor, self.shapes)

    def pack_point(self, *tensors: Tensor) -> Tensor:
        """Flatten and concatenate one part for each factor. The parts must have equal batch axes."""
        found = [tuple(tensor.shape) for tensor in tensors]
        batches = [shape[: len(shape) - len(own)] for shape, own in zip(found, self.shapes, strict=False)]
        if len(found) != self.n_manifolds or found != [batches[0] + own for own in self.shapes]:
            raise ValueError(
                f"{self!r} packs parts that end in {self.shapes} after equal batch axes; got {found}"
            )
        return self._pack(tensors, torch.empty(*batches[0], 0, device="meta"))

    @classmethod
    def from_point(cls, *parts: Tensor, batch_dims: int = 0) -> Self:
        """Return the product of the parts' manifolds, whose `pack_point` takes parts of these shapes.

        Args:
            *parts: A `ManifoldTensor` for each factor.
            batch_dims: The number of leading axes that are batch axes, and not part of a factor's shape.
        """
        if any(manifold_of(part) is None for part in parts):
            raise TypeError("from_point takes ManifoldTensors: wrap a plain part as ManifoldTensor(part)")
        if len(batches := {tuple(part.shape[:batch_dims]) for part in parts}) > 1:
            raise ValueError(f"the parts' first {batch_dims} axes must be equal; got {sorted(batches)}")
        return cls(*((manifold_of(part), part.shape[batch_dims:]) for part in parts))

    def random(
        self,
        *size: Size,
        dtype: torch.dtype | None = None,
        device: Device = None,
        generator: torch.Generator | None = None,
    ) -> ManifoldTensor:
        """Return points whose parts are drawn by each factor's `random`."""
        return self._made(size, dtype, device, lambda manifold: manifold.random, generator=generator)

    random_combined = random

    def origin(
        self, *size: Size, dtype: torch.dtype | None = None, device: Device = None, seed: int | None = 42
    ) -> ManifoldTensor:
        return self._made(size, dtype, device, lambda manifold: manifold.origin, seed=seed)

    def _made(
        self,
        size: tuple[Size, ...],
        dtype: torch.dtype | None,
        device: Device,
        maker: Callable[..., Any],
        **options: Any,
    ) -> ManifoldTensor:
        blank = self._blank(size, dtype, device)
        parts = [
            maker(manifold)(part.shape, dtype=blank.dtype, device=blank.device, **options)
            for manifold, part in zip(self.manifolds, self.unpack_tensor(blank), strict=True)
        ]
        return ManifoldTensor(self._pack(parts, blank), self)

    def _point_problem(self, x: Tensor, atol: float | None, rtol: float | None) -> str | None:
        return self._form_problem(x) or self._first(self._each("_point_problem", x, atol=atol, rtol=rtol))

    def _tangent_problem(
        self, x: Tensor, u: Tensor, ok_point: bool, atol: float | None, rtol: float | None
    ) -> str | None:
        options = {"ok_point": ok_point, "atol": atol, "rtol": rtol}
        problem = self._form_problem(x) or self._form_problem(u)
        return problem or self._first(self._each("_tangent_problem", x, u, **options))

    def _first(self, problems: list[str | None]) -> str | None:
        """Return the first of the factors' problems, with the factor's index."""
        return next((f"in factor {i} of the product, {p}" for i, p in enumerate(problems) if p), None)

    def _all(self, name: str) -> bool:
        return all(getattr(manifold, name) for manifold in self.manifolds)

    def _each(self, name: str, *args: Tensor, **options: Any) -> list[Any]:
        parts = [self.unpack_tensor(arg) for arg in args]
        named = {
            key: self.unpack_tensor(value) for key, value in options.items() if isinstance(value, Tensor)
        }
        return [
            getattr(manifold, name)(
                *(part[i] for part in parts), **options | {key: named[key][i] for key in named}
            )
            for i, manifold in enumerate(self.manifolds)
        ]

    def _with_frames(self, x: Tensor, z: Tensor) -> Iterator[tuple[Any, Tensor, Tensor]]:
        return zip(self.manifolds, self.unpack_tensor(x), _unpack(z, self._frame_shapes), strict=True)

    def _pack(self, parts: Sequence[Tensor], *arguments: Tensor) -> Tensor:
        return _pack(parts, self.shapes, *arguments)

    def _total(self, values: Sequence[Tensor], keepdim: bool) -> Tensor:
        """Add up numbers that the factors give for each of their points."""
        total: Any = 0
        for manifold, shape, value in zip(self.manifolds, self.shapes, values, strict=True):
            own_axes = len(shape) - manifold.ndim
            total = total + (value.sum(tuple(range(-own_axes, 0))) if own_axes else value)
        return keep_or_drop(total[..., None], keepdim)


@torch.no_grad()
def _frame_shape(manifold: Manifold, shape: tuple[int, ...]) -> tuple[int, ...]:
    require_manifold(manifold)
    refuse_batch(manifold, "a product")
    if not manifold.allows_real:
        raise TypeError(
            f"a product is a real tensor, and {manifold!r} is complex: make it a parameter of its own"
        )
    x = manifold.origin(shape).detach()
    return tuple(manifold.to_frame(x, torch.zeros_like(x)).shape)


def _unpack(tensor: Tensor, shapes: Shapes) -> tuple[Tensor, ...]:
    parts = tensor.split([math.prod(shape) for shape in shapes], -1)
    return tuple(part.reshape(tensor.shape[:-1] + shape) for part, shape in zip(parts, shapes, strict=True))


def _pack(parts: Sequence[Tensor], shapes: Shapes, *arguments: Tensor) -> Tensor:
    """Flatten and concatenate the parts, with the batch axes to which those of the arguments broadcast."""
    batch = tuple(torch.broadcast_shapes(*(argument.shape[:-1] for argument in arguments)))
    flat = [
        p.expand(batch + shape).reshape(*batch, math.prod(shape))
        for p, shape in zip(parts, shapes, strict=True)
    ]
    return torch.cat(flat, -1)


def _joined_defects(pairs: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    defects, magnitudes = zip(*(torch.broadcast_tensors(*pair) for pair in pairs), strict=True)
    return torch.cat([defect.flatten() for defect in defects]), torch.cat(
        [size.flatten() for size in magnitudes]
    )
