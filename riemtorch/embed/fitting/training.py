"""Train an embedding."""

import inspect
import math
import sys
import warnings
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from riemtorch.embed.errors import InputError
from riemtorch.embed.fitting.checkpoints import Checkpoints, space_to_resume
from riemtorch.embed.fitting.fit import Diverged, FitOptions, Fitter
from riemtorch.embed.fitting.objectives import OBJECTIVES
from riemtorch.embed.fitting.optimizers import OPTIMIZERS
from riemtorch.embed.fitting.option_checks import check_graph, check_options, spaces_to_try
from riemtorch.embed.fitting.warm_start import warm_start
from riemtorch.embed.graphs.graph import Graph, as_graph
from riemtorch.embed.io.files import PathLike
from riemtorch.embed.model import Embedding
from riemtorch.embed.spaces import name_of


def train(
    hierarchy: Any,
    dim: int | None = None,
    *,
    progress: bool = False,
    checkpoint: PathLike | None = None,
    checkpoint_every: float = 30.0,
    resume: bool = False,
    **options: Any,
) -> Embedding:
    """Embed a graph, and return the model.

    Args:
        hierarchy: A `Graph`, or the edges of one: pairs, a sparse matrix, a file, or whatever `as_edge_list` takes.
        dim: The intrinsic dimension. By default that of the product or of `init`, or else 10.
        progress: Whether to show a bar on standard error.
        checkpoint: A file in which the run is saved as it goes. It is left for the caller to delete.
        checkpoint_every: The least number of seconds between saves.
        resume: Whether to continue from `checkpoint`, if it exists.
        **options: The keyword arguments of `Training`.

    Examples:
        >>> from riemtorch import embed
        >>> edges = [("cat", "mammal"), ("dog", "mammal"), ("mammal", "animal"), ("bird", "animal")]
        >>> model = embed.train(edges, dim=10, epochs=30)
        >>> model.points.shape, embed.score(edges, model).mean_rank
        ((5, 11), 1.0)
    """
    if resume and checkpoint is None:
        raise InputError("`resume` needs the `checkpoint` file to resume from")
    if unknown := sorted(options.keys() - inspect.signature(Training).parameters.keys()):
        raise TypeError(
            f"train has no option {unknown[0]}; those that describe the edges go to `Graph(edges, ...)`"
        )
    if resume and checkpoint is not None:
        options["manifold"] = space_to_resume(checkpoint, options.get("manifold"), dim)
    training = Training(hierarchy, dim, **options)
    if checkpoint is not None:
        training.keep(checkpoint, checkpoint_every, resume)
    return training.run(progress)


