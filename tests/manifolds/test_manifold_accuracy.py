"""float32 geometry against textbook formulas at 60 digits, and Stiefel against SciPy."""

import math

import mpmath as mp
import numpy as np
import pytest
import scipy.linalg
import torch

import riemtorch as rt
from tests.support.catalogue import Space, assert_close

mp.mp.dps = 60
EPS = torch.finfo(torch.float32).eps


def exact(tensor):
    return mp.matrix(tensor.tolist())


def dot(a, b):
    return (a.T * b)[0]


def relative_error(got, want):
    return mp.norm(exact(got.reshape(-1)) - want) / mp.norm(want)


def minkowski(a, b):
    return dot(a, b) - 2 * a[0] * b[0]


def on_hyperboloid(x, k):
    spatial = exact(x[1:])
    return mp.matrix([mp.sqrt(k + dot(spatial, spatial)), *spatial])


def true_distance(manifold, x, y):
    if isinstance(manifold, rt.Lorentz):
        k = float(manifold.k)
        return mp.sqrt(k) * mp.acosh(-minkowski(on_hyperboloid(x, k), on_hyperboloid(y, k)) / k)
    x, y = exact(x), exact(y)
    if isinstance(manifold, rt.Sphere):
        return mp.acos(dot(x, y) / mp.norm(x) / mp.norm(y))
    c = float(manifold.c)
    return mp.acosh(1 + 2 * c * dot(x - y, x - y) / (1 - c * dot(x, x)) / (1 - c * dot(y, y))) / mp.sqrt(c)


def point_at(space, radius):
    origin = space.manifold.origin(space.point, dtype=torch.float64)
    return space.manifold.expmap(origin, space.tangent(origin, radius))


@pytest.mark.parametrize(
    ("manifold", "radius", "apart", "tolerance"),
    [
        (rt.PoincareBall(), 1, 1e-6, 3 * EPS),
        (rt.PoincareBall(0.25), 1, 1.0, 3 * EPS),
        (rt.PoincareBall(), 12, 20.0, 2e-3),
        (rt.Lorentz(), 1, 1e-4, 3 * EPS),
        (rt.Lorentz(2.0), 1, 3.0, 3 * EPS),
        (rt.Lorentz(), 8, 1e-2, 5e-5),
        (rt.Lorentz(), 12, 20.0, 3 * EPS),
        (rt.Sphere(), 1, 1e-4, 3 * EPS),
        (rt.Sphere(), 1, math.pi - 1e-4, 3 * EPS),
    ],
    ids=str,
)
def test_distance(manifold, radius, apart, tolerance):
    space = Space(manifold, (6,))
    for _ in range(20):
        x = point_at(space, radius)
        y = (
            point_at(space, apart - radius)
            if apart > 2 * math.pi
            else manifold.expmap(x, space.tangent(x, apart))
        )
        x, y = x.float(), y.float()
        assert relative_error(manifold.dist(x, y), mp.matrix([true_distance(manifold, x, y)])) < tolerance


def test_lorentz_distance_from_far_out_to_near_the_origin():
    space = Space(rt.Lorentz(), (6,))
    for _ in range(20):
        x, y = point_at(space, 14).float(), point_at(space, 1).float()
        want = mp.matrix([true_distance(space.manifold, x, y)])
        assert relative_error(space.manifold.dist(x, y), want) < 3 * EPS
        assert relative_error(space.manifold.dist(y, x), want) < 3 * EPS


@pytest.mark.parametrize("apart", [1e-4, 0.5, 3.0])
def test_lorentz_logmap_and_transport(apart):
    k = 2.0
    space = Space(rt.Lorentz(k), (5,))
    x = point_at(space, 2)
    y, v = space.manifold.expmap(x, space.tangent(x, apart)).float(), space.tangent(x).float()
    x = x.float()
    a, b, w = on_hyperboloid(x, k), on_hyperboloid(y, k), exact(v)
    w[0] += minkowski(a, w) / a[0]
    toward = b + minkowski(a, b) / k * a
    log = true_distance(space.manifold, x, y) * toward / mp.sqrt(minkowski(toward, toward))
    assert relative_error(space.manifold.logmap(x, y), log) < 10 * EPS
    carried = w + minkowski(b, w) / (k - minkowski(a, b)) * (a + b)
    assert relative_error(space.manifold.transp(x, y, v), carried) < 10 * EPS


