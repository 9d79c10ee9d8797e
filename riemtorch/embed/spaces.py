"""The spaces that a graph can be embedded in, all of curvature -1, 0 or 1, and their products."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from riemtorch.embed.errors import InputError

SPACES = ("lorentz", "poincare", "euclidean", "sphere")
HYPERBOLIC = ("lorentz", "poincare")


class SpaceFactor(NamedTuple):
    """One space of a product. Factors lie side by side in a model's points."""

    kind: str
    dim: int
    """The intrinsic dimension."""

    @property
    def width(self) -> int:
        """How many coordinates a point has."""
        return self.dim + (self.kind in ("lorentz", "sphere"))


def factors_of(manifold: str, dim: int | None = None) -> tuple[SpaceFactor, ...]:
    """Parse "lorentz:5,sphere:5", or a lone space such as "lorentz" that has `dim` dimensions."""
    if manifold in SPACES and dim is not None:
        return (SpaceFactor(manifold, dim),)
    parts = [part.strip().partition(":") for part in str(manifold).split(",")]
    if not all(kind in SPACES and size.isdecimal() and int(size) for kind, _, size in parts):
        raise InputError(
            f"manifold must be one of {', '.join(SPACES)}, or a product with each factor's dimension, "
            f"such as lorentz:5,sphere:5; got {manifold!r}"
        )
    return tuple(SpaceFactor(kind, int(size)) for kind, _, size in parts)


def name_of(factors: Sequence[SpaceFactor]) -> str:
    """Return the text that `factors_of` parses. A lone space goes without its dimension."""
    return ",".join(f"{kind}:{dim}" for kind, dim in factors) if len(factors) > 1 else factors[0].kind


def parts_of(points: np.ndarray, factors: Sequence[SpaceFactor]) -> list[np.ndarray]:
    """Return each factor's columns of the points."""
    return np.split(points, np.cumsum([factor.width for factor in factors[:-1]], dtype=int), axis=1)


class ConformalChart(NamedTuple):
    """Coordinates in which scale[i]·scale[j]·|coordinates[i] - coordinates[j]|² grows with distance.

    On both hyperbolic models they are the Poincaré ball's, and that product is 2·(cosh(distance) - 1).
    Elsewhere it is the square of the distance, or on the sphere of the chord.
    """

    coordinates: np.ndarray
    scale: np.ndarray


def chart_of(points: np.ndarray, space: str) -> ConformalChart:
    points = np.asarray(points, np.float64)
    if space == "lorentz":
        scale = 1 + np.sqrt(1 + np.einsum("ij,ij->i", points[:, 1:], points[:, 1:]))
        return ConformalChart(points[:, 1:] / scale[:, None], scale)
    if space == "poincare":
        return ConformalChart(points, 2 / (1 - np.einsum("ij,ij->i", points, points)))
    return ConformalChart(points, np.ones(len(points)))


class ModelGeometry(NamedTuple):
    """A model's points in the chart of each factor, and the distances between them."""

    factors: tuple[SpaceFactor, ...]
    charts: tuple[ConformalChart, ...]
    scales: np.ndarray
    """The distance is sqrt(Σ (scale · the factor's distance)²)."""

    def at(self, rows: np.ndarray) -> "ModelGeometry":
        """Return the geometry of these rows alone."""
        return self._replace(
            charts=tuple(ConformalChart(points[rows], scale[rows]) for points, scale in self.charts)
        )

    def from_rows(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the distances from each of these rows to every row."""
        return self._joined(
            cdist(points[rows], points, "sqeuclidean") * np.outer(scale[rows], scale)
            for points, scale in self.charts
        )

    def between(self, pairs: np.ndarray) -> np.ndarray:
        """Return the distance of each pair of rows."""
        blocks = np.array_split(pairs, len(pairs) * sum(factor.width for factor in self.factors) // 10**6 + 1)
        return np.concatenate([self._between(*block.T) for block in blocks])

    def _between(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return self._joined(
            np.square(points[first] - points[second]).sum(1) * (scale[first] * scale[second])
            for points, scale in self.charts
        )

    def _joined(self, squares: Iterable[np.ndarray]) -> np.ndarray:
        """Return the product's distances, given each factor's squared and scaled chords."""
        parts = zip(squares, self.factors, self.scales, strict=True)
        return np.sqrt(
            sum((scale * _arcs(np.sqrt(square), factor.kind)) ** 2 for square, factor, scale in parts)
        )


def _arcs(chords: np.ndarray, space: str) -> np.ndarray:
    """Convert the lengths of chords to geodesic distances."""
    if space in HYPERBOLIC:
        return 2 * np.arcsinh(chords / 2)
    return 2 * np.arcsin(np.minimum(chords / 2, 1)) if space == "sphere" else chords
