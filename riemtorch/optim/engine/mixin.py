"""Bases for an optimizer whose own `step` does the geometry."""

from typing import Any, ClassVar

import torch

from riemtorch.manifolds import Euclidean
from riemtorch.tensors.projection import project_parameter_


class Stabilizing:
    """The `stabilize` methods of optimizers, solvers and samplers.

    `_default_manifold` is the manifold of a plain parameter, for subclasses written against geoopt.

    Examples:
        >>> x = rt.ManifoldParameter(torch.tensor([1.0, 0.0]), manifold=rt.Sphere())
        >>> optimizer = rt.optim.RiemannianSGD([x], lr=0.1)
        >>> _ = x.data.mul_(2)
        >>> optimizer.stabilize()
        >>> x.tolist()
        [1.0, 0.0]
    """

    _default_manifold: ClassVar = Euclidean()
    param_groups: list[dict[str, Any]]

    def stabilize_group(self, group: dict[str, Any]) -> None:
        """Project the group's parameters onto their manifolds."""
        for param in group["params"]:
            project_parameter_(param)

    def stabilize(self) -> None:
        """Call `stabilize_group` for every group."""
        for group in self.param_groups:
            self.stabilize_group(group)


class OptimMixin(Stabilizing):
    """A base class for an optimizer whose own `step` calls the manifolds' methods.

    List it before the torch optimizer. The step then finds the points and their Euclidean gradients as they are.
    A class with no step of its own is made Riemannian like any other torch optimizer.

    Args:
        *args: For the torch optimizer.
        stabilize: Becomes an option of each group, for the step to act on: usually the steps between projections.
        **kwargs: For the torch optimizer.

    Examples:
        >>> from riemtorch.optim.mixin import OptimMixin
        >>> class Descent(OptimMixin, torch.optim.SGD):
        ...     @torch.no_grad()
        ...     def step(self):
        ...         for group in self.param_groups:
        ...             for x in group["params"]:
        ...                 x.copy_(x.manifold.retr(x, -group["lr"] * x.manifold.egrad2rgrad(x, x.grad)))
        >>> x = rt.ManifoldParameter(torch.tensor([1.0, 0.0]), manifold=rt.Sphere())
        >>> x.grad = torch.tensor([0.0, -0.75])
        >>> Descent([x], lr=1.0).step()
        >>> [round(entry, 3) for entry in x.tolist()]
        [0.8, 0.6]
    """

    _stabilize: int | None = None
    defaults: dict[str, Any]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        mixins = [kind for kind in cls.__mro__ if not issubclass(kind, torch.optim.Optimizer)]
        if "keeps_constraints" not in vars(cls) and any("step" in vars(kind) for kind in (cls, *mixins)):
            cls.keeps_constraints = True  # type: ignore[attr-defined]

    def __init__(self, *args: Any, stabilize: int | None = None, **kwargs: Any) -> None:
        self._stabilize = stabilize
        super().__init__(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, with `stabilize` among its options."""
        self.defaults.setdefault("stabilize", self._stabilize)
        super().add_param_group(param_group)  # type: ignore[misc]


class SparseMixin:
    """A base class that refuses parameters other than matrices, for a step that indexes a sparse gradient's rows.

    Examples:
        >>> from riemtorch.optim.mixin import SparseMixin
        >>> class RowSGD(SparseMixin, torch.optim.SGD):
        ...     pass
        >>> RowSGD([torch.zeros(3, requires_grad=True)])
        Traceback (most recent call last):
        ValueError: RowSGD steps the rows of matrices; got shape (3,)
    """

    param_groups: list[dict[str, Any]]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, or raise ValueError if one of its parameters is not a matrix."""
        super().add_param_group(param_group)  # type: ignore[misc]
        if shapes := [tuple(param.shape) for param in param_group["params"] if param.ndim != 2]:
            self.param_groups.pop()
            raise ValueError(f"{type(self).__name__} steps the rows of matrices; got shape {shapes[0]}")
