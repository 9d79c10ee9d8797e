"""Find out what a subclass of a manifold has replaced, so that inherited methods respect it."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, cast

from riemtorch.linalg.precision import with_own_code

Method = TypeVar("Method", bound=Callable[..., Any])

# Ignoring a subclass's version of one of these hooks could give a wrong result, so the old name is refused.
# The defaults of the other renamed hooks are right for any subclass, which may use their old names freely.
_RENAMED_HOOKS = {
    "geometry": "_stacking_key",
    "for_weight": "_takes_weight_as_stored",
    "velocity": "_velocity",
    "has_origin": "_has_origin",
    "has_frame": "_has_frame",
    "egrad2frame": "_egrad2frame",
    "project_frame": "_project_frame",
    "shape_problem": "_shape_problem",
    "point_defect": "_point_defect",
    "tangent_defect": "_tangent_defect",
}


def overrides(manifold: object, parent: type, *methods: str) -> bool:
    """Return whether the manifold's class replaces any of these methods of `parent`."""
    for name in methods:  # noqa: SIM110 (a generator takes longer, and steps ask this)
        if getattr(type(manifold), name) is not getattr(parent, name):
            return True
    return False


def shortcut_for(*skipped: str) -> Callable[[Method], Method]:
    """Mark a formula that skips these methods, such as a joint one for `retr` and `transp`.

    In a subclass that replaces any of them, the parent class's general method runs instead, which calls them.
    The choice is made at each call, since a subclass may also reach the formula through `super()`.
    Put this below `at_radius` and `along_dim`, so that they apply to both.
    """

    def decorate(method: Method) -> Method:
        name = method.__name__
        owners: list[Any] = []  # `bind_shortcuts` fills it, as the class does not exist yet

        def shortcut(self: Any, *args: Any, **options: Any) -> Any:
            owner = owners[0]
            if type(self) is not owner and overrides(self, owner, *skipped):
                return getattr(super(owner, self), name)(*args, **options)
            return method(self, *args, **options)

        vars(shortcut)["shortcut_owners"] = owners  # `functools.wraps` hands it on to outer wrappers
        return cast(Method, functools.wraps(method)(with_own_code(shortcut, name)))

    return decorate


def bind_shortcuts(manifold_class: type) -> None:
    """Tell each `shortcut_for` method which class defines it. One that is borrowed keeps its first class."""
    for member in vars(manifold_class).values():
        if isinstance(member, FunctionType) and vars(member).get("shortcut_owners") == []:
            vars(member)["shortcut_owners"].append(manifold_class)


def refuse_renamed_hooks(manifold_class: type) -> None:
    """Raise if the class defines a hook of the engine under a name that the engine does not call."""
    for old, new in _RENAMED_HOOKS.items():
        if _defines_hook(manifold_class, old):
            raise TypeError(
                f"{manifold_class.__name__} defines {old}, which riemtorch does not call: define {new} "
                "to replace that hook, or give a member of your own another name"
            )


def _defines_hook(manifold_class: type, name: str) -> bool:
    """Return whether the class has this member, and may mean the hook by it. Two of the names are common words."""
    member = getattr(manifold_class, name, None)
    if member is None:
        return False
    if name == "geometry":  # without `settings` no two instances are stacked, whatever the key
        return "settings" in vars(manifold_class)
    if name == "velocity":  # the hook is a method of (self, x, u)
        return inspect.isfunction(member) and len(inspect.signature(member).parameters) == 3
    return True
