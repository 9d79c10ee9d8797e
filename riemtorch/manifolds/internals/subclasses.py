"""Find out what a subclass of a manifold has replaced."""

import inspect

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
    """Return whether the manifold's class replaces any of these methods of `parent`.

    A built-in manifold asks this before it takes a shortcut that skips them, such as a joint formula for
    `retr` and `transp`. The shortcut would otherwise ignore a subclass's own geometry.
    """
    return any(getattr(type(manifold), name) is not getattr(parent, name) for name in methods)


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