@pytest.mark.parametrize(
    "manifold",
    [rt.Sphere(retraction="exp"), rt.PoincareBall(2.0, retraction="exp"), rt.Lorentz(0.5)],
    ids=str,
)
def test_transport_is_parallel(manifold):
    """It keeps inner products, maps the geodesic's velocity to itself, and fixes what is orthogonal to the plane."""
    space = Space(manifold, (5,))
    x = space.random(8)
    u, v, w = space.tangent(x, 2.0), space.tangent(x), space.tangent(x)
    y, carried = manifold.retr_transp(x, u, v)
    assert_close(carried, manifold.transp(x, y, v))
    assert_close(manifold.inner(y, carried, manifold.transp(x, y, w)), manifold.inner(x, v, w))
    assert_close(manifold.transp(x, y, u), -manifold.logmap(y, x))
    x[:, -1] = u[:, -1] = 0
    x = manifold.projx(x)
    y, aside = manifold.expmap(x, manifold.proju(x, u / 4)), torch.eye(5, dtype=x.dtype)[-1]
    assert_close(manifold.transp(x, y, aside)[:, :-1], torch.zeros_like(x[:, :-1]))


def test_lorentz_projection_is_minkowski_orthogonal_and_spares_far_tangents():
    space = Space(rt.Lorentz(2.0), (5,))
    x, u = space.random(), torch.randn(5, dtype=torch.float64)
    assert_close(space.manifold.proju(x, u), u + (x @ u - 2 * x[0] * u[0]) / 2 * x)
    far = point_at(space, 14)
    tangent = space.tangent(far).float()
    assert_close(space.manifold.proju(far.float(), tangent), tangent, 1e-6)


def test_sphere_antipode_and_zero():
    sphere, x = rt.Sphere(), rt.Sphere().random(4, 3, dtype=torch.float64)
    assert_close(sphere.expmap(x, sphere.logmap(x, -x)), -x)
    sphere.assert_check_vector_on_tangent(-x, sphere.transp(x, -x, sphere.proju(x, torch.randn_like(x))))
    sphere.assert_check_point_on_manifold(
        sphere.projx(torch.tensor([[0.0, 0.0], [1e-40, 0.0], [3e38, 3e38]]))
    )


def test_ball_keeps_the_direction_of_a_huge_vector():
    assert_close(
        rt.PoincareBall(4.0).projx(torch.tensor([3e30, -4e30])), 0.996 * torch.tensor([0.3, -0.4]), 1e-5
    )


def test_stiefel_retraction_is_the_q_factor_and_projection_the_polar_one():
    space = Space(rt.Stiefel(), (9, 4))
    x = space.random()
    u = space.tangent(x, 30.0)
    q, r = scipy.linalg.qr((x + u).numpy(), mode="economic")
    assert_close(space.manifold.retr(x, u).numpy(), q * np.sign(np.diag(r)))
    assert_close(space.manifold.projx(x + u).numpy(), scipy.linalg.polar((x + u).numpy())[0])


def test_stiefel_geodesics_match_the_n_by_n_formulas():
    x = Space(rt.Stiefel(), (7, 3)).random()
    u = rt.Stiefel().proju(x, torch.randn_like(x))
    a, expm = (x.T @ u).numpy(), scipy.linalg.expm
    spin = (u @ x.T - x @ u.T).numpy()
    point = x.numpy()
    assert_close(rt.CanonicalStiefel().expmap(x, u).numpy(), expm(spin - point @ a @ point.T) @ point, 1e-10)
    assert_close(rt.EuclideanStiefel().expmap(x, u).numpy(), expm(spin) @ point @ expm(-a), 1e-10)


@pytest.mark.parametrize("length", [1.0, 1e2, 1e4, 1e30])
def test_stiefel_stays_orthonormal_after_a_long_rank_one_step(length):
    manifold, x = rt.Stiefel(), rt.Stiefel().random(20, 64, 16)
    u = manifold.proju(x, torch.randn(20, 64, 1) * torch.randn(20, 1, 16)) * length
    manifold.assert_check_point_on_manifold(manifold.retr(x, u), atol=5e-6, rtol=0)


def test_stiefel_forms_no_n_by_n_matrix():
    manifold, x = rt.Stiefel(), rt.Stiefel().random(1_000_000, 2, dtype=torch.float64)  # n² would be 8 TB
    u = manifold.egrad2rgrad(x, torch.randn_like(x) / 1000)
    manifold.assert_check_vector_on_tangent(*manifold.retr_transp(x, u, u))
    manifold.assert_check_point_on_manifold(manifold.expmap(x, u))


def test_stiefel_logmap_refuses_what_it_cannot_reach():
    x = torch.eye(4, 3, dtype=torch.float64)
    with pytest.raises(ValueError, match="did not converge"):
        rt.Stiefel().logmap(x, -x)
