"""Riemannian optimization for PyTorch."""

from riemtorch import linalg, manifolds, optim
from riemtorch.manifolds import *  # noqa: F403
from riemtorch.tensors import ManifoldParameter, ManifoldTensor, constrain, manifold_of

__version__ = "0.1.0"

__all__ = ["ManifoldParameter", "ManifoldTensor", "constrain", "linalg", "manifold_of", "manifolds", "optim"]
__all__ += manifolds.__all__
