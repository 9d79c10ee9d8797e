"""Starting points that already follow the graph, which matters more than any training option.

Seen from far out, a node at radius r is nearer than the origin within an angle of about 2·exp(-r/2) of
its direction. That set of directions is its "cap". A hierarchy is reconstructed when the caps nest as its subtrees do.
"""

import numpy as np

from riemtorch.embed.fitting.rank.arcs import arcs_of
from riemtorch.embed.fitting.rank.recipe import Recipe
from riemtorch.embed.fitting.rank.skeleton import Skeleton
from riemtorch.embed.graphs.forest import Forest
from riemtorch.embed.jit import Lists, jit, lists_of

_LEAF_BONUS = 2.0  # in radius: a leaf's cap need hold nothing
_SKELETON_STRETCH, _SKELETON_SPREAD = 0.39, 0.8  # beside those of the whole graph


def starting_tangents(forest: Forest, dim: int, recipe: Recipe, rng: np.random.Generator) -> np.ndarray:
    """Return a tangent at the origin for each node: long for a small subtree, and pointing as its branch does."""
    count = len(forest.sizes)
    sizes = 1 + np.bincount(forest.targets.indices, minlength=count) if forest.closed else forest.sizes
    share = sizes / count
    radii = -recipe.stretch * np.log(share) + _LEAF_BONUS * (sizes == 1)
    if recipe.on_arcs:
        directions = _lifted(_arc_angles(forest), radii, dim, rng)
    else:
        directions = _inherited_directions(forest, dim, share, recipe.spread, rng)
    return _normalise(directions) * radii[:, None]


def skeleton_tangents(skeleton: Skeleton, dim: int, recipe: Recipe, rng: np.random.Generator) -> np.ndarray:
    """Return `starting_tangents` for a skeleton. It always uses arcs, as random directions can tangle its top."""
    angles, radii = arcs_of(skeleton, rng)
    if recipe.on_arcs:
        return _normalise(_lifted(angles, radii, dim, rng)) * radii[:, None]
    # With dimensions to spare, each subtree leaves the circle its own way, and near enough the origin to move.
    forest = skeleton.forest
    share = (1 + np.bincount(forest.targets.indices, minlength=len(angles))) / len(angles)
    radii = _SKELETON_STRETCH * recipe.stretch * radii
    directions = _lifted(angles, radii, dim, rng)
    directions[:, 2:] += _inherited_directions(forest, dim - 2, share, _SKELETON_SPREAD * recipe.spread, rng)
    return _normalise(directions) * radii[:, None]


def _lifted(angles: np.ndarray, radii: np.ndarray, dim: int, rng: np.random.Generator) -> np.ndarray:
    """Return directions at these angles, with noise off the circle's plane, which no gradient would lead out of."""
    lifts = rng.standard_normal((len(angles), dim - 2)) * (0.3 * np.exp(-radii / 2))[:, None]
    return np.column_stack([np.cos(angles), np.sin(angles), lifts])


def _arc_angles(forest: Forest) -> np.ndarray:
    """Give each subtree its own arc of a circle, since in few dimensions random directions would collide."""
    angles = 2 * np.pi * (np.arange(len(forest.sizes)) + forest.sizes / 2) / len(forest.sizes)
    # A node shares the middle of its arc with an only child, and equal directions would never separate.
    return angles + 0.1 * np.pi / len(forest.sizes) * (forest.sizes > 1)


def _inherited_directions(
    forest: Forest, dim: int, share: np.ndarray, spread: float, rng: np.random.Generator
) -> np.ndarray:
    """Return a random vector for each node, shorter for a smaller subtree, plus those of its ancestors."""
    own = _normalise(rng.standard_normal((len(share), dim)))
    # A node above most of the graph would pull every direction the same way.
    own *= np.where(share > 0.5, 0.01, share**spread)[:, None]
    if forest.closed:
        return _add_ancestors(own, lists_of(forest.targets), own.copy())
    has_parent = forest.parents >= 0
    parents = (
        np.append(0, np.cumsum(has_parent)).astype(np.int32),
        forest.parents[has_parent].astype(np.int32),
    )
    return _add_ancestors(own, parents, own)  # parents come first, so they are complete when they are added


@jit
def _add_ancestors(vectors: np.ndarray, ancestors: Lists, sums: np.ndarray) -> np.ndarray:
    for node in range(len(sums)):
        for entry in range(ancestors[0][node], ancestors[0][node + 1]):
            for axis in range(sums.shape[1]):
                sums[node, axis] += vectors[ancestors[1][entry], axis]
    return sums


def _normalise(vectors: np.ndarray) -> np.ndarray:
    vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors)).clip(1e-12)[:, None]
    return vectors
