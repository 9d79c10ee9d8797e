"""A module's record of which of its parameters lie on which manifold.

Casts, `to_empty`, loading by assignment and FSDP put a new, plain parameter in the old one's place.
Only the owning module outlives that, so it keeps the record, and attaches the manifold to the new one.
Pickled modules name `ParameterTable` by this path.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from riemtorch.tensors import shards
from riemtorch.tensors.protocol import ManifoldLike, manifold_of
from riemtorch.tensors.tensor import ManifoldParameter, ManifoldTensor, install_hooks, narrows
from riemtorch.torch_private import own_parameters
from riemtorch.torch_private.parameters import WatchedParameters


def attach_manifold(param: Tensor, manifold: ManifoldLike) -> None:
    """Attach the manifold to this parameter, in place. A subclass, such as a sharded tensor, keeps its class."""
    if type(param) is nn.Parameter:
        param.__class__ = ManifoldParameter
    vars(param)["manifold"] = manifold
    register_constraint(param, manifold)


def detach_manifold(param: Tensor) -> None:
    """Detach the parameter from its manifold, in place."""
    if (manifold := manifold_of(param)) is not None:
        manifold._untrack_points(param)
        del vars(param)["manifold"]
        if type(param) is ManifoldParameter:
            param.__class__ = nn.Parameter  # type: ignore[assignment]


class AttachedManifolds:
    """Lets constrained tensors pass for plain ones for a moment, without telling their manifolds."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._attached = [(param, type(param), manifold_of(param)) for param in params]

    def hide(self) -> None:
        for param, kind, _ in self._attached:
            vars(param).pop("manifold", None)
            if issubclass(kind, ManifoldTensor):
                param.__class__ = nn.Parameter if issubclass(kind, nn.Parameter) else Tensor

    def show(self) -> None:
        for param, kind, manifold in self._attached:
            param.__class__, vars(param)["manifold"] = kind, manifold


def register_constraint(param: Tensor, manifold: ManifoldLike) -> None:
    """Register the parameter with its manifold, and install the global hooks that constraints need."""
    ParameterTable.watch_registrations(_on_registration)
    install_hooks()
    manifold._track_points(param)


ManifoldParameter._register = register_constraint


def move_manifold_to(manifold: ManifoldLike, device: torch.device) -> None:
    """Move a fixed manifold to its points' device, or each step would copy a tensor such as a projector there.

    As a submodule it would move by itself, but add keys to the `state_dict`. It stays off the meta device,
    where its values would be lost.
    """
    if not isinstance(manifold, nn.Module) or next(manifold.parameters(), None) is not None:
        return
    if device.type != "meta" and not any(own.is_meta for own in manifold.buffers()):
        manifold.to(device)


