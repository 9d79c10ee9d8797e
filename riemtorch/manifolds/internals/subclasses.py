"""Find out what a subclass of a manifold has replaced."""

# A subclass that defined one of these names would no longer be heard, so it is refused.
_RENAMED_HOOKS = {
    "adopt": "_track_points",
    "release": "_untrack_points",
    "flat": "_is_flat",
    "geometry": "_stacking_key",
    "may_be_relabelled": "_shares_points_with",
    "for_weight": "_takes_weight_as_stored",
    "velocity": "_velocity",
    "has_origin": "_has_origin",
    "has_frame": "_has_frame",
    "frames_are_tangents": "_frames_are_tangents",
    "tangent_of": "_tangent_of",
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
        if hasattr(manifold_class, old):
            raise TypeError(
                f"{manifold_class.__name__} defines {old}, which riemtorch does not call: define {new} "
                "to replace that hook, or give a member of your own another name"
            )