class Training:
    """One training run, for callers who want its starting points or its settings as well as the result.

    On a CPU the same graph and settings give the same points. For the objectives "distortion" and "links" that
    holds only on the same machine, with the same number of threads.

    Args:
        graph: A `Graph`, or the edges of one. Objectives other than "rank" need an undirected one.
        dim: The intrinsic dimension. By default that of the product or of `init`, or else 10.
        objective: "rank" brings each node's targets nearest, "distortion" keeps the lengths of shortest
            paths, and "links" predicts missing edges.
        manifold: "lorentz" (the default), "poincare", "euclidean", "sphere", a product such as
            "lorentz:5,sphere:5", or "auto", which tries a few briefly and lists their errors in `tried`.
        optimizer: A key of `OPTIMIZERS`.
        lr: The peak learning rate. By default it suits the objective, the optimizer and the space.
        epochs: How many passes are made over the nodes. By default it suits the graph's size.
        seed: The seed of all random choices.
        device: Where the points are trained.
        init: An earlier model, or its file, to start from. Nodes are matched by name.

    Examples:
        >>> from riemtorch import embed
        >>> tree = embed.Hierarchy([("cat", "mammal"), ("dog", "mammal"), ("mammal", "animal")])
        >>> training = embed.Training(tree, epochs=5)
        >>> start = training.embedding()
        >>> model = training.run()
        >>> training.epoch, model.settings["manifold"]
        (5, 'lorentz')
    """

    def __init__(
        self,
        graph: Any,
        dim: int | None = None,
        *,
        objective: str = "rank",
        manifold: str | None = None,
        optimizer: str = "adam",
        lr: float | None = None,
        epochs: int | None = None,
        seed: int = 0,
        device: str | torch.device = "cpu",
        init: Embedding | PathLike | None = None,
    ) -> None:
        check_options(dim, objective, manifold, optimizer, lr, epochs, seed, device)
        graph = as_graph(graph, undirected=objective != "rank")
        check_graph(graph, objective)
        old = init if init is None or isinstance(init, Embedding) else Embedding.load(init)
        spaces = spaces_to_try(manifold, dim, old)
        start = warm_start(graph, old, objective, np.random.default_rng(seed)) if old else None
        options = FitOptions(
            spaces[0],
            OPTIMIZERS[optimizer],
            lr,
            epochs and int(epochs),
            int(seed),
            torch.device(device),
            start,
            shared={},
        )
        self.graph, self.epoch = graph, 0
        self._checkpoints: Checkpoints | None = None
        self.tried: dict[str, float] = {}
        if len(spaces) > 1:
            errors = [
                _trial(OBJECTIVES[objective], graph, options._replace(factors=s, trial=True)) for s in spaces
            ]
            self.tried = dict(zip(map(name_of, spaces), errors, strict=True))
            options = options._replace(factors=spaces[np.argmin(errors)])
        self._fit = OBJECTIVES[objective](graph, options)
        # Settings that most runs lack are left out, as they are in the checkpoints of earlier releases.
        rare = {
            "holdout_from": graph.holdout_from,
            "objective": objective != "rank" and objective,
            "lengths": graph.lengths is not None,
            "init": start and start.digest(),
        }
        self.settings: dict[str, Any] = {
            "dim": sum(factor.dim for factor in options.factors),
            "manifold": name_of(options.factors),
            "optimizer": optimizer,
            "lr": float(self._fit.lr),
            "epochs": int(self._fit.epochs),
            "seed": options.seed,
            "closure": graph.closure,
            "undirected": graph.undirected,
        } | {name: value for name, value in rare.items() if value}

    def embedding(self) -> Embedding:
        """Return the model as it is now."""
        (points, scales), graph = self._fit.result(), self.graph
        held_out = graph.held_out if len(graph.held_out) else None
        return Embedding(
            graph.names,
            points,
            self.settings["manifold"],
            graph.pairs,
            self.settings,
            held_out,
            scales,
            graph.lengths,
        )

    def early_stopping(self) -> dict[str, Any] | None:
        """Return how "links" chose its number of epochs, or None if no edges were set aside for that.

        The keys are `edges`, the number set aside; `auc`, their best AUC; `best_epoch`, when it was reached;
        `stopped_after`, the last epoch without them; and `final_epochs`, the length of the fresh run on all edges.
        """
        return self._fit.early_stopping()

    def keep(self, path: PathLike, seconds: float = 30.0, resume: bool = False) -> None:
        """Save checkpoints during `run`.

        Args:
            path: The checkpoint's file.
            seconds: The least time between saves.
            resume: Whether to load the file first, if it exists.
        """
        checkpoints = Checkpoints(path, seconds, self.graph, self.settings)
        if resume and checkpoints.path.exists():
            state = checkpoints.load()
            self._fit.load(state)
            self.epoch = state["epoch"]
        self._checkpoints = checkpoints

    def run(self, progress: bool = False) -> Embedding:
        """Train to the end, with a bar on standard error if `progress` is set, and return the model."""
        fit = self._fit
        with tqdm(
            total=fit.epochs,
            initial=self.epoch,
            desc="training",
            unit="epoch",
            disable=not progress,
            mininterval=0.1 if progress and sys.stderr.isatty() else 10,  # a log keeps every update
        ) as bar:
            while self.epoch < fit.epochs:
                figures = self._run_epoch()
                if self._checkpoints and self._checkpoints.due():
                    self._checkpoints.save(fit.state() | {"epoch": self.epoch})
                bar.total = fit.epochs
                bar.set_postfix({name: f"{value:.4f}" for name, value in figures.items()}, refresh=False)
                bar.update()
        return self.embedding()

    def _run_epoch(self) -> dict[str, float]:
        try:
            figures = _run_epoch(self._fit, self.epoch)
        except Diverged:
            raise InputError(f"training diverged after {self.epoch} epochs: pass a smaller --lr") from None
        self.epoch += 1
        return figures


def _run_epoch(fit: Fitter, epoch: int) -> dict[str, float]:
    with warnings.catch_warnings():  # of skipped points, which are an error here
        warnings.filterwarnings("ignore", ".* has had points skipped", RuntimeWarning)
        # Each epoch has a generator of its own, so that checkpoints need none.
        figures = fit.run_epoch(epoch, np.random.default_rng([fit.options.seed, 1 + epoch]))
    fit.check()
    return figures


def _trial(objective: type[Fitter], graph: Graph, options: FitOptions) -> float:
    fit, epoch = objective(graph, options), 0
    try:
        while epoch < fit.epochs:
            _run_epoch(fit, epoch)
            epoch += 1
    except Diverged:
        return math.inf
    return fit.error()
