"""Geometry keeps float32's digits where TF32 or autocast is allowed, and the user's own products do not."""

import pytest
import torch
from torch import nn

import riemtorch as rt
from tests.support.catalogue import BUILT_IN, SPACES, assert_close, each
from tests.support.sampling import every_sampler
from tests.support.simulation import tf32

MATRICES = {name: space for name, space in BUILT_IN.items() if space.manifold.ndim > 1}
COARSE = {"tf32": tf32, "autocast": lambda: torch.autocast("cpu")}


class Ellipsoid(rt.Manifold):
    """A user's manifold of vectors, |xA| = 1, that multiplies by a matrix."""

    ndim = 1
    stretch = torch.linspace(0.1, 0.9, 16).view(4, 4) + torch.eye(4)

    def projx(self, x):
        return x / (x @ self.stretch).norm(dim=-1, keepdim=True)

    def proju(self, x, u):
        normal = x @ self.stretch @ self.stretch.T
        return u - normal * (normal * u).sum(-1, keepdim=True) / normal.square().sum(-1, keepdim=True)

    egrad2rgrad = proju

    def inner(self, x, u, v=None, *, keepdim=False):
        return (u * (u if v is None else v)).sum(-1, keepdim=keepdim)

    def retr(self, x, u):
        return self.projx(x + u)


def test_the_simulation_rounds():
    a = torch.randn(8, 8)
    with tf32():
        coarse = a @ a
    assert 1e-4 < (coarse - a @ a).abs().max() < 2e-2


@each("space", MATRICES | {"sphere-subspace": SPACES["sphere-subspace"]})
@each("coarse", COARSE)
def test_matrix_geometry_agrees_with_float64(space, coarse):
    manifold, x = space.manifold, space.random(3)
    u = space.tangent(x)
    y = manifold.retr(x, u)
    calls = dict.fromkeys(("proju", "egrad2rgrad", "norm", "retr", "expmap", "to_frame"), (x, u))
    calls |= {"projx": (x + u / 4,), "logmap": (x, y), "dist": (x, y), "transp": (x, y, u)}
    for name in filter(space.defines, calls):
        narrow = [a.to(torch.complex64 if space.complex else torch.float32) for a in calls[name]]
        with coarse():
            found = getattr(manifold, name)(*narrow)
        expected = getattr(manifold, name)(*calls[name])
        assert (found - expected).abs().max() < 1e-5 * max(1, expected.abs().max()), name


@each("space", BUILT_IN)
def test_random_points_and_their_tangents_pass_the_checks(space):
    with tf32():
        x = space.random(3, dtype=torch.float32)
        space.manifold.assert_check_vector_on_tangent(x, space.tangent(x))


@each("coarse", COARSE)
def test_the_checks_keep_their_tolerance_on_a_manifold_of_the_user(coarse):
    manifold = Ellipsoid()
    x = manifold.projx(torch.randn(20, 4))
    u = manifold.proju(x, torch.randn(20, 4))
    with coarse():
        manifold.assert_check_vector_on_tangent(x, u)
        assert not manifold.check_point_on_manifold(1.0005 * x)
        assert not manifold.check_vector_on_tangent(x, u + x / 1000)


@each(
    "project",
    {
        "constrain": lambda layer: rt.constrain(layer, "weight", layer.weight.manifold),
        "project_": rt.project_,
        "proj_": lambda layer: layer.weight.proj_(),
        "solver": lambda layer: rt.optim.RiemannianLBFGS([layer.weight]).stabilize(),
        "sampler": lambda layer: rt.samplers.RSGLD([layer.weight]).stabilize(),
    },
)
def test_projections_land_on_the_manifold(project):
    layer = nn.Linear(4, 20)
    layer.weight = rt.ManifoldParameter(layer.weight.detach(), Ellipsoid())
    with tf32(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "riemtorch.samplers.site.find_capabilities",
            lambda _: rt.samplers.capabilities.Capabilities(*[False] * 3),
        )
        project(layer)
    assert_close(
        (layer.weight.double() @ Ellipsoid.stretch.double()).norm(dim=1).float(), torch.ones(20), 1e-6
    )


@every_sampler
def test_a_sampler_rounds_the_products_of_the_closure_alone(make):
    class Watched(rt.Sphere):
        def proju(self, x, u):
            seen["geometry"].add(torch.get_float32_matmul_precision())
            return super().proju(x, u)

    def log_prob():
        seen["closure"].add(torch.get_float32_matmul_precision())
        total = x.sum()
        total.register_hook(lambda _: seen["backward"].add(torch.get_float32_matmul_precision()))
        return total

    seen = {"geometry": set(), "closure": set(), "backward": set()}
    x = rt.ManifoldParameter(Watched().random(3))
    with tf32():
        make([x]).step(log_prob)
    assert seen == {"geometry": {"highest"}, "closure": {"high"}, "backward": {"high"}}


def test_many_methods_compile_side_by_side():
    torch.compiler.reset()
    x, manifold = SPACES["stiefel"].random(), SPACES["stiefel"].manifold
    with torch._dynamo.config.patch(recompile_limit=1):
        for method in (manifold.proju, manifold.egrad2rgrad, manifold.acc):
            assert_close(torch.compile(method, fullgraph=True, backend="eager")(x, x), method(x, x))
