"""The defaults of training, which follow from the graph's size, the dimension and the space."""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse import csgraph

from riemtorch.embed.graphs.forest import Forest
from riemtorch.embed.graphs.graph import Graph
from riemtorch.embed.spaces import HYPERBOLIC

_RARE = 0.002  # a share of the nodes
_FARTHEST_START = 24.0
_SMALL = 5000  # nodes


class Stage(NamedTuple):
    """The constants of the loss at one moment of training. This package's docstring gives its formula."""

    sharpness: float
    urgency: float
    softening: float


class Recipe(NamedTuple):
    """The schedule and the starting layout of a run."""

    epochs: int
    batches: int
    """The number of batches in an epoch."""
    lr_factor: float
    """What the optimizer's usual learning rate is multiplied by."""
    on_arcs: bool
    """Whether each subtree starts on an arc of its own. Otherwise directions are inherited, with noise."""
    stretch: float
    """A start's radius is this times log(nodes / its subtree's size)."""
    spread: float
    """A start's direction departs from its parent's by its subtree's share of the nodes to this power."""
    first: Stage
    last: Stage

    def stage(self, progress: float) -> Stage:
        """Return the loss's constants at a progress from 0 to 1.

        Early on the loss is soft, and pulls hardest on distant targets. Later it orders the nearest ones.
        """
        sharpness = self.first.sharpness * (self.last.sharpness / self.first.sharpness) ** progress
        urgency = self.first.urgency + progress * (self.last.urgency - self.first.urgency)
        return Stage(sharpness, urgency, self.first.softening)


def recipe_for(graph: Graph, dim: int, space: str, epochs: int | None) -> Recipe:
    count, pairs = len(graph), graph.targets.nnz
    if epochs is None:
        epochs = min(10_000 / count ** (1 / 3), 300) * (2 if dim < 8 else 1)
        epochs = max(round(epochs * min(50 / (40 + pairs / count), 1)), 10)
    batches = max(min(20, math.ceil(count / 16)), math.ceil((pairs + 40 * count) / 3e6))
    # Arcs are nearly exact for a forest, but leave second parents far off, which more dimensions avoid.
    single_parents = _is_nearly_a_forest(graph)
    on_arcs = dim == 2 or (dim == 3 and graph.closure) or (2 < dim < 8 and single_parents)
    # In few dimensions caps must shrink faster to stay apart, up to what float64 can resolve.
    stretch = min(1.8 if on_arcs else max(4.5 / dim, 0.55), 1.8, _FARTHEST_START / math.log(count))
    # In few dimensions nodes can hardly pass each other, so long steps would only spoil that start.
    lr_factor, urgency = (0.3, 1.0) if on_arcs and space in HYPERBOLIC else (1.0, 10.0)
    spread = 0.55 * stretch
    if not graph.closure and _has_many_cycles(graph):
        # A spanning forest cuts cycles, whose ends find each other again only if they start close.
        stretch, lr_factor, urgency = 0.3 * stretch, 1.0, 10.0
    softening = {"euclidean": 20.0, "sphere": 0.1}.get(space, 2.0)
    sharpest = min(max(1.2 * dim, 3.0), 8.0)
    first, last = Stage(min(dim / 2, 3.0), urgency, softening), Stage(sharpest, 0.0, softening)
    return Recipe(epochs, batches, lr_factor, bool(on_arcs), stretch, spread, first, last)


def wants_skeleton(graph: Graph, dim: int, space: str) -> bool:
    """Return whether to train the skeleton alone. More dimensions have room for all nodes, at smaller radii."""
    if len(graph) <= _SMALL and _is_nearly_a_forest(graph):
        # It is reconstructed either way, and a picture of it is clearer with its twigs spread out.
        return False
    return graph.closure and graph.holdout_from != "closure" and space in HYPERBOLIC and 2 <= dim < 8


def for_skeleton(recipe: Recipe, forest: Forest) -> Recipe:
    """Return the recipe for a hierarchy's skeleton, given that for the whole."""
    recipe = recipe._replace(batches=min(recipe.batches, max(5, len(forest.sizes) // 1500)))
    if not recipe.on_arcs:
        return recipe
    # Arcs leave no target far behind, and a soft loss would only spend the radius that the twigs need.
    first = recipe.first._replace(sharpness=3.0, urgency=0.0)
    return recipe._replace(first=first, last=recipe.last._replace(sharpness=10.0))


def _is_nearly_a_forest(graph: Graph) -> bool:
    return graph.closure and bool(np.mean(graph.parent_counts() > 1) <= _RARE)


def _has_many_cycles(graph: Graph) -> bool:
    """Return whether it has cycles, and a spanning forest leaves out more than an edge for every hundred nodes."""
    weak, strong = (
        csgraph.connected_components(graph.targets, connection=kind)[0] for kind in ("weak", "strong")
    )
    return strong < len(graph) and graph.edge_count - (len(graph) - weak) > len(graph) / 100
