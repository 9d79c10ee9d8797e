"""A manifold whose points are stored in another form: as a layer's weight, or as pairs of reals."""

import math
from abc import abstractmethod
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from riemtorch.kernels.registry import KernelGeometry, MatrixFormulas, kernel_geometry, register_kernel
from riemtorch.kernels.spread import Spread
from riemtorch.linalg.vectors import safe_sqrt
from riemtorch.manifolds.base import Manifold
from riemtorch.manifolds.internals.tunable import refuse_batch
from riemtorch.manifolds.internals.weight_layout import layout_integer, weight_layout


def fit_to_weight(
    manifold: Manifold, shape: torch.Size, axis: int | None = None, blocks: int | None = None
) -> Manifold:
    """Return the manifold, or a view of it that holds a layer's weight as `constrain` describes.

    If it is another weight's view, its base is fitted, by default with the same axis and blocks.
    """
    usual_axis, usual_blocks = 0, 1
    if isinstance(manifold, Reshaped):
        usual_axis, usual_blocks = manifold.axis, manifold.blocks
        manifold = manifold.base
    axis = usual_axis if axis is None else layout_integer("axis", axis)
    blocks = usual_blocks if blocks is None else layout_integer("blocks", blocks)
    if manifold._takes_weight_as_stored(shape, axis, blocks):
        return manifold
    if (layout := weight_layout(manifold, shape, axis, blocks)) is None:
        return manifold
    refuse_batch(manifold, "a weight that must be reshaped")
    return Reshaped(manifold, *layout)


def _on_base(name: str) -> Any:
    """Make a method that calls the base's, for one that takes and returns points and tangents."""

    def method(self: "View", *args: Tensor, **named: Tensor) -> Tensor:
        viewed = {key: self._view(value) for key, value in named.items()}
        return self._store(getattr(self.base, name)(*map(self._view, args), **viewed))

    return method


def _on_base_per_point(name: str) -> Any:
    """Make a method that calls the base's, for one that returns a number for each point."""

    def method(self: "View", *args: Tensor, keepdim: bool = False, **named: Tensor) -> Tensor:
        viewed = {key: self._view(value) for key, value in named.items()}
        value = self._total(getattr(self.base, name)(*map(self._view, args), **viewed, keepdim=False))
        return value.reshape((*value.shape, *[1] * self.ndim)) if keepdim else value

    return method


