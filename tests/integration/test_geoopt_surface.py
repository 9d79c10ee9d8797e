"""What programs that were written for geoopt rely on, besides the geometry."""

import importlib
import pickle

import pytest
import torch
from riemtorch.layers.stereographic import Distance2StereographicHyperplanes
from riemtorch.optim.mixin import OptimMixin, SparseMixin
from torch.testing import assert_close

import riemtorch as rt
from riemtorch import aliases, utils
from riemtorch.manifolds.base import ScalingInfo


class Positive(rt.Manifold):
    """It has geoopt's hooks, and a `projx` from which no check would follow."""

    name, ndim = "positive triples", 1
    __scaling__ = rt.Manifold.__scaling__.copy()

    def __init__(self, learnable=False):
        super().__init__()
        self.learnable = learnable

    def _check_shape(self, shape, name):
        return (True, None) if shape[-1] == 3 else (False, f"{name} is no triple")

    def _check_point_on_manifold(self, x, *, atol, rtol):
        return bool((x > -atol).all()), "an entry is negative"

    def _check_vector_on_tangent(self, x, u, *, atol, rtol):
        return bool(u.isfinite().all())

    def projx(self, x):
        return x

    def proju(self, x, u):
        return u

    def egrad2rgrad(self, x, u):
        return x * x * u

    def inner(self, x, u, v=None, *, keepdim=False):
        return (u * (u if v is None else v) / x**2).sum(-1, keepdim=keepdim)

    def retr(self, x, u):
        return x * (u / x).exp()

    @__scaling__(ScalingInfo(2, 0, step=-1), "alias")
    def measure(self, x, step=6.0):
        return x * step, x

    alias = measure

    @__scaling__(ScalingInfo.NotCompatible)
    def unscalable(self, x):
        return x


def test_each_module_path_imports_and_is_an_attribute():
    for path, ours in aliases.MODULES.items():
        found = rt
        for name in path.split("."):
            found = getattr(found, name)
        assert found is importlib.import_module(f"riemtorch.{path}")
        assert found.__name__ == f"riemtorch.{ours}"
    assert rt.optim.radam.RiemannianAdam is rt.optim.RiemannianAdam
    assert rt.linalg.batch_linalg.sym_logm is rt.linalg.sym_logm
    assert rt.manifolds.stereographic.manifold.PoincareBall is rt.PoincareBall


def test_helpers():
    x = torch.tensor([-2.0, 0.0, 3.0])
    assert utils.sign(x).tolist() == [-1, 1, 1]
    assert utils.sabs(x, 0.5).tolist() == [2.5, 0.5, 3.5]
    assert utils.clamp_abs(x, 0.5).tolist() == [-2.5, 0.5, 3.5]
    assert (
        utils.size2shape(2, 3) == utils.size2shape([2, 3]) == utils.broadcast_shapes((2, 1), (3,)) == (2, 3)
    )
    assert [utils.make_tuple(value) for value in (1, [1], (1,))] == [(1,)] * 3
    assert (utils.strip_tuple((1,)), utils.strip_tuple((1, 2)), utils.prod([2, 3])) == (1, (1, 2), 6)
    assert [utils.idx2sign(axis, 3) for axis in (-3, -1, 0, 2)] == [-3, -1, -3, -1]
    assert utils.canonical_dims([-3, 1, -1], 3) == utils.list_range(3) == [0, 1, 2]
    assert utils.drop_dims(torch.ones(1, 2, 1, 3, 1), [0, 2]).shape == (2, 3, 1)
    with pytest.raises(ValueError, match="do not broadcast"):
        utils.broadcast_shapes((2,), (3,))


