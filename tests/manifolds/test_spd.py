"""Positive definite matrices, against mpmath and known optima."""

import functools

import mpmath
import numpy as np
import pytest
import torch

import riemtorch as rt
from riemtorch.linalg import sym
from tests.support.catalogue import Operations, Space, assert_close, each

SPD = rt.SymmetricPositiveDefinite
both_metrics = pytest.mark.parametrize("metric", ["AIM", "LEM"])


def conditioned(size, condition):
    basis = torch.linalg.qr(torch.randn(size, size, dtype=torch.float64)).Q
    return sym(basis * condition ** torch.linspace(-0.5, 0.5, size).double() @ basis.T)


def apply(function, a):
    values, vectors = mpmath.eigsy((a + a.T) / 2)
    return vectors * mpmath.diag([function(value) for value in values]) * vectors.T


def slope(function, a, direction):
    h = mpmath.mpf(10) ** -15
    return (apply(function, a + h * direction) - apply(function, a - h * direction)) / (2 * h)


def exact(metric, *tensors):
    """dist(x, y), the gradient of its square in x, logmap(x, y), expmap(x, u) and transp(x, y, u)."""
    exp, log = mpmath.exp, mpmath.log
    with mpmath.workdps(50):
        x, y, u = (mpmath.matrix(a.tolist()) for a in tensors)
        if metric == "AIM":
            root = apply(mpmath.sqrt, x)
            inverse = root**-1
            frame = apply(log, inverse * y * inverse)
            carry = root * apply(mpmath.sqrt, inverse * y * inverse) * inverse
            end = root * apply(exp, inverse * u * inverse) * root
            results = -2 * inverse * frame * inverse, root * frame * root, end, carry * u * carry.T
        else:
            start, stop, w = apply(log, x), apply(log, y), slope(log, x, u)
            frame = stop - start
            results = (
                -2 * slope(log, x, frame),
                slope(exp, start, frame),
                apply(exp, start + w),
                slope(exp, stop, w),
            )
        distance = torch.tensor(float(mpmath.mnorm(frame, "f")), dtype=torch.float64)
        return distance, *(torch.tensor(np.array(a.tolist(), dtype=float)) for a in results)


# The condition number, the distance (None for unrelated points), and float32 tolerances for dist and the rest.
REGIMES = {
    "ordinary": (10, None, 2e-6, 3e-6),
    "1e-2 apart": (10, 1e-2, 1e-6, 3e-6),
    "1e-5 apart": (10, 1e-5, 1e-6, 3e-6),
    "repeated": (1, 1.0, 1e-6, 3e-6),
    "condition 1e4": (1e4, None, 1e-5, 3e-4),
}


