"""The layers' base classes, dtype handling and argument checks."""

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from riemtorch.linalg.matrices import working_dtype
from riemtorch.linalg.precision import autocasts, full_precision, without_autocast
from riemtorch.manifolds import Lorentz, Manifold, PoincareBall, Stereographic
from riemtorch.manifolds.internals.tunable import refuse_batch
from riemtorch.manifolds.stereographic.curvature import Curvature
from riemtorch.tensors import shards
from riemtorch.tensors.table import move_manifold_to


class ManifoldLayer(nn.Module):
    """A layer with a manifold as a submodule, so that a learned curvature is trained, moved and saved with it."""

    manifold: Any
    weight: Any

    def reset_parameters(self, *, keep_manifold: bool = False) -> None:
        """Initialise the layer, and the manifold's own tensors too, as is needed after `to_empty`.

        Args:
            keep_manifold: Whether to leave a learned curvature alone, which other layers may share.
        """
        if not keep_manifold:
            _reset(self.manifold)
        if self.weight.is_meta:
            return
        if self.manifold.device == torch.device("meta"):
            raise ValueError(
                f"{self.manifold!r} is on the meta device, but the layer is not: make both on one device"
            )
        move_manifold_to(self.manifold, self.weight.device)
        with torch.no_grad(), full_precision(self.weight.device):
            self._initialise()

    def _initialise(self) -> None:
        raise NotImplementedError

    def _place(self, param: Tensor, points: Tensor) -> None:
        """Copy points into a parameter or buffer, which may be sharded or of a narrower dtype."""
        shards.assign(param, rounded(self.manifold, points, param.dtype))


class PointLayer(ManifoldLayer):
    """A layer with a weight, whose input has `in_features` coordinates of a point on its last axis."""

    def __init__(
        self, in_features: int, manifold: Manifold, *kinds: type[Manifold], name: str = "in_features"
    ) -> None:
        super().__init__()
        require_kind(self, manifold, kinds)
        self.manifold = manifold
        self.in_features = self._point_size(name, in_features)

    def _point_size(self, name: str, value: int) -> int:
        size = as_count(name, value)
        if problem := self.manifold._shape_problem(torch.Size([size])):
            raise ValueError(f"{name}={size} does not suit {self.manifold!r}: {problem}")
        return size

    def _new_weight(self, *shape: int, device: Any, dtype: torch.dtype | None) -> nn.Parameter:
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"dtype must be a real floating-point type, such as float32; got {dtype}")
        return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

    def _draw_weight(self) -> Tensor:
        """Return a random weight from the distribution with which `nn.Linear` starts."""
        bound = math.prod(self.weight.shape[1:]) ** -0.5
        values = torch.empty(self.weight.shape, dtype=self.weight.dtype, device=self.weight.device)
        return values.uniform_(-bound, bound)

    def _place_at_origin(self, param: Tensor) -> None:
        origin = self.manifold.origin(param.shape, dtype=working_dtype(param.dtype), device=param.device)
        self._place(param, origin)

    @contextmanager
    def _upcast(self, x: Tensor) -> Iterator[tuple[Tensor, torch.dtype]]:
        """Check the input, switch autocast off, and yield the input in float32 at least, and the result's dtype.

        In half precision 1 - c|x|² has no digit left a few units from the origin.
        """
        name = type(self).__name__
        require_floats(self, "points", x)
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"{name} takes points whose last axis has size {self.in_features}; got shape {tuple(x.shape)}"
            )
        dtype = torch.promote_types(x.dtype, self.weight.dtype)
        with without_autocast(x.device):
            yield x.to(working_dtype(dtype)), dtype


class HyperbolicLayer(nn.Module):
    """A layer for points of any size, on `Lorentz` or a stereographic space. `dim` is the axis of their coordinates."""

    def __init__(self, manifold: Lorentz | Stereographic, dim: int = -1) -> None:
        super().__init__()
        require_kind(self, manifold, (Lorentz, PoincareBall, Stereographic))
        self.manifold, self.dim = manifold, as_integer("dim", dim)

    def reset_parameters(self, *, keep_manifold: bool = False) -> None:
        """Initialise a learned curvature, as is needed after `to_empty`, unless `keep_manifold` is set."""
        if not keep_manifold:
            _reset(self.manifold)

    def extra_repr(self) -> str:
        return "" if self.dim == -1 else f"dim={self.dim}"

    def _coordinates_last(self, x: Tensor, what: str) -> Tensor:
        require_floats(self, what, x)
        if not -x.ndim <= self.dim < x.ndim or x.shape[self.dim] == 0:
            raise ValueError(
                f"{type(self).__name__} takes {what} along dim={self.dim}; got shape {tuple(x.shape)}"
            )
        return x if self.dim == -1 else x.movedim(self.dim, -1)

    def _upcast(self, x: Tensor) -> Tensor:
        """Check the points, and return them in float32 at least, with their coordinates last."""
        x = self._coordinates_last(x, "points")
        if problem := self.manifold._shape_problem(x.shape):
            raise ValueError(f"{type(self).__name__} got points of size {x.shape[-1]}, but {problem}")
        return x if x.dtype == working_dtype(x.dtype) else self.manifold._widen(x)

    def _to_output(self, points: Tensor, dtype: torch.dtype) -> Tensor:
        """Undo `_upcast`: cast the points to `dtype`, and move their coordinates back to the axis `dim`."""
        return self._coordinates_back(rounded(self.manifold, points, dtype))

    def _coordinates_back(self, x: Tensor) -> Tensor:
        return x if self.dim == -1 else x.movedim(-1, self.dim)


def _reset(manifold: Any) -> None:
    for part in manifold.modules():
        if hasattr(part, "reset_parameters"):
            part.reset_parameters()


def require_kind(layer: nn.Module, manifold: Manifold, kinds: tuple[type[Manifold], ...]) -> None:
    if not isinstance(manifold, kinds):
        names = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"{type(layer).__name__} needs an instance of {names}; got {manifold!r}")
    refuse_batch(manifold, type(layer).__name__)


def require_floats(layer: nn.Module, what: str, x: Any) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{type(layer).__name__} takes {what} in a real floating-point tensor; got {found}")


def curvature_of(manifold: Lorentz | Stereographic, like: Tensor) -> Curvature:
    """Return the sectional curvature, in the precision of `like`."""
    if isinstance(manifold, Lorentz):
        return Curvature(-1 / manifold.number_for(like), -1)
    return manifold._curvature(like)


def result_dtype(x: Tensor) -> torch.dtype:
    """Return the output dtype of a layer with no weights: the input's, but float32 at least under autocast."""
    return working_dtype(x.dtype) if autocasts(x.device.type) else x.dtype


def rounded(manifold: Manifold, points: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast points to `dtype` in such a way that they stay on the manifold."""
    return points if points.dtype == dtype else manifold.cast(points, dtype)


def as_integer(name: str, value: Any) -> int:
    """Return a layer's size or axis. As in `torch.nn` it may be a tensor, such as `index.max() + 1`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number; got {value!r}")
    return operator.index(value)


def as_count(name: str, value: Any) -> int:
    if (count := as_integer(name, value)) < 1:
        raise ValueError(f"{name} must be 1 or more; got {count}")
    return count


def as_positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive, finite number; got {value!r}")
    return float(value)
