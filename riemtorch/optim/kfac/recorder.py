"""The hooks that sum a layer's input and output-gradient products between steps."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from riemtorch.optim.engine import State
from riemtorch.optim.kfac import layers
from riemtorch.optim.kfac.layers import Layer


class Request(NamedTuple):
    """What the next step wants recorded."""

    with_bias: bool
    max_dense_size: int
    grad_scaler: torch.amp.GradScaler | None


class Recorder:
    """A forward hook that puts a backward hook on the output. It does not keep the optimizer alive.

    Hooks on the output tensor, unlike a module's backward hooks, allow in-place activations.
    """

    def __init__(self, request: Callable[[Layer], Request | None] | None = None) -> None:
        self._request = None if request is None else weakref.WeakMethod(request)
        self.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recorder, ()  # in a copy of the model it does nothing

    def __call__(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Any:
        ask = None if self._request is None else self._request()
        if ask is None or not output.requires_grad or not output.numel() or (request := ask(layer)) is None:
            return None
        inputs = [(args[0] if args else kwargs["input"]).detach()]
        if output._is_view():  # changing a view in place would drop its hooks
            output = output.clone()

        def on_gradient(gradient: Tensor | None) -> None:
            # Not in a pass that builds a graph, such as a gradient penalty's: that is not the loss's gradient.
            if gradient is not None and inputs and not torch.is_grad_enabled():
                self._add(layer, inputs.pop(), gradient, request)

        output.register_hook(on_gradient)
        return output

    def clear(self) -> None:
        self._sums: list[Tensor] = []

    def factors(self) -> State:
        """A and G over all passes as one batch, and a weight of 0 if none of them was finite."""
        if not self._sums:
            return {}
        inputs, outputs, items, samples = self._sums
        return {"inputs": inputs / samples.clamp_min(1), "outputs": outputs * items, "weight": items.sign()}

    def _add(self, layer: Layer, inputs: Tensor, gradient: Tensor, request: Request) -> None:
        if gradient.dtype is torch.float16 is not layer.weight.dtype and request.grad_scaler is None:
            warnings.warn(
                "KFAC sees float16 gradients under autocast: if the loss is scaled, give it grad_scaler=",
                stacklevel=1,
            )
        dtype = torch.promote_types(layer.weight.dtype, torch.float32)
        with torch.autocast(gradient.device.type, enabled=False):
            a, g = layers.input_rows(layer, inputs.to(dtype)), layers.output_rows(layer, gradient.to(dtype))
            one = a.new_ones(())
            if request.with_bias:
                a = torch.cat([a, one.expand(*a.shape[:2], 1)], 2)
            if request.grad_scaler is not None:
                g = g / request.grad_scaler.scale(one)
            sums = [_products(rows, request.max_dense_size) for rows in (a, g)]
        finite = sums[0].isfinite().all() & sums[1].isfinite().all()
        sums += [one * layers.batch_size(layer, inputs), one * a.shape[1]]
        sums = [torch.where(finite, value, 0) for value in sums]
        self._sums = [old + new for old, new in zip(self._sums, sums, strict=True)] if self._sums else sums


def _products(rows: Tensor, max_dense_size: int) -> Tensor:
    return rows.mT @ rows if rows.shape[2] <= max_dense_size else rows.square().sum(1)
