"""The optimizers. Each is an update rule run by one engine, on any manifold."""

from riemtorch.optim.adam import RiemannianAdam, SparseRiemannianAdam
from riemtorch.optim.psgd import PSGD
from riemtorch.optim.sgd import RiemannianSGD, SparseRiemannianSGD

__all__ = ["PSGD", "RiemannianAdam", "RiemannianSGD", "SparseRiemannianAdam", "SparseRiemannianSGD"]
