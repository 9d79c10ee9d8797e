"""Train an embedding."""

import inspect
import math
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from riemtorch.embed import limits
from riemtorch.embed.checks import checked_geometry
from riemtorch.embed.errors import InputError
from riemtorch.embed.fitting.checkpoints import Checkpoints
from riemtorch.embed.fitting.distortion.fit import DistortionFit
from riemtorch.embed.fitting.fit import Diverged, Fit, Options
from riemtorch.embed.fitting.links import LinksFit
from riemtorch.embed.fitting.optimizers import OPTIMIZERS
from riemtorch.embed.fitting.rank.fit import RankFit
from riemtorch.embed.fitting.search import candidates
from riemtorch.embed.fitting.warm_start import warm_start
from riemtorch.embed.graphs.graph import Graph, as_graph
from riemtorch.embed.io.files import PathLike
from riemtorch.embed.model import Embedding
from riemtorch.embed.spaces import Factor, factors_of, name_of

OBJECTIVES: dict[str, type[Fit]] = {"rank": RankFit, "distortion": DistortionFit, "links": LinksFit}
DEFAULT_DIM = 10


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
    graph = as_graph(hierarchy, undirected=options.get("objective", "rank") != "rank")
    training = Training(graph, dim, **options)
    if checkpoint is not None:
        training.keep(checkpoint, checkpoint_every, resume)
    return training.run(progress)


class Training:
    """A run, from its start on. On a CPU the same graph and settings give the same points.

    Args:
        graph: What to embed. Objectives other than "rank" need an undirected one.
        dim: The intrinsic dimension. By default that of the product or of `init`, or else 10.
        objective: "rank" brings each node's targets nearest, "distortion" keeps the lengths of shortest
            paths, and "links" predicts missing edges.
        manifold: "lorentz" (the default), "poincare", "euclidean", "sphere", a product such as
            "lorentz:5,sphere:5", or "auto", which tries a few briefly and lists their errors in `tried`.
        optimizer: A key of `OPTIMIZERS`.
        lr: The peak learning rate. By default it suits the objective, the optimizer and the space.
        epochs: How many passes are made over the nodes. By default it suits the graph's size.
        seed: What all random choices follow from.
        device: Where the points are trained.
        init: An earlier model, or its file, to start from. Nodes are matched by name.
    """

    def __init__(
        self,
        graph: Graph,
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
        _check_graph(graph, objective)
        old = init if init is None or isinstance(init, Embedding) else Embedding.load(init)
        spaces = _spaces(manifold, dim, old)
        start = warm_start(graph, old, objective, np.random.default_rng(seed)) if old else None
        options = Options(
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

        The `auc` of that many `edges` peaked at `best_epoch`, and training without them `stopped_after` an
        epoch. The model comes of `final_epochs` more, afresh on all edges.
        """
        return self._fit.early_stopping()

    def keep(self, path: PathLike, seconds: float = 30.0, resume: bool = False) -> None:
        """Save the run to this file every so many seconds. With `resume`, first load it if it exists."""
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
            total=fit.epochs, initial=self.epoch, desc="training", unit="epoch", disable=not progress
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


def _run_epoch(fit: Fit, epoch: int) -> dict[str, float]:
    with warnings.catch_warnings():  # of skipped points, which are an error here
        warnings.filterwarnings("ignore", ".* has had points skipped", RuntimeWarning)
        # Each epoch has a generator of its own, so that checkpoints need none.
        figures = fit.run_epoch(epoch, np.random.default_rng([fit.options.seed, 1 + epoch]))
    fit.check()
    return figures


def _trial(objective: type[Fit], graph: Graph, options: Options) -> float:
    fit, epoch = objective(graph, options), 0
    try:
        while epoch < fit.epochs:
            _run_epoch(fit, epoch)
            epoch += 1
    except Diverged:
        return math.inf
    return fit.error()


def _spaces(manifold: str | None, dim: int | None, old: Embedding | None) -> list[tuple[Factor, ...]]:
    """Return the space to train in, or with "auto" those to try."""
    if old is None:
        dim = int(dim or DEFAULT_DIM)
        return candidates(dim) if manifold == "auto" else [factors_of(manifold or "lorentz", dim)]
    factors = checked_geometry(old).factors
    its_dim = sum(factor.dim for factor in factors)
    if dim not in (None, its_dim) or (
        manifold not in (None, "auto") and factors_of(manifold, its_dim) != factors
    ):
        raise InputError(
            f"the model of --init is in {old.manifold} with {its_dim} dimensions, and training goes on there: "
            "leave out --manifold and --dim"
        )
    return [factors]


def check_options(
    dim: int | None,
    objective: str,
    manifold: str | None,
    optimizer: str,
    lr: float | None,
    epochs: int | None,
    seed: int,
    device: Any,
) -> None:
    """Refuse what no graph could make right, so that the command fails before it reads one."""
    dim = None if dim is None else _whole("dim", dim, 1)
    _whole("epochs", epochs or 0, 0)
    _whole("seed", seed, 0)
    if manifold not in (None, "auto"):
        total = sum(factor.dim for factor in factors_of(str(manifold), dim or DEFAULT_DIM))
        if dim not in (None, total):
            raise InputError(f"{manifold} has {total} dimensions, but dim is {dim}: leave out --dim")
        dim = total
    if dim and dim > limits.MOST_DIMENSIONS:
        raise InputError(f"dim must be at most {limits.MOST_DIMENSIONS:,}; got {dim:,}")
    if lr is not None and not (isinstance(lr, int | float | np.number) and 0 < lr < math.inf):
        raise InputError(f"lr must be a positive number; got {lr!r}")
    _check_choice("objective", objective, OBJECTIVES)
    _check_choice("optimizer", optimizer, OPTIMIZERS)
    try:
        torch.zeros(1, dtype=torch.float64, device=device).item()
    except Exception as error:  # each of torch's back ends has its own way to be missing
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise InputError(
            f"the device {device} cannot hold float64 points ({reason}): pass --device cpu"
        ) from None


def _whole(name: str, value: int, least: int) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise InputError(f"{name} must be a whole number, {least} or more; got {value!r}")
    return int(value)


def _check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def _check_graph(graph: Graph, objective: str) -> None:
    if objective != "rank" and not graph.undirected:
        raise InputError(
            f"the objective {objective} needs an undirected graph: `Graph(edges, undirected=True)`"
        )
    longest = max(map(len, graph.names))
    limits.check_memory(
        2 * 4 * longest * len(graph),
        f"storing {len(graph):,} names at the longest one's {longest:,} characters",
        "shorten the longest names",
    )
