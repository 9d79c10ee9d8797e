"""Graphs to embed, and scores by the definition."""

import numpy as np
import torch

import riemtorch as rt

MANIFOLDS = {
    "lorentz": rt.Lorentz(),
    "poincare": rt.PoincareBall(),
    "euclidean": rt.Euclidean(1),
    "sphere": rt.Sphere(),
}


def random_edges(count, seed=0, second_parents=9):
    """A forest of two trees in which one node in so many has a second parent."""
    rng = np.random.default_rng(seed)
    children = [*range(2, count), *range(second_parents, count, second_parents)]
    return sorted({(f"n{child:03}", f"n{rng.integers(child):03}") for child in children})


def write_edges(path, edges):
    path.write_text("".join("\t".join(map(str, edge)) + "\n" for edge in edges))
    return str(path)


def brute_force_score(model, wanted, related=None):
    points = torch.from_numpy(model.points)
    distances = MANIFOLDS[model.manifold].dist(points[:, None], points).numpy()
    wanted, related = wanted.toarray() != 0, (wanted if related is None else related).toarray() != 0
    ranks, precisions = [], []
    for node in np.flatnonzero(wanted.any(1)):
        others = distances[node, ~related[node] & (np.arange(len(points)) != node)]
        own = [1 + np.count_nonzero(others <= distance) for distance in sorted(distances[node, wanted[node]])]
        ranks += own
        precisions.append(np.mean([(i + 1) / (i + rank) for i, rank in enumerate(own)]))
    return np.mean(ranks), np.mean(precisions)