@pytest.mark.parametrize(
    "wrap", [lambda m: m, lambda m: rt.ProductManifold((m, 3)), lambda m: rt.Scaled(m, 2.0)]
)
def test_a_subclass_s_own_checks_decide(wrap):
    manifold, x = wrap(Positive()), torch.ones(2, 3)
    assert manifold.check_point_on_manifold(x, explain=True) == (True, None)
    assert manifold.check_point_on_manifold(-1e-6 * x)
    assert not manifold.check_point_on_manifold(-1e-6 * x, atol=1e-7)
    with pytest.raises(ValueError, match="an entry is negative"):
        manifold.assert_check_point_on_manifold(-x)
    assert manifold.check_vector_on_tangent(x, -x)
    assert not manifold.check_point(torch.ones(2))


def test_scaled_follows_a_subclass_s_scaling_info():
    scaled, x = rt.Scaled(Positive(), 2.0), torch.ones(3)
    for found in scaled.measure(x), scaled.measure(x, 6.0), scaled.alias(step=6.0, x=x):
        assert_close(found, (x * (6 / 2) * 2**2, x))
    with pytest.raises(AttributeError, match="would ignore the scale"):
        scaled.unscalable(x)
    assert "measure" not in rt.Manifold.__scaling__


def test_nested_scales_multiply():
    twice, once = rt.Scaled(rt.Scaled(rt.PoincareBall(), 2.0), 3.0), rt.Scaled(rt.PoincareBall(), 6.0)
    x = torch.tensor([0.5, 0.0])
    assert_close(twice.dist0(x), 6 * 2 * x[0].atanh())
    assert_close(twice.expmap0(x), (x / 6).tanh())
    points = [m.random_normal(2, generator=torch.Generator().manual_seed(0)).detach() for m in (twice, once)]
    assert_close(*points)


def test_hooks_of_a_built_in_manifold_answer_a_subclass():
    sphere, x = rt.Sphere(), torch.eye(3)
    assert (
        sphere._check_point_on_manifold(x) == sphere._check_vector_on_tangent(x, x.roll(1, 0)) == (True, None)
    )
    assert not sphere._check_point_on_manifold(2 * x)[0]
    assert not sphere._check_vector_on_tangent(x, x)[0]
    with pytest.raises(ValueError, match="cannot hold shape"):
        rt.Stiefel()._assert_check_shape((2, 3), "x")
    with pytest.raises(AttributeError, match="learnable is fixed"):
        sphere.learnable = True
    assert (Positive().name, sphere.name) == ("positive triples", "Sphere")


@pytest.mark.parametrize(
    ("plain", "exact"),
    [
        (rt.Sphere(), rt.SphereExact()),
        (rt.EuclideanStiefel(), rt.EuclideanStiefelExact()),
        (rt.PoincareBall(0.5), rt.PoincareBallExact(0.5)),
        (rt.Stereographic(-1.0), rt.StereographicExact(-1.0)),
        (rt.SphereProjection(), rt.SphereProjectionExact()),
        (rt.Scaled(rt.Sphere(), 2.0), rt.Scaled(rt.SphereExact(), 2.0)),
    ],
    ids=lambda manifold: manifold.name,
)
def test_a_point_takes_the_label_of_another_retraction(plain, exact):
    for old, new in (plain, exact), (exact, plain):
        assert rt.ManifoldParameter(old.random(4, 2), manifold=new).manifold is new


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (rt.PoincareBall(0.5), rt.PoincareBallExact()),
        (rt.PoincareBall(), rt.Stereographic(1.0)),
        (rt.Sphere(), rt.SphereExact(radius=2.0)),
        (rt.EuclideanStiefel(), rt.SpecialOrthogonal()),
    ],
    ids=lambda manifold: manifold.name,
)
def test_a_point_refuses_the_label_of_another_set(old, new):
    with pytest.raises(ValueError, match="the data lies on"):
        rt.ManifoldParameter(old.random(3, 3), manifold=new)


