"""Put points and geodesics on the page: the unit disk of the complex plane."""

from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial import KDTree

from riemtorch.embed.spaces import HYPERBOLIC, ConformalChart

_SHRUNK_RADIUS = 4.0  # the farthest point then lies 96% of the way to the rim
_MOST_CLUSTERED = 4000  # clustering takes quadratic memory, so later nodes join their nearest
_BALANCING_STEPS = 100  # each moves by up to 1.1
_STEPS = np.linspace(0, 1, 65)


class PageLayout(NamedTuple):
    positions: np.ndarray
    notes: list[str]
    """Sentences for the caption, which say how the points were projected."""


def lay_out(chart: ConformalChart, space: str, centre: int | None, shrink: bool) -> PageLayout:
    if space in HYPERBOLIC:
        return _in_disk(chart, centre, shrink)
    return _on_globe(chart, centre) if space == "sphere" else _in_plane(chart.coordinates, centre)


def geodesics(starts: np.ndarray, ends: np.ndarray, space: str) -> np.ndarray:
    """Return a row of points along each edge."""
    starts, ends = starts[:, None], ends[:, None]
    if space == "sphere":
        return _great_circles(starts, ends)
    if space not in HYPERBOLIC:
        return starts + (ends - starts) * _STEPS
    # The arc that meets the rim at right angles leaves its chord at this angle.
    angle = -np.angle(1 - starts.conj() * ends)
    chords = _STEPS * np.sinc(angle * _STEPS / np.pi) / np.sinc(angle / np.pi)
    return starts + (ends - starts) * chords * np.exp(1j * angle * (1 - _STEPS))


def balanced(chart: ConformalChart) -> ConformalChart:
    """Move hyperbolic points by an isometry so that their barycentre is at the origin.

    Seen from its own root, a trained subtree bunches in one direction. From here it fills the disk.
    """
    for _ in range(_BALANCING_STEPS):
        step = chart.coordinates.mean(0) / 2
        chart = _seen_from(step, 2 / (1 - step @ step), chart)
    return chart


def _seen_from(centre: np.ndarray, centre_scale: float, chart: ConformalChart) -> ConformalChart:
    """Return the Möbius sum (-centre) ⊕ x, in a form that stays accurate far out."""
    offsets = chart.coordinates - centre
    squares = np.sum(offsets**2, axis=1, keepdims=True)
    directions = _unit(offsets * (2 / centre_scale) - squares * centre)
    excess = centre_scale * chart.scale[:, None] * squares / 2  # cosh(radius) - 1
    return ConformalChart(directions * np.sqrt(excess / (2 + excess)), 2 + excess[:, 0])


def _in_disk(chart: ConformalChart, centre: int | None, shrink: bool) -> PageLayout:
    if centre is not None:
        chart = _seen_from(chart.coordinates[centre], chart.scale[centre], chart)
    radii = np.arccosh(chart.scale - 1)
    directions, notes = _page_directions(chart.coordinates)
    notes.insert(0, "Poincaré disk.")
    if shrink and radii.max() > _SHRUNK_RADIUS:
        factor = _SHRUNK_RADIUS / radii.max()
        radii = radii * factor
        notes.append(f"Distances from the centre are shrunk to {factor:.2g} of their length.")
    return PageLayout(directions * np.tanh(radii / 2), notes)


def _in_plane(points: np.ndarray, centre: int | None) -> PageLayout:
    offsets = points - (points.mean(0) if centre is None else points[centre])
    positions = _flattened(offsets)
    notes = ["Euclidean space, scaled to fit."]
    if points.shape[1] == 1:
        notes.append("1 dimension: all lies on one line.")
    elif points.shape[1] > 2:
        notes.append(f"Projected from {points.shape[1]} dimensions onto the two principal axes.")
    return PageLayout(positions * 0.97 / (np.abs(positions).max() or 1), notes)


def _on_globe(chart: ConformalChart, centre: int | None) -> PageLayout:
    points = _unit(chart.coordinates)
    if points.shape[1] == 2:
        return PageLayout(_flattened(points) / 2, ["Sphere of 1 dimension: all lies on one circle."])
    if centre is None:
        mean = points.mean(0)
        pole = _unit(mean) if np.linalg.norm(mean) > 1e-9 else points[0]
    else:
        pole = points[centre]
    tangents = points @ np.linalg.svd(pole[None])[2][1:].T
    directions, notes = _page_directions(tangents)
    notes.insert(0, "Sphere, in the azimuthal equidistant map: the rim is the point opposite the centre.")
    return PageLayout(directions * np.arctan2(np.linalg.norm(tangents, axis=1), points @ pole) / np.pi, notes)


def _page_directions(vectors: np.ndarray) -> tuple[np.ndarray, list[str]]:
    dim = vectors.shape[1]
    if dim > 2:
        return _around_circle(_unit(vectors)), [
            f"Projected from {dim} dimensions: similar directions are set side by side, "
            "so angles show grouping, not distance."
        ]
    notes = ["1 dimension: all lies on one diameter."] if dim == 1 else []
    return np.exp(1j * np.angle(_flattened(vectors))), notes


def _around_circle(directions: np.ndarray) -> np.ndarray:
    """Space directions evenly on a circle, in a dendrogram's order. Projecting them would overlay branches."""
    clustered = directions[:_MOST_CLUSTERED]
    if len(clustered) < 2:
        return np.ones(1, complex)
    places = np.argsort(leaves_list(linkage(clustered, "average")))
    nearest = KDTree(clustered).query(directions[len(clustered) :])[1]
    order = np.argsort(np.concatenate([places, places[nearest]]), kind="stable")
    return np.exp(2j * np.pi * np.argsort(order) / len(order))


def _flattened(vectors: np.ndarray) -> np.ndarray:
    """Return the vectors as complex numbers, projected on their principal plane if they need more."""
    if vectors.shape[1] > 2:
        axes = np.linalg.eigh(vectors.T @ vectors)[1][:, [-1, -2]]
        # An eigenvector's sign is arbitrary, so fix it.
        vectors = vectors @ (axes * np.sign(axes[np.abs(axes).argmax(0), [0, 1]]))
    return vectors @ np.array([1, 1j])[: vectors.shape[1]]


def _great_circles(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    def on_sphere(positions: np.ndarray) -> np.ndarray:
        across = np.pi * np.sinc(np.abs(positions)) * positions
        return np.stack([across.real, across.imag, np.cos(np.pi * np.abs(positions))], axis=-1)

    first, last = on_sphere(starts), on_sphere(ends)
    cosines = np.sum(first * last, axis=-1, keepdims=True).clip(-1, 1)
    angles = np.arccos(cosines) * _STEPS[:, None]
    x, y, z = np.moveaxis(first * np.cos(angles) + _unit(last - cosines * first) * np.sin(angles), -1, 0)
    return np.exp(1j * np.arctan2(y, x)) * np.arctan2(np.hypot(x, y), z) / np.pi


def _unit(vectors: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)
