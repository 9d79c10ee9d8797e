"""The stereographic models in float32, against the textbook's formulas at 60 digits."""

import math

import mpmath as mp
import pytest
import torch

import riemtorch as rt
from tests.support.catalogue import assert_close, each

mp.mp.dps = 60
EPS = torch.finfo(torch.float32).eps


def dot(a, b):
    return (a.T * b)[0]


class Textbook:
    """The methods, under their own names."""

    def __init__(self, k):
        self.k = mp.mpf(k)

    def trig(self, function, t):
        root = mp.sqrt(mp.mpc(self.k))
        return (function(root * t) / root).real if self.k else t

    def room(self, x):
        return 1 + self.k * dot(x, x)

    def mobius_add(self, x, y):
        k, xy, xx, yy = self.k, dot(x, y), dot(x, x), dot(y, y)
        return ((1 - 2 * k * xy - k * yy) * x + (1 + k * xx) * y) / (1 - 2 * k * xy + k**2 * xx * yy)

    def mobius_sub(self, x, y):
        return self.mobius_add(x, -y)

    def gyration(self, x, y, z):
        return self.mobius_add(-self.mobius_add(x, y), self.mobius_add(x, self.mobius_add(y, z)))

    def mobius_coadd(self, x, y):
        return self.mobius_add(x, self.gyration(x, -y, y))

    def expmap0(self, u):
        return self.trig(mp.tan, mp.norm(u)) * u / mp.norm(u)

    def logmap0(self, x):
        return self.dist0(x) / 2 * x / mp.norm(x)

    def dist0(self, x):
        return 2 * self.trig(mp.atan, mp.norm(x))

    def expmap(self, x, u):
        return self.mobius_add(x, self.expmap0(u / self.room(x)))

    def logmap(self, x, y):
        return self.room(x) * self.logmap0(self.mobius_add(-x, y))

    def dist(self, x, y):
        return self.dist0(self.mobius_add(-x, y))

    def dist2(self, x, y):
        return self.dist(x, y) ** 2

    def transp(self, x, y, v):
        return self.gyration(y, -x, v) * self.room(y) / self.room(x)

    def geodesic(self, t, x, y):
        return self.expmap(x, t[0] * self.logmap(x, y))

    def dist2plane(self, x, p, a):
        z = self.mobius_add(-p, x)
        return self.trig(mp.asin, 2 * abs(dot(z, a)) / self.room(z) / mp.norm(a))

    def midpoint(self, xs, weights):
        pairs = list(zip(xs, weights, strict=True))
        above = sum((2 * w / self.room(x) * x for x, w in pairs), 0 * xs[0])
        return self.expmap0(self.logmap0(above / sum(w * (2 / self.room(x) - 1) for x, w in pairs)) / 2)


def exact(tensor):
    return mp.matrix(tensor.reshape(-1).tolist())


def error(manifold, name, *arguments):
    want = getattr(Textbook(torch.as_tensor(manifold.k, dtype=torch.float64).item()), name)(
        *map(exact, arguments)
    )
    want = want if isinstance(want, mp.matrix) else mp.matrix([want])
    got = getattr(manifold, name)(*arguments)
    assert got.dtype == torch.float32
    return mp.norm(exact(got) - want) / mp.norm(want)


def point_at(manifold, distance, start=None):
    start = torch.zeros(5) if start is None else start
    return (
        manifold.geodesic_unit(distance, start.double(), torch.randn(5, dtype=torch.float64)).detach().float()
    )


def calls(x, y, v):
    table = dict.fromkeys(("mobius_add", "mobius_sub", "mobius_coadd", "logmap", "dist", "dist2"), (x, y))
    table |= dict.fromkeys(("transp", "gyration"), (x, y, v)) | {
        "dist2plane": (x, y, y - x + v * (y - x).norm())
    }
    return table | {"expmap": (x, v), "expmap0": (v,), "logmap0": (x,), "dist0": (x,)}


@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize("k", [-1.0, -1e-3, -1e-9, 0.0, 1e-9, 1e-3, 1.0])
def test_every_formula_through_zero_curvature(k, learnable):
    manifold = rt.Stereographic(k, learnable)
    for apart in (1e-6, 1e-3, 0.3, 0.7):
        x = point_at(manifold, 1.0)
        y = point_at(manifold, apart, x)
        for name, arguments in calls(x, y, point_at(manifold, 0.5)).items():
            assert error(manifold, name, *arguments) < (3 if name == "dist" else 6) * EPS, (name, apart)


@pytest.mark.parametrize("k", [-0.5, -1e-3, -1e-7, 0.0, 1e-7, 1e-3, 0.5])
def test_the_slope_in_k_through_zero_curvature(k):
    manifold, step = rt.Stereographic(k, learnable=True), mp.mpf("1e-20")
    x, y, v = (point_at(manifold, distance) for distance in (1.0, 1.5, 0.8))
    for name, arguments in calls(x, y, v).items():
        values = getattr(manifold, name)(*arguments).reshape(-1)
        got = torch.stack([torch.autograd.grad(value, manifold.k, retain_graph=True)[0] for value in values])
        above, below = (
            getattr(Textbook(manifold.k.item() + side * step), name)(*map(exact, arguments))
            for side in (1, -1)
        )
        want = mp.matrix([1]) * (above - below) if len(values) == 1 else above - below
        assert mp.norm(exact(got) * 2 * step - want) < 5e-5 * mp.norm(want), name


