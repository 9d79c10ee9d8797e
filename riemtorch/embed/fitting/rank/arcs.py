"""Start a skeleton on a circle, so that the ancestors which its nested arcs leave out still rank well.

Such an ancestor ranks by its angle from the node over the width of its own arc. So those arcs are made
wide, and siblings are ordered so that the angles are small.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from riemtorch.embed.fitting.rank.skeleton import LEAST_UNIT, Skeleton
from riemtorch.embed.graphs.forest import depth_first
from riemtorch.embed.jit import Lists, jit, lists_of

_RARITY = 0.3  # an ancestor's worth falls with its number of descendants to this power
_WIDE_ENOUGH = 30  # rows in a subtree
_STAND_IN = 0.1  # a stand-in's arc relative to an inner node's, per square root of its mass
_CAP = 0.85  # of an arc
_ROUNDS = 20
_WORK = 400  # nodes and links that a round may visit, for each node


class Tree(NamedTuple):
    parents: np.ndarray
    depths: np.ndarray
    places: np.ndarray
    """Each node's number in depth-first order."""
    sizes: np.ndarray


def arcs_of(skeleton: Skeleton, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return an angle and a radius for each row."""
    targets, masses, count = skeleton.forest.targets, skeleton.masses, len(skeleton.masses)
    nodes, ancestors = np.repeat(np.arange(count), np.diff(targets.indptr)), targets.indices
    order = np.argsort(np.diff(targets.indptr), kind="stable").astype(np.int32)
    worth = (masses + np.bincount(ancestors, masses[nodes], count)) ** -_RARITY
    parents, depths = _best_parents(lists_of(targets), order, worth)
    tree = Tree(parents, depths, *depth_first(order, parents))

    below = tree.places[nodes] - tree.places[ancestors]
    left_out = (below < 0) | (below >= tree.sizes[ancestors])
    nodes, ancestors = nodes[left_out], ancestors[left_out]
    own = np.where(skeleton.spans > 0, _STAND_IN * np.sqrt(masses), tree.sizes > 1)
    own += np.sqrt(np.bincount(ancestors, masses[nodes], count)) * (tree.sizes < _WIDE_ENOUGH)
    own = np.maximum(own, _STAND_IN)
    own = own / own.sum() + skeleton.spans * LEAST_UNIT / np.pi
    own *= 2 * np.pi / own.sum()
    starts, widths = _sums(tree, own)
    angles = starts + widths / 2 - _ancestor_sums(parents, order, own / 2)

    # A link from the node where an ancestor is first left out stands for all the pairs below it.
    keys = np.array([count, 1], np.int64)
    first = ~np.isin(np.c_[parents[nodes], ancestors] @ keys, np.c_[nodes, ancestors] @ keys)
    nodes, ancestors = nodes[first], ancestors[first]
    weights = _sums(tree, masses)[1][nodes] / np.sqrt(widths[ancestors])
    links = sparse.csr_array((weights, np.array([nodes, ancestors], np.int32)), shape=(count, count))
    if links.nnz:
        _shorten(tree, angles, widths, (links + links.T).tocsr(), rng)
    # A node shares the middle of its arc with an only child, and equal directions would never separate.
    angles += 0.05 * own * (tree.sizes > 1) * rng.standard_normal(count)
    return angles, (2 * np.log(4 / (_CAP * widths))).clip(0.01) + (tree.sizes == 1)


@jit
def _best_parents(targets: Lists, order: np.ndarray, worth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give each node the parent whose line of ancestors is worth most. Return the parents and the depths."""
    parents, depths, lines = np.full(len(order), -1, np.int32), np.zeros(len(order), np.int32), worth.copy()
    for node in order:
        best = 0.0
        for entry in range(targets[0][node], targets[0][node + 1]):
            ancestor = targets[1][entry]
            if lines[ancestor] > best:
                best, parents[node], depths[node] = lines[ancestor], ancestor, depths[ancestor] + 1
        lines[node] += best
    return parents, depths


def _sums(tree: Tree, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum of the values before each subtree, and within it."""
    sums = np.append(0, np.cumsum(values[np.argsort(tree.places)]))
    return sums[tree.places], sums[tree.places + tree.sizes] - sums[tree.places]


@jit
def _ancestor_sums(parents: np.ndarray, order: np.ndarray, values: np.ndarray) -> np.ndarray:
    sums = np.zeros(len(order))
    for node in order:
        if parents[node] >= 0:
            sums[node] = sums[parents[node]] + values[parents[node]]
    return sums


def _shorten(
    tree: Tree, angles: np.ndarray, widths: np.ndarray, links: sparse.csr_array, rng: np.random.Generator
) -> None:
    """Lower the links' sum of weight·√angle by simulated annealing. A move mirrors a run of siblings."""
    count, families = len(angles), np.bincount(tree.parents + 1)
    children, starts = np.argsort(tree.parents, kind="stable"), np.cumsum(families) - families
    sequence = np.argsort(tree.places)
    for left in range(_ROUNDS - 1, -1, -1):
        ends = rng.permutation(count)
        family = tree.parents[ends] + 1
        others = np.where(
            rng.random(count) < 0.2, ends, children[starts[family] + rng.integers(families[family])]
        )
        allowances = rng.standard_exponential(count) * left / _ROUNDS
        _mirror(tree, sequence, angles, widths, lists_of(links), links.data, ends, others, allowances)


@jit
def _mirror(
    tree: Tree,
    sequence: np.ndarray,
    angles: np.ndarray,
    widths: np.ndarray,
    links: Lists,
    weights: np.ndarray,
    ends: np.ndarray,
    others: np.ndarray,
    allowances: np.ndarray,
) -> None:
    """Try each run from one of `ends` to its sibling in `others`. `sequence` is the inverse of the places."""
    places, sizes, work = tree.places, tree.sizes, _WORK * len(ends)
    for move in range(len(ends)):
        first, last = ends[move], others[move]
        if places[first] > places[last]:
            first, last = last, first
        start, stop = places[first], places[last] + sizes[last]
        mirror = angles[first] - widths[first] / 2 + angles[last] + widths[last] / 2
        before = after = 0.0
        for node in sequence[start:stop]:
            work -= 1 + links[0][node + 1] - links[0][node]
            for entry in range(links[0][node], links[0][node + 1]):
                other = links[1][entry]
                if not start <= places[other] < stop:
                    old, new = abs(angles[node] - angles[other]), abs(mirror - angles[node] - angles[other])
                    before += weights[entry] * np.sqrt(np.pi - abs(np.pi - old))
                    after += weights[entry] * np.sqrt(np.pi - abs(np.pi - new))
        if after < before + allowances[move] * np.sqrt(before):
            for node in sequence[start:stop].copy():
                angles[node] = mirror - angles[node]
                places[node] = (
                    start + stop - places[node] - sizes[node] + tree.depths[node] - tree.depths[first]
                )
                sequence[places[node]] = node
        if work < 0:
            break