class View(Manifold):
    """A manifold with the set, metric and retraction of `base`, whose points are stored in another form.

    `_view` converts a stored point or tangent to the form of `base`, and `_store` converts it back.
    """

    def __init__(self, base: Manifold, ndim: int) -> None:
        super().__init__()
        self.base, self.ndim, self.compact, self.reversible = base, ndim, base.compact, base.reversible

    @abstractmethod
    def _view(self, stored: Tensor) -> Tensor: ...

    @abstractmethod
    def _store(self, viewed: Tensor) -> Tensor: ...

    @abstractmethod
    def _store_components(self, value: Tensor) -> Tensor:
        """Return the base's `component_inner`, shaped to broadcast against a stored point."""

    def _total(self, value: Tensor) -> Tensor:
        """Return one number for each stored point, from one for each point of the base."""
        return value

    def _view_frame(self, stored: Tensor) -> Tensor:
        return stored

    def _store_frame(self, viewed: Tensor) -> Tensor:
        return viewed

    projx, proju, egrad2rgrad, refit = map(_on_base, ("projx", "proju", "egrad2rgrad", "refit"))
    retr, transp, expmap, logmap = map(_on_base, ("retr", "transp", "expmap", "logmap"))
    acc, _velocity, toward_origin = map(_on_base, ("acc", "_velocity", "toward_origin"))
    _starting_points = _on_base("_starting_points")
    dist, dist2 = map(_on_base_per_point, ("dist", "dist2"))
    _inner = _on_base_per_point("inner")

    _has_frame = property(lambda self: self.base._has_frame)
    _has_origin = property(lambda self: self.base._has_origin)
    retraction_order = property(lambda self: self.base.retraction_order)

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        return self._inner(x, u, u if v is None else v, keepdim=keepdim)

    def component_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        viewed = map(self._view, (x, u, u if v is None else v))
        return self._store_components(self.base.component_inner(*viewed))

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        y, carried = self.base.retr_transp(*map(self._view, (x, u, v)))
        return self._store(y), self._store(carried)

    def geodesic_flow(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        y, tangent = self.base.geodesic_flow(self._view(x), self._view(u))
        return self._store(y), self._store(tangent)

    def interpolate(self, x: Tensor, y: Tensor, fraction: float) -> Tensor:
        return self._store(self.base.interpolate(self._view(x), self._view(y), fraction))

    def to_frame(self, x: Tensor, u: Tensor) -> Tensor:
        return self._store_frame(self.base.to_frame(self._view(x), self._view(u)))

    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self._store(self.base.from_frame(self._view(x), self._view_frame(z)))

    def _egrad2frame(self, x: Tensor, u: Tensor) -> Tensor:
        return self._store_frame(self.base._egrad2frame(self._view(x), self._view(u)))

    def _project_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self._store_frame(self.base._project_frame(self._view(x), self._view_frame(z)))

    def _point_defect(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.base._point_defect(self._view(x))

    def _tangent_defect(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        return self.base._tangent_defect(self._view(x), self._view(u))

    def _gradient_with_square(self, x: Tensor, egrad: Tensor) -> tuple[Tensor, Tensor | None]:
        gradient, square = self.base._gradient_with_square(self._view(x), self._view(egrad))
        return self._store(gradient), None if square is None else self._store_components(square)

    def _fill_origin(self, zeros: Tensor, seed: int | None) -> None:
        viewed = self._view(zeros)
        zeros.copy_(
            self._store(self.base.origin(viewed.shape, dtype=viewed.dtype, device=zeros.device, seed=seed))
        )


class Reshaped(View):
    """A stored point of shape `outer` is reshaped to `inner_shape`, and then transposed if asked.

    The axis of outputs `axis` is moved to the front first. If `outer` holds several points of `base`, as
    blocks or as columns, they form a product: the view has one more axis, of shape `stack`, and Adam
    keeps a second moment for each. Frames are those of `base` on the view.
    """

    axis, blocks = 0, 1
    """What `fit_to_weight` was given."""
    stack: tuple[int, ...] = ()

    def __init__(
        self,
        base: Manifold,
        outer: tuple[int, ...],
        inner_shape: tuple[int, ...],
        transposed: bool = False,
        axis: int = 0,
        blocks: int = 1,
    ) -> None:
        super().__init__(base, len(outer))
        self.outer, self.inner_shape, self.transposed = tuple(outer), tuple(inner_shape), transposed
        self.allows_complex, self.allows_real = base.allows_complex, base.allows_real
        count = math.prod(outer) // max(math.prod(inner_shape), 1)
        self.axis, self.blocks, self.stack = axis, blocks, (count,) if count > 1 else ()

    @property
    def _stacking_key(self) -> Hashable:
        return Reshaped, self.base._stacking_key, self.outer, self.inner_shape, self.transposed, self.axis

    @property
    def base_shape(self) -> torch.Size:
        """The shape of one point of `base`."""
        return torch.Size(self.inner_shape[:: -1 if self.transposed else 1])

    def __repr__(self) -> str:
        blocks = f" in {self.blocks} blocks" if self.blocks > 1 else ""
        axis = f" with outputs along axis {self.axis}" if self.axis else ""
        return (
            f"{self.base!r} stored {'transposed, ' if self.transposed else ''}as {self.outer}{blocks}{axis}"
        )

    def _shape_problem(self, shape: torch.Size) -> str | None:
        if shape[-self.ndim :] != self.outer:
            return f"a point has shape {self.outer}"
        return self.base._shape_problem(self.base_shape)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        if self.stack:
            return safe_sqrt(self.dist2(x, y, keepdim=keepdim))
        return super().dist(x, y, keepdim=keepdim)

    def _store_components(self, value: Tensor) -> Tensor:
        leading, own = value.shape[: -self.base.ndim], value.shape[-self.base.ndim :]
        if own.numel() > 1:
            return self._store(value.expand(*leading, *self.base_shape))
        if not self.stack:
            return value.reshape(*leading, *[1] * self.ndim)
        # To broadcast against the weight, each output of a block holds that block's number.
        outputs = self.outer[self.axis]
        value = value.reshape(*leading, 1).expand(*leading, outputs // self.stack[0])
        return value.reshape(*leading[:-1], *[outputs if i == self.axis else 1 for i in range(self.ndim)])

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self._store(self.base.cast(self._view(x), dtype))

    _widen = _on_base("_widen")

    def _as_blocks(self, x: Tensor) -> tuple[Manifold, Tensor]:
        return (self.base, self._view(x)) if self.stack else (self, x)

    def _total(self, value: Tensor) -> Tensor:
        return value.sum(-1) if self.stack else value

    def _view(self, stored: Tensor) -> Tensor:
        moved = stored.movedim(self.axis - self.ndim, -self.ndim) if self.axis else stored
        reshaped = moved.reshape(*stored.shape[: -self.ndim], *self.stack, *self.inner_shape)
        return reshaped.mT if self.transposed else reshaped

    def _store(self, viewed: Tensor) -> Tensor:
        turned, axis = viewed.mT if self.transposed else viewed, self.axis
        batch = viewed.shape[: -self.base.ndim - len(self.stack)]
        moved = turned.reshape(*batch, self.outer[axis], *self.outer[:axis], *self.outer[axis + 1 :])
        return moved.movedim(-self.ndim, axis - self.ndim) if axis else moved


class RealPairs(View):
    """Complex points, tangents and frames with a last axis of real and imaginary parts, as optimizers hold them."""

    def __init__(self, base: Manifold) -> None:
        super().__init__(base, base.ndim + 1)

    @property
    def _stacking_key(self) -> Hashable:
        return RealPairs, self.base._stacking_key

    def __repr__(self) -> str:
        return repr(self.base)

    def _shape_problem(self, shape: torch.Size) -> str | None:
        return (
            self.base._shape_problem(shape[:-1]) if shape[-1:] == (2,) else "the last axis must have size 2"
        )

    def _store_components(self, value: Tensor) -> Tensor:
        return value[..., None]

    def _view(self, stored: Tensor) -> Tensor:
        return torch.complex(stored[..., 0], stored[..., 1])

    def _store(self, viewed: Tensor) -> Tensor:
        return torch.stack([viewed.real, viewed.imag], -1)

    def _view_frame(self, stored: Tensor) -> Tensor:
        return self._view(stored)

    def _store_frame(self, viewed: Tensor) -> Tensor:
        return self._store(viewed)


@register_kernel(Reshaped)
def _kernel(view: Reshaped, shape: torch.Size, dtype: torch.dtype) -> KernelGeometry | None:
    if (geometry := kernel_geometry(view.base, view.base_shape, dtype)) is None or geometry.spread:
        return None
    transposed, spread, axis, outer = view.transposed, None, view.axis, view.outer
    if axis or view.stack:
        points = math.prod(view.stack)
        spread = Spread(math.prod(outer[:axis]), points, outer[axis] // points, math.prod(outer[axis + 1 :]))
        transposed ^= spread.after == 1 < spread.rows
    # The order of a point's entries matters only in a matrix.
    transposed &= isinstance(geometry.formulas, MatrixFormulas)
    return geometry._replace(transposed=transposed ^ geometry.transposed, spread=spread)
