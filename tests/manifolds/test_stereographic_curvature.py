"""The stereographic classes, and their curvature: fixed, learned and loaded."""

import math

import pytest
import torch

import riemtorch as rt
from riemtorch.kernels.registry import kernel_geometry
from tests.support.catalogue import Operations, assert_close, each

KINDS = {kind.__name__: kind for kind in (rt.Stereographic, rt.PoincareBall, rt.SphereProjection)}
EXACT = [rt.StereographicExact(k) for k in (-2.0, 0.0)]
EXACT += [rt.PoincareBallExact(0.5, learnable=True), rt.SphereProjectionExact(2.0)]


@pytest.mark.parametrize("manifold", [*EXACT, rt.Stereographic(), rt.Stereographic(1.0, True)], ids=repr)
def test_laws_and_long_steps(manifold):
    rt.check_manifold(manifold, (2, 4))
    exact = isinstance(manifold, rt.StereographicExact)
    assert (manifold.reversible, manifold.retraction_order) == (exact, math.inf if exact else 1)
    x = manifold.random(200, 4).detach()
    for _ in range(8):
        x, v = manifold.retr_transp(x, manifold.from_frame(x, 1e3 * torch.randn_like(x)), torch.randn_like(x))
        manifold.assert_check_point_on_manifold(x)
        assert v.isfinite().all()


def test_curvature_and_radius():
    ball, sphere = rt.PoincareBall(4), rt.SphereProjection(4)
    assert (ball.c, ball.k, ball.radius, sphere.k, sphere.radius) == (4, -4, 0.5, 4, 0.5)
    assert rt.Stereographic().radius == rt.Stereographic(learnable=True).radius == math.inf
    assert_close(rt.PoincareBall(4, learnable=True).k, torch.tensor(-4.0), 1e-6)
    for manifold in (rt.Stereographic(), ball, sphere):
        with pytest.raises(AttributeError):
            manifold.k = 2.0


def test_a_fixed_ball_keeps_its_kernel_and_its_cheap_formulas():
    ball = rt.PoincareBall(0.7)
    assert kernel_geometry(ball, torch.Size([2, 3]), torch.float32).constants.curvature == 0.7
    x, y = ball.random(2, 3)
    with Operations() as operations:
        ball.dist(x, y), ball.mobius_add(x, y), ball.retr_transp(x, y, y)
    assert "where" not in operations.names


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize(
    ("kind", "key", "stored", "k"),
    [
        (rt.Stereographic, "k", -0.25, -0.25),
        (rt.PoincareBall, "isp_c", math.log(math.expm1(2)), -2),
        (rt.SphereProjectionExact, "isp_k", math.log(math.expm1(3)), 3),
    ],
)
def test_a_state_dict_in_geoopt_s_form_loads_strictly(kind, key, stored, k, learnable, assign):
    manifold, x = kind(learnable=learnable), torch.tensor([0.1, 0.4])
    manifold.load_state_dict({key: torch.tensor(stored)}, assign=assign)
    assert list(manifold.state_dict()) == [key]
    assert manifold.learnable == learnable
    assert_close(manifold.dist0(x), rt.Stereographic(k).dist0(x), 1e-6)


@pytest.mark.parametrize(
    ("kind", "start", "k"),
    [
        (rt.Stereographic, -0.5, 0.6),
        (rt.Stereographic, 0.0, -0.8),
        (rt.PoincareBall, 1.0, -0.4),
        (rt.SphereProjection, 1.0, 1.6),
    ],
)
def test_the_curvature_is_recovered_from_distances(kind, start, k):
    manifold, x = kind(start, learnable=True), rt.PoincareBall(2.0).random(12, 3)
    want, optimizer = rt.Stereographic(k).cdist(x, x), torch.optim.LBFGS(manifold.parameters(), lr=0.5)

    def closure():
        optimizer.zero_grad()
        loss = (manifold.cdist(x, x) / (want + 1e-9)).add(torch.eye(12)).log().square().mean()
        loss.backward()
        return loss

    optimizer.step(closure)
    assert abs(manifold.k - k) < 1e-3


@each("kind", KINDS)
@pytest.mark.parametrize("direction", [-1, 1])
def test_under_a_huge_rate_the_curvature_stays_valid_and_the_points_follow(kind, direction):
    manifold = kind(0.5, learnable=True)
    trained, frozen = (
        rt.ManifoldParameter(manifold.random(6, 3), requires_grad=flag) for flag in (True, False)
    )
    optimizer = rt.optim.RiemannianAdam([{"params": manifold.parameters(), "lr": 1e4}, {"params": [trained]}])
    for _ in range(5):
        optimizer.zero_grad()
        (direction * manifold.k + 1e-9 * manifold.dist(trained, frozen).sum()).backward()
        optimizer.step()
        assert manifold.k.isfinite()
        assert kind is rt.Stereographic or manifold.number > 0
        for points in (trained, frozen):
            manifold.assert_check_point_on_manifold(points)
    assert abs(math.log(abs(manifold.k.item()))) > 5


def test_the_subclasses_are_in_the_stereographic_package_too():
    from riemtorch.manifolds.stereographic import PoincareBall, SphereProjectionExact

    assert (PoincareBall, SphereProjectionExact) == (rt.PoincareBall, rt.SphereProjectionExact)
    assert not hasattr(rt.manifolds.stereographic, "Sphere")
