"""Learned curvature, and curvature in a `state_dict`."""

import copy
import math

import pytest
import torch
from torch import nn

import riemtorch as rt
from tests.support.catalogue import assert_close, each, every_optimizer, step_with

KINDS = {
    "lorentz": lambda: rt.Lorentz(learnable=True),
    "ball": lambda: rt.PoincareBall(learnable=True),
    "stereographic": lambda: rt.Stereographic(0.0, learnable=True),
    "in a product": lambda: rt.ProductManifold(
        (rt.Scaled(rt.Lorentz(learnable=True), 2.0), 3), (rt.Euclidean(), 1)
    ),
}


def table(manifold, sparse=False):
    layer = nn.Embedding.from_pretrained(manifold.random(8, 4).detach(), freeze=False, sparse=sparse)
    return rt.constrain(layer, "weight", manifold)


def assert_valid(layer):
    assert all(param.isfinite().all() for param in layer.parameters())
    layer.weight.manifold.assert_check_point_on_manifold(layer.weight)
    assert layer.weight.manifold.dist(layer.weight[:4], layer.weight[4:]).isfinite().all()


@pytest.mark.thinned
@each("kind", KINDS)
@every_optimizer
def test_points_stay_on_the_manifold_under_every_optimizer(kind, make):
    layer = table(manifold := kind())
    (curvature,) = manifold.parameters()
    start, optimizer = curvature.item(), make([{"params": [curvature]}, {"params": [layer.weight]}])
    for _ in range(10):
        optimizer.zero_grad()
        (manifold.dist(layer.weight[:4], layer.weight[4:]) - 2).square().mean().backward()
        optimizer.step()
        assert_valid(layer)
    assert curvature.item() != start


@each("kind", KINDS)
@pytest.mark.parametrize("push", [-30.0, 30.0])
def test_frozen_and_copied_points_follow_a_stock_optimizer(kind, push):
    layer = copy.deepcopy(table(kind()))
    layer.weight.requires_grad_(False)
    (curvature,) = layer.weight_manifold.parameters()
    step_with(torch.optim.SGD([curvature], lr=1.0), [curvature], [torch.tensor(push)])
    assert_valid(layer)


def test_rows_outside_a_sparse_gradient_follow():
    layer = table(manifold := rt.Lorentz(learnable=True), sparse=True)
    optimizer, spatial = rt.optim.RiemannianAdam(layer.parameters(), lr=0.1), layer.weight[2:, 1:].clone()
    manifold.dist(*layer(torch.tensor([0, 1]))).backward()
    optimizer.step()
    assert_valid(layer)
    assert manifold.k != 1
    assert torch.equal(layer.weight[2:, 1:], spatial)


@pytest.mark.usefixtures("in_float64")
def test_points_step_in_the_geometry_of_their_gradient():
    layers = table(rt.Lorentz(learnable=True)), table(rt.Lorentz())
    layers[1].weight.data.copy_(layers[0].weight)
    gradient, (curvature,) = torch.randn(8, 4), layers[0].weight_manifold.parameters()
    params = [curvature, layers[0].weight, layers[1].weight]
    step_with(rt.optim.RiemannianSGD(params, lr=0.1), params, [torch.tensor(5.0), gradient, gradient])
    assert_close(layers[0].weight[:, 1:], layers[1].weight[:, 1:])


@pytest.mark.usefixtures("in_float64")
def test_the_curvature_of_data_is_recovered():
    truth = rt.Lorentz(0.4)
    points = truth.random(8, 3).detach()
    distances, manifold = truth.cdist(points, points), rt.Lorentz(learnable=True)
    found = rt.ManifoldParameter(manifold.projx(points), manifold)
    optimizer = rt.optim.RiemannianAdam([found, *manifold.parameters()], lr=0.1)
    for _ in range(800):
        optimizer.zero_grad()
        (manifold.dist(found[:, None], found) - distances).square().mean().backward()
        optimizer.step()
    assert abs(manifold.k - 0.4) < 1e-3


def softplus_inverse(value):
    return torch.tensor(math.log(math.expm1(value)))


@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize(
    ("make", "entry", "name"),
    [
        (lambda **o: rt.Lorentz(**o), {"k": torch.tensor(0.7)}, "k"),
        (lambda **o: rt.Stereographic(**o), {"k": torch.tensor(0.7)}, "k"),
        (lambda **o: rt.PoincareBall(**o), {"isp_c": softplus_inverse(0.7)}, "c"),
        (lambda **o: rt.SphereProjection(**o), {"isp_k": softplus_inverse(0.7)}, "k"),
        (lambda **o: rt.Scaled(rt.Sphere(), **o), {"_scale": torch.tensor(0.7)}, "scale"),
        (lambda **o: rt.Scaled(rt.Sphere(), **o), {"_log_scale": torch.tensor(0.7).log()}, "scale"),
    ],
)
def test_entries_as_geoopt_writes_them_load_strictly_and_are_saved_again(make, entry, name, learnable):
    model = nn.ModuleDict({"space": make(learnable=learnable)})
    given = {f"space.{key}": value for key, value in entry.items()}
    model.load_state_dict(given)
    assert list(given) == [f"space.{key}" for key in entry]
    other = nn.ModuleDict({"space": make(learnable=not learnable)})
    other.load_state_dict(model.state_dict())
    for loaded in (model, other):
        assert abs(getattr(loaded["space"], name) - 0.7) < 1e-6


def test_a_rounded_entry_leaves_a_fixed_curvature_exact_and_a_bad_one_is_refused():
    manifold = rt.Lorentz(0.1)
    manifold.load_state_dict({"k": torch.tensor(0.1)})
    with pytest.raises(RuntimeError, match="k must be one positive"):
        manifold.load_state_dict({"k": torch.tensor(-1.0)})
    assert manifold.k == 0.1


def test_an_optimizer_takes_up_a_loaded_curvature():
    param = rt.ManifoldParameter(rt.Lorentz().random(3, 4))
    optimizer = rt.optim.RiemannianAdam([param])
    step_with(optimizer, [param], [torch.randn(3, 4)])
    param.manifold.load_state_dict({"k": torch.tensor(4.0)})
    step_with(optimizer, [param.proj_()], [torch.randn(3, 4)])
    rt.Lorentz(4.0).assert_check_point_on_manifold(param)


def test_a_fixed_curvature_cannot_be_unfrozen():
    with pytest.raises(ValueError, match="learnable=True"):
        rt.PoincareBall().requires_grad_()
    assert rt.PoincareBall(learnable=True).requires_grad_(False).requires_grad_().isp_c.requires_grad


@pytest.mark.parametrize("kind", [rt.Lorentz, rt.PoincareBall])
def test_new_points_have_the_dtype_of_a_learned_curvature(kind):
    manifold = kind(learnable=True).double()
    assert manifold.random(3).dtype == manifold.origin(3).dtype == torch.float64
