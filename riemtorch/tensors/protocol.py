"""The part of a manifold's interface that this package uses. `manifolds` imports it, so it cannot import them."""

from typing import Any, ClassVar, Protocol

from torch import Tensor


class ManifoldLike(Protocol):
    _is_riemtorch_manifold: ClassVar[bool]
    ndim: int

    def projx(self, x: Tensor) -> Tensor: ...

    def assert_check_point(self, x: Tensor) -> None: ...

    def _track_points(self, param: Tensor) -> None: ...

    def _untrack_points(self, param: Tensor) -> None: ...


def is_manifold(candidate: object) -> bool:
    # Duck typing is not enough: other libraries' tensors also have a `manifold`, with the same methods.
    return getattr(type(candidate), "_is_riemtorch_manifold", False)


def require_manifold(candidate: object) -> None:
    if not is_manifold(candidate):
        raise TypeError(
            f"manifold must be an instance of riemtorch.Manifold, such as Sphere(); got {candidate!r}"
        )


def manifold_of(tensor: Tensor | None) -> Any:
    """Return the manifold that a tensor is constrained to, or None for a plain tensor.

    Prefer this to `isinstance(p, ManifoldParameter)`, which can be False under `torch.compile`.

    Args:
        tensor: A tensor or parameter, or None, as a missing bias is.

    Examples:
        >>> point = rt.ManifoldParameter(torch.tensor([0.6, 0.8]), rt.Sphere())
        >>> rt.manifold_of(point), rt.manifold_of(torch.zeros(2))
        (Sphere(retraction='normalize'), None)
    """
    manifold = getattr(tensor, "manifold", None)
    return manifold if is_manifold(manifold) else None
