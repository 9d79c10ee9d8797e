"""A user's function of tensors or NumPy arrays, as an `Objective`."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from riemtorch.linalg.precision import widest_float
from riemtorch.optim.engine.params.member import Member, as_real, as_stored, settle_on_manifolds
from riemtorch.optim.solvers.objective import EuclideanHessian, Iterate, Objective, double_backward
from riemtorch.optim.solvers.space import Points, Space
from riemtorch.tensors import manifold_of
from riemtorch.tensors.protocol import require_manifold


class FunctionObjective(Objective):
    """The cost that `minimize` is given, with the same arguments.

    The user's functions get copies of the points, as tensors or arrays like x0, and so may change them.
    """

    def __init__(
        self,
        fun: Callable[..., Any],
        x0: Any,
        manifold: Any,
        args: Any = (),
        jac: Callable[..., Any] | bool | None = None,
        hessp: Callable[..., Any] | None = None,
        max_evaluations: float = math.inf,
    ) -> None:
        if not (
            callable(fun)
            and (callable(jac) or jac in (None, True, False))
            and (hessp is None or callable(hessp))
        ):
            raise TypeError("fun and hessp must be functions, and jac a function or True")
        is_sequence = isinstance(x0, list | tuple)
        self._several = isinstance(manifold, list | tuple) or (is_sequence and any(map(torch.is_tensor, x0)))
        given = list(x0) if self._several and is_sequence else [x0]
        manifolds = list(manifold) if isinstance(manifold, list | tuple) else [manifold] * len(given)
        if not given or len(given) != len(manifolds) or (self._several and not is_sequence):
            raise ValueError(f"with {len(manifolds)} manifolds, x0 must be a list of as many points")
        self._numpy = not any(map(torch.is_tensor, given))
        if self._numpy and not jac:
            raise ValueError(
                "NumPy has no autograd: pass jac=, the Euclidean gradient, or make x0 a torch tensor"
            )
        names = [f"x0[{i}]" for i in range(len(given))] if self._several else ["x0"]
        members = list(map(_member, given, manifolds, names))
        super().__init__(Space(members), max_evaluations)
        self._params = [member.param for member in members]
        self._fun, self._jac, self._hessp = fun, jac, hessp
        self._args = args if isinstance(args, tuple) else (args,)

    def start(self) -> Iterate:
        members = self.space.members
        settle_on_manifolds([member for member in members if member.needs_point_check])
        return self.at(list(map(_interior_start, members)))

    @contextmanager
    def threads(self) -> Iterator[None]:
        """Limit torch to one thread if the cost uses NumPy, whose idle threads spin on the same cores."""
        usual = torch.get_num_threads()
        if not self._numpy or usual == 1:
            yield
            return
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(usual)

    def for_user(self, x: Points) -> Any:
        """Return a copy of the points in the form of x0."""
        parts = list(map(_as_array if self._numpy else _as_tensor, x, self._params))
        return parts if self._several else parts[0]

    def compute(self, x: Points) -> tuple[float, Points]:
        if not self._jac:
            value, _, gradients = self._differentiate(x, keep_graph=False)
            return value, list(map(as_real, gradients))
        with torch.enable_grad():  # the function may use autograd itself
            value = self._fun(self.for_user(x), *self._args)
            if callable(self._jac):
                gradient = self._jac(self.for_user(x), *self._args)
            elif isinstance(value, tuple | list) and len(value) == 2:
                value, gradient = value
            else:
                raise ValueError("with jac=True, fun must return the cost and its gradient")
        return _number(value), self._from_user(gradient, "jac")

    def call(self, function: Callable[..., Any], x: Points, tangents: Points, name: str) -> Points:
        given = self.for_user(x), self.for_user(tangents)
        with torch.enable_grad():
            found = function(*given, *self._args)
        return self._from_user(found, name)

    def exact_hessian(self, x: Points) -> EuclideanHessian | None:
        if (hessp := self._hessp) is not None:
            return lambda u: self.call(hessp, x, u, "hessp")
        if self._jac:
            return None
        self.count_evaluation()
        return double_backward(*self._differentiate(x, keep_graph=True)[1:])

    @torch.enable_grad()
    def _differentiate(self, x: Points, keep_graph: bool) -> tuple[float, list[Tensor], list[Tensor]]:
        given = self.for_user(x)
        leaves = [leaf.requires_grad_() for leaf in (given if self._several else [given])]
        cost = self._fun(given, *self._args)
        if not math.isfinite(value := _number(cost)):
            return value, leaves, list(map(torch.zeros_like, leaves))
        found: Any = [None]
        if isinstance(cost, Tensor) and cost.requires_grad:
            found = torch.autograd.grad(cost, leaves, create_graph=keep_graph, allow_unused=True)
        if all(gradient is None for gradient in found):
            raise ValueError(
                "autograd cannot trace fun's result to x: use no item(), detach() or NumPy, or pass jac="
            )
        pairs = zip(leaves, found, strict=True)
        return value, leaves, [torch.zeros_like(leaf) if g is None else g.to_dense() for leaf, g in pairs]

    def _from_user(self, result: Any, source: str) -> Points:
        return read_arrays(result if self._several else [result], self._params, source)


def read_arrays(given: Any, params: list[Tensor], source: str) -> Points:
    """Return real copies of a user's function's results, which must match the parameters in number and shape."""
    parts = list(given) if np.iterable(given) else [given]
    if len(parts) != len(params):
        raise ValueError(f"{source} gave {len(parts)} arrays, and x has {len(params)}")
    return list(map(_derivative, parts, params, itertools.repeat(source)))


def _as_tensor(x: Tensor, like: Tensor) -> Tensor:
    return as_stored(x.clone(), like)


def _as_array(x: Tensor, like: Tensor) -> np.ndarray:
    return as_stored(x, like).numpy().copy()


def _derivative(given: Any, like: Tensor, source: str) -> Tensor:
    tensor = _own_tensor(given, source)
    if tensor.shape != like.shape:
        raise ValueError(f"{source} gave shape {tuple(tensor.shape)}, and x has {tuple(like.shape)}")
    if tensor.is_complex() and not like.is_complex():
        raise ValueError(
            f"{source} gave complex numbers for a real x: make x0 complex, or take the real part"
        )
    return as_real(tensor.to(like))


def _member(x: Any, manifold: Any, name: str) -> Member:
    if manifold is not None:
        require_manifold(manifold)
    own = _own_tensor(x, name)
    own = own if own.is_floating_point() or own.is_complex() else own.to(widest_float(own.device))
    vars(own)["manifold"] = manifold_of(x) if manifold is None else manifold
    return Member(own, name, whole_tensors=True)


def _own_tensor(given: Any, name: str) -> Tensor:
    if isinstance(given, Tensor):
        return given.detach().clone()
    array = np.array(given, order="C")
    if array.dtype.kind not in "biufc":
        raise ValueError(f"{name}: expected a tensor or a dense array of numbers; got {given!r:.80}")
    return torch.from_numpy(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder()))


def _number(cost: Any) -> float:
    value = cost.detach() if isinstance(cost, Tensor) else np.asarray(cost)
    if math.prod(value.shape) != 1 or not isinstance(number := value.item(), int | float):
        raise ValueError(f"fun must return one real number; got {cost!r:.80}")
    return float(number)


def _interior_start(member: Member) -> Tensor:
    """Return the starting point, projected into the interior if it has an entry of 0.

    A start such as a simplex's vertex passes the point check, but a cost that clamps it has no slope there.
    """
    x = member.point()
    return x if member.flat or member.manifold.compact or x.all() else member.manifold.projx(x)
