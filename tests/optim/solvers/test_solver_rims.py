"""Convex costs with known minima, from starts where the metric hides the gradient."""

import math

import pytest
import torch

import riemtorch as rt
from tests.support.catalogue import each

every_method = pytest.mark.parametrize("method", ["lbfgs", "cg", "trust-regions", "gd"])
BALL, SIMPLEX, SPD = rt.PoincareBall(), rt.Simplex(), rt.SymmetricPositiveDefinite()


def vector(*entries):
    return torch.tensor(entries, dtype=torch.float64)


INSIDE, UNIT, EYE = vector(0.2, 0.3, 0.5), vector(1, 2, -1) / 6**0.5, vector(1, 1, 1).diag()
# The manifold, the start, and a target inside.
STARTS = {
    "vertex": (SIMPLEX, EYE[0], INSIDE),
    "face": (SIMPLEX, vector(0.5, 0.5, 0), INSIDE),
    "permutation": (rt.BirkhoffPolytope(), EYE, torch.stack([INSIDE.roll(i) for i in range(3)])),
    "radius-13": (BALL, math.tanh(6.5) * UNIT, INSIDE),
    "radius-30": (BALL, math.tanh(15) * UNIT, INSIDE),
    "one-row": (BALL, torch.stack([math.tanh(15) * UNIT, INSIDE]), torch.stack([INSIDE, -INSIDE])),
    "singular": (SPD, vector(1, 1, 1e-12).diag(), INSIDE.diag()),
    "tiny": (SPD, 1e-12 * EYE, INSIDE.diag()),
    "upper-half": (rt.UpperHalf(), 1j * vector(1, 1, 1e-12).diag(), 1j * INSIDE.diag()),
    "bounded": (rt.BoundedDomain(), vector(1 - 1e-12, 0.2, 0).diag() + 0j, INSIDE.diag() + 0j),
    "product": (
        rt.ProductManifold((SIMPLEX, 3), (BALL, 3), (rt.Sphere(), 3)),
        torch.cat([EYE[0], math.tanh(15) * UNIT, UNIT]),
        torch.cat([INSIDE, INSIDE, EYE[1]]),
    ),
}
# The same with a target outside, and the least cost.
ON_THE_RIM = {
    "face": (SIMPLEX, EYE[2], vector(0.7, 0.5, -0.2), 0.06),
    "vertex": (SIMPLEX, EYE[0], 2 * EYE[0], 1),
    "another-permutation": (rt.BirkhoffPolytope(), EYE, 2 * EYE.roll(1, 0), 3),
    "along-the-rim": (BALL, 0.6 * EYE[1], 2 * EYE[0], 1),
}


def squared_gap(x, target):
    return ((x - target) * (x - target).conj()).real.sum()


@every_method
@each("manifold,start,target", STARTS)
def test_a_start_at_a_rim_reaches_the_minimum(manifold, start, target, method):
    result = rt.minimize(lambda x: squared_gap(x, target), start, manifold, method)
    assert result.success, result.message
    assert result.fun < 1e-9


@every_method
@each("manifold,start,target,least", ON_THE_RIM)
def test_a_minimum_on_the_rim_is_a_success(manifold, start, target, least, method):
    result = rt.minimize(lambda x: squared_gap(x, target), start, manifold, method)
    assert result.success, result.message
    assert result.fun == pytest.approx(least, abs=1e-5)


@every_method
def test_a_far_start_on_the_hyperboloid_reaches_the_minimum(method):
    start = torch.cat([vector(math.cosh(13)), math.sinh(13) * UNIT])
    result = rt.minimize(lambda x: squared_gap(x[1:] / x[0], INSIDE), start, rt.Lorentz(), method)
    assert result.success and result.fun < 1e-9


@pytest.mark.parametrize("budget", [{"maxiter": 0}, {"maxfev": 1}, {"maxfev": 3}])
def test_a_run_that_is_cut_short_at_a_rim_is_no_success(budget):
    result = rt.minimize(lambda x: squared_gap(x, INSIDE), EYE[0], SIMPLEX, **budget)
    assert not result.success and "budget" in result.message


def test_a_true_minimum_far_out_takes_no_detour():
    target = math.tanh(5) * UNIT
    result = rt.minimize(lambda x: BALL.dist2(x, target), math.tanh(4) * UNIT, BALL)
    assert result.success and result.nfev <= result.history[-1].nfev + 2


@pytest.mark.parametrize(
    "make", [rt.optim.RiemannianLBFGS, rt.optim.RiemannianLineSearch, rt.optim.RiemannianTrustRegions]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_optimizer_gives_no_message_until_it_has_left_the_rim(make, dtype):
    x = rt.ManifoldParameter(EYE[0].to(dtype, copy=True), SIMPLEX)
    optimizer = make([x], tolerance_grad=1e-4)
    for _ in range(100):
        loss = optimizer.step(lambda: squared_gap(x, INSIDE.to(dtype)))
        if optimizer.message:
            break
    assert "within the tolerance" in optimizer.message and loss < 1e-7


@every_method
@pytest.mark.parametrize(
    ("cost", "start"),
    [
        (lambda x: SIMPLEX.dist2(x, INSIDE), EYE[0]),
        (lambda x: SIMPLEX.dist2(x, INSIDE), (90 * EYE[0]).softmax(0)),
        (lambda x: (INSIDE * (INSIDE / x.clamp_min(1e-12)).log()).sum(), EYE[0]),
    ],
    ids=["distance", "distance-from-a-softmax", "divergence"],
)
def test_a_floor_under_the_entries_does_not_make_a_vertex_a_minimum(cost, start, method):
    result = rt.minimize(cost, start, SIMPLEX, method)
    assert result.success, result.message
    assert result.fun < 1e-9


@every_method
@pytest.mark.filterwarnings("ignore:.*is projected onto its manifold")
def test_a_factor_that_has_lost_rank_is_no_minimum(method):
    start, target = vector(1, 0, 0).diag()[:, :2], vector(1, 1, 0).diag()
    result = rt.minimize(lambda y: squared_gap(y @ y.T, target), start, rt.PSDFixedRank(3, 2), method)
    assert result.success, result.message
    assert result.fun < 1e-9
