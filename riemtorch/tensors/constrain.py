"""Constrain a weight of an existing layer."""

import torch
from torch import nn

from riemtorch.linalg.precision import full_precision
from riemtorch.tensors.projection import require_a_direction
from riemtorch.tensors.protocol import ManifoldLike, require_manifold
from riemtorch.tensors.table import bring_along, drop_constraint, label, remember_manifolds, unlabel
from riemtorch.tensors.tensor import ManifoldParameter


def constrain(module: nn.Module, name: str, manifold: ManifoldLike) -> nn.Module:
    """Project the parameter `name` onto `manifold`, mark it as constrained, and return `module`.

    A weight of shape (out, *rest) is read as an out × prod(rest) matrix. On a manifold of vectors
    each row (filter, embedding) is a point. On Stiefel the matrix is one point, with orthonormal
    columns if it is tall and orthonormal rows if it is wide.

    The parameter object is kept, with its shape and strides, so tied weights stay tied. A manifold
    with parameters that `module` lacks becomes the submodule `<name>_manifold`, so that they are trained.
    """
    require_manifold(manifold)
    weight = _find(module, name)
    title = f"{type(module).__name__}.{name}"

    fitted = manifold.for_weight(weight.shape)
    try:
        fitted.assert_check_point(weight)
        _check_embedding(module.get_submodule(name.rpartition(".")[0]), fitted)
        if not weight.is_meta and not weight.isfinite().all():
            raise ValueError("it holds NaN or infinity; initialise it first")
        if not weight.is_meta:
            require_a_direction(weight.detach(), fitted)
    except (TypeError, ValueError) as error:
        raise type(error)(f"cannot constrain {title}: {error}") from None

    bring_along(fitted, weight.device)
    if not weight.is_meta:
        with torch.no_grad(), full_precision(weight.device):
            weight.copy_(fitted.projx(weight))
    unlabel(weight)
    label(weight, fitted)
    remember_manifolds(module)
    if isinstance(manifold, nn.Module) and not set(manifold.parameters()) <= set(module.parameters()):
        owner, _, own_name = name.rpartition(".")
        module.get_submodule(owner).add_module(f"{own_name}_manifold", manifold)
    return module


def unconstrain(module: nn.Module, name: str) -> nn.Module:
    """Make the parameter `name` a plain one, and return `module`, which must contain all its ties.

    The object and its values are kept, and so is a manifold that is a submodule.
    """
    drop_constraint(module, _find(module, name))
    return module


def _find(module: nn.Module, name: str) -> nn.Parameter:
    title = f"{type(module).__name__}.{name}"
    parameters = dict(module.named_parameters(remove_duplicate=False))
    if name not in parameters:
        raise ValueError(f"{title} is not a parameter; choose one of {list(parameters)}")
    weight = parameters[name]
    if nn.parameter.is_lazy(weight):
        raise ValueError(f"{title} has no shape yet: run one forward pass, then constrain it")
    if type(weight) not in (nn.Parameter, ManifoldParameter):
        raise TypeError(
            f"{title} is a {type(weight).__name__}; only an nn.Parameter can be constrained or unconstrained, "
            "so do that before sharding or quantizing"
        )
    return weight


def _check_embedding(layer: nn.Module, manifold: ManifoldLike) -> None:
    if not isinstance(layer, nn.Embedding | nn.EmbeddingBag) or manifold.ndim == 0:
        return
    if layer.max_norm is not None:
        raise ValueError("max_norm rescales rows off the manifold; use max_norm=None")
    if layer.sparse and manifold.ndim > 1:
        raise ValueError(
            f"on {manifold!r} the table is one point, which sparse rows would cut; use sparse=False"
        )
