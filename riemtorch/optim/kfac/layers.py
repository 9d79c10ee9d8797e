"""Which layers KFAC covers, and their inputs and output gradients as rows of samples."""

from collections import Counter
from collections.abc import Iterable

from torch import Tensor, nn

from riemtorch.torch_private import convolves_as_usual

Layer = nn.Linear | nn.Conv2d


def covered_layers(model: nn.Module, exclude: Iterable[nn.Module]) -> dict[Tensor, Layer]:
    """Return the layers that KFAC handles, keyed by weight.

    Any whose output may not be weight·input + bias is left out.
    """
    modules, excluded = list(model.modules()), list(exclude)
    if not all(module in modules for module in excluded):
        raise ValueError("exclude must list modules of the model")
    # Attention uses its projection's weight without running that layer.
    excluded += [module for module in modules if isinstance(module, nn.MultiheadAttention)]
    skipped = {inner for module in excluded for inner in module.modules()}
    uses = Counter(param for module in modules for param in module.parameters(recurse=False))
    layers: dict[Tensor, Layer] = {}
    for layer in modules:
        if isinstance(layer, Layer) and layer not in skipped and _is_plain(layer):
            own = dict(layer.named_parameters(recurse=False))
            if "weight" in own and all(uses[param] == 1 and not param.is_complex() for param in own.values()):
                layers[layer.weight] = layer
    return layers


def _is_plain(layer: Layer) -> bool:
    if isinstance(layer, nn.Linear):
        return type(layer).forward is nn.Linear.forward
    return type(layer).forward is nn.Conv2d.forward and convolves_as_usual(layer)


def groups_of(layer: Layer) -> int:
    return layer.groups if isinstance(layer, nn.Conv2d) else 1


def batch_size(layer: Layer, inputs: Tensor) -> int:
    return len(inputs) if inputs.ndim > (3 if isinstance(layer, nn.Conv2d) else 1) else 1


def input_rows(layer: Layer, inputs: Tensor) -> Tensor:
    """Return the inputs as (groups, samples, inputs of a filter), with a sample for each position of each item."""
    if isinstance(layer, nn.Linear):
        return inputs.reshape(1, -1, inputs.shape[-1])
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    padded = nn.functional.pad(inputs.reshape(-1, *inputs.shape[-3:]), _padding(layer), mode)
    return _by_group(nn.functional.unfold(padded, layer.kernel_size, layer.dilation, 0, layer.stride), layer)


def output_rows(layer: Layer, gradient: Tensor) -> Tensor:
    """Return the output's gradient as (groups, samples, outputs)."""
    if isinstance(layer, nn.Linear):
        return gradient.reshape(1, -1, gradient.shape[-1])
    return _by_group(gradient.reshape(-1, *gradient.shape[-3:]).flatten(2), layer)


def _by_group(columns: Tensor, layer: nn.Conv2d) -> Tensor:
    return columns.unflatten(1, (layer.groups, -1)).permute(1, 0, 3, 2).flatten(1, 2)


def _padding(layer: nn.Conv2d) -> list[int]:
    """Return the layer's padding in the order that `torch.nn.functional.pad` takes."""
    if isinstance(layer.padding, str):
        reaches = zip(layer.dilation, layer.kernel_size, strict=True)
        totals = [dilation * (size - 1) if layer.padding == "same" else 0 for dilation, size in reaches]
    else:
        totals = [2 * side for side in layer.padding]
    return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
