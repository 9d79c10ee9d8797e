"""Train an embedding."""

import inspect
import math
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from riemtorch import ManifoldParameter
from riemtorch.embed import limits
from riemtorch.embed.errors import InputError
from riemtorch.embed.fitting.checkpoints import Checkpoints
from riemtorch.embed.fitting.optimizers import OPTIMIZERS
from riemtorch.embed.fitting.rank import AutogradLoss, FusedLoss
from riemtorch.embed.fitting.rank.coordinates import COORDINATES
from riemtorch.embed.fitting.rank.recipe import recipe_for
from riemtorch.embed.fitting.rank.start import starting_tangents
from riemtorch.embed.graphs.forest import spanning_forest
from riemtorch.embed.graphs.graph import Graph, as_graph
from riemtorch.embed.io.files import PathLike
from riemtorch.embed.model import Embedding
from riemtorch.optim import clip_grad_norm_


def train(
    hierarchy: Any,
    dim: int = 10,
    *,
    progress: bool = False,
    checkpoint: PathLike | None = None,
    checkpoint_every: float = 30.0,
    resume: bool = False,
    **options: Any,
) -> Embedding:
    """Embed a `Graph`, or the hierarchy of some pairs, a sparse matrix or a file, in `dim` dimensions.

    The `options` are those of `Training`. With a `checkpoint` file the run is saved there every so
    many seconds, and `resume` continues from it if it exists. The file is left for the caller to delete.
    """
    if resume and checkpoint is None:
        raise InputError("`resume` needs the `checkpoint` file to resume from")
    if unknown := sorted(options.keys() - inspect.signature(Training).parameters.keys()):
        raise TypeError(
            f"train has no option {unknown[0]}; those that describe the edges go to `Graph(edges, ...)`"
        )
    training = Training(as_graph(hierarchy), dim, **options)
    if checkpoint is not None:
        training.keep(checkpoint, checkpoint_every, resume)
    return training.run(progress)


