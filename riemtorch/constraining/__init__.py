"""Constrain the weights of an existing model, and save and restore its constraints."""

from riemtorch.constraining.description import constraints
from riemtorch.constraining.folders import load_constraints, save_constraints
from riemtorch.constraining.patterns import constrain, unconstrain
from riemtorch.constraining.trainer import TrainerCallback

__all__ = [
    "TrainerCallback",
    "constrain",
    "constraints",
    "load_constraints",
    "save_constraints",
    "unconstrain",
]
