"""Look through wrappers to the manifold inside."""

from riemtorch.manifolds import Manifold, Scaled
from riemtorch.manifolds.views import View


def canonical_manifold(manifold: Manifold) -> Manifold:
    """The manifold without `Scaled`, and without the reshaping that `constrain` may have added."""
    while isinstance(manifold, Scaled | View):
        manifold = manifold.base
    return manifold


def ismanifold(instance: object, cls: type[Manifold]) -> bool:
    """Whether `instance` is a manifold of this class, possibly wrapped."""
    if not (isinstance(cls, type) and issubclass(cls, Manifold)):
        raise TypeError(f"cls must be a subclass of riemtorch.Manifold; got {cls!r}")
    return isinstance(instance, Manifold) and (
        isinstance(instance, cls) or isinstance(canonical_manifold(instance), cls)
    )
