"""ManifoldTensor and ManifoldParameter."""

import copy
from collections.abc import Callable
from numbers import Integral
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from riemtorch.linalg.precision import full_precision
from riemtorch.tensors.protocol import ManifoldLike, manifold_of, require_manifold
from riemtorch.torch_private import make_subclass

HOOK_INSTALLERS: list[Callable[[], None]] = []
"""Functions that install global hooks. Higher layers add theirs, and each runs when a tensor is given a manifold."""


def install_hooks() -> None:
    for install in HOOK_INSTALLERS:
        install()


def narrows(old: torch.dtype, new: torch.dtype) -> bool:
    """Return whether a cast rounds real or complex numbers, so that it may take points off their manifold."""
    same_kind = (old.is_floating_point and new.is_floating_point) or (old.is_complex and new.is_complex)
    return same_kind and old != new and new.itemsize <= old.itemsize


def _keeping_manifold(cast: Any) -> Any:
    """Wrap a method such as `Tensor.to`, so that its result holds valid points.

    A `ManifoldTensor` keeps its manifold. A parameter gives a plain tensor, as `nn.Parameter` does.
    """

    def method(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        result = cast(self, *args, **kwargs)
        if result is self or not self.manifold.check_point(result):
            return result
        if narrows(self.dtype, result.dtype):
            result = self.manifold.cast(self.as_subclass(Tensor).to(result.device), result.dtype)
        if type(self) is not ManifoldTensor:
            return result
        labelled = result.as_subclass(ManifoldTensor)
        labelled.manifold = self.manifold
        return labelled

    return method


def _at_self(name: str) -> Any:
    """Return a method that calls the manifold's method of this name, with the tensor as the point."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.manifold, name)(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"Call the manifold's `{name}` with this tensor as the point."
    return method


class ManifoldTensor(Tensor):
    """A tensor that records the manifold on which its points lie.

    A change of dtype or device keeps the manifold, and keeps the points valid. Any other operation gives a plain
    tensor. Methods such as `expmap`, `retr` and `inner` call those of the manifold, with this tensor as the point.

    Args:
        data: The points, which are not projected. A tensor's memory is shared. Or sizes, as in
            `ManifoldTensor(8, 3, manifold=m)`, for a tensor of zeros to fill.
        *args: The remaining sizes, or after points `manifold` and `requires_grad` by position.
        manifold: The manifold. None means that of `data` if it has one, and otherwise `Euclidean()`.
        requires_grad: Whether autograd records operations on the tensor.
        device: The device to put it on. None keeps that of `data`.

    Examples:
        >>> x = rt.ManifoldTensor([3.0, 4.0], manifold=rt.Sphere()).proj_()
        >>> x.double()
        ManifoldTensor on Sphere(retraction='normalize') containing:
        tensor([0.6000, 0.8000], dtype=torch.float64)
        >>> x.dist(torch.tensor([-0.8, 0.6]))  # π/2
        tensor(1.5708)
    """

    manifold: Any
    default_manifold: ClassVar[Callable[[], ManifoldLike]]  # set by the manifolds package

    __torch_function__ = nn.Parameter.__torch_function__
    to, cpu, cuda = map(_keeping_manifold, (Tensor.to, Tensor.cpu, Tensor.cuda))
    half, bfloat16 = map(_keeping_manifold, (Tensor.half, Tensor.bfloat16))
    float, double = map(_keeping_manifold, (Tensor.float, Tensor.double))
    proju, inner, expmap, logmap = map(_at_self, ("proju", "inner", "expmap", "logmap"))
    retr, transp, unpack_tensor = map(_at_self, ("retr", "transp", "unpack_tensor"))
    retr_transp, transp_follow_retr = map(_at_self, ("retr_transp", "transp_follow_retr"))
    expmap_transp, transp_follow_expmap = map(_at_self, ("expmap_transp", "transp_follow_expmap"))

    def __new__(
        cls,
        data: Any = None,
        *args: Any,
        manifold: ManifoldLike | None = None,
        requires_grad: bool = False,
        device: torch.device | str | int | None = None,
    ) -> Self:
        if isinstance(data, (Integral, torch.Size)):  # torch 2.9 cannot trace a union
            data = torch.zeros(data if isinstance(data, torch.Size) else (int(data), *args), device=device)
        elif len(args) > 2 or (args and manifold is not None):
            raise TypeError(f"{cls.__name__} takes data, manifold and requires_grad, or else sizes")
        elif args:
            manifold, requires_grad = args if len(args) == 2 else (args[0], requires_grad)
        manifold, values = _choose_manifold(data, manifold), _as_values(data, device)
        manifold.assert_check_point(values)
        self = make_subclass(cls, values.detach(), requires_grad)
        self.manifold = manifold
        if not torch.compiler.is_compiling():
            install_hooks()  # an optimizer can step a plain `ManifoldTensor` too
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def proj_(self) -> Self:
        """Project the points onto the manifold in place, and return this tensor."""
        with torch.no_grad(), full_precision(self.device):
            self.copy_(self.manifold.projx(self))
        return self

    def dist(self, other: Any, p: Any = 2, **kwargs: Any) -> Tensor:
        """Return the manifold's distance to `other` if p is 2, and otherwise the p-norm of the difference."""
        return self.manifold.dist(self, other, **kwargs) if p == 2 else torch.dist(self, other, p, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        values = self.detach().requires_grad_(self.requires_grad)
        return f"{type(self).__name__} on {self.manifold!r} containing:\n{values!r}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if id(self) not in memo:
            clone = type(self)(self.detach().clone(), copy.deepcopy(self.manifold, memo), self.requires_grad)
            memo[id(self)] = clone
            vars(clone).update(copy.deepcopy(vars(self), memo))
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (self.detach(), self.manifold, self.requires_grad), vars(self)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)


class ManifoldParameter(ManifoldTensor, nn.Parameter):
    """A parameter that riemtorch's optimizers keep on its manifold.

    Args:
        data: The points. They are not projected here: call `proj_()`, or the first step does so with a warning.
        manifold: The manifold. None means that of `data` if it has one, as in
            `ManifoldParameter(Sphere().random(8, 3))`, and otherwise `Euclidean()`.
        requires_grad: Whether the parameter gets a gradient.

    Examples:
        >>> x = rt.ManifoldParameter(torch.tensor([1.0, 0.0]), rt.Sphere())
        >>> optimizer = rt.optim.RiemannianSGD([x], lr=0.5)
        >>> for _ in range(30):
        ...     optimizer.zero_grad()
        ...     (-x @ torch.tensor([0.6, 0.8])).backward()
        ...     _ = optimizer.step()
        >>> x.detach()
        tensor([0.6000, 0.8000])
    """

    _register: ClassVar[Callable[[Any, ManifoldLike], None]]  # set by table.py, which imports this class

    def __new__(
        cls, data: Any = None, manifold: ManifoldLike | None = None, requires_grad: bool = True
    ) -> Self:
        self = super().__new__(cls, data, manifold=manifold, requires_grad=requires_grad)
        self._register(self.manifold)
        return self


torch.serialization.add_safe_globals([ManifoldTensor, ManifoldParameter])

# Other subclasses, such as sharded and fake tensors, may have no memory of their own.
ORDINARY_TENSORS = frozenset({Tensor, nn.Parameter, ManifoldTensor, ManifoldParameter})


def _as_values(data: Any, device: torch.device | str | int | None) -> Tensor:
    if isinstance(data, Tensor):
        return data if device is None else data.detach().to(device)
    values = torch.as_tensor([] if data is None else data, device=device)
    return (
        values if values.is_floating_point() or values.is_complex() else values.to(torch.get_default_dtype())
    )


def _choose_manifold(data: Any, given: ManifoldLike | None) -> ManifoldLike:
    carried = manifold_of(data)
    if given is None:
        return ManifoldTensor.default_manifold() if carried is None else carried
    require_manifold(given)
    if carried is not None and not carried._shares_points_with(given):
        raise ValueError(
            f"the data lies on {carried!r}, but manifold={given!r} was given: "
            "leave out manifold=, or pass data.detach() to drop its manifold"
        )
    return given
