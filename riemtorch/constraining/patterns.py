"""Constrain or unconstrain the weights that match a name or a glob."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from riemtorch.constraining.description import restore
from riemtorch.constraining.names import matching, unwrapped_modules
from riemtorch.constraining.weights import (
    PreparedWeight,
    commit,
    embedding_layers,
    explained,
    prepare,
    refuse_ddp,
    require_ordinary,
)
from riemtorch.manifolds import Manifold, Reshaped
from riemtorch.manifolds.internals.weight_layout import layout_integer
from riemtorch.manifolds.views import fit_to_weight
from riemtorch.tensors.protocol import manifold_of, require_manifold
from riemtorch.tensors.table import drop_constraint, move_manifold_to


def constrain(
    module: nn.Module,
    name: str | Mapping[str, Any],
    manifold: Manifold | None = None,
    *,
    axis: int = 0,
    blocks: int | None = None,
) -> nn.Module:
    """Project parameters onto `manifold`, mark them as constrained, and return `module`.

    A weight of shape (out, *rest) is read as an out × prod(rest) matrix. On a manifold of vectors
    each row (filter, embedding) is a point. On Stiefel the matrix is one point, with orthonormal
    columns if it is tall and orthonormal rows if it is wide.

    A row that lies outside a Poincaré ball, as those of a new `nn.Embedding` do, keeps its direction and
    is put at half the ball's radius, since training from the rim is slow.

    The parameter object is kept, with its shape and strides, so tied weights stay tied. A manifold
    with parameters that `module` lacks becomes the submodule `<name>_manifold` beside the first match,
    so that they are trained. If any weight is refused, none changes.

    Args:
        module: The layer or model that holds the parameters.
        name: A parameter's name, or a glob such as `"*.lora_A.*.weight"`, in which `*` also matches dots. Or, with
            no further argument, the result of `constraints`, which is then restored.
        manifold: The manifold, which all matching parameters share.
        axis: The axis of a weight along which its outputs lie.
        blocks: The number of equal blocks into which that axis is cut, such as attention heads. Each is constrained
            by itself.

    Examples:
        >>> layer = rt.constrain(torch.nn.Linear(5, 3), "weight", rt.Stiefel())
        >>> torch.allclose(layer.weight @ layer.weight.T, torch.eye(3), atol=1e-5)
        True
    """
    axis, blocks = layout_integer("axis", axis), None if blocks is None else layout_integer("blocks", blocks)
    if isinstance(name, Mapping):
        if manifold is not None or axis != 0 or blocks is not None:
            raise TypeError("saved constraints name their own manifolds: leave out manifold, axis and blocks")
        restore(module, name)
        return module
    weights, tables, changes = matching(module, name), embedding_layers(module), []
    require_manifold(manifold)
    if not _holds(module, manifold):
        refuse_ddp(module)
    for own_name, weight in weights.items():
        with explained(f"cannot constrain {type(module).__name__}.{own_name}"):
            require_ordinary(weight)
            if own_name != name:
                _refuse_stray_match(weight, manifold, name)
            changes.append(_fit(weight, manifold, tables, axis, blocks))
    commit(module, changes)
    _register(module, next(iter(weights)), manifold)
    return module


def unconstrain(module: nn.Module, name: str) -> nn.Module:
    """Turn constrained parameters into plain ones, and return `module`.

    The parameter objects and their values are kept, and so is a manifold that is a submodule.

    Args:
        module: The layer or model. For a tied weight it must contain every layer that shares it.
        name: A parameter's name, or a glob, as in `constrain`.

    Examples:
        >>> layer = rt.constrain(torch.nn.Linear(5, 3), "weight", rt.Stiefel())
        >>> rt.manifold_of(rt.unconstrain(layer, "weight").weight) is None
        True
    """
    weights = matching(module, name)
    for own_name, weight in weights.items():
        with explained(f"cannot unconstrain {type(module).__name__}.{own_name}"):
            require_ordinary(weight)
    for weight in weights.values():
        drop_constraint(module, weight)
    return module


def _refuse_stray_match(weight: nn.Parameter, manifold: Any, pattern: str) -> None:
    """Raise an error if a glob has caught a weight with too few axes, as `*.weight` does a norm's gain."""
    if weight.ndim < manifold.ndim and not isinstance(manifold, Reshaped):
        raise ValueError(
            f"{manifold!r} cannot hold shape {tuple(weight.shape)}, as a point has {manifold.ndim} axes; "
            f"narrow the pattern {pattern!r} to leave it out"
        )


def _fit(
    weight: nn.Parameter, manifold: Any, tables: list[Any], axis: int, blocks: int | None
) -> PreparedWeight:
    """Adapt the manifold to the weight's shape, and prepare the weight's projection onto it."""
    is_view = isinstance(manifold, Reshaped)  # taken from another weight, with its axis and blocks
    fitted = fit_to_weight(manifold, weight.shape, axis or None, blocks)
    # On a manifold of vectors the weight is flattened whatever `blocks` is, and only blocks=1 asks for that.
    flattens = blocks is None or (blocks != 1 and manifold.ndim == 1)
    may_be_stack = weight.ndim == 3 or (weight.ndim > 3 and manifold.ndim == 2)
    if flattens and may_be_stack and fitted is not manifold and not (is_view or weight.is_meta):
        move_manifold_to(fitted, weight.device)
        _refuse_to_flatten_a_stack(weight, manifold, fitted)
    return prepare(weight, fitted, tables)


def _refuse_to_flatten_a_stack(weight: torch.Tensor, manifold: Any, flattened: Any) -> None:
    each = fit_to_weight(manifold, weight.shape[-2:])
    if each.check_point_on_manifold(weight) and not flattened.check_point_on_manifold(weight):
        has_blocks = manifold.ndim == 2 and weight.ndim == 3 and len(weight) > 1
        keep = f"Pass blocks={len(weight)}" if has_blocks else "Assign ManifoldParameter(weight, manifold)"
        raise ValueError(
            f"its shape {tuple(weight.shape)} already holds a stack of points of {manifold!r}, which "
            f"flattening would change. {keep} to keep them, or pass blocks=1 to flatten it"
        )


def _holds(module: nn.Module, manifold: Any) -> bool:
    """Return whether all the manifold's parameters, if it has any, are among the module's."""
    return set(manifold.parameters()) <= set(module.parameters())


def _register(module: nn.Module, path: str, manifold: Any) -> None:
    """Make a learned manifold a submodule, beside the weight at `path`.

    If that replaces a manifold that another weight still uses, the old one is registered beside that weight.
    """
    if _holds(module, manifold):
        return
    parent, _, name = path.rpartition(".")
    owner = (unwrapped_modules(module) | dict(module.named_modules(remove_duplicate=False)))[parent]
    displaced = getattr(owner, f"{name}_manifold", None)
    owner.add_module(f"{name}_manifold", manifold)
    for other_path, other in list(module.named_parameters()):
        theirs = manifold_of(other)
        if other is not getattr(owner, name) and theirs is not None and displaced in theirs.modules():
            _register(module, other_path, displaced)
