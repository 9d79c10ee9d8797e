"""The hooks that sum a layer's input and output-gradient products between steps."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from riemtorch.optim.engine import State
from riemtorch.optim.engine.distributed.replicas import summed
from riemtorch.optim.kfac import layers
from riemtorch.optim.kfac.layers import Layer
from riemtorch.torch_private import backward_keeps_graph, backward_pass_id, is_view


class Request(NamedTuple):
    """What the next step wants recorded."""

    params: list[Tensor]
    """The weight, and the bias if it is joined."""
    max_dense_size: int
    grad_scaler: torch.amp.GradScaler | None


@dataclass
class _Use:
    """One call of the layer. With `retain_graph`, several backward passes add to its output's gradient."""

    layer: Layer
    request: Request
    inputs: Tensor | None
    counted: Tensor | None = None
    epoch: int = -1


class Recorder:
    """A forward hook that puts a backward hook on the output. It does not keep the optimizer alive.

    Hooks on the output tensor, unlike a module's backward hooks, allow in-place activations. A
    backward pass counts only if it adds to the layer's `.grad`, so the sums cover what that does.
    """

    def __init__(self, request: Callable[[Layer], Request | None] | None = None) -> None:
        self._request = None if request is None else weakref.WeakMethod(request)
        self._handles: dict[Any, RemovableHandle] = {}
        self._epoch = 0
        self.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recorder, ()  # in a copy of the model it does nothing

    def attach(self, layer: Layer) -> None:
        # First, so that no other hook has changed the output.
        self._handles[None] = layer.register_forward_hook(self, prepend=True, with_kwargs=True)

    def detach(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()

    def clear(self) -> None:
        self._sums: list[Tensor] = []
        self._pending: list[tuple[_Use, Tensor]] = []
        self._pass, self._zeroed, self._epoch = -1, False, self._epoch + 1

    def factors(self, processes: Sequence[Any], shapes: Sequence[Tensor]) -> State:
        """A and G over all passes as one batch, and a weight of 0 if none of them was finite.

        The batch spans each of these process groups, whose gradients are averaged. `shapes` stand for the
        four sums, in case only other processes used the layer.
        """
        sums = self._sums or (list(map(torch.zeros_like, shapes)) if processes else [])
        if not sums:
            return {}
        for group in processes:
            sums = summed(sums, group)
            sums[1] /= group.size() ** 2
        inputs, outputs, items, samples = sums
        return {"inputs": inputs / samples.clamp_min(1), "outputs": outputs * items, "weight": items.sign()}

    def __call__(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Any:
        watch = torch.compiler.disable(self._watch) if torch.compiler.is_compiling() else self._watch
        return watch(layer, args[0] if args else kwargs["input"], output)

    def _watch(self, layer: Layer, inputs: Tensor, output: Tensor) -> Tensor | None:
        ask = None if self._request is None else self._request()
        if ask is None or not output.requires_grad or not output.numel() or (request := ask(layer)) is None:
            return None
        for param in request.params:
            if param.requires_grad and id(param) not in self._handles:
                self._handles[id(param)] = param.register_post_accumulate_grad_hook(self._count_pending)
        use = _Use(layer, request, inputs.detach())
        if is_view(output):  # changing a view in place would drop its hooks
            output = output.clone()
        output.register_hook(lambda gradient: self._note(use, gradient))
        return output

    def _note(self, use: _Use, gradient: Tensor | None) -> None:
        if self._pass != (current := backward_pass_id()):
            self._pass, self._pending = current, []
            self._zeroed = all(param.grad is None for param in use.request.params)
        if gradient is not None:
            self._pending.append((use, gradient))

    @torch.no_grad()
    def _count_pending(self, param: Tensor) -> None:
        pending, self._pending = self._pending, []
        if not pending or self._pass != backward_pass_id():
            return
        if self._zeroed:
            self.clear()
        with torch.autocast(param.device.type, enabled=False):
            terms = [self._terms(use, gradient) for use, gradient in pending if use.inputs is not None]
        if not terms:
            return
        inputs, outputs, items, samples = map(torch.stack, zip(*terms, strict=True))
        # A layer that one pass meets several times, as in a recurrent net, sees the same items each time.
        sums = [inputs.sum(0), outputs.sum(0), items.amax(), samples.sum()]
        finite = sums[0].isfinite().all() & sums[1].isfinite().all()
        sums = [torch.where(finite, value, 0) for value in sums]
        self._sums = [old + new for old, new in zip(self._sums, sums, strict=True)] if self._sums else sums

    def _terms(self, use: Any, gradient: Tensor) -> list[Tensor]:
        layer, request, dtype = (
            use.layer,
            use.request,
            torch.promote_types(use.layer.weight.dtype, torch.float32),
        )
        if gradient.dtype is torch.float16 is not layer.weight.dtype and request.grad_scaler is None:
            warnings.warn(
                "KFAC sees float16 gradients under autocast: if the loss is scaled, give it grad_scaler=",
                stacklevel=1,
            )
        a, e = layers.input_rows(layer, use.inputs.to(dtype)), layers.output_rows(layer, gradient.to(dtype))
        one, items = a.new_ones(()), layers.batch_size(layer, use.inputs)
        if len(request.params) > 1:
            a = torch.cat([a, one.expand(*a.shape[:2], 1)], 2)
        if request.grad_scaler is not None:
            e = e / request.grad_scaler.scale(one)

        def products(rows: Tensor) -> Tensor:
            return rows.mT @ rows if rows.shape[2] <= request.max_dense_size else rows.square().sum(1)

        if use.epoch == self._epoch:  # an earlier pass counted these samples, with a part of their gradient
            e = e + use.counted
            terms = [0 * products(a), products(e) - products(use.counted), 0 * one, 0 * one]
        else:
            terms = [products(a), products(e), items * one, a.shape[1] * one]
        if backward_keeps_graph():
            use.counted, use.epoch = e, self._epoch
        else:
            use.inputs = use.counted = None
        return terms
