"""PSGD, and the Lie groups on which it learns its preconditioners."""

from riemtorch.optim.psgd.affine import affine_pairs
from riemtorch.optim.psgd.dense import Dense
from riemtorch.optim.psgd.diag import Diagonal
from riemtorch.optim.psgd.group import LieGroup, Settings, Step, register_group
from riemtorch.optim.psgd.kron import Kronecker
from riemtorch.optim.psgd.lra import LowRank
from riemtorch.optim.psgd.optimizer import PSGD
from riemtorch.optim.psgd.preconditioner import Preconditioner
from riemtorch.optim.psgd.xmat import XShaped

__all__ = [
    "PSGD",
    "Dense",
    "Diagonal",
    "Kronecker",
    "LieGroup",
    "LowRank",
    "Preconditioner",
    "Settings",
    "Step",
    "XShaped",
    "affine_pairs",
    "register_group",
]
