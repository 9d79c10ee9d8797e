"""Check the options of a training run, and the graph against them."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from riemtorch.embed import limits
from riemtorch.embed.checks import checked_geometry
from riemtorch.embed.errors import InputError, require_whole
from riemtorch.embed.fitting.objectives import OBJECTIVES
from riemtorch.embed.fitting.optimizers import OPTIMIZERS
from riemtorch.embed.fitting.search import candidates
from riemtorch.embed.graphs.graph import Graph
from riemtorch.embed.model import Embedding
from riemtorch.embed.spaces import SpaceFactor, factors_of

DEFAULT_DIM = 10


def spaces_to_try(
    manifold: str | None, dim: int | None, old: Embedding | None
) -> list[tuple[SpaceFactor, ...]]:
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
    """Refuse options that are wrong for any graph, so that the command fails before it reads one."""
    dim = None if dim is None else require_whole("dim", dim, 1)
    require_whole("epochs", epochs or 0, 0)
    require_whole("seed", seed, 0)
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


def _check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def check_graph(graph: Graph, objective: str) -> None:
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
