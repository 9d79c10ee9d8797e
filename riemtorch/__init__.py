"""Riemannian optimization for PyTorch."""

from riemtorch import linalg, manifolds, optim
from riemtorch.manifolds import (
    CanonicalStiefel,
    Euclidean,
    EuclideanStiefel,
    Lorentz,
    Manifold,
    PoincareBall,
    Sphere,
    Stiefel,
)
from riemtorch.tensors import ManifoldParameter, ManifoldTensor, constrain, manifold_of

__version__ = "0.1.0"

__all__ = [
    "CanonicalStiefel",
    "Euclidean",
    "EuclideanStiefel",
    "Lorentz",
    "Manifold",
    "ManifoldParameter",
    "ManifoldTensor",
    "PoincareBall",
    "Sphere",
    "Stiefel",
    "constrain",
    "linalg",
    "manifold_of",
    "manifolds",
    "optim",
]
