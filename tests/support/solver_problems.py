"""The solvers under test, and problems with known answers."""

from functools import partial

import torch
from scipy import stats
from torch import nn

import riemtorch as rt
from tests.support.catalogue import each

SOLVERS = {
    "steepest-armijo": rt.optim.RiemannianLineSearch,
    "steepest-wolfe": partial(rt.optim.RiemannianLineSearch, line_search_method="wolfe"),
    **{
        f"{rule}-{search}": partial(rt.optim.RiemannianLineSearch, line_search_method=search, cg_method=rule)
        for rule in ("fr", "pr")
        for search in ("armijo", "wolfe")
    },
    "lbfgs": partial(rt.optim.RiemannianLBFGS, max_iter=1),
    "lbfgs-armijo": partial(rt.optim.RiemannianLBFGS, max_iter=1, line_search_fn="armijo"),
    "trust-regions": rt.optim.RiemannianTrustRegions,
}
every_solver = each("make", SOLVERS)


def spectral(values):
    basis = stats.ortho_group.rvs(len(values), random_state=0)
    return basis * values @ basis.T


def nearest_point_problem(space, dtype=torch.float64):
    target = space.random(2, dtype=dtype)
    start = space.manifold.retr(target, space.tangent(target, 0.4)).detach()
    return start, lambda x: (space.invariant(x) - space.invariant(target)).abs().square().sum()


class Mixed(nn.Module):
    """Its loss is least at the smallest eigenvector, a point of Lorentz, a rotation and a table of ones."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.vector = rt.ManifoldParameter(rt.Sphere().random(5))
        self.point = rt.ManifoldParameter(rt.Lorentz().random(3))
        self.phase = rt.ManifoldParameter(rt.ComplexCircle().random(2))
        self.table, self.frozen = (
            nn.Embedding(3, 2, sparse=True),
            nn.Parameter(torch.ones(()), requires_grad=False),
        )
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self):
        loss = (
            self.vector.square() @ torch.arange(1.0, 6)
            + self.point[0]
            + (self.phase - 1j).abs().square().sum()
        )
        return loss + (self.table(torch.arange(3)) - self.frozen).square().sum()

    def closure(self, kind):
        loss = self()
        if kind != "loss":
            loss.backward()
        return loss.item() if kind == "number" else loss
