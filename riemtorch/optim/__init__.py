"""The optimizers. Each is an update rule run by one engine, on any manifold."""

from riemtorch.optim.adam import RiemannianAdam, SparseRiemannianAdam
from riemtorch.optim.sgd import RiemannianSGD, SparseRiemannianSGD

__all__ = ["RiemannianAdam", "RiemannianSGD", "SparseRiemannianAdam", "SparseRiemannianSGD"]