class Training:
    """A run, from its start on. On a CPU the same graph and settings give the same points.

    `manifold` is "lorentz", "poincare", "euclidean" or "sphere", and `optimizer` a key of `OPTIMIZERS`.
    An epoch visits every node once. `epochs` and `lr` default to what suits the graph and the optimizer.
    """

    def __init__(
        self,
        graph: Graph,
        dim: int = 10,
        *,
        manifold: str = "lorentz",
        optimizer: str = "adam",
        lr: float | None = None,
        epochs: int | None = None,
        seed: int = 0,
        device: str | torch.device = "cpu",
    ) -> None:
        check_options(dim, manifold, optimizer, lr, epochs, seed, device)
        dim, seed, device = int(dim), int(seed), torch.device(device)
        self.graph, self.epoch = graph, 0
        self._coordinates, self._choice = COORDINATES[manifold], OPTIMIZERS[optimizer]
        self._recipe = recipe_for(graph, dim, manifold, epochs)
        fused = manifold == "lorentz" and device.type == "cpu"
        _check_size(graph, dim, self._recipe.batches, fused)
        default_lr = round(self._choice.lr * self._coordinates.step_scale * self._recipe.pace, 6)
        self.settings: dict[str, Any] = {
            "dim": dim,
            "manifold": manifold,
            "optimizer": optimizer,
            "lr": float(default_lr if lr is None else lr),
            "epochs": int(self._recipe.epochs),
            "seed": seed,
            "closure": graph.closure,
            "undirected": graph.undirected,
        } | ({"holdout_from": graph.holdout_from} if graph.holdout_from else {})
        self._checkpoints: Checkpoints | None = None

        rng, forest = np.random.default_rng(seed), spanning_forest(graph)
        start = self._coordinates.start(torch.from_numpy(starting_tangents(forest, dim, self._recipe, rng)))
        self._points = ManifoldParameter(start.to(device), self._coordinates.manifold)
        self._optimizer = self._choice.make([self._points], lr=self.settings["lr"])
        self._loss = FusedLoss(forest, rng) if fused else AutogradLoss(self._coordinates, forest, rng)

    def embedding(self) -> Embedding:
        """The points as they are now."""
        points = self._coordinates.points(self._points.detach().as_subclass(torch.Tensor)).cpu().numpy()
        graph, rows = self.graph, self._loss.forest.places
        held_out = graph.held_out if len(graph.held_out) else None
        return Embedding(
            graph.names, points[rows], self.settings["manifold"], graph.pairs, self.settings, held_out
        )

    def keep(self, path: PathLike, seconds: float = 30.0, resume: bool = False) -> None:
        """Save the run to this file every so many seconds. With `resume`, first load it if it exists."""
        checkpoints = Checkpoints(path, seconds, self.graph, self.settings)
        if resume and checkpoints.path.exists():
            state = checkpoints.load()
            self._optimizer.load_state_dict(state["optimizer"])
            self._points.detach().copy_(state["points"])
            self._loss.remembered[:], self.epoch = state["remembered"].numpy(), state["epoch"]
        self._checkpoints = checkpoints

    def run(self, progress: bool = False) -> Embedding:
        epochs = self._recipe.epochs
        with tqdm(
            total=epochs, initial=self.epoch, desc="training", unit="epoch", disable=not progress
        ) as bar:
            while self.epoch < epochs:
                with warnings.catch_warnings():  # of skipped points, which are an error here
                    warnings.filterwarnings("ignore", ".* has had points skipped", RuntimeWarning)
                    misses = self._run_epoch()
                self._require(not self._optimizer.skipped_steps(self._points))
                self._require(bool(self._points.detach().sum().isfinite()))
                if self._checkpoints and self._checkpoints.due():
                    self._checkpoints.save(self._state())
                bar.set_postfix(misses=f"{misses / self.graph.targets.nnz:.4f}", refresh=False)
                bar.update()
        return self.embedding()

    def _run_epoch(self) -> float:
        recipe, points = self._recipe, self._points
        # Each epoch has a generator of its own, so that checkpoints need none.
        rng = np.random.default_rng([self.settings["seed"], 1 + self.epoch])
        nodes, total = rng.permutation(np.flatnonzero(self._loss.target_counts)), 0.0
        for step, batch in enumerate(np.array_split(nodes, recipe.batches), self.epoch * recipe.batches):
            if len(batch):
                stage = recipe.stage(step / (recipe.epochs * recipe.batches))
                misses, gradient = self._loss.evaluate(
                    points, np.sort(batch), stage, int(rng.integers(2**62))
                )
                self._require(math.isfinite(misses))
                points.grad = gradient
                if self._choice.clips:
                    clip_grad_norm_(points, 1.0, per_point=True)
                self._optimizer.param_groups[0]["lr"] = self.settings["lr"] * recipe.lr_factor(step)
                self._optimizer.step()
                total += misses
        self.epoch += 1
        return total

    def _require(self, healthy: bool) -> None:
        if not healthy:
            raise InputError(f"training diverged after {self.epoch} epochs: pass a smaller --lr")

    def _state(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "points": self._points.detach().as_subclass(torch.Tensor),
            "remembered": torch.from_numpy(self._loss.remembered),
            "optimizer": self._optimizer.state_dict(),
        }


def check_options(
    dim: int, manifold: str, optimizer: str, lr: float | None, epochs: int | None, seed: int, device: Any
) -> None:
    for name, value, least in (("dim", dim, 1), ("epochs", epochs or 0, 0), ("seed", seed, 0)):
        if not isinstance(value, int | np.integer) or value < least:
            raise InputError(f"{name} must be a whole number, {least} or more; got {value!r}")
    if dim > limits.MOST_DIMENSIONS:
        raise InputError(f"dim must be at most {limits.MOST_DIMENSIONS:,}; got {dim:,}")
    if lr is not None and not (isinstance(lr, int | float | np.number) and 0 < lr < math.inf):
        raise InputError(f"lr must be a positive number; got {lr!r}")
    _check_choice("manifold", manifold, COORDINATES)
    _check_choice("optimizer", optimizer, OPTIMIZERS)
    try:
        torch.zeros(1, dtype=torch.float64, device=device).item()
    except Exception as error:  # each of torch's back ends has its own way to be missing
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise InputError(
            f"the device {device} cannot hold float64 points ({reason}): pass --device cpu"
        ) from None


def _check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def _check_size(graph: Graph, dim: int, batches: int, fused: bool) -> None:
    longest = max(map(len, graph.names))
    limits.check_memory(
        2 * 4 * longest * len(graph),
        f"storing {len(graph):,} names at the longest one's {longest:,} characters",
        "shorten the longest names",
    )
    batch = (graph.targets.nnz + 40 * len(graph)) // batches * (1 if fused else 5)  # rows, with temporaries
    limits.check_memory(
        (6 * len(graph) + batch) * 8 * (dim + 1) + 200 * len(graph) + limits.BYTES_A_PAIR * graph.targets.nnz,
        f"training {len(graph):,} nodes in {dim:,} dimensions",
        "pass a smaller --dim, or embed a part of the graph",
    )
