"""Tensors and parameters that know their manifold."""

from riemtorch.tensors.constrain import constrain
from riemtorch.tensors.protocol import manifold_of
from riemtorch.tensors.tensor import ManifoldParameter, ManifoldTensor

__all__ = ["ManifoldParameter", "ManifoldTensor", "constrain", "manifold_of"]