def test_a_tensor_is_made_from_sizes_or_data():
    stiefel = rt.Stiefel()
    x = rt.ManifoldTensor(5, 2, manifold=stiefel).normal_().proj_()
    assert_close(x.T @ x, torch.eye(2))
    assert rt.ManifoldTensor(x.shape, manifold=stiefel).shape == (5, 2)
    again = rt.ManifoldTensor(x.detach(), stiefel, True)
    assert again.manifold is stiefel and again.requires_grad
    assert_close(rt.ManifoldTensor([1, 2]).detach(), torch.tensor([1.0, 2.0]))
    with pytest.raises(TypeError, match="or else sizes"):
        rt.ManifoldTensor(x, stiefel, manifold=stiefel)


def test_from_point_refuses_unequal_batches():
    with pytest.raises(ValueError, match="must be equal"):
        rt.ProductManifold.from_point(rt.Sphere().random(2, 3), rt.Sphere().random(4, 3), batch_dims=1)


class OwnStep(OptimMixin, torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                manifold = getattr(param, "manifold", self._default_manifold)
                self.state[param]["seen"] = param.grad.clone()
                param.copy_(manifold.retr(param, -group["lr"] * manifold.egrad2rgrad(param, param.grad)))


class InheritedStep(OptimMixin, torch.optim.SGD):
    pass


@pytest.mark.parametrize("kind", [OwnStep, InheritedStep])
def test_a_mixin_s_step_is_riemannian_exactly_once(kind):
    start, gradient = torch.tensor([0.6, 0.0]), torch.tensor([1.0, 2.0])
    point, plain = rt.ManifoldParameter(start.clone(), rt.PoincareBall()), torch.nn.Parameter(start.clone())
    optimizer = kind([point], lr=0.1, stabilize=3)
    optimizer = pickle.loads(pickle.dumps(optimizer))
    optimizer.add_param_group({"params": [plain]})
    (point,) = optimizer.param_groups[0]["params"]
    point.grad, plain.grad = gradient.clone(), gradient.clone()
    optimizer.step()
    assert_close(point.detach(), start - 0.1 * gradient * (1 - 0.36) ** 2 / 4)
    assert_close(plain.detach(), start - 0.1 * gradient)
    assert [group["stabilize"] for group in optimizer.param_groups] == [3, 3]
    if kind is OwnStep:
        assert_close(optimizer.state[point]["seen"], gradient)


def test_stabilize_projects_points_and_momentum():
    point = rt.ManifoldParameter(torch.tensor([[1.0, 0.0]]), rt.Sphere())
    optimizer = rt.optim.RiemannianAdam([point, torch.nn.Parameter(torch.ones(2))])
    point.data.mul_(2)
    optimizer.state[point]["exp_avg"].fill_(1)
    optimizer.stabilize()
    assert (point.tolist(), optimizer.state[point]["exp_avg"].tolist()) == ([[1, 0]], [[0, 1]])


def test_the_sparse_mixin_takes_only_matrices():
    optimizer = type("Rows", (SparseMixin, torch.optim.SGD), {})([torch.ones(2, 2)])
    with pytest.raises(ValueError, match="rows of matrices"):
        optimizer.add_param_group({"params": [torch.ones(2)]})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(("signed", "squared"), [(True, False), (False, False), (True, True)])
def test_distances_to_hyperplanes_follow_ganea_s_formula(signed, squared):
    ball = rt.PoincareBall()
    layer = Distance2StereographicHyperplanes(2, 3, signed, squared, ball=ball, ndim=1)
    x, p = ball.random(4, 5, 1, 2).detach(), layer.points.detach()
    z = ball.mobius_add(-p, x)
    expected = torch.asinh(2 * (z * p).sum(-1) / ((1 - z.square().sum(-1)) * p.norm(dim=-1)))
    expected = (expected.sign() if signed else 1) * expected.abs() ** (1 + squared)
    assert_close(layer(x.squeeze(2).mT), expected.mT, atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="2 coordinates"):
        layer(x.squeeze(2))
