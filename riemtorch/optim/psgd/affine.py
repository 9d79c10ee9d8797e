"""Weights and biases that are preconditioned as one matrix [W | b]."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from riemtorch.tensors import manifold_of

_AFFINE_LAYERS = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.RNNBase,
    nn.RNNCellBase,
    nn.MultiheadAttention,
)


def affine_pairs(model: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Return the (weight, bias) pairs of a model's linear, convolutional, recurrent and attention layers.

    Frozen and constrained parameters are left out, and a tied one is paired only once.

    Args:
        model: The module whose layers are searched.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.LayerNorm(3))
        >>> pairs = rt.optim.psgd.affine_pairs(model)
        >>> [(tuple(weight.shape), tuple(bias.shape)) for weight, bias in pairs]
        [((3, 4), (3,))]
        >>> optimizer = rt.optim.PSGD(model.parameters(), affine_pairs=pairs)
    """
    pairs: list[tuple[Tensor, Tensor]] = []
    taken: set[Tensor] = set()
    for layer in model.modules():
        own = dict(layer.named_parameters(recurse=False)) if isinstance(layer, _AFFINE_LAYERS) else {}
        for name, weight in own.items():
            bias = own.get(name.replace("weight", "bias"))
            if bias is None or bias is weight:
                continue
            if all(p.requires_grad and manifold_of(p) is None and p not in taken for p in (weight, bias)):
                pairs.append((weight, bias))
                taken |= {weight, bias}
    return pairs


def as_pairs(pairs: Iterable[Any]) -> list[tuple[Any, Any]]:
    listed = None if isinstance(pairs, nn.Module) or not isinstance(pairs, Iterable) else list(pairs)
    if listed is None or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in listed):
        raise ValueError(
            "affine_pairs must be a list of (weight, bias) pairs, such as affine_pairs(model) returns"
        )
    return listed


def positions_of(pair: tuple[Any, Any], params: Sequence[Tensor]) -> tuple[int, int] | None:
    """Return the pair's positions among a group's parameters, or None if it is not among them."""
    if not any(isinstance(item, Tensor) for item in pair):
        return pair
    weight, bias = (next((i for i, param in enumerate(params) if param is item), None) for item in pair)
    if weight is None and bias is None:
        return None
    if weight is None or bias is None:
        raise ValueError(
            "affine_pairs joins a weight and a bias that are not in the same parameter group: "
            "put them in one group, or leave that pair out"
        )
    return weight, bias
