"""A manifold whose points are stored in another form: as a layer's weight, or as pairs of reals."""

import math
from abc import abstractmethod
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from riemtorch.kernels.registry import KernelGeometry, kernel_geometry, register_kernel
from riemtorch.manifolds.base import Manifold


def fit_to_weight(manifold: Manifold, shape: torch.Size) -> Manifold:
    """Read a weight as an out × rest matrix, transposed if the manifold only holds it that way."""
    if manifold.flat or manifold.ndim not in (1, 2) or len(shape) < 2:
        return manifold
    rows, columns = shape[0], math.prod(shape[1:])
    if manifold.ndim == 1:
        return manifold if len(shape) == 2 else Reshaped(manifold, shape[1:], (columns,))
    transposed = manifold.shape_problem(torch.Size((rows, columns))) is not None
    if len(shape) == 2 and not transposed:
        return manifold
    return Reshaped(manifold, shape, (rows, columns), transposed)


def _stored(name: str) -> Any:
    """The base's method, for one that takes and gives points and tangents."""

    def method(self: "View", *args: Tensor, **named: Tensor) -> Tensor:
        viewed = {key: self._view(value) for key, value in named.items()}
        return self._store(getattr(self.base, name)(*map(self._view, args), **viewed))

    return method


def _reduced(name: str) -> Any:
    """The same for one that gives a number for each point."""

    def method(self: "View", *args: Tensor, keepdim: bool = False, **named: Tensor) -> Tensor:
        viewed = {key: self._view(value) for key, value in named.items()}
        value = getattr(self.base, name)(*map(self._view, args), **viewed, keepdim=False)
        return value.reshape((*value.shape, *[1] * self.ndim)) if keepdim else value

    return method


class View(Manifold):
    """The set, metric and retraction of `base`."""

    def __init__(self, base: Manifold, ndim: int) -> None:
        super().__init__()
        self.base, self.ndim, self.compact, self.reversible = base, ndim, base.compact, base.reversible

    @abstractmethod
    def _view(self, stored: Tensor) -> Tensor: ...

    @abstractmethod
    def _store(self, viewed: Tensor) -> Tensor: ...

    def _view_frame(self, stored: Tensor) -> Tensor:
        return stored

    def _store_frame(self, viewed: Tensor) -> Tensor:
        return viewed

    projx, proju, egrad2rgrad, refit = map(_stored, ("projx", "proju", "egrad2rgrad", "refit"))
    retr, transp, expmap, logmap = map(_stored, ("retr", "transp", "expmap", "logmap"))
    acc, velocity, toward_origin = map(_stored, ("acc", "velocity", "toward_origin"))
    dist, dist2 = map(_reduced, ("dist", "dist2"))
    _inner = _reduced("inner")

    has_frame = property(lambda self: self.base.has_frame)
    has_origin = property(lambda self: self.base.has_origin)
    retraction_order = property(lambda self: self.base.retraction_order)

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        return self._inner(x, u, u if v is None else v, keepdim=keepdim)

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

    def egrad2frame(self, x: Tensor, u: Tensor) -> Tensor:
        return self._store_frame(self.base.egrad2frame(self._view(x), self._view(u)))

    def project_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self._store_frame(self.base.project_frame(self._view(x), self._view_frame(z)))

    def point_defect(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.base.point_defect(self._view(x))

    def tangent_defect(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        return self.base.tangent_defect(self._view(x), self._view(u))

    def _fill_origin(self, zeros: Tensor, seed: int | None) -> None:
        viewed = self._view(zeros)
        zeros.copy_(
            self._store(self.base.origin(viewed.shape, dtype=viewed.dtype, device=zeros.device, seed=seed))
        )


class Reshaped(View):
    """A stored point of shape `outer` is reshaped to `inner_shape`, and then transposed if asked.

    Frames are those of `base`.
    """

    def __init__(
        self, base: Manifold, outer: tuple[int, ...], inner_shape: tuple[int, ...], transposed: bool = False
    ) -> None:
        super().__init__(base, len(outer))
        self.outer, self.inner_shape, self.transposed = tuple(outer), tuple(inner_shape), transposed
        self.allows_complex, self.allows_real = base.allows_complex, base.allows_real

    @property
    def geometry(self) -> Hashable:
        return Reshaped, self.base.geometry, self.outer, self.transposed

    def __repr__(self) -> str:
        return f"{self.base!r} stored {'transposed, ' if self.transposed else ''}as {self.outer}"

    def for_weight(self, shape: torch.Size) -> Manifold:
        return self.base.for_weight(shape)

    def shape_problem(self, shape: torch.Size) -> str | None:
        if shape[-self.ndim :] != self.outer:
            return f"a point has shape {self.outer}"
        return self.base.shape_problem(torch.Size(self.inner_shape[:: -1 if self.transposed else 1]))

    def component_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        value = self.base.component_inner(*map(self._view, (x, u, u if v is None else v)))
        batch, own = value.shape[: -self.base.ndim], value.shape[-self.base.ndim :]
        if own.numel() == 1:
            return value.reshape(*batch, *[1] * self.ndim)
        return self._store(value.expand(*batch, *self.inner_shape[:: -1 if self.transposed else 1]))

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self._store(self.base.cast(self._view(x), dtype))

    widen = _stored("widen")

    def _view(self, stored: Tensor) -> Tensor:
        reshaped = stored.reshape(*stored.shape[: -self.ndim], *self.inner_shape)
        return reshaped.mT if self.transposed else reshaped

    def _store(self, viewed: Tensor) -> Tensor:
        turned = viewed.mT if self.transposed else viewed
        return turned.reshape(*viewed.shape[: -self.base.ndim], *self.outer)


class RealPairs(View):
    """Complex points, tangents and frames with a last axis of real and imaginary parts, as optimizers hold them."""

    def __init__(self, base: Manifold) -> None:
        super().__init__(base, base.ndim + 1)

    @property
    def geometry(self) -> Hashable:
        return RealPairs, self.base.geometry

    def __repr__(self) -> str:
        return repr(self.base)

    def shape_problem(self, shape: torch.Size) -> str | None:
        return self.base.shape_problem(shape[:-1]) if shape[-1:] == (2,) else "the last axis must have size 2"

    def component_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        return self.base.component_inner(*map(self._view, (x, u, u if v is None else v)))[..., None]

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
    geometry = kernel_geometry(
        view.base, torch.Size(view.inner_shape[:: -1 if view.transposed else 1]), dtype
    )
    return geometry and geometry._replace(transposed=view.transposed)
