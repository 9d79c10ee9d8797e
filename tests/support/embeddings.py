"""Made-up embeddings, and their distances at 60 digits."""

import functools
import itertools
from dataclasses import replace

import numpy as np

from riemtorch.embed import Embedding

AWKWARD = ["$x^2$", r"$\broken{$", "<b>&amp;", "_under", "=1+1", "犬", "a\x1b[2Jb", "two\nlines", "NA", "007"]


def tree(space="lorentz", dim=2, names=40, radius=12.0):
    """Random points, where the parent of node i is (i - 1) // 3."""
    names = [f"n{i}" for i in range(names)] if isinstance(names, int) else names
    rng = np.random.default_rng(0)
    directions = rng.standard_normal((len(names), dim))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    radii = rng.uniform(0.1, radius, (len(names), 1))
    points = {
        "lorentz": np.hstack([np.cosh(radii), np.sinh(radii) * directions]),
        "poincare": np.tanh(radii / 2) * directions,
        "euclidean": radii * directions,
        "sphere": np.hstack([np.cos(radii), np.sin(radii) * directions]),
    }[space]
    children = np.arange(1, len(names))
    return Embedding(names, points, space, np.column_stack([children, (children - 1) // 3]))


def exact_distance(x, y, space):
    import mpmath  # here, since a GPU host may lack it

    with mpmath.workdps(60):
        x, y = mpmath.matrix(x.tolist()), mpmath.matrix(y.tolist())
        if space == "lorentz":
            x, y = x[1:, 0], y[1:, 0]
            times = mpmath.sqrt((1 + mpmath.fdot(x, x)) * (1 + mpmath.fdot(y, y)))
            return float(mpmath.acosh(times - mpmath.fdot(x, y)))
        if space == "poincare":
            gaps = (1 - mpmath.fdot(x, x)) * (1 - mpmath.fdot(y, y))
            return float(mpmath.acosh(1 + 2 * mpmath.norm(x - y) ** 2 / gaps))
        return float(mpmath.acos(mpmath.fdot(x, y)) if space == "sphere" else mpmath.norm(x - y))


def product():
    """The tree on three factors, of which the second holds most of the distances."""
    parts = [tree("sphere"), tree("lorentz", 3, radius=4), tree("euclidean", 1, radius=2)]
    model = replace(
        parts[0], points=np.hstack([part.points for part in parts]), scales=np.array([0.5, 2, 1.5])
    )
    return replace(
        model, manifold="sphere:2,lorentz:3,euclidean:1", settings={"objective": "distortion"}
    ), parts


@functools.cache
def product_distances():
    (model, parts), distances = product(), np.zeros((40, 40))
    for i, j in itertools.combinations(range(40), 2):
        each = [exact_distance(part.points[i], part.points[j], part.manifold) for part in parts]
        distances[i, j] = distances[j, i] = np.linalg.norm(model.scales * each)
    return distances
