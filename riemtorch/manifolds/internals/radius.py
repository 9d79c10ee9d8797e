"""Give a manifold a radius, while its formulas stay those of radius 1."""

import copy
import functools
import inspect
import math
from collections.abc import Callable
from numbers import Real
from typing import Any, TypeVar, cast

from riemtorch.linalg.precision import with_own_code
from riemtorch.manifolds.base import Manifold

Method = TypeVar("Method", bound=Callable[..., Any])


class WithRadius(Manifold):
    """The points of a unit manifold times `radius`, with the metric left as it is. See `at_radius`."""

    radius = 1.0
    _unit: Any = None
    """The same manifold with radius 1, or None if this is it."""

    def extra_repr(self) -> str:
        return (
            super().extra_repr().replace(", radius=1.0", "") if self._unit is None else super().extra_repr()
        )

    def _set_radius(self, radius: float) -> None:
        """Call this last in the constructor, since the unit manifold is a copy."""
        if isinstance(radius, bool) or not isinstance(radius, Real):
            raise TypeError(f"radius must be a number; got {radius!r}")
        if not 0 < float(radius) < math.inf:
            raise ValueError(f"radius must be positive and finite; got {radius!r}")
        if radius != 1:
            # A shallow copy shares the table of buffers, so it follows casts. As a submodule it would repeat them.
            vars(self)["_unit"] = copy.copy(self)
        self.radius = float(radius)


def at_radius(lengths: str, *powers: int) -> Callable[[Method], Method]:
    """Run a method on the unit manifold, with the arguments named in `lengths` divided by the radius.

    Each result is multiplied by the radius to its power in `powers`. With none, the result is left alone.
    An argument in which the method is linear needs neither.
    """
    names = lengths.split()

    def decorate(method: Method) -> Method:
        places = [i for i, name in enumerate(list(inspect.signature(method).parameters)[1:]) if name in names]

        def operation(self: WithRadius, *args: Any, **options: Any) -> Any:
            if self._unit is None:
                return method(self, *args, **options)
            r = self.radius
            result = method(
                self._unit,
                *[value / r if i in places else value for i, value in enumerate(args)],
                **{name: value / r if name in names else value for name, value in options.items()},
            )
            if len(powers) < 2:
                return result * r ** powers[0] if powers else result
            return tuple(part * r**k if k else part for part, k in zip(result, powers, strict=True))

        return cast(Method, functools.wraps(method)(with_own_code(operation, method.__name__)))

    return decorate
