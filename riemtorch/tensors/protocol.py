"""What this layer knows of a manifold. The manifolds import it, so it cannot import them."""

from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor


class ManifoldLike(Protocol):
    is_riemtorch_manifold: ClassVar[bool]
    ndim: int

    def projx(self, x: Tensor) -> Tensor: ...

    def assert_check_point(self, x: Tensor) -> None: ...

    def adopt(self, param: Tensor) -> None: ...

    def release(self, param: Tensor) -> None: ...

    def for_weight(self, shape: torch.Size, axis: int = 0, blocks: int = 1) -> "ManifoldLike": ...


def is_manifold(candidate: object) -> bool:
    # Other libraries keep their manifolds under the same attribute name, with the same methods.
    return getattr(type(candidate), "is_riemtorch_manifold", False)


def require_manifold(candidate: object) -> None:
    if not is_manifold(candidate):
        raise TypeError(
            f"manifold must be an instance of riemtorch.Manifold, such as Sphere(); got {candidate!r}"
        )


def manifold_of(tensor: Tensor | None) -> Any:
    """The manifold that a tensor is constrained to, or None for a plain tensor.

    Prefer this to `isinstance(p, ManifoldParameter)`, which can be False under `torch.compile`.
    """
    manifold = getattr(tensor, "manifold", None)
    return manifold if is_manifold(manifold) else None
