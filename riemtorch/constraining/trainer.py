"""A callback for the Hugging Face `Trainer`. It does not import transformers."""

from pathlib import Path
from typing import Any

from torch import nn

from riemtorch.constraining.folders import save_constraints
from riemtorch.optim import clip_grad_norm_


class TrainerCallback:
    """A callback that adapts the Hugging Face `Trainer` to constrained weights. Pass it in `callbacks=[...]`.

    `max_grad_norm` then limits the Riemannian gradient in place of the Euclidean one, each checkpoint gets
    the file of `save_constraints`, and sparse embeddings are refused before training begins.

    Examples:
        >>> from types import SimpleNamespace
        >>> layer = rt.constrain(torch.nn.Linear(3, 2), "weight", rt.Sphere())
        >>> layer.weight.grad = torch.randn(2, 3) * 100
        >>> args = SimpleNamespace(max_grad_norm=1.0)  # the Trainer passes its TrainingArguments
        >>> rt.TrainerCallback().on_pre_optimizer_step(args, model=layer)
        >>> rt.Sphere().egrad2rgrad(layer.weight, layer.weight.grad).detach().norm().round(decimals=3)
        tensor(1.)
    """

    def __init__(self) -> None:
        self._limit: float | None = None

    def on_train_begin(self, args: Any, *_: Any, model: nn.Module, **__: Any) -> None:
        """Refuse layers with sparse gradients, on which the Trainer would fail."""
        self._restore_limit(args)  # an error may have ended the last run within a step
        sparse = {
            name: layer for name, layer in model.named_modules() if getattr(layer, "sparse", None) is True
        }
        # A table that is tied to a dense layer gets a dense gradient.
        others = set(model.modules()) - set(sparse.values())
        dense = {param for layer in others for param in layer.parameters(recurse=False)}
        for name, layer in sparse.items():
            if any(param.requires_grad and param not in dense for param in layer.parameters(recurse=False)):
                raise ValueError(
                    f"{name} has sparse gradients, on which the Trainer fails when it takes their norm, even "
                    "with max_grad_norm=0. Use sparse=False, or train with Lightning or a loop of your own"
                )

    def on_step_begin(self, args: Any, *_: Any, **__: Any) -> None:
        """Turn off the Trainer's own gradient clipping for this step."""
        # The Trainer clips before it calls any callback, so its limit is set to 0 until `on_pre_optimizer_step`.
        self._restore_limit(args)
        self._limit, args.max_grad_norm = args.max_grad_norm, 0.0

    def on_pre_optimizer_step(self, args: Any, *_: Any, model: nn.Module, **__: Any) -> None:
        """Clip the Riemannian gradient to `args.max_grad_norm`."""
        self._restore_limit(args)
        if args.max_grad_norm > 0:
            clip_grad_norm_(model.parameters(), args.max_grad_norm)

    def on_epoch_end(self, args: Any, *_: Any, **__: Any) -> None:
        """Restore `args.max_grad_norm`."""
        self._restore_limit(args)  # another callback may have stopped training within a step

    def on_save(self, args: Any, state: Any, *_: Any, model: nn.Module, **__: Any) -> None:
        """Write the constraints into the checkpoint's folder."""
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        # A search over hyperparameters keeps its checkpoints elsewhere, and does not tell callbacks where.
        if args.should_save and not state.is_hyper_param_search:
            save_constraints(model, folder)

    def __getattr__(self, name: str) -> Any:
        """Return a handler that does nothing, since the Trainer calls every event on every callback."""
        if not name.startswith("on_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return lambda *_, **__: None

    def _restore_limit(self, args: Any) -> None:
        if self._limit is not None:
            args.max_grad_norm, self._limit = self._limit, None
