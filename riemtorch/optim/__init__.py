"""The optimizers. Each is an update rule run by one engine, on any manifold."""

from riemtorch.optim import foreign  # noqa: F401  # it hooks torch's own optimizers
from riemtorch.optim.adam import RiemannianAdam, SparseRiemannianAdam
from riemtorch.optim.averaging import get_ema_multi_avg_fn, get_swa_multi_avg_fn
from riemtorch.optim.clipping import clip_grad_norm_
from riemtorch.optim.kfac import KFAC
from riemtorch.optim.lamb import LAMB
from riemtorch.optim.muon import Muon
from riemtorch.optim.psgd import PSGD
from riemtorch.optim.sgd import RiemannianSGD, SparseRiemannianSGD
from riemtorch.optim.shampoo import Shampoo
from riemtorch.optim.soap import SOAP
from riemtorch.optim.solvers.conjugate import RiemannianLineSearch
from riemtorch.optim.solvers.lbfgs import RiemannianLBFGS
from riemtorch.optim.solvers.trust_regions import RiemannianTrustRegions

__all__ = [
    "KFAC",
    "LAMB",
    "PSGD",
    "SOAP",
    "Muon",
    "RiemannianAdam",
    "RiemannianLBFGS",
    "RiemannianLineSearch",
    "RiemannianSGD",
    "RiemannianTrustRegions",
    "Shampoo",
    "SparseRiemannianAdam",
    "SparseRiemannianSGD",
    "clip_grad_norm_",
    "get_ema_multi_avg_fn",
    "get_swa_multi_avg_fn",
]