@both_metrics
@each("condition, apart, of_dist, of_others", REGIMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_against_mpmath(metric, condition, apart, of_dist, of_others, dtype):
    space, errors = Space(SPD(metric), (3, 3)), []
    manifold, scale = space.manifold, 1 if dtype == torch.float32 else 4e-9  # twice the ratio of their eps
    for _ in range(5):
        x = conditioned(3, condition)
        y = conditioned(3, condition) if apart is None else manifold.expmap(x, space.tangent(x, apart))
        x, y, u = x.to(dtype).requires_grad_(), y.to(dtype), space.tangent(x).to(dtype)
        (gradient,) = torch.autograd.grad(manifold.dist2(x, y), x)
        found = (
            manifold.dist(x, y),
            gradient,
            manifold.logmap(x, y),
            manifold.expmap(x, u),
            manifold.transp(x, y, u),
        )
        errors.append(
            [((a - b).norm() / b.norm()).item() for a, b in zip(found, exact(metric, x, y, u), strict=True)]
        )
    worst = np.max(errors, 0) / scale
    assert worst[0] < of_dist
    assert worst[1:].max() < of_others


@both_metrics
def test_the_karcher_mean_is_found(metric):
    """The samples lie in pairs on opposite sides of a point, which is therefore their mean."""
    mean, w = conditioned(10, 1e4), sym(torch.randn(10, 10, 10, dtype=torch.float64) / 2)
    values, vectors = torch.linalg.eigh(mean)
    root, log, w = vectors * values.sqrt() @ vectors.T, vectors * values.log() @ vectors.T, torch.cat([w, -w])
    samples = sym(root @ torch.matrix_exp(w) @ root if metric == "AIM" else torch.matrix_exp(log + w))
    manifold = SPD(metric)
    x = rt.ManifoldParameter(torch.eye(10, dtype=torch.float64), manifold)
    optimizer = rt.optim.RiemannianSGD([x], lr=0.9)
    for _ in range(25):
        optimizer.zero_grad()
        (manifold.dist2(x, samples).mean() / 2).backward()
        optimizer.step()
    assert manifold.dist(x, mean) < 1e-9


def test_the_exponential_retraction():
    rt.check_manifold(SPD(retraction="exp"), (3, 3))


@pytest.mark.parametrize("length", [0.1, 3, 1e3])
def test_retr_transp_is_parallel_transport_by_cheap_operations(length):
    space = Space(SPD(), (8, 8))
    x = space.random(4)
    u, v = space.tangent(x, length), space.tangent(x)
    with Operations() as seen:
        y, carried = space.manifold.retr_transp(x, u, v)
    assert_close(carried, space.manifold.transp(x, y, v))
    assert {name for name in seen.names if "linalg" in name} == {
        "linalg_cholesky_ex",
        "linalg_solve_triangular",
    }


@pytest.mark.parametrize("length", [1, 3, 1e3, 1e15])
def test_a_long_step_heads_the_right_way_and_stays_definite(length):
    manifold, x, w = SPD(), conditioned(8, 1e3).float(), torch.randn(50, 8, 1)
    u = manifold.from_frame(x, w @ w.mT * torch.randn(50, 1, 1))
    u /= manifold.norm(x, u, keepdim=True)
    y = manifold.retr(x, length * u)
    manifold.assert_check_point_on_manifold(y)
    assert manifold.inner(x, manifold.logmap(x, y), u).min() > 0.9


def test_an_optimizer_that_drives_toward_the_boundary_stays_inside():
    manifold, w = SPD(), torch.randn(20, 8, 1)
    x = rt.ManifoldParameter(manifold.random(20, 8, 8), manifold)
    optimizer = rt.optim.RiemannianAdam([x], lr=1.0, betas=(0.5, 0.5))
    for _ in range(100):
        x.grad = w @ w.mT
        optimizer.step()
    manifold.assert_check_point_on_manifold(x)
    assert torch.linalg.cond(x.double()).min() > 1e5


def test_projx_reflects_negative_eigenvalues_and_raises_zeros():
    manifold, tall = SPD(), torch.randn(20, 6, 2)
    assert_close(
        manifold.projx(torch.diag(torch.tensor([-3.0, 2]))), torch.diag(torch.tensor([3.0, 2])), 1e-6
    )
    assert_close(manifold.projx(torch.zeros(2, 2)), torch.eye(2))
    y = manifold.projx(tall @ tall.mT)
    manifold.assert_check_point_on_manifold(y)
    values, vectors = torch.linalg.eigh((tall @ tall.mT).double())
    assert_close(y.double(), vectors * values.maximum(4e-3 * values[:, -1:])[:, None] @ vectors.mT, 1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_to_half_precision_keeps_points_definite(dtype):
    x = torch.stack([conditioned(4, 1e5) for _ in range(20)]).float()
    assert not SPD().check_point_on_manifold(x.to(dtype))
    SPD().assert_check_point_on_manifold(SPD().cast(x, dtype))


@both_metrics
def test_an_indefinite_matrix_is_reported_and_gives_nan(metric):
    manifold, good = SPD(metric), torch.eye(2)
    for bad in (torch.diag(torch.tensor([1.0, value])) for value in (-1, 0)):
        assert "not positive definite" in manifold.check_point_on_manifold(bad, explain=True)[1]
        both = torch.stack([2 * good, bad])
        for value in (manifold.dist(good, both), manifold.dist(both, good), manifold.inner(both, good)):
            assert value.isnan().tolist() == [False, True]


@both_metrics
def test_the_gradient_of_dist_traces_as_one_graph(metric):
    manifold = SPD(metric)
    x, y = Space(manifold, (2, 2)).random(2, 3)
    gradient = functools.partial(torch.autograd.grad, inputs=x.requires_grad_())
    compiled = torch.compile(manifold.dist, fullgraph=True, backend="eager")
    assert_close(gradient(compiled(x, y).sum()), gradient(manifold.dist(x, y).sum()))


def test_arguments():
    assert (
        SPD(rt.manifolds.spd.SPDMetric.LEM)._stacking_key == SPD("LEM")._stacking_key != SPD()._stacking_key
    )
    SPD().load_state_dict({})
    for arguments, message in [
        ({"default_metric": "SM"}, "Stein"),
        ({"default_metric": "aim"}, '"AIM" or "LEM"'),
        ({"default_metric": "LEM", "retraction": "polynomial"}, "retraction must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            SPD(**arguments)
    with pytest.raises(ValueError, match="square"):
        SPD().random(2, 3)
