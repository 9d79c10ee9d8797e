"""Simplex and BirkhoffPolytope, against mpmath, NumPy, SciPy and known optima."""

import math

import mpmath
import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from torch import nn

import riemtorch as rt
from tests.support.catalogue import Operations, Space, assert_close, each

both_precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
both_manifolds = each("manifold", {"simplex": rt.Simplex(), "birkhoff": rt.BirkhoffPolytope()})


def minimise_linear(manifold, cost, make, steps):
    param = rt.ManifoldParameter(manifold.origin(cost.shape))
    optimizer = make([param])
    for _ in range(steps):
        param.grad = cost.clone()
        optimizer.step()
    manifold.assert_check_point_on_manifold(param)
    assert param.min() > 0
    return param.detach()


@mpmath.workdps(60)
def exact_distance_and_logarithm(x, y):
    a, b = (mpmath.matrix([mpmath.sqrt(p / mpmath.fsum(v.tolist())) for p in v.tolist()]) for v in (x, y))
    angle = mpmath.acos(mpmath.fdot(a, b))
    heading = (b - mpmath.cos(angle) * a) / mpmath.sin(angle)
    return float(2 * angle), [float(2 * angle * h * root) for h, root in zip(heading, a, strict=True)]


@both_precisions
@pytest.mark.parametrize("spread", [1, 5], ids=["inside", "near-a-face"])
@pytest.mark.parametrize("apart", [1e-4, 1e-2, 5])
def test_simplex_geodesics_match_mpmath(dtype, spread, apart):
    manifold, logits, eps = rt.Simplex(), spread * torch.randn(8, 6, dtype=dtype), torch.finfo(dtype).eps
    xs, ys = (manifold.projx(z.softmax(-1)) for z in (logits, logits + apart * torch.randn_like(logits)))
    for x, y in zip(xs, ys, strict=True):
        distance, logarithm = exact_distance_and_logarithm(x, y)
        u = torch.tensor(logarithm, dtype=dtype)
        assert abs(manifold.dist(x, y) - distance) <= 4 * eps * distance
        assert manifold.norm(x, manifold.logmap(x, y) - u) <= 4 * eps * distance
        assert_close(manifold.expmap(x, u), y, 8 * eps)


def test_simplex_transport_is_parallel():
    space = Space(rt.Simplex(retraction="exp"), (4,))
    manifold, x = space.manifold, space.random(3)
    rt.check_manifold(manifold, 4)
    u, v = space.tangent(x), space.tangent(x)
    y = manifold.retr(x, u)
    assert_close(manifold.transp(x, y, u), -manifold.logmap(y, x))
    expected = rt.Sphere().transp(x.sqrt(), y.sqrt(), v / x.sqrt()) * y.sqrt()
    assert_close(manifold.transp(x, y, v), expected)


@each(
    "make",
    {
        "sgd": lambda params: rt.optim.RiemannianSGD(params, lr=1.0, momentum=0.9),
        "adam": lambda params: rt.optim.RiemannianAdam(params, lr=0.05),
    },
)
def test_entries_stay_positive_under_long_training_toward_a_vertex(make):
    cost = torch.stack([torch.randperm(8) for _ in range(5)]).float()
    found = minimise_linear(rt.Simplex(), cost, make, 1000)
    assert_close(found, (cost == 0).float(), 1e-6)


@both_manifolds
def test_a_vanished_entry_grows_again(manifold):
    param = rt.ManifoldParameter(torch.eye(3), manifold)
    optimizer, target = rt.optim.RiemannianSGD([param], lr=2.0), torch.eye(3).roll(1, 0)
    for _ in range(50):
        param.grad = -target
        optimizer.step()
    assert_close(param.detach(), target, 1e-4)


