"""A manifold seen through the shape of a layer's weight."""

import math
from collections.abc import Hashable

import torch
from torch import Tensor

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


class Reshaped(Manifold):
    """The set, metric and retraction of `base`, with each point stored in another shape.

    A stored point of shape `outer` is reshaped to `inner_shape`, and then transposed if asked.
    Frames are those of `base`.
    """

    def __init__(
        self, base: Manifold, outer: tuple[int, ...], inner_shape: tuple[int, ...], transposed: bool = False
    ) -> None:
        super().__init__()
        self.base = base
        self.outer, self.inner_shape, self.transposed = tuple(outer), tuple(inner_shape), transposed
        self.ndim, self.compact = len(outer), base.compact

    @property
    def geometry(self) -> Hashable:
        return Reshaped, self.base.geometry, self.outer, self.transposed

    @property
    def has_frame(self) -> bool:
        return self.base.has_frame

    @property
    def has_origin(self) -> bool:
        return self.base.has_origin

    def __repr__(self) -> str:
        return f"{self.base!r} stored {'transposed, ' if self.transposed else ''}as {self.outer}"

    def for_weight(self, shape: torch.Size) -> Manifold:
        return self.base.for_weight(shape)

    def shape_problem(self, shape: torch.Size) -> str | None:
        if shape[-self.ndim :] != self.outer:
            return f"a point has shape {self.outer}"
        return self.base.shape_problem(torch.Size(self.inner_shape[:: -1 if self.transposed else 1]))

    def projx(self, x: Tensor) -> Tensor:
        return self._store(self.base.projx(*self._view(x)))

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self._store(self.base.cast(self._view(x)[0], dtype))

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self._store(self.base.proju(*self._view(x, u)))

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self._store(self.base.egrad2rgrad(*self._view(x, u)))

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        value = self.base.inner(*self._view(x, u, u if v is None else v), keepdim=False)
        return value.reshape(*value.shape, *[1] * self.ndim) if keepdim else value

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        value = self.base.dist(*self._view(x, y), keepdim=False)
        return value.reshape(*value.shape, *[1] * self.ndim) if keepdim else value

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self._store(self.base.retr(*self._view(x, u)))

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self._store(self.base.transp(*self._view(x, y, v)))

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        y, carried = self.base.retr_transp(*self._view(x, u, v))
        return self._store(y), self._store(carried)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self._store(self.base.expmap(*self._view(x, u)))

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return self._store(self.base.logmap(*self._view(x, y)))

    def acc(self, x: Tensor, u: Tensor) -> Tensor:
        return self._store(self.base.acc(*self._view(x, u)))

    def toward_origin(self, x: Tensor) -> Tensor:
        return self._store(self.base.toward_origin(*self._view(x)))

    def to_frame(self, x: Tensor, u: Tensor) -> Tensor:
        return self.base.to_frame(*self._view(x, u))

    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self._store(self.base.from_frame(self._view(x)[0], z))

    def egrad2frame(self, x: Tensor, u: Tensor) -> Tensor:
        return self.base.egrad2frame(*self._view(x, u))

    def project_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self.base.project_frame(self._view(x)[0], z)

    def point_defect(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.base.point_defect(*self._view(x))

    def tangent_defect(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        return self.base.tangent_defect(*self._view(x, u))

    def _fill_origin(self, zeros: Tensor, seed: int | None) -> None:
        shape = self._view(zeros)[0].shape
        zeros.copy_(self._store(self.base.origin(shape, dtype=zeros.dtype, device=zeros.device, seed=seed)))

    def _view(self, *stored: Tensor) -> list[Tensor]:
        reshaped = [a.reshape(*a.shape[: -self.ndim], *self.inner_shape) for a in stored]
        return [a.mT for a in reshaped] if self.transposed else reshaped

    def _store(self, a: Tensor) -> Tensor:
        return (a.mT if self.transposed else a).reshape(*a.shape[: -self.base.ndim], *self.outer)
