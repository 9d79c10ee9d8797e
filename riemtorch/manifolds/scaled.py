"""A manifold with all its distances multiplied by one number."""

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import torch
from torch import Tensor

from riemtorch.manifolds.base import Manifold
from riemtorch.manifolds.internals.scaling import ScalingInfo
from riemtorch.manifolds.internals.tunable import AS_IS, LOGARITHM, Number, Tunable, refuse_batch
from riemtorch.tensors import ManifoldTensor
from riemtorch.tensors.protocol import require_manifold

_UNCHANGED = ScalingInfo()
_LENGTH_FIRST = ("expmap0", "geodesic_unit")  # whatever a subclass calls that argument


def _times_scale(name: str, power: int = 0) -> Any:
    """Return a method that calls the base's, and multiplies the result by the scale to this power."""

    def method(self: "Scaled", *args: Any, **options: Any) -> Any:
        result = getattr(self.base, name)(*args, **options)
        return result * self.number_for(result) ** power if power else result

    method.__name__ = name
    return method


def _along_tangent(name: str) -> Any:
    """Return a method that calls the base's with the tangent u divided by the scale."""

    def method(self: "Scaled", x: Tensor, u: Tensor, *args: Any, **options: Any) -> Any:
        return getattr(self.base, name)(x, u / self.number_for(u), *args, **options)

    method.__name__ = name
    return method


class Scaled(Tunable):
    """A manifold with the points of another, and all distances multiplied by `scale`.

    Tangents are in units of the new length: `inner` is the base's, `logmap` is `scale` times the base's, and the
    retraction is the base's along u/scale. The base's other methods are available too, scaled as its `__scaling__`
    says.

    Args:
        manifold: The manifold to scale, which becomes the attribute `base`.
        scale: A positive number.
        learnable: Whether the scale is a parameter of this module, to be trained. It stays positive.

    Examples:
        >>> x, y = torch.eye(2)
        >>> rt.Scaled(rt.Sphere(), 2.0).dist(x, y)  # 2·π/2
        tensor(3.1416)
    """

    _no_matrix_products = True
    symbol, takes_batch = "scale", False
    settings = ("scale",)
    encodings: ClassVar = {"_scale": AS_IS, "_log_scale": LOGARITHM}

    def __init__(self, manifold: Manifold, scale: Number = 1.0, learnable: bool = False) -> None:
        require_manifold(manifold)
        refuse_batch(manifold, "Scaled")
        super().__init__(scale, learnable)
        self.base, self.ndim = manifold, manifold.ndim
        self.compact, self.reversible = manifold.compact, manifold.reversible
        self.allows_real, self.allows_complex = manifold.allows_real, manifold.allows_complex

    projx, proju, refit, cast, interpolate = map(
        _times_scale, ("projx", "proju", "refit", "cast", "interpolate")
    )
    _widen, _starting_points = map(_times_scale, ("_widen", "_starting_points"))
    inner, component_inner, norm, transp = map(_times_scale, ("inner", "component_inner", "norm", "transp"))
    to_frame, from_frame, _project_frame = map(_times_scale, ("to_frame", "from_frame", "_project_frame"))
    _point_defect, _tangent_defect = map(_times_scale, ("_point_defect", "_tangent_defect"))
    _point_problem, _tangent_problem = map(_times_scale, ("_point_problem", "_tangent_problem"))
    _check_shape = _times_scale("_check_shape")
    _shape_problem, pack_point, unpack_tensor = map(
        _times_scale, ("_shape_problem", "pack_point", "unpack_tensor")
    )
    egrad2rgrad, _egrad2frame = _times_scale("egrad2rgrad", -1), _times_scale("_egrad2frame", -1)
    logmap, toward_origin = _times_scale("logmap", 1), _times_scale("toward_origin", 1)
    dist, cdist, dist2 = _times_scale("dist", 1), _times_scale("cdist", 1), _times_scale("dist2", 2)
    retr, expmap, acc, _velocity = map(_along_tangent, ("retr", "expmap", "acc", "_velocity"))
    retr_transp, expmap_transp = map(_along_tangent, ("retr_transp", "expmap_transp"))

    scale = property(lambda self: self.number)
    log_scale = property(
        lambda self: (
            torch.as_tensor(self.number, device=self.device).log() if self._fixed else self._log_scale
        )
    )
    _has_frame = property(lambda self: self.base._has_frame)
    _has_origin = property(lambda self: self.base._has_origin)
    retraction_order = property(lambda self: self.base.retraction_order)

    @property
    def _stacking_key(self) -> Hashable:
        return super()._stacking_key, self.base._stacking_key

    def __repr__(self) -> str:
        return f"Scaled({self.base!r}, {self.extra_repr()})"

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "base":
                raise
        if self._unscaled.__scaling__.get(name) is ScalingInfo.NotCompatible:
            raise AttributeError(
                f"{name} would ignore the scale: compose expmap0 and logmap0, or call it on .base"
            )
        found = getattr(self._unscaled, name)
        return functools.partial(self._forward, name) if inspect.ismethod(found) else found

    def geodesic_flow(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        y, tangent = self.base.geodesic_flow(x, u / self.number_for(u))
        return y, tangent * self.number_for(tangent)

    def _track_points(self, param: Tensor) -> None:
        self.base._track_points(param)  # the scale moves no point

    def random(self, *size: Any, **options: Any) -> ManifoldTensor:
        return self._forward("random", *size, **options)

    def origin(self, *size: Any, **options: Any) -> ManifoldTensor:
        return self._forward("origin", *size, **options)

    @property
    def _unscaled(self) -> Manifold:
        return self.base._unscaled if isinstance(self.base, Scaled) else self.base

    def _forward(self, name: str, /, *args: Any, **options: Any) -> Any:
        info, given = self._unscaled.__scaling__.get(name, _UNCHANGED), list(args)
        for key, power in info.kwargs.items():
            position, default = (
                (0, None) if name in _LENGTH_FIRST else _place_of(key, getattr(self._unscaled, name))
            )
            if key not in options and position is not None and position < len(given):
                given[position] = self._times(given[position], power)
            elif (value := options.get(key, default)) is not None:
                options[key] = self._times(value, power)
        result = getattr(self.base, name)(*given, **options)
        if isinstance(result, tuple) and info.results:
            powers = itertools.chain(info.results, itertools.repeat(0))
            return tuple(map(self._times, result, powers))
        if info.results:
            return self._times(result, info.results[0])
        return ManifoldTensor(result.detach(), self) if isinstance(result, ManifoldTensor) else result

    def _times(self, value: Any, power: float) -> Any:
        if not power or value is None:
            return value
        is_real = isinstance(value, Tensor) and value.is_floating_point()
        return value * (self.number_for(value) if is_real else self.number) ** power


def _place_of(key: str, method: Callable[..., Any]) -> tuple[int | None, Any]:
    """Return an argument's position and default, each None if it has none."""
    parameters = inspect.signature(method).parameters
    if (found := parameters.get(key)) is None:
        return None, None
    position = None if found.kind is found.KEYWORD_ONLY else list(parameters).index(key)
    return position, None if found.default is found.empty else found.default
