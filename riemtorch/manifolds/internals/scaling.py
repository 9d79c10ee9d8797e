"""How a manifold's methods change when `Scaled` multiplies its distances."""

from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

Method = TypeVar("Method", bound=Callable[..., Any])


class ScalingInfo:
    """How `Scaled` converts the lengths that a manifold's own method takes and returns.

    A method that returns a length has `ScalingInfo(1)`, and one that takes a length u has `ScalingInfo(u=-1)`.

    Args:
        *results: For each result in order, the power of the scale that multiplies it.
        **kwargs: By an argument's name, the power of the scale that multiplies it before the call.

    Examples:
        >>> from riemtorch.manifolds.base import ScalingInfo
        >>> class Globe(rt.Sphere):
        ...     __scaling__ = rt.Sphere.__scaling__.copy()
        ...
        ...     @__scaling__(ScalingInfo(1))
        ...     def to_pole(self, x):
        ...         return x[..., -1].acos()
        >>> round(rt.Scaled(Globe(), 2.0).to_pole(torch.tensor([1.0, 0.0])).item(), 4)  # twice π/2
        3.1416
    """

    NotCompatible: ClassVar[Any] = object()
    """In place of an instance, for a method that no power makes right."""

    def __init__(self, *results: float, **kwargs: float) -> None:
        self.results, self.kwargs = results, kwargs


class ScalingStorage(dict[str, ScalingInfo]):
    """A class's `ScalingInfo` by method name. A subclass copies it, and decorates its own methods with it."""

    def __call__(self, scaling_info: ScalingInfo, *aliases: str) -> Callable[[Method], Method]:
        def register(method: Method) -> Method:
            self.update(dict.fromkeys((method.__name__, *aliases), scaling_info))
            return method

        return register

    def copy(self) -> Self:
        return type(self)(self)


USUAL_SCALING = ScalingStorage(
    (name, info)
    for names, info in {
        "dist vector_dist logmap dist0 dist2plane logmap0 logmap0back": ScalingInfo(1),
        "dist2": ScalingInfo(2),
        "retr expmap retr_transp expmap_transp transp_follow_retr transp_follow_expmap": ScalingInfo(u=-1),
        "expmap0": ScalingInfo(u=-1),
        "geodesic_unit": ScalingInfo(t=-1),
        "random random_normal wrapped_normal": ScalingInfo(std=-1),
        "mobius_fn_apply mobius_fn_apply_chain": ScalingInfo.NotCompatible,
    }.items()
    for name in names.split()
)
