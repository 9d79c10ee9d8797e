"""The base class of the objectives, and the optimizer step that they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from riemtorch import ManifoldParameter
from riemtorch.embed.fitting.optimizers import OptimizerChoice
from riemtorch.embed.fitting.warm_start import WarmStart
from riemtorch.embed.graphs.graph import Graph
from riemtorch.embed.spaces import SpaceFactor
from riemtorch.optim import clip_grad_norm_

_WARM_UP = 0.05  # shares of the run
_NEW_NODES_ALONE = 0.5


class FitOptions(NamedTuple):
    """A run's options, once they are checked. `lr` and `epochs` are None where the objective chooses."""

    factors: tuple[SpaceFactor, ...]
    optimizer: OptimizerChoice
    lr: float | None
    epochs: int | None
    seed: int
    device: torch.device
    init: WarmStart | None
    shared: dict[str, Any]
    """A cache that the trials of several spaces and the final run share."""
    trial: bool = False
    """Whether this is a brief run, made only to compare spaces by `Fitter.error`."""


class Diverged(Exception):
    """A point or a loss is no longer finite."""


class Fitter(ABC):
    """Fits one graph in one space to one objective. `Training` runs its epochs and keeps its checkpoints.

    A subclass sets `epochs` and `lr`, and calls `prepare` with its parameters. It may lower `epochs` later.
    """

    epochs: int
    lr: float

    def __init__(self, graph: Graph, options: FitOptions) -> None:
        self.graph, self.options = graph, options

    @abstractmethod
    def run_epoch(self, epoch: int, rng: np.random.Generator) -> dict[str, float]:
        """Train for one epoch, and return the figures that the progress bar shows."""

    @abstractmethod
    def result(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the `points` and `scales` of the model as it is now."""

    @abstractmethod
    def error(self) -> float:
        """Return the figure by which spaces are compared. Lower is better."""

    def early_stopping(self) -> dict[str, Any] | None:
        """Return the report of `Training.early_stopping`, or None if this objective does not stop early."""
        return None

    def prepare(
        self, points: Sequence[ManifoldParameter], log_scales: Tensor | None, places: np.ndarray | None = None
    ) -> None:
        """Make the optimizers. `places` gives each node's row in `points`, if they are in another order."""
        self._points, self._log_scales = list(points), log_scales
        self._optimizer = self.options.optimizer.make([{"params": [p]} for p in points], lr=self.lr)
        # Every pair depends on the scales, so they get Adam's steps of a known size, whatever optimizes the points.
        self._scale_optimizer = (
            None if log_scales is None else torch.optim.Adam([log_scales], betas=(0.9, 0.99))
        )
        self._is_free: Tensor | None = None
        if (init := self.options.init) is not None:
            is_free = init.is_free if places is None else init.is_free[np.argsort(places)]
            self._is_free = torch.as_tensor(is_free, device=self.options.device)

    def step(
        self, step: int, steps: int, lr_factors: Sequence[float] | None = None, scale_lr: float = 0.01
    ) -> None:
        """Apply the gradients, with warm-up and linear decay. `lr_factors` multiplies each parameter's rate.

        After a warm start only the new and changed nodes move at first. Then all do, at a reduced rate.
        """
        rate, new_only = _schedule(step, steps), None
        if (init := self.options.init) is not None and init.lr_factor < 1:
            alone = int((_NEW_NODES_ALONE if init.lr_factor else 1) * steps) if init.is_free.any() else 0
            if step < alone:
                rate, new_only = _schedule(step, alone), self._is_free
            else:
                rate = init.lr_factor * _schedule(step - alone, steps - alone)
        for points, group, lr_factor in zip(
            self._points, self._optimizer.param_groups, lr_factors or [1] * len(self._points), strict=True
        ):
            group["lr"] = self.lr * rate * lr_factor
            if new_only is not None and points.grad is not None:
                points.grad = _only_rows(points.grad, new_only)
            if self.options.optimizer.clips:
                clip_grad_norm_(points, 1.0, per_point=True)
        self._optimizer.step()
        self._optimizer.zero_grad()
        if self._scale_optimizer:
            self._scale_optimizer.param_groups[0]["lr"] = scale_lr * rate * (new_only is None)
            self._scale_optimizer.step()
            self._scale_optimizer.zero_grad()

    def check(self) -> None:
        """Raise `Diverged` if a step was skipped or a point is not finite."""
        for points in self._points:
            if self._optimizer.skipped_steps(points) or not points.detach().sum().isfinite():
                raise Diverged

    def state(self) -> dict[str, Any]:
        """Return all that a checkpoint must hold, as tensors and plain data."""
        points = torch.cat([points.detach().as_subclass(Tensor) for points in self._points], 1)
        state = {"points": points, "optimizer": self._optimizer.state_dict()}
        if self._scale_optimizer and self._log_scales is not None:
            state |= {
                "log_scales": self._log_scales.detach(),
                "scale_optimizer": self._scale_optimizer.state_dict(),
            }
        return state

    def load(self, state: dict[str, Any]) -> None:
        """Continue from what `state` returned."""
        self._optimizer.load_state_dict(state["optimizer"])
        parts = state["points"].split([points.shape[1] for points in self._points], 1)
        for points, stored in zip(self._points, parts, strict=True):
            points.detach().copy_(stored)
        if self._scale_optimizer and self._log_scales is not None:
            self._scale_optimizer.load_state_dict(state["scale_optimizer"])
            self._log_scales.detach().copy_(state["log_scales"])


def _schedule(step: int, steps: int) -> float:
    return min((step + 1) / (_WARM_UP * steps), 1) * (1 - step / steps)


def _only_rows(gradient: Tensor, wanted: Tensor) -> Tensor:
    if not gradient.is_sparse:
        return gradient * wanted[:, None]
    gradient = gradient.coalesce()
    kept = wanted[gradient.indices()[0]]
    return torch.sparse_coo_tensor(
        gradient.indices()[:, kept], gradient.values()[kept], gradient.shape, check_invariants=False
    )
