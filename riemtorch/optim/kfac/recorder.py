"""The hooks that sum a layer's input and output-gradient products between steps."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from riemtorch.linalg.matrices import working_dtype
from riemtorch.linalg.precision import without_autocast
from riemtorch.optim.engine import State
from riemtorch.optim.engine.distributed.replicas import summed
from riemtorch.optim.kfac import layers
from riemtorch.optim.kfac.layers import Layer
from riemtorch.tensors.shards import is_sharded
from riemtorch.torch_private import backward_keeps_graph, backward_pass_id, is_view

_PROBES = 4


class Request(NamedTuple):
    """What the optimizer wants recorded of a layer, for its next step."""

    params: list[Tensor]
    """The weight, and the bias if it is joined."""
    max_dense_size: int


@dataclass
class _LayerCall:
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
        self._probes: list[Tensor] = []
        self._probed: Any = None
        self._sketched: Tensor | None = None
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
        self._peak: Tensor | None = None
        """The largest output gradient, by which all are divided: a scaled loss's squares could overflow."""
        self._last_sketch: Tensor | None = None
        """A sketch of the watched parameter's gradient, as the last backward pass left it."""
        self._was_not_zeroed: Tensor | None = None
        """Whether that gradient was not zeroed in place before the present pass."""
        self._pending: list[tuple[_LayerCall, Tensor]] = []
        self._pass, self._zeroed, self._epoch = -1, False, self._epoch + 1

    def factors(self, params: Sequence[Tensor], processes: Sequence[Any], shapes: Sequence[Tensor]) -> State:
        """Return A and G over all passes as one batch, with a weight of 1, or of 0 if no pass was finite.

        G is rescaled as the layer's gradient has been since the backward pass, by a `GradScaler` or by clipping.
        The batch spans each of these process groups, whose gradients are averaged. `shapes` are shaped like the
        four sums, in case only other processes used the layer.
        """
        sums = list(self._sums or (map(torch.zeros_like, shapes) if processes else []))
        if not sums:
            return {}
        now = self._sketch(_watched(params))
        sketches = torch.stack(
            [now, torch.zeros_like(now) if self._last_sketch is None else self._last_sketch]
        )
        for group in processes:
            (sketches,) = summed([sketches], group)
        after, before = sketches.abs().amax((1, 2))
        ratio = torch.where(before > 0, after / before, 0)
        if self._peak is not None:
            sums[1] = sums[1] * (ratio * self._peak).square()
        for group in processes:
            sums = summed(sums, group)
            sums[1] /= group.size() ** 2
        inputs, outputs, items, samples = sums
        found = {"inputs": inputs / samples.clamp_min(1), "outputs": outputs * items, "weight": items.sign()}
        finite = found["outputs"].isfinite().all() & before.isfinite()
        return {name: torch.where(finite, value, 0) for name, value in found.items()}

    def __call__(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Any:
        watch = (
            torch.compiler.disable(self._on_forward) if torch.compiler.is_compiling() else self._on_forward
        )
        return watch(layer, args[0] if args else kwargs["input"], output)

    def _on_forward(self, layer: Layer, inputs: Tensor, output: Tensor) -> Tensor | None:
        ask = None if self._request is None else self._request()
        if ask is None or not output.requires_grad or not output.numel() or (request := ask(layer)) is None:
            return None
        for param in request.params:
            if param.requires_grad and id(param) not in self._handles:
                self._handles[id(param)] = param.register_post_accumulate_grad_hook(self._after_accumulation)
        self._sketched = _watched(request.params)
        use = _LayerCall(layer, request, inputs.detach())
        if is_view(output):  # changing a view in place would drop its hooks
            output = output.clone()
        output.register_hook(lambda gradient: self._on_output_gradient(use, gradient))
        return output

    def _on_output_gradient(self, use: _LayerCall, gradient: Tensor | None) -> None:
        if self._pass != (current := backward_pass_id()):
            self._pass, self._pending = current, []
            self._zeroed = all(param.grad is None for param in use.request.params)
            if self._last_sketch is not None and not self._zeroed:
                self._was_not_zeroed = (
                    self._sketch(_watched(use.request.params)).any() | ~self._last_sketch.any()
                )
        if gradient is not None:
            self._pending.append((use, gradient))

    @torch.no_grad()
    def _after_accumulation(self, param: Tensor) -> None:
        pending, self._pending = self._pending, []
        if pending and self._pass == backward_pass_id():
            if self._zeroed:
                self.clear()
            if pending := [(use, gradient) for use, gradient in pending if use.inputs is not None]:
                with without_autocast(param.device):
                    self._accumulate(pending, working_dtype(param.dtype))
        if param is self._sketched and self._sums:
            self._last_sketch = self._sketch(param)

    def _accumulate(self, pending: list[tuple[_LayerCall, Tensor]], dtype: torch.dtype) -> None:
        """Add a backward pass to the four sums: input products, output-gradient products, batch items and samples."""
        peaks = [gradient.abs().amax().to(dtype) for _, gradient in pending]
        peak = torch.stack(peaks).amax().nan_to_num(0, 0).clamp_min(torch.finfo(dtype).tiny)
        earlier = self._sums
        if self._peak is not None:
            kept = 1 if self._was_not_zeroed is None else self._was_not_zeroed
            earlier, old_peak = [value * kept for value in earlier], self._peak * kept
            peak = torch.maximum(peak, old_peak)
            earlier[1] = earlier[1] * (old_peak / peak).square()
        terms = [self._terms(use, gradient, peak) for use, gradient in pending]
        inputs, outputs, items, samples = map(torch.stack, zip(*terms, strict=True))
        # A layer that one pass meets several times, as in a recurrent net, sees the same items each time.
        sums = [inputs.sum(0), outputs.sum(0), items.amax(), samples.sum()]
        finite = sums[0].isfinite().all() & sums[1].isfinite().all()
        sums = [torch.where(finite, value, 0) for value in sums]
        self._sums = [old + new for old, new in zip(earlier, sums, strict=True)] if earlier else sums
        self._peak = peak

    @torch.no_grad()
    def _sketch(self, param: Tensor) -> Tensor:
        """Return a small linear sketch of this process's gradient, to detect a later rescaling or zeroing."""
        gradient: Any = torch.zeros_like(param) if param.grad is None else param.grad
        matrix = (gradient.to_local() if is_sharded(gradient) else gradient)[..., None].flatten(1)
        matrix = matrix.to(working_dtype(param.dtype))
        if (key := (matrix.shape, matrix.dtype, matrix.device)) != self._probed:
            self._probed, self._probes = key, [_probes(size, matrix) for size in matrix.shape]
        with without_autocast(matrix.device):
            return self._probes[0] @ matrix @ self._probes[1].T

    def _terms(self, use: Any, gradient: Tensor, peak: Tensor) -> list[Tensor]:
        layer, request, dtype = use.layer, use.request, peak.dtype
        a, e = layers.input_rows(layer, use.inputs.to(dtype)), layers.output_rows(layer, gradient.to(dtype))
        one, items = a.new_ones(()), layers.batch_size(layer, use.inputs)
        if len(request.params) > 1:
            a = torch.cat([a, one.expand(*a.shape[:2], 1)], 2)

        def products(rows: Tensor) -> Tensor:
            return rows.mT @ rows if rows.shape[2] <= request.max_dense_size else rows.square().sum(1)

        if use.epoch == self._epoch:  # an earlier pass counted these samples, with a part of their gradient
            e = e + use.counted
            terms = [0 * products(a), products(e / peak) - products(use.counted / peak), 0 * one, 0 * one]
        else:
            terms = [products(a), products(e / peak), items * one, a.shape[1] * one]
        if backward_keeps_graph():
            use.counted, use.epoch = e, self._epoch
        else:
            use.inputs = use.counted = None
        return terms


def _watched(params: Sequence[Tensor]) -> Tensor:
    """Return the parameter whose gradient shows a rescaling: the weight, or the bias while the weight is frozen."""
    return params[0] if params[0].requires_grad else params[-1]


def _probes(size: int, like: Tensor) -> Tensor:
    """Return fixed pseudo-random rows for the sketch. Plain sums would vanish under a softmax or a normalisation."""
    angles = torch.arange(1, _PROBES * size + 1, dtype=like.dtype, device=like.device).square()
    return angles.cos().view(_PROBES, size) / max(size, 1)
