"""Put a whole module's parameters on their manifolds."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from riemtorch.linalg.matrices import at_least_float32, working_dtype
from riemtorch.linalg.precision import full_precision
from riemtorch.tensors import shards
from riemtorch.tensors.protocol import manifold_of


@torch.no_grad()
def project_(module: nn.Module) -> nn.Module:
    """Project every constrained parameter of a module onto its manifold, in place, and return `module`.

    Call it after writing to the weights yourself, as an initialiser does. All parameters are checked before any
    changes. If some are sharded, all processes must call this together.

    Args:
        module: The layer or model. Its unconstrained parameters are left alone.

    Examples:
        >>> layer = rt.constrain(torch.nn.Linear(3, 2), "weight", rt.Sphere())
        >>> _ = torch.nn.init.normal_(layer.weight)
        >>> rt.project_(layer).weight.detach().norm(dim=1).round(decimals=4)
        tensor([1., 1.])
    """
    constrained = [
        (name, param, manifold)
        for name, param in module.named_parameters()
        if (manifold := manifold_of(param)) is not None and not manifold._is_flat
    ]
    for name, param, manifold in constrained:
        try:
            _check(param, manifold)
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot project {type(module).__name__}.{name}: {error}") from None
    for _, param, _ in constrained:
        project_parameter_(param)
    return module


@torch.no_grad()
def project_parameter_(param: Tensor) -> None:
    """Project one parameter in place, if it is constrained."""
    if (manifold := manifold_of(param)) is not None and not manifold._is_flat:
        shards.map_points_(param, partial(_projected, manifold=manifold))


def _check(param: Tensor, manifold: Any) -> None:
    manifold.assert_check_point(param)
    own = [("it", param), *((f"its manifold's {name}", t) for name, t in manifold.state_dict().items())]
    for subject, tensor in own:
        if tensor.is_meta:
            raise ValueError(f"{subject} is on the meta device; call to_empty and initialise it first")
        if shards.whole(tensor.isfinite().logical_not().sum()):
            raise ValueError(f"{subject} holds NaN or infinity; initialise it first")
    # A sharded table is not gathered for a few rows of zeros, which are allowed.
    zeros = shards.whole(param.eq(0).sum())
    if zeros == param.numel() or (zeros and manifold.ndim > 1):
        refuse_degenerate_zeros(shards.whole(param), manifold)


def refuse_degenerate_zeros(weight: Tensor, manifold: Any) -> None:
    """Raise `ValueError` for an all-zero weight that has no unique projection, or could never move.

    Zeros are accepted where they project to one ordinary point, such as the origin of a hyperbolic space.
    """
    if manifold._is_flat or not weight.numel():
        return
    manifold, weight = manifold._as_blocks(weight)
    points = weight.reshape(-1, *weight.shape[weight.ndim - manifold.ndim :])
    # Among the rows of a table some may well be zero, as padding is.
    is_zero = points.reshape(len(points), -1).eq(0).all(1)
    if not (is_zero.any() if manifold.ndim > 1 else is_zero.all()):
        return
    zero = torch.zeros_like(points[:1], dtype=working_dtype(weight.dtype))
    point = manifold.projx(zero)
    gradient = torch.arange(zero.numel(), device=zero.device).to(zero.dtype).cos().view(zero.shape)
    if not torch.allclose(point, manifold.projx(zero - 1e-9), atol=1e-4):
        problem = f"no point of {manifold!r} is nearer to that than another"
    elif not (weight.any() or point.any() or manifold.egrad2rgrad(point, gradient).any()):
        problem = f"on {manifold!r} it could never move"
    else:
        return
    subject = "it" if is_zero.all() else f"part {int(is_zero.nonzero()[0])} of its {len(points)}"
    raise ValueError(
        f"{subject} is all zero, and {problem}. Initialise it first, or if it must start at zero, "
        "as LoRA's B does, leave it unconstrained"
    )


def _projected(values: Tensor, manifold: Any) -> Tensor:
    if not values.numel():
        return values
    with full_precision(values.device):
        points = manifold.projx(at_least_float32(values))
        return points if points.dtype == values.dtype else manifold.cast(points, values.dtype)
