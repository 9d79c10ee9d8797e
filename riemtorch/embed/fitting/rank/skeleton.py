"""Train only the part of a hierarchy that needs it, and place the rest by construction.

A twig is a small subtree that no second parent leads into or out of. Its nodes have the ancestors of the
node that it hangs from, and each other. So one leaf stands in for all the twigs of a node during training,
and afterwards they are laid out inside that leaf's cap, where they rank the other nodes as it does.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from riemtorch.embed.graphs.forest import Forest, depth_first
from riemtorch.embed.jit import jit

# Lengths along a row of twigs are in units of a leaf's width.
_WIDEST_TWIG = 128.0
_GAP = 1.1  # what a cap's width is multiplied by, to keep it clear of its neighbors
_FILL = 0.3  # of a stand-in's cap
_FARTHEST = 30.0  # the radius up to which the ball's coordinates hold in float64
_MOST_REACH = 100.0
LEAST_UNIT = 2.2 * np.exp(-_FARTHEST / 2)
"""The angle between two leaves at the farthest radius that keeps each out of the other's cap."""


class Skeleton(NamedTuple):
    """A hierarchy without its twigs, and with a stand-in for those of each node."""

    forest: Forest
    """A stand-in's targets have the summed weights of the nodes that it stands for."""
    masses: np.ndarray
    """How many of the hierarchy's nodes each row stands for."""
    spans: np.ndarray
    """The length of each stand-in's row of twigs, and 0 for any other node."""
    rows: np.ndarray
    """For each of the graph's nodes, its row here or that of its stand-in."""
    offsets: np.ndarray
    """For each of the graph's nodes, where it lies in its row of twigs."""
    widths: np.ndarray
    """For each of the graph's nodes, the length that its cap must cover there, or 0 outside twigs."""


def skeleton_of(forest: Forest) -> Skeleton:
    """Cut the twigs off a forest whose targets are all its nodes' ancestors."""
    count, parents, targets = len(forest.sizes), forest.parents, forest.targets
    ancestors = np.diff(targets.indptr)
    kept = (parents < 0) | (ancestors != ancestors[parents] + 1)
    kept[targets[np.flatnonzero(kept)].indices] = True
    offsets, widths, spans = _lay_twigs(parents, kept)

    # The first twig's top is the stand-in, so the rows stay in depth-first order.
    tops = np.flatnonzero(~kept & kept[parents])
    _, firsts, groups = np.unique(parents[tops], return_index=True, return_inverse=True)
    stand_ins = np.arange(count)
    stand_ins[~kept] = np.repeat(tops[firsts][groups], forest.sizes[tops])
    nodes, rows, masses = np.unique(stand_ins, return_inverse=True, return_counts=True)

    entries = (sparse.csr_array((np.ones(count), (rows, np.arange(count)))) @ targets).tocoo()
    wanted = kept[entries.col]
    pairs = np.array([entries.row[wanted], rows[entries.col[wanted]]], np.int32)
    summed = sparse.csr_array((entries.data[wanted], pairs), shape=(len(nodes),) * 2)
    new_parents = np.append(rows, -1)[parents[nodes]].astype(np.int32)
    places, sizes = depth_first(np.arange(len(nodes), dtype=np.int32), new_parents)
    return Skeleton(
        Forest(places, new_parents, sizes, summed, True),
        masses,
        np.where(kept[nodes], 0, spans[parents[nodes]]),
        *(values[forest.places] for values in (rows, offsets, widths)),
    )


@jit
def _lay_twigs(parents: np.ndarray, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each node's offset and width, and the span of its twigs. Too wide a subtree is marked as kept.

    Children go to the left and right of their parent, which must itself stay out of their caps.
    """
    count = len(parents)
    left, right, offsets, widths = np.zeros(count), np.zeros(count), np.zeros(count), np.zeros(count)
    for node in range(count - 1, -1, -1):
        parent, width = parents[node], 1 + 2 * max(left[node], right[node])
        if kept[node] or width > _WIDEST_TWIG:
            kept[node] = kept[parent if parent >= 0 else node] = True
            continue
        widths[node], room = width, width * (_GAP if width > 1 else 1.0)
        side, sign = (left, -1.0) if left[parent] < right[parent] else (right, 1.0)
        offsets[node] = sign * (0.5 + side[parent] + room / 2)
        side[parent] += room
    for node in range(count):
        if not kept[node]:
            offsets[node] += offsets[parents[node]]
    return offsets, widths, 1 + 2 * np.maximum(left, right)


def with_twigs(
    skeleton: Skeleton, radii: np.ndarray, directions: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return a vector at the origin for each of the graph's nodes, given where the skeleton's rows lie."""
    sideways = rng.standard_normal(directions.shape)
    sideways -= directions * (directions * sideways).sum(1, keepdims=True)
    sideways /= np.linalg.norm(sideways, axis=1, keepdims=True)

    # A node must be farther from a stranger than from its last ancestor, which widens every cap.
    reach = _reach(skeleton.forest.targets, radii, directions)
    widening = np.sqrt(reach.clip(max=_MOST_REACH))
    units = widening * np.maximum(_FILL * 4 * np.exp(-radii.clip(6) / 2) / skeleton.spans.clip(1), LEAST_UNIT)
    units = units.clip(max=2 * np.pi / max(skeleton.spans.sum(), 1))

    result, twigs = (radii[:, None] * directions)[skeleton.rows], np.flatnonzero(skeleton.widths)
    rows, widths = skeleton.rows[twigs], skeleton.widths[twigs]
    angles = (skeleton.offsets[twigs] * units[rows])[:, None]
    # A leaf's cap need hold nothing, so it is made as small as the whole reach asks for, and smaller.
    factors = np.where(widths > 1, widening[rows], 1.5 * np.sqrt(reach[rows]))
    lengths = (2 * np.log(4 * factors / (widths * units[rows]))).clip(max=_FARTHEST)
    result[twigs] = lengths[:, None] * (np.cos(angles) * directions[rows] + np.sin(angles) * sideways[rows])
    return result


def _reach(targets: sparse.csr_array, radii: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return exp(distance to the farthest target - distance to the origin), from far out in each direction."""
    rows, columns = np.repeat(np.arange(len(radii)), np.diff(targets.indptr)), targets.indices
    chords = sum((axis[rows] - axis[columns]) ** 2 for axis in directions.T)
    reach = np.zeros(len(radii))
    np.maximum.at(reach, rows, np.exp(-radii[columns]) + np.sinh(radii[columns]) * chords / 2)
    return reach
