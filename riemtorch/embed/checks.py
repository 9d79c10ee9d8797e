"""Refuse an embedding whose contents would give wrong answers."""

from collections.abc import Mapping

import numpy as np

from riemtorch.embed.errors import InputError
from riemtorch.embed.model import Embedding
from riemtorch.embed.spaces import (
    SPACES,
    ConformalChart,
    ModelGeometry,
    SpaceFactor,
    chart_of,
    factors_of,
    parts_of,
)


def checked_geometry(embedding: Embedding) -> ModelGeometry:
    """Return the geometry of the points, once the names, points, scales and edges are known to fit together."""
    names, points, manifold = embedding.names, np.asarray(embedding.points), embedding.manifold
    if not isinstance(names, list) or set(map(type, names)) - {str, np.str_} or not names:
        raise _damaged("its names are not a list of one or more strings")
    if not isinstance(embedding.settings, Mapping):
        raise _damaged("its settings are not a mapping")
    columns = points.shape[1] if points.ndim == 2 else 0
    factors = factors_of(
        manifold, max(columns - SpaceFactor(manifold, 0).width, 1) if manifold in SPACES else None
    )
    if points.shape != (len(names), sum(factor.width for factor in factors)):
        raise _damaged(f"it has {len(names):,} names on {manifold}, and points of shape {points.shape}")
    if points.dtype.kind not in "fiu":
        raise _damaged("its points are not real numbers")
    _require(np.isfinite(points).all(1), names, "is NaN or infinite")
    parts = zip(parts_of(points, factors), factors, strict=True)
    charts = tuple(_checked_chart(part, factor.kind, names) for part, factor in parts)
    for pairs in (embedding.edges, embedding.held_out):
        if pairs is not None and (edges := np.asarray(pairs)).size:
            are_pairs = edges.ndim == 2 and edges.shape[1] == 2 and edges.dtype.kind in "iu"
            if not are_pairs or edges.min() < 0 or edges.max() >= len(names):
                raise _damaged("its edges are not pairs of its rows")
    if embedding.lengths is not None:
        _positive(
            embedding.lengths, 0 if embedding.edges is None else len(embedding.edges), "lengths", "edge"
        )
    scales = np.ones(len(factors)) if embedding.scales is None else embedding.scales
    return ModelGeometry(factors, charts, _positive(scales, len(factors), "scales", "factor"))


def _checked_chart(points: np.ndarray, space: str, names: list[str]) -> ConformalChart:
    with np.errstate(all="ignore"):
        chart = chart_of(points, space)
        squares = np.einsum("ij,ij->i", chart.coordinates, chart.coordinates)
    _require(np.isfinite(chart.scale + squares) & (chart.scale > 0), names, "is off the manifold")
    if space == "sphere":
        _require(np.abs(squares - 1) < 1e-3, names, "is off the sphere")
    return chart


def _positive(values: np.ndarray, count: int, name: str, owner: str) -> np.ndarray:
    values = np.asarray(values)
    if (
        values.shape != (count,)
        or values.dtype.kind not in "fiu"
        or not (np.isfinite(values) & (values > 0)).all()
    ):
        raise _damaged(f"its {name} are not one positive number for each {owner}")
    return values.astype(np.float64)


def _require(holds: np.ndarray, names: list[str], fault: str) -> None:
    if not holds.all():
        raise _damaged(f"the point of {names[holds.argmin()]!r} {fault} ({np.sum(~holds):,} in all)")


def _damaged(cause: str) -> InputError:
    return InputError(f"the model is damaged, since {cause}: train it again")
