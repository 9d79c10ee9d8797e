"""Tensors and parameters that know their manifold."""

from riemtorch.tensors.projection import project_
from riemtorch.tensors.protocol import manifold_of
from riemtorch.tensors.table import remember_manifolds
from riemtorch.tensors.tensor import ManifoldParameter, ManifoldTensor

__all__ = [
    "ManifoldParameter",
    "ManifoldTensor",
    "manifold_of",
    "project_",
    "remember_manifolds",
]
