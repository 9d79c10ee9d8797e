"""What `projx` makes of a boundary point must train like any other start."""

import pytest
import torch

import riemtorch as rt
from tests.support.catalogue import assert_close, each
from tests.support.singular import singular_by_luck

SPD = rt.SymmetricPositiveDefinite
MATRICES = {
    "lucky": lambda: singular_by_luck(30, 6),
    "rank-one": lambda: (v := torch.randn(8, 6, 1)) @ v.mT,
    "indefinite": lambda: (q := rt.Stiefel().random(8, 3, 3).detach()) * torch.tensor([2, -1, 0]) @ q.mT,
}


def trained(manifold, values, loss):
    """The projected start, and where 50 steps of default Adam end: 0.05 away, at the pace of lr."""
    x = rt.ManifoldParameter(values.clone(), manifold).proj_()
    wide = torch.promote_types(x.dtype, torch.float64)
    start, optimizer = x.detach().to(wide), rt.optim.RiemannianAdam([x])
    for _ in range(50):
        optimizer.zero_grad()
        loss(x).sum().backward()
        optimizer.step()
    return start, x.detach().to(wide)


def assert_approaches_a_target(manifold, values):
    target = manifold.random(values.shape, dtype=values.dtype).detach()
    start, end = trained(manifold, values, lambda x: manifold.dist(x, target))
    gain = manifold.dist(start, target.to(start)) - manifold.dist(end, target.to(end))
    assert_close(gain / 0.05, torch.ones_like(gain), 0.02)


@pytest.mark.thinned
@each("matrices", MATRICES)
@each("manifold", {"affine": SPD(), "log": SPD("LEM"), "siegel": rt.UpperHalf()})
def test_singular_matrices(manifold, matrices):
    values = matrices()
    assert_approaches_a_target(manifold, values if manifold.allows_real else values * (1 + 1j))


def test_the_rim_of_the_siegel_disc():
    q = rt.Unitary().random(20, 3, 3).detach()
    assert_approaches_a_target(rt.BoundedDomain(), q * torch.tensor([1, 0.5, 0.2]) @ q.mT)


@each("manifold", {"simplex": rt.Simplex(), "birkhoff": rt.BirkhoffPolytope()})
@each("loss", {"log": lambda x: -x.log(), "square": lambda x: (x - 0.25).square()})
def test_vertices(manifold, loss):
    start, end = trained(manifold, torch.eye(4), loss)
    assert_close(start, torch.eye(4).double(), 1e-3)
    # Over so short a way the Fisher distance is the chord between the points 2√x.
    moved = torch.linalg.vector_norm(2 * (end.sqrt() - start.sqrt()), dim=tuple(range(-manifold.ndim, 0)))
    assert_close(moved / 0.05, torch.ones_like(moved), 0.06)


def test_factors_that_lack_a_rank():
    values, fixed = torch.randn(8, 11, 2)[..., [0, 1, 0]], rt.FixedRank(6, 5, 3)
    assert_approaches_a_target(rt.PSDFixedRank(11, 3), values)
    target = fixed.to_dense(fixed.random(11, 3))
    start, end = trained(fixed, values, lambda x: (fixed.to_dense(x) - target).square())
    pace = torch.linalg.matrix_norm(fixed.to_dense(end) - fixed.to_dense(start)) / 0.05
    assert pace.min() > 0.95  # a unit tangent changes the matrix by 1 to √2
    assert pace.max() < 1.05 * 2**0.5


def test_sound_points_stay_however_near_the_boundary():
    q = rt.Stiefel().random(20, 4, 4).detach()
    narrow = rt.linalg.sym(q * torch.tensor([1, 1, 1e-2, 1e-5]) @ q.mT)
    for manifold, x in (
        (SPD(), narrow),
        (SPD(), torch.tensor([1, 1e-20]).diag()),
        (SPD(), SPD().cast(singular_by_luck(50, 4), torch.float32)),  # where steps come to rest
        (rt.UpperHalf(), 1j * narrow),
        (rt.BoundedDomain(), torch.tensor([0.99999j, 0]).diag()),
    ):
        assert torch.equal(manifold.projx(x), x)
    x = torch.tensor([1e-10, 0.5, 0.5])
    assert_close(rt.Simplex().projx(x) / x, torch.ones(3), 1e-6)