class ParameterTable(WatchedParameters):
    """A module's dictionary of parameters, which also records the manifold of each constrained name."""

    def __init__(self, parameters: Any = (), manifolds: Any = ()) -> None:
        super().__init__(parameters)
        self.manifolds: dict[str, ManifoldLike] = dict(manifolds)
        self.displaced: dict[str, list[tuple[Tensor | None, Tensor | None]]] = {}
        """For each name, a stack with an entry for each functional call under way.

        An entry holds the tensor that the call replaced, and the call's own tensor if `lend` gave it a manifold.
        """
        self.before_loading: dict[str, ManifoldLike] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self), self.manifolds)

    def settle(self, name: str) -> None:
        """Record the entry's manifold, or attach the recorded one if the entry is a plain parameter."""
        param = self.get(name)
        if param is None or name in self.displaced:
            return
        if (manifold := manifold_of(param)) is not None:
            self.manifolds[name] = manifold
        elif hasattr(param, "manifold"):  # another library's
            self.forget(name)
        elif name in self.manifolds and isinstance(param, nn.Parameter):
            attach_manifold(param, self.manifolds[name])

    def forget(self, name: str) -> None:
        self.manifolds.pop(name, None)

    def lend(self, name: str, tensor: Tensor | None) -> None:
        """Give a functional call's tensor `.manifold`, which `forward` may read, and remove it afterwards."""
        displaced = self.displaced.setdefault(name, [])
        if displaced and tensor is displaced[-1][0]:
            _, borrower = displaced.pop()
            if borrower is not None:
                vars(borrower).pop("manifold", None)
            if not displaced:
                del self.displaced[name]
            return
        borrows = name in self.manifolds and tensor is not None and not hasattr(tensor, "manifold")
        if borrows:
            vars(tensor)["manifold"] = self.manifolds[name]
        displaced.append((self.get(name), tensor if borrows else None))

    @contextmanager
    def converting(self, name: str) -> Iterator[None]:
        """Let torch convert the entry as a plain parameter, then constrain the result."""
        self.settle(name)
        param = self.get(name)
        if param is None or (manifold := manifold_of(param)) is None:
            yield
            return
        # torch makes a parameter only from its own classes, and swaps none that is weakly referenced.
        detach_manifold(param)
        old = param.data  # a view would stop torch from swapping it
        try:
            yield
            if self[name].device != old.device:
                move_manifold_to(manifold, self[name].device)
        finally:
            attach_manifold(param, manifold)  # if it has been replaced, another module may still hold it
            self.settle(name)
        _round_to_valid_points(self[name], old, manifold)

    def before_load(self, *_: Any) -> None:
        """Note the manifolds, and make the entries plain if torch is going to swap them."""
        self.settle_all()
        self.before_loading = dict(self.manifolds)
        if torch.__future__.get_swap_module_params_on_conversion():
            for name in self.manifolds:
                if self.get(name) is not None:
                    detach_manifold(self[name])

    def after_load(self, *_: Any) -> None:
        """Constrain the entries again. The module's own manifold replaces a copy that an assigned parameter brings."""
        self.settle_all()
        for name, ours in self.before_loading.items():
            brought = manifold_of(self.get(name))
            if brought is not None and brought is not ours and brought._shares_points_with(ours):
                detach_manifold(self[name])
                attach_manifold(self[name], ours)
                self.settle(name)
            if brought is not None:
                move_manifold_to(self.manifolds[name], self[name].device)
        self.before_loading = {}


@torch.no_grad()
def _round_to_valid_points(param: Tensor, old: Tensor, manifold: Any) -> None:
    """Redo a narrowing cast with the manifold's own. Rounding each entry by itself can leave a ball, or overflow."""
    if narrows(old.dtype, param.dtype) and not (manifold._is_flat or param.is_meta or old.is_meta):
        shards.assign(param, manifold.cast(shards.whole(old).to(param.device), param.dtype))


def remember_manifolds(module: nn.Module) -> nn.Module:
    """Record the manifold of every parameter in each module that holds it, and return `module`.

    Assigning a parameter and `constrain` do so already. It is needed for a weight that was tied
    outside the module given to `constrain`.

    Args:
        module: The model, whose submodules are all visited.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
        >>> model[1].weight = model[0].weight
        >>> _ = rt.constrain(model[0], "weight", rt.Sphere())
        >>> model = rt.remember_manifolds(model).to("meta")
        >>> isinstance(model[1].weight.manifold, rt.Sphere)
        True
    """
    for part in module.modules():
        for name, param in part.named_parameters(recurse=False, remove_duplicate=False):
            if manifold_of(param) is not None and (table := ParameterTable.install(part)) is not None:
                table.settle(name)
    return module


def drop_constraint(module: nn.Module, param: Tensor) -> None:
    """Make it a plain parameter, in all places where `module` holds it."""
    for table in map(own_parameters, module.modules()):
        if isinstance(table, ParameterTable):
            for name in [name for name in table if table[name] is param]:
                table.forget(name)
    detach_manifold(param)


def _on_registration(module: nn.Module, name: str, param: Tensor | None) -> None:
    """Give a module its table at its first constrained parameter, and check what replaces a constrained one."""
    if manifold_of(param) is not None:
        ParameterTable.install(module)
        return
    table = own_parameters(module)
    if not isinstance(table, ParameterTable) or param is None or hasattr(param, "manifold"):
        return
    table.settle(name)
    if name not in table.manifolds:
        return
    try:
        if nn.parameter.is_lazy(param):
            raise ValueError("it has no shape yet")
        table.manifolds[name].assert_check_point(param)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"{type(module).__name__}.{name} is constrained, and the new parameter would be too, but {error}. "
            f"Call riemtorch.unconstrain(module, {name!r}) first, or assign a ManifoldParameter"
        ) from None