RIM = {"fixed": rt.PoincareBall(), "learned": rt.Stereographic(-1.0, learnable=True)}


@each("ball", RIM)
def test_the_ball_reaches_radius_twelve(ball):
    u = 6 * torch.nn.functional.normalize(torch.randn(100, 5), dim=-1)
    x, twelve = ball.expmap0(u), torch.full((100,), 12.0)
    for distance in (
        ball.dist0(x),
        ball.dist(x, 0 * x),
        ball.dist(x, -x) / 2,
        ball.cdist(x, 0 * x[:1])[:, 0],
    ):
        assert_close(distance, twelve, 2e-3)
    assert_close(ball.logmap0(x), u, 2e-3)


def test_an_optimizer_walks_to_radius_twelve():
    ball = rt.PoincareBall()
    points = rt.ManifoldParameter(ball.random(8, 3, std=0.1))
    optimizer = rt.optim.RiemannianSGD([points], lr=0.5, fused=False)
    for _ in range(40):
        optimizer.zero_grad()
        torch.nn.functional.huber_loss(ball.dist0(points), torch.full((8,), 12.0), reduction="sum").backward()
        optimizer.step()
    assert (ball.dist0(points.double()) - 12).abs().max() < 0.02


@each("ball", RIM)
@pytest.mark.parametrize("apart", [0.1, 2.0, None])
def test_near_the_rim_errors_are_those_of_rounding_the_points(ball, apart):
    """There a unit of the last place is a distance of 5e-3, and the textbook's x ⊕ -y is all error."""
    for _ in range(5):
        x = point_at(ball, 11.0)
        y, v = point_at(ball, 12.0) if apart is None else point_at(ball, apart, x), torch.randn(5) * 1e-5
        for name, arguments in calls(x, y, v).items():
            assert error(ball, name, *arguments) < (4e-2 if name == "dist2plane" else 2e-2), name


@each("ball", RIM)
def test_geodesics_and_midpoints_near_the_rim(ball):
    textbook = Textbook(-1)
    for _ in range(5):
        x, y = point_at(ball, 12.0), point_at(ball, 12.0)
        for t in torch.tensor([0.0, 0.3, 0.5, 0.9, 1.0]):
            want = textbook.geodesic(exact(t) + mp.mpf("1e-30"), exact(x), exact(y))
            assert textbook.dist(exact(ball.geodesic(t, x, y)), want) < 0.05
        xs, weights = torch.stack([point_at(ball, 0.5, x) for _ in range(6)]), torch.rand(6)
        want = textbook.midpoint(list(map(exact, xs)), weights.tolist())
        assert textbook.dist(exact(ball.weighted_midpoint(xs, weights)), want) < 0.05


SPHERES = {"fixed": rt.SphereProjection(), "learned": rt.Stereographic(1.0, learnable=True)}


@each("sphere", SPHERES)
def test_near_the_antipode_and_the_pole(sphere):
    for _ in range(10):
        x, v = point_at(sphere, 1.0), torch.randn(5)
        y, high = point_at(sphere, math.pi - 1e-4, x), point_at(sphere, math.pi - 1e-4)
        assert error(sphere, "dist", x, y) < 3 * EPS
        assert_close(sphere.cdist(x[None], y[None])[0, 0], sphere.dist(x, y), 3 * EPS)
        assert_close(sphere.norm(y, sphere.transp(x, y, v)), sphere.norm(x, v), 10 * EPS)
        assert_close(sphere.sproj(sphere.inv_sproj(high)), high, 10 * EPS)
        for pair in ((high, x), (x, high)):
            for name in ("dist", "logmap", "mobius_add"):
                assert error(sphere, name, *pair) < 10 * EPS, name
            assert error(sphere, "transp", *pair, v) < 10 * EPS


@each("sphere", SPHERES)
def test_at_the_antipode_and_the_pole(sphere):
    x = torch.tensor([[1.0, 0.0], [0.5, 0.0], [0.3, -0.7], [0.0, 0.0]], requires_grad=True)
    y, v = sphere.antipode(x), torch.randn(4, 2)
    assert_close(sphere.dist(x, y), torch.full((4,), math.pi), 1e-5)
    assert sphere.dist(sphere.expmap(x, sphere.logmap(x, y)), y).max() < 2e-5
    assert_close(sphere.norm(y, sphere.transp(x, y, v)), sphere.norm(x, v), 1e-5)
    assert_close(sphere.dist0(sphere.mobius_add(x[0], x[0])), torch.tensor(math.pi), 1e-5)
    total = sphere.dist(x, y).sum() + sphere.logmap(x, y).sum() + sphere.transp(x, y, v).sum()
    assert torch.autograd.grad(total, x)[0].isfinite().all()
