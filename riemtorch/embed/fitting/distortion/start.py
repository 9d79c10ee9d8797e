"""Starting points from classical scaling of the landmarks (de Silva and Tenenbaum's landmark MDS)."""

from collections.abc import Sequence

import numpy as np

from riemtorch.embed.fitting.distortion.landmarks import Landmarks
from riemtorch.embed.spaces import HYPERBOLIC, SpaceFactor

_USED = 200  # landmarks


def starting_scales(factors: Sequence[SpaceFactor]) -> np.ndarray:
    """Return each factor's scale, in mean paths. Hyperbolic factors do best with unlike curvatures."""
    hyperbolic = np.array([factor.kind in HYPERBOLIC for factor in factors])
    return np.where(hyperbolic, 0.35 / np.cumsum(hyperbolic).clip(1), 0.4 + 0.5 * ~hyperbolic.any())


def starting_tangents(
    landmarks: Landmarks, factors: Sequence[SpaceFactor], rng: np.random.Generator
) -> np.ndarray:
    """Return flat coordinates in mean paths, with the leading axes dealt out to the factors in turn."""
    dims, count = [factor.dim for factor in factors], len(landmarks.components)
    rows, lengths = landmarks.rows[:_USED], landmarks.lengths[:_USED]
    squares = np.square(np.where(np.isinf(lengths), 1.5, lengths))
    means = squares[:, rows].mean(1, dtype=np.float64)
    values, vectors = np.linalg.eigh((means[:, None] + means - means.mean() - squares[:, rows]) / 2)
    kept = np.flatnonzero(values > 1e-6 * values[-1])[::-1][: sum(dims)]
    axes = vectors[:, kept] / (2 * np.sqrt(values[kept]))
    # Noise separates the nodes that all landmarks see alike, and the components that they do not see.
    flat = 0.01 * rng.standard_normal((count, sum(dims)))
    flat[:, : len(kept)] += means @ axes - squares.T @ axes.astype(np.float32)
    offsets = rng.standard_normal((landmarks.components.max() + 1, sum(dims))) / np.sqrt(sum(dims))
    offsets[np.bincount(landmarks.components).argmax()] = 0
    flat += offsets[landmarks.components]
    turns = np.concatenate([np.arange(dim) for dim in dims])
    return flat[:, np.argsort(np.argsort(turns, kind="stable"))]
