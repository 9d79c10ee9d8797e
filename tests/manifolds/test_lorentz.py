"""The methods that the hyperboloid has beyond every manifold's."""

import math

import mpmath
import pytest
import torch

import riemtorch as rt
from tests.support.catalogue import Space, assert_close

pytestmark = pytest.mark.usefixtures("in_float64")
SPACE = Space(rt.Lorentz(2.5), (4,))
LORENTZ = SPACE.manifold


def minkowski(u, v):
    return (u * v).sum(-1) - 2 * u[..., 0] * v[..., 0]


def test_forms_at_the_origin_equal_the_general_ones():
    x, origin = SPACE.random(5), LORENTZ.origin(5, 4).detach()
    u, at_origin = SPACE.tangent(x), SPACE.tangent(origin, 2.0)
    assert_close(LORENTZ.dist0(x), LORENTZ.dist(origin, x))
    assert_close(LORENTZ.logmap0(x), LORENTZ.logmap(origin, x))
    assert_close(LORENTZ.logmap0back(x), LORENTZ.logmap(x, origin))
    assert_close(LORENTZ.expmap0(at_origin), LORENTZ.expmap(origin, at_origin))
    assert_close(LORENTZ.transp0(x, at_origin), LORENTZ.transp(origin, x, at_origin))
    assert_close(LORENTZ.transp0back(x, u), LORENTZ.transp(x, origin, u))
    assert_close(LORENTZ.inner0(u), minkowski(origin, u))
    assert_close(LORENTZ.geodesic_unit(torch.tensor(1.5), x, u), LORENTZ.expmap(x, 3 * u))
    zero = torch.zeros(4, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda w: LORENTZ.logmap0(LORENTZ.expmap0(w)), zero)


def test_inner_is_the_minkowski_product_of_any_vectors():
    x, (a, b) = SPACE.random(5), torch.randn(2, 5, 4)
    for point in (x, None):
        assert_close(LORENTZ.inner(point, a, b), minkowski(a, b))
        assert_close(LORENTZ.inner(point, x), torch.full((5,), -2.5))
    u = LORENTZ.proju(x, v=a)
    assert_close(LORENTZ.norm(u), minkowski(u, u).sqrt())
    assert_close(LORENTZ.expmap(x, a), LORENTZ.expmap(x, u))


def test_a_far_tangent_keeps_its_length_in_float32():
    manifold = rt.Lorentz()
    x = manifold.expmap0(8 * rt.Sphere().random(50, 4).index_fill(1, torch.tensor(0), 0)).float()
    z, w = torch.randn(2, 50, 3).float()
    u = manifold.from_frame(x, z + w) - manifold.from_frame(x, w)
    assert_close(manifold.inner(x, u), z.square().sum(1), 2e-3)
    assert_close(manifold.dist(x, manifold.expmap(x, u)), z.norm(dim=1), 2e-3)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("dist", "xy"),
        ("inner", "xuu"),
        ("expmap", "xu"),
        ("logmap0", "x"),
        ("transp", "xyu"),
        ("to_poincare", "x"),
    ],
)
def test_coordinates_along_another_axis(name, arguments):
    x = SPACE.random(2, 3)
    given = [{"x": x, "y": SPACE.random(2, 3), "u": SPACE.tangent(x)}[letter] for letter in arguments]
    found, expected = (
        getattr(LORENTZ, name)(*(a.movedim(2, 0) for a in given), dim=0),
        getattr(LORENTZ, name)(*given),
    )
    assert_close(found, expected.movedim(2, 0) if expected.ndim == 3 else expected)


def test_conversions_are_inverse_isometries():
    ball, x, y = rt.PoincareBall(1 / 2.5), SPACE.random(6), SPACE.random(6)
    assert_close(ball.dist(LORENTZ.to_poincare(x), LORENTZ.to_poincare(y)), LORENTZ.dist(x, y))
    assert_close(LORENTZ.from_poincare(LORENTZ.to_poincare(x)), x)
    far = LORENTZ.expmap0(torch.tensor([0, 30.0, 0, 0])).float()
    ball.assert_check_point_on_manifold(LORENTZ.to_poincare(far))
    assert LORENTZ.from_poincare(torch.tensor([2.0, 0, 0])).isnan().all()


@pytest.mark.parametrize("radius", [1e-6, 1.0, 15.0])
def test_distance_from_the_origin_against_mpmath(radius):
    x = rt.Lorentz().expmap0(radius * torch.tensor([0, 0.6, 0.8])).float()
    with mpmath.workdps(50):
        expected = float(mpmath.acosh(mpmath.sqrt(1 + sum(mpmath.mpf(a) ** 2 for a in x[1:].tolist()))))
    assert math.isclose(rt.Lorentz().dist0(x), expected, rel_tol=2e-7)


def test_random_normal_has_its_spread():
    assert_close(LORENTZ.dist0(LORENTZ.random_normal(20_000, 4, std=0.3)).square().mean().item(), 0.09, 3e-3)
