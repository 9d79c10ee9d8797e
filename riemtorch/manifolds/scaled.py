"""A manifold with all its distances multiplied by one number."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import torch
from torch import Tensor

from riemtorch.manifolds.base import Manifold
from riemtorch.manifolds.tunable import AS_IS, LOGARITHM, Number, Tunable
from riemtorch.tensors import ManifoldTensor
from riemtorch.tensors.protocol import require_manifold

# For methods that only some manifolds have: the argument that is a length, and whether the result is one.
_LENGTH_ARGUMENTS = {
    "expmap0": "u",
    "geodesic_unit": "t",
    "random": "std",
    "random_normal": "std",
    "wrapped_normal": "std",
}
_LENGTH_RESULTS = frozenset({"dist0", "dist2plane", "logmap0", "logmap0back"})
_REFUSED = frozenset({"mobius_fn_apply", "mobius_fn_apply_chain"})


def _times_scale(name: str, power: int = 0) -> Any:
    def method(self: "Scaled", x: Tensor, *args: Any, **options: Any) -> Any:
        result = getattr(self.base, name)(x, *args, **options)
        return result * self.number_for(result) ** power if power else result

    method.__name__ = name
    return method


def _along_tangent(name: str) -> Any:
    def method(self: "Scaled", x: Tensor, u: Tensor, *args: Any, **options: Any) -> Any:
        return getattr(self.base, name)(x, u / self.number_for(u), *args, **options)

    method.__name__ = name
    return method


class Scaled(Tunable):
    """The points of `manifold`, with distances `scale` times as long.

    Tangents are in units of the new length: `inner` is the base's, `logmap` is `scale` times the
    base's, and the retraction is the base's along u/scale. The base's other methods are there too.
    """

    _no_matrix_products = True
    symbol = "scale"
    settings = ("scale",)
    encodings: ClassVar = {"_scale": AS_IS, "_log_scale": LOGARITHM}

    def __init__(self, manifold: Manifold, scale: Number = 1.0, learnable: bool = False) -> None:
        require_manifold(manifold)
        super().__init__(scale, learnable)
        self.base, self.ndim = manifold, manifold.ndim
        self.compact, self.reversible = manifold.compact, manifold.reversible
        self.allows_real, self.allows_complex = manifold.allows_real, manifold.allows_complex

    projx, proju, refit, cast, interpolate = map(
        _times_scale, ("projx", "proju", "refit", "cast", "interpolate")
    )
    widen = _times_scale("widen")
    inner, component_inner, norm, transp = map(_times_scale, ("inner", "component_inner", "norm", "transp"))
    to_frame, from_frame, project_frame = map(_times_scale, ("to_frame", "from_frame", "project_frame"))
    point_defect, tangent_defect = map(_times_scale, ("point_defect", "tangent_defect"))
    shape_problem, pack_point, unpack_tensor = map(
        _times_scale, ("shape_problem", "pack_point", "unpack_tensor")
    )
    egrad2rgrad, egrad2frame = _times_scale("egrad2rgrad", -1), _times_scale("egrad2frame", -1)
    logmap, toward_origin = _times_scale("logmap", 1), _times_scale("toward_origin", 1)
    dist, cdist, dist2 = _times_scale("dist", 1), _times_scale("cdist", 1), _times_scale("dist2", 2)
    retr, expmap, acc, velocity = map(_along_tangent, ("retr", "expmap", "acc", "velocity"))
    retr_transp, expmap_transp = map(_along_tangent, ("retr_transp", "expmap_transp"))

    scale = property(lambda self: self.number)
    log_scale = property(lambda self: torch.as_tensor(self.number, device=self.device).log())
    has_frame = property(lambda self: self.base.has_frame)
    has_origin = property(lambda self: self.base.has_origin)
    retraction_order = property(lambda self: self.base.retraction_order)

    @property
    def geometry(self) -> Hashable:
        return super().geometry, self.base.geometry

    def __repr__(self) -> str:
        return f"Scaled({self.base!r}, {self.extra_repr()})"

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "base":
                raise
        if name in _REFUSED:
            raise AttributeError(
                f"{name} would ignore the scale: compose expmap0 and logmap0, or call it on .base"
            )
        found = getattr(self.base, name)
        return functools.partial(self._forward, name, found) if inspect.ismethod(found) else found

    def geodesic_flow(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        y, tangent = self.base.geodesic_flow(x, u / self.number_for(u))
        return y, tangent * self.number_for(tangent)

    def adopt(self, param: Tensor) -> None:
        self.base.adopt(param)  # the scale moves no point

    def random(self, *size: Any, **options: Any) -> ManifoldTensor:
        return self._forward("random", self.base.random, *size, **options)

    def origin(self, *size: Any, **options: Any) -> ManifoldTensor:
        return self._forward("origin", self.base.origin, *size, **options)

    def _forward(self, name: str, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if name in ("expmap0", "geodesic_unit") and args:
            args = (args[0] / self.number, *args[1:])
        elif (length := _LENGTH_ARGUMENTS.get(name)) in options:
            options[length] = options[length] / self.number
        elif length == "std" and "std" in (parameters := inspect.signature(method).parameters):
            options["std"] = parameters["std"].default / self.number
        result = method(*args, **options)
        if name in _LENGTH_RESULTS:
            return result * self.number_for(result)
        return ManifoldTensor(result.detach(), self) if isinstance(result, ManifoldTensor) else result
