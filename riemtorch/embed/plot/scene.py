"""Decide what a picture shows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from riemtorch.embed.checks import checked_geometry
from riemtorch.embed.errors import InputError
from riemtorch.embed.model import Embedding
from riemtorch.embed.names import printable, row_of
from riemtorch.embed.plot.geometry import balanced, geodesics, lay_out
from riemtorch.embed.plot.ranking import rank, subtree
from riemtorch.embed.spaces import HYPERBOLIC, ConformalChart, ModelGeometry

_MOST_EDGES_A_NODE = 4
_LEAST_EDGE_BUDGET = 12_000
_LONGEST_LABEL = 40
_SAMPLED_PAIRS = 20_000


class Scene(NamedTuple):
    """The drawn nodes: first the `named` that were asked for, and then the most important."""

    names: list[str]
    named: int
    positions: np.ndarray
    prominence: np.ndarray
    """From 0 to 1."""
    branches: np.ndarray
    edges: np.ndarray
    curves: np.ndarray
    has_rim: bool
    notes: list[str]


def scene_of(
    embedding: Embedding,
    label: Sequence[str],
    root: str | None,
    shrink: bool,
    max_nodes: int,
    factor: int | None = None,
) -> Scene:
    geometry, count = checked_geometry(embedding), len(embedding.names)
    drawn, notes = _drawn_factor(embedding, geometry, factor)
    chart, space = drawn.charts[0], drawn.factors[0].kind
    known = embedding.all_edges()
    edges = np.asarray([] if known is None else known, np.int64).reshape(-1, 2)
    edges = edges[edges[:, 0] != edges[:, 1]]
    directed = len(edges) > 0 and not embedding.kind["undirected"]
    named = [
        row_of(embedding.names, name) for name in dict.fromkeys(label if root is None else [root, *label])
    ]
    is_subtree, is_centred = root is not None and directed, root is not None and not directed

    rows = np.arange(count)
    if root is not None:
        notes.append(f"{'The subtree of' if is_subtree else 'Centred on'} {shortened(root)}.")
    if is_subtree:
        rows = subtree(count, edges, named[0])
        edges = _among(edges, rows, count)
        if outside := np.setdiff1d(named, rows).tolist():
            raise InputError(
                f"{embedding.names[outside[0]]!r} is not below {root!r}: leave out its --label, or --root"
            )

    ranking = rank(len(rows), edges, directed)
    if is_centred:
        priority, criterion = drawn.from_rows(named[:1])[0], "nearest the centre"
    elif len(edges):
        priority, criterion = -ranking.weights, ranking.criterion
    else:
        priority = chart.scale[rows]
        criterion = "nearest the centre" if space in HYPERBOLIC else "of a random sample"
    order = _in_order(priority, np.searchsorted(rows, named))[: max(max_nodes, len(named))]
    if len(order) < len(rows):
        notes.append(f"Of {len(rows):,} nodes, the {len(order):,} {criterion} are drawn.")
    edges, edge_notes = _drawn_edges(_among(edges, order, len(rows)), len(order))
    notes += ["The model holds no edges."] if known is None else edge_notes

    chart = ConformalChart(chart.coordinates[rows[order]], chart.scale[rows[order]])
    if is_subtree and space in HYPERBOLIC:
        chart = balanced(chart)
    layout = lay_out(chart, space, 0 if is_centred else None, shrink)
    weights = np.log(ranking.weights[order] / ranking.weights[order].min())
    return Scene(
        [embedding.names[row] for row in rows[order]],
        len(named),
        layout.positions,
        weights / (weights.max() or 1),
        ranking.branches[order],
        edges,
        geodesics(layout.positions[edges[:, 0]], layout.positions[edges[:, 1]], space),
        space in HYPERBOLIC or (space == "sphere" and chart.coordinates.shape[1] > 2),
        layout.notes + notes,
    )


def _drawn_factor(
    embedding: Embedding, geometry: ModelGeometry, number: int | None
) -> tuple[ModelGeometry, list[str]]:
    if len(geometry.factors) == 1 and number in (None, 1):
        return geometry, []
    pairs = np.random.default_rng(0).integers(len(embedding.names), size=(_SAMPLED_PAIRS, 2))
    each = [checked_geometry(embedding.factor(i + 1)) for i in range(len(geometry.factors))]
    squares = np.array([np.sum(one.between(pairs) ** 2) for one in each])
    number = int(squares.argmax()) + 1 if number is None else number
    drawn = checked_geometry(embedding.factor(number))
    return drawn, [
        f"Only factor {number} of {embedding.manifold} is drawn, which holds about "
        f"{squares[number - 1] / (squares.sum() or 1):.0%} of the squared distances."
    ]


def shortened(name: str) -> str:
    text = printable(name)
    # Both ends stay, since paths and identifiers often differ only at the end.
    half = _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[:half]}…{text[1 - half :]}"


def _in_order(priority: np.ndarray, first: np.ndarray) -> np.ndarray:
    # Ties are shuffled: the order of the names would favour one corner of the graph.
    order = np.lexsort([np.random.default_rng(0).permutation(len(priority)), priority])
    return np.concatenate([first, order[~np.isin(order, first)]])


def _drawn_edges(edges: np.ndarray, nodes: int) -> tuple[np.ndarray, list[str]]:
    notes = ["Edges are geodesics between the drawn points."] if len(edges) else []
    budget = max(_LEAST_EDGE_BUDGET, _MOST_EDGES_A_NODE * nodes)
    if len(edges) <= budget:
        return edges, notes
    notes.append(f"Of {len(edges):,} edges between them, a sample of {budget:,} is drawn.")
    return edges[np.random.default_rng(0).permutation(len(edges))[:budget]], notes


def _among(edges: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """Return the edges with both ends in `rows`, numbered by their place there."""
    places = np.full(count, -1)
    places[rows] = np.arange(len(rows))
    edges = places[edges]
    return edges[(edges >= 0).all(1)]