@both_manifolds
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_long_steps_reach_positive_points(manifold, dtype):
    x = manifold.random(10, 6, 6, dtype=dtype).detach()
    for _ in range(3):
        x = manifold.retr(x, 1e3 * manifold.from_frame(x, torch.randn_like(x) / 6))
        manifold.assert_check_point_on_manifold(x)
        assert x.dtype == dtype
        assert x.min() > 0


@both_manifolds
def test_a_short_step_near_the_boundary_stays_near(manifold):
    x = manifold.projx(torch.eye(5).expand(20, 5, 5))
    u = manifold.from_frame(x, torch.randn_like(x))
    assert (manifold.retr(x, 0.01 * u / manifold.norm(x, u, keepdim=True)) - x).abs().max() < 1e-3


@both_manifolds
def test_the_point_check_sees_signs_and_sums(manifold):
    assert manifold.check_point_on_manifold(torch.full((2, 2), 0.5))
    assert not manifold.check_point_on_manifold(torch.full((2, 2), 0.501))
    assert not manifold.check_point_on_manifold(torch.tensor([[1.5, -0.5], [-0.5, 1.5]]))
    assert manifold.check_point_on_manifold(torch.tensor([[0.9, 0.1], [0.9, 0.1]])) == (manifold.ndim == 1)


@both_manifolds
def test_projection_takes_any_scale(manifold):
    a = torch.randn(5, 5)
    for scale in (1e-30, 1e38):
        assert_close(manifold.projx(scale * a), manifold.projx(a.abs()), 1e-6)
    assert_close(manifold.projx(0 * a), torch.full_like(a, 0.2), 1e-6)


