"""Observe what torch does to a module's parameters: conversions, loading and functional calls."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor, nn

from riemtorch.torch_private.lookup import HOOK_KEY, find, wrap_once

_registration_hooks = find("torch.nn.modules.module._global_parameter_registration_hooks", "constraints")


class WatchedParameters(dict[str, Any]):
    """Stands in for a module's dictionary of parameters, and tells a subclass what torch does to it.

    torch has no hook for a conversion or a functional call. So the first instance wraps the three functions
    in `_ACTIVITIES`, which then set `activity` while they run, and change nothing for other modules.
    Under Dynamo this is a plain dictionary.
    """

    activity: str | None = None

    def __init__(self, parameters: Any = ()) -> None:
        super().__init__(parameters)
        for path, wrap in _ACTIVITIES.items():
            wrap_once(path, "modules with constrained parameters", wrap)

    def settle(self, name: str) -> None:
        """Called when the entry may have been replaced, or swapped in place."""
        raise NotImplementedError

    def forget(self, name: str) -> None:
        """Called when the entry has been deleted."""
        raise NotImplementedError

    def lend(self, name: str, tensor: Tensor | None) -> None:
        """Called before a functional call puts its tensor here, or puts back what it found."""
        raise NotImplementedError

    def converting(self, name: str) -> AbstractContextManager[None]:
        """Return a context that surrounds the entry's conversion by `to`, `to_empty` and their kin."""
        raise NotImplementedError

    def before_load(self, *_: Any) -> None:
        """Called before `load_state_dict` copies into, assigns or swaps the entries."""
        raise NotImplementedError

    def after_load(self, *_: Any) -> None:
        """Called when `load_state_dict` has loaded the module and its children."""
        raise NotImplementedError

    @staticmethod
    def watch_registrations(hook: Callable[[nn.Module, str, Any], None]) -> None:
        """Set our one global hook, which torch calls before any module registers a parameter."""
        _registration_hooks[HOOK_KEY] = hook

    @classmethod
    def install(cls, module: nn.Module) -> Self | None:
        """Return the module's instance, made if need be. A scripted module, which has no dictionary, gets none."""
        present = module._parameters
        if isinstance(present, cls):
            return present
        if not isinstance(present, dict):
            return None
        table = vars(module)["_parameters"] = cls(present)
        module._load_state_dict_pre_hooks[HOOK_KEY] = table.before_load
        module._load_state_dict_post_hooks[HOOK_KEY] = table.after_load
        table.settle_all()
        return table

    def settle_all(self) -> None:
        for name in self:
            self.settle(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            super().__setitem__(name, value)
        elif self.activity == "functional call":
            self.lend(name, value)
            super().__setitem__(name, value)
        else:
            self.settle(name)
            super().__setitem__(name, value)
            self.settle(name)

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        self.forget(name)

    def items(self) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            if self.activity == "conversion":
                return self._converted_items()
            if self.activity != "loading":
                self.settle_all()  # a module that shares a parameter may have swapped it
        return super().items()

    def _converted_items(self) -> Iterator[tuple[str, Any]]:
        for name in list(self):
            with self.converting(name):
                yield name, self[name]


def _marking(activity: str) -> Callable[[Any], Any]:
    """Return a decorator for a function of a module, which sets `activity` on the module's table while it runs."""

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        def marked(module: Any, *args: Any, **kwargs: Any) -> Any:
            table = None if torch.compiler.is_dynamo_compiling() else getattr(module, "_parameters", None)
            if not isinstance(table, WatchedParameters):
                return function(module, *args, **kwargs)
            outer, table.activity = table.activity, activity
            try:
                return function(module, *args, **kwargs)
            finally:
                table.activity = outer

        return marked

    return wrap


_ACTIVITIES = {
    "torch.nn.Module._apply": _marking("conversion"),
    "torch.nn.Module._load_from_state_dict": _marking("loading"),
    "torch.nn.utils._named_member_accessor.swap_tensor": _marking("functional call"),
}
