"""Riemannian optimization for PyTorch."""

# These are not lazy, since importing them is what lets `torch.load(weights_only=True)` read a manifold.
from riemtorch import aliases, linalg, manifolds, nn, optim, samplers, utils
from riemtorch.constraining import (
    TrainerCallback,
    constrain,
    constraints,
    load_constraints,
    save_constraints,
    unconstrain,
)
from riemtorch.manifolds import *  # noqa: F403
from riemtorch.optim.diagnostics import diagnose
from riemtorch.optim.solvers.minimize import minimize
from riemtorch.optim.solvers.taylor import check_gradient, check_hessian
from riemtorch.tensors import (
    ManifoldParameter,
    ManifoldTensor,
    manifold_of,
    project_,
    remember_manifolds,
)
from riemtorch.utils import ismanifold

__version__ = "0.2.0.dev0"

aliases.install()

__all__ = [
    "ManifoldParameter",
    "ManifoldTensor",
    "TrainerCallback",
    "check_gradient",
    "check_hessian",
    "constrain",
    "constraints",
    "diagnose",
    "ismanifold",
    "linalg",
    "load_constraints",
    "manifold_of",
    "manifolds",
    "minimize",
    "nn",
    "optim",
    "project_",
    "remember_manifolds",
    "samplers",
    "save_constraints",
    "unconstrain",
    "utils",
]
__all__ += manifolds.__all__
