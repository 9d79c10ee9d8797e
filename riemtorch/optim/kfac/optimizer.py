"""The KFAC optimizer."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from riemtorch.optim.engine import RuleOptimizer, State
from riemtorch.optim.engine.curvature.closure import Evaluation
from riemtorch.optim.engine.options import given_options
from riemtorch.optim.engine.params.block import Block
from riemtorch.optim.kfac.layers import Layer, covered_layers, groups_of
from riemtorch.optim.kfac.recorder import Recorder, Request
from riemtorch.optim.kfac.rule import KFACRule
from riemtorch.optim.kfac.unit import first_unit, growth, summary
from riemtorch.tensors.shards import is_sharded
from riemtorch.torch_private import running_ddp
from riemtorch.torch_private.state_dicts import is_setting_state_dict, watch_state_dict_calls


class KFAC(RuleOptimizer):
    """Kronecker-factored curvature for Linear and Conv2d layers, from the loss's own gradients.

    It follows Martens and Grosse 2015, arXiv:1503.05671, and Grosse and Martens 2016, arXiv:1602.01407.

    Hooks record each layer's inputs a, with a 1 appended for the bias, and its output gradients e.
    There are B items along the inputs' first axis. With g the gradient of [W | b], and s the loss's unit:

        A ← average of aa' over items and positions,   G ← B·Σ ee',   as bias-corrected moving averages
        F = (G/s² + √damping/π·I) ⊗ (A + √damping·π·I),   π² = mean(diag A)/mean(diag G/s²)
        m ← momentum·m + (1 - momentum)·g,   d = F⁻¹·m̂,   m̂ = m/(1 - momentumᵗ)/s
        x ← retr(x, -lr·from_frame(d)·min(1, √(kl_clip/(lr²·d·m̂))))

    s² is the trace of the last layer's G: at the first step, or before the present one if that is more. So a
    constant factor on the loss changes nothing. `adam_eps` is multiplied by the first s.

    For a constrained weight, d solves (T'FT + damping·I)·d = m̂ in frame coordinates, T being
    `from_frame`, by `cg_steps` of conjugate gradients. All other parameters, dense or sparse, take
    Adam for each entry of the frame, with a learning rate of adam_lr_ratio·lr.

    Under `DistributedDataParallel` and FSDP2 the factors cover the batches of all processes.
    `close()`, the end of a `with` block or garbage collection removes the hooks.

    Weight decay is decoupled by default.

    Args:
        model: The module whose layers are recorded.
        lr: The learning rate.
        momentum: The decay rate of m.
        params: Parameters or groups, by default all of the model's. A bias is preconditioned together with its
            weight only if they are in one group.
        exclude: Modules whose layers are left to Adam.
        damping: Added to the curvature, as in F above.
        factor_decay: The decay rate of the moving averages A and G.
        factor_frequency: The steps between updates of A and G.
        inverse_frequency: The steps between inversions.
        kl_clip: Bounds each layer's step in the metric F; None for no bound.
        cg_steps: The iterations of conjugate gradients for a constrained weight.
        max_dense_size: A larger factor keeps only its diagonal.
        adam_betas: Adam's `betas`, for the parameters that are left to it.
        adam_eps: Adam's `eps`, in the loss's unit.
        adam_lr_ratio: Adam's learning rate, as a multiple of `lr`.
        grad_scaler: Has no effect: the factors follow whatever rescales `.grad` before the step.
        weight_decay, decoupled_weight_decay, maximize, stabilize, compile, nonfinite:
            Shared by all optimizers; see `RuleOptimizer`.

    Examples:
        Fit a linear model, and compare it with least squares.

        >>> model, inputs, targets = torch.nn.Linear(2, 1, bias=False), torch.randn(64, 2), torch.randn(64, 1)
        >>> with rt.optim.KFAC(model, lr=0.5, momentum=0.5) as optimizer:
        ...     for _ in range(50):
        ...         optimizer.zero_grad()
        ...         torch.nn.functional.mse_loss(model(inputs), targets).backward()
        ...         optimizer.step()
        >>> torch.allclose(model.weight.T, torch.linalg.lstsq(inputs, targets).solution, atol=1e-3)
        True
    """

    rule: KFACRule = KFACRule()
    _observed: dict[Tensor, State]

    def __init__(
        self,
        model: nn.Module,
        lr: float | Tensor = 0.01,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        *,
        params: ParamsT | None = None,
        exclude: Iterable[nn.Module] = (),
        damping: float = 1e-3,
        factor_decay: float = 0.95,
        factor_frequency: int = 1,
        inverse_frequency: int = 10,
        kl_clip: float | None = 1e-3,
        cg_steps: int = 8,
        max_dense_size: int = 4096,
        adam_betas: tuple[float, float] = (0.9, 0.999),
        adam_eps: float = 1e-8,
        adam_lr_ratio: float = 0.1,
        grad_scaler: torch.amp.GradScaler | None = None,
        decoupled_weight_decay: bool = True,
        maximize: bool = False,
        stabilize: int | None = None,
        compile: bool = False,
        nonfinite: str | None = None,
    ) -> None:
        options = given_options(locals(), "model", "exclude", "grad_scaler")
        if not isinstance(model, nn.Module):
            raise TypeError("KFAC watches layers, so it takes the model itself: KFAC(model, params=...)")
        self.rule, self._layers = KFACRule(), covered_layers(model, exclude)
        self._start_recording()
        try:
            super().__init__(model.parameters() if params is None else params, layers=(), **options)
        except BaseException:
            self._remove_hooks()
            raise

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_layers": self._layers, "rule": self.rule}

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_copy = "_layers" in state  # and not a loaded checkpoint
        super().__setstate__({"rule": KFACRule()} | state if is_copy else state)
        if is_copy:
            self._start_recording()
        self._watch_layers()
        self.forget_observations()

    def complete_group(self, group: dict[str, Any]) -> None:
        """List the group's layers as plain data, which a checkpoint can hold."""
        positions = {param: position for position, param in enumerate(group["params"])}
        entries = []
        for weight, position in positions.items():
            if (layer := self._layers.get(weight)) is not None and not nn.parameter.is_lazy(weight):
                bias: Any = layer.bias
                joined = bias in positions and (bias.requires_grad, bias.dtype) == (
                    weight.requires_grad,
                    weight.dtype,
                )
                groups, inputs = groups_of(layer), weight.shape[1:].numel() + joined
                entries.append(
                    (groups, len(weight) // groups, inputs, position, *([positions[bias]] if joined else []))
                )
        group["layers"] = tuple(entries)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, and start recording its layers."""
        super().add_param_group(param_group)
        self._watch_layers()

    def state_dict(self) -> dict[str, Any]:
        """Return the checkpoint, with the loss's unit appended to each group's `layers`.

        The unit has no key of its own, since torch.distributed.checkpoint would refuse a checkpoint of format 1
        for lacking that key.
        """
        saved = super().state_dict()
        # `set_state_dict` fills this from a full checkpoint, and needs a place for the unit.
        unit = 0.0 if is_setting_state_dict() else self.rule.first_unit
        for group in saved["param_groups"] if unit is not None else ():
            group["layers"] = (*group["layers"], unit)
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint, with the loss's unit that it holds."""
        unit, groups = None, list(map(dict, state_dict["param_groups"]))
        for group in groups:
            if group.get("layers") and isinstance(group["layers"][-1], float):
                group["layers"], unit = group["layers"][:-1], group["layers"][-1] or None
        super().load_state_dict(state_dict | {"param_groups": groups})
        self.rule.first_unit = unit

    def observe(self, param: Tensor) -> State:
        """Return the factors that were recorded for the layer of this weight."""
        return self._observed.get(param, {})

    def forget_observations(self) -> None:
        """Drop what the hooks have recorded."""
        self._observed = {}
        for recorder in self._recorders.values():
            recorder.clear()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients, and drop what the hooks have recorded since the last step."""
        super().zero_grad(set_to_none)
        self.forget_observations()

    def close(self) -> None:
        """Remove the hooks from the model. No further step can be taken."""
        super().close()
        self._remove_hooks()

    def _evaluate(self, closure: Callable[[], Any] | None) -> Evaluation:
        evaluation = super()._evaluate(closure)
        self._gather_observations()
        return evaluation

    @torch.no_grad()
    def _gather_observations(self) -> None:
        """Collect the recorded factors of all layers at once, since they share the loss's unit."""
        used = [
            weight
            for weight, layer in self._layers.items()
            if layer in self._places and any(param.grad is not None for param in self._places[layer][1])
        ]
        if used and not self._remove_hooks.alive:
            raise RuntimeError("this KFAC is closed, and sees no more passes: make a new one")
        if not used:
            self._observed = {}
            return
        blocks = {block.lead.param: block for group in self._current_groups() for block in group.blocks}
        for weight in used:
            if "step" not in self.state.get(weight, ()):
                self._sharding.ensure_state(blocks[weight], self.state)
        found = [self._factors(blocks[weight]) for weight in used]
        dtype = functools.reduce(torch.promote_types, (blocks[weight].lead.dtype for weight in used))
        like = torch.empty(0, dtype=dtype, device=used[-1].device)
        summaries = torch.stack([summary(self.state[weight], like) for weight in used])
        summaries = self._sharding.from_owners(used, summaries)
        unit = self.rule.first_unit = self.rule.first_unit or first_unit(found, summaries)
        shared = {"growth": growth(summaries, unit or 1.0)}
        self._observed = {weight: own | shared for weight, own in zip(used, found, strict=True)}

    def _factors(self, block: Block) -> State:
        weight, processes = block.lead.param, list(self._replicas)
        if is_sharded(weight):
            processes = weight.device_mesh.get_all_groups()  # type: ignore[attr-defined]
        like = torch.empty((), dtype=block.lead.dtype, device=block.lead.device)
        names = "inputs_factor", "outputs_factor", "factor_weight", "factor_weight"
        shapes = [like.expand(block.slots[name].shape) for name in names]
        layer = self._layers[weight]
        params, due = self._places[layer][1], self._is_due(layer)
        return self._recorders[weight].factors(params, processes if due else [], shapes)

    def _start_recording(self) -> None:
        self._observed = {}
        self._recorders: dict[Tensor, Recorder] = {}
        self._replicas: weakref.WeakSet[Any] = weakref.WeakSet()
        """The process group of the DDP wrapper that runs the model, if any. Weak, so that it can be destroyed."""
        self._places: dict[Layer, tuple[int, list[Tensor]]] = {}
        self._remove_hooks = weakref.finalize(self, _detach, self._recorders)

    def _watch_layers(self) -> None:
        watch_state_dict_calls()  # for `state_dict`
        for index, group in enumerate(self.param_groups):
            for entry in group["layers"]:
                params = [group["params"][position] for position in entry[3:]]
                layer = self._layers[params[0]]
                self._places[layer] = index, params
                if params[0] not in self._recorders and self._remove_hooks.alive:
                    self._recorders[params[0]] = Recorder(self._request)
                    self._recorders[params[0]].attach(layer)

    def _is_due(self, layer: Layer) -> bool:
        index, params = self._places[layer]
        state = self.state.get(params[0], {})
        due = state.get("fresh", True) or state["step"] % self.param_groups[index]["factor_frequency"] == 0
        return due and any(param.requires_grad for param in params)

    def _request(self, layer: Layer) -> Request | None:
        if (wrapper := running_ddp()) is not None:
            self._replicas = weakref.WeakSet([wrapper.process_group])
        index, params = self._places[layer]
        size = self.param_groups[index]["max_dense_size"]
        return Request(params, size) if self._is_due(layer) else None


def _detach(recorders: dict[Tensor, Recorder]) -> None:
    for recorder in recorders.values():
        recorder.detach()