def hard_matrices(n, dtype):
    noise, index = torch.randn(6, 4, n, n, dtype=dtype), torch.arange(n)
    return torch.cat(
        [
            torch.eye(n)[torch.randperm(n)] + 1e-4 * noise[0],
            (30 * noise[1]).softmax(-1),
            noise[2].triu(),
            noise[3].triu().tril(1),
            noise[4] * (noise[4] > 1.5),
            noise[5] * (index[:, None] // 3 == index // 3),
        ]
    )


@both_precisions
@pytest.mark.parametrize("n", [1, 2, 7, 40])
def test_birkhoff_operations_converge_near_the_boundary(dtype, n):
    manifold, eps = rt.BirkhoffPolytope(), torch.finfo(dtype).eps
    x = manifold.projx(hard_matrices(n, dtype))
    # Every entry may be raised to the floor, and along a chain of rows those changes add up.
    assert_close(manifold.projx(x), x, n * max(n * manifold.eps, 32 * eps))
    u = manifold.proju(x, torch.randn_like(x))
    for axis in (-1, -2):
        assert (x.sum(axis) - 1).abs().max() <= 16 * eps
        assert u.sum(axis).abs().max() <= 100 * eps


def test_birkhoff_projection_recovers_a_scaled_point_near_a_permutation():
    index = torch.arange(6)
    truth = (1e-3 ** ((index[:, None] - index) % 6).clamp_max(3).double())[torch.randperm(6)]
    truth /= truth[0].sum()
    rows, columns = torch.randn(2, 6, dtype=torch.float64).exp()
    found = rt.BirkhoffPolytope().projx(rows[:, None] * truth * columns)
    assert_close(found / truth, torch.ones_like(truth), 1e-10)


def test_birkhoff_tangent_projection_matches_least_squares():
    manifold, n = rt.BirkhoffPolytope(), 5
    x, u = manifold.random(n, n, dtype=torch.float64).detach(), torch.randn(n, n, dtype=torch.float64)
    root = x.sqrt().flatten().numpy()
    normals = (np.vstack([np.kron(np.eye(n), np.ones(n)), np.kron(np.ones(n), np.eye(n))]) * root).T
    normal = root * (normals @ np.linalg.lstsq(normals, u.flatten().numpy() / root, rcond=None)[0])
    assert_close(manifold.proju(x, u), u - torch.from_numpy(normal).view(n, n))


def test_birkhoff_projection_has_two_derivatives_near_a_permutation():
    logits = (8 * torch.eye(3) + torch.randn(3, 3)).double().requires_grad_()

    def project(logits):
        return rt.BirkhoffPolytope().projx(logits.exp()).log()

    assert torch.autograd.gradcheck(project, logits, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(project, logits)
    assert_close(torch.vmap(project, 2)(torch.stack([logits, logits.T], 2))[1], project(logits.T))


@each(
    "make",
    {
        "sgd": lambda params: rt.optim.RiemannianSGD(params, lr=50.0),
        "adam": lambda params: rt.optim.RiemannianAdam(params, lr=3.0),
    },
)
def test_linear_assignment_matches_scipy(make):
    cost = torch.rand(3, 12, 12)
    for found, matrix in zip(minimise_linear(rt.BirkhoffPolytope(), cost, make, 300), cost, strict=True):
        assert_close(found, torch.eye(12)[linear_sum_assignment(matrix.numpy())[1]], 1e-3)


def test_birkhoff_options_are_honoured():
    a = hard_matrices(7, torch.float64)
    hasty, converged = (rt.BirkhoffPolytope(max_iter).projx(a) for max_iter in (1, 100))
    rt.BirkhoffPolytope().assert_check_point_on_manifold(hasty)
    assert (hasty - converged).abs().max() > 0.01
    for max_iter in range(1, 40, 3):
        assert (rt.BirkhoffPolytope(max_iter, 1e-13).projx(a).sum(-2) - 1).abs().max() <= 1e-13
    floored = rt.BirkhoffPolytope(eps=1e-3).projx(torch.eye(4))
    assert_close(floored, (torch.eye(4).clamp_min(1e-3)) / 1.003, 1e-6)


def test_the_scaling_loop_reads_nothing_back_from_another_device():
    with Operations() as operations:
        assert rt.linalg.balancing._iterate(torch.ones(2, 3, 3, device="meta"), 10, 1e-5).is_meta
    assert operations.names.count("linalg_cholesky_ex") == 2


@pytest.mark.parametrize(
    "options", [{"max_iter": 0}, {"max_iter": 2.5}, {"tol": -1}, {"tol": math.nan}, {"eps": 1}, {"eps": "0"}]
)
def test_birkhoff_refuses_bad_options(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        rt.BirkhoffPolytope(**options)


def test_birkhoff_refuses_bad_shapes():
    with pytest.raises(ValueError, match="square"):
        rt.BirkhoffPolytope().projx(torch.rand(2, 3))
    with pytest.raises(ValueError, match="square"):
        rt.constrain(nn.Linear(2, 3), "weight", rt.BirkhoffPolytope())
    with pytest.raises(ValueError, match="reach eps"):
        rt.BirkhoffPolytope(eps=0.1).random(20, 20)


@both_manifolds
def test_a_constrained_layer_loads_a_state_that_holds_only_its_weight(manifold):
    layer = rt.constrain(nn.Linear(4, 4, bias=False), "weight", manifold)
    assert_close(layer(torch.ones(4)), torch.ones(4), 1e-6)
    layer.manifold = manifold
    layer.load_state_dict({"weight": torch.eye(4)}, strict=True)
    manifold.assert_check_point_on_manifold(layer.weight)


def test_an_entry_on_the_floor_has_the_gradient_of_the_closed_form():
    manifold = rt.Simplex()
    x = manifold.projx(torch.tensor([1e-30, 0.3, 0.7])).requires_grad_()
    y = torch.tensor([0.2, 0.5, 0.3])
    closed_form = (2 * ((x / x.sum() * y).sqrt().sum()).acos()).square()
    found, expected = (torch.autograd.grad(value, x)[0] for value in (manifold.dist2(x, y), closed_form))
    assert found[0].item() == pytest.approx(expected[0].item(), rel=1e-4)
