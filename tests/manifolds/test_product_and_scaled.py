import math

import pytest
import torch

import riemtorch as rt
from tests.support.catalogue import WeightedSphere, assert_close, step_with, twin

pytestmark = pytest.mark.usefixtures("in_float64")


def factors():
    shaped = [(rt.Sphere(), (3,)), (rt.Euclidean(), ()), (rt.Stiefel(), (4, 2)), (rt.Lorentz(), (2, 3))]
    shaped += [(WeightedSphere(), (3,)), (rt.Scaled(rt.PoincareBall(), 2.0), (2,))]
    return [manifold.random(5, *shape) for manifold, shape in shaped]


def test_packing_round_trips_and_obeys_the_laws():
    parts = factors()
    product = rt.ProductManifold.from_point(*parts, batch_dims=1)
    point = rt.ManifoldTensor(product.pack_point(*parts), product)
    assert point.shape == (5, product.n_elements) == (5, 23)
    assert all(map(torch.equal, point.unpack_tensor(), parts))
    assert torch.equal(product.take_submanifold_value(point, 2, reshape=False), parts[2].flatten(1))
    assert torch.equal(product.proju(point, u=point), point.proju(point))
    rt.check_manifold(product, 23)


@pytest.mark.parametrize("kind", [rt.optim.RiemannianAdam, rt.optim.RiemannianSGD])
def test_a_step_equals_steps_on_the_factors(kind):
    parts = [twin(part) for part in factors()]
    product = rt.ProductManifold.from_point(*parts, batch_dims=1)
    whole = rt.ManifoldParameter(product.pack_point(*parts), product)
    options = {"lr": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True}
    together, apart = kind([whole], **options), kind(parts, **options)
    for gradient in torch.randn(4, *whole.shape):
        step_with(together, [whole], [gradient])
        step_with(apart, parts, whole.manifold.unpack_tensor(gradient))
    assert_close(whole.unpack_tensor(), parts)


def test_distance_on_a_torus_with_one_factor_at_rest():
    torus = rt.ProductManifold((rt.Sphere(), (2, 2)), (rt.Sphere(), 2))

    def at(*angles):
        return torch.tensor([f(angle) for angle in angles for f in (math.cos, math.sin)])

    x = at(0.1, 1.0, 2.0).requires_grad_()
    distance = torus.dist(x, at(0.4, 1.4, 2.0))
    assert_close(distance.item(), 0.5)
    assert_close(torus.norm(x, torus.egrad2rgrad(x, torch.autograd.grad(distance, x)[0])).item(), 1.0)


def test_one_factor_off_its_manifold_is_noticed():
    product = rt.ProductManifold((rt.Euclidean(), 2), (rt.Sphere(), 2))
    assert not product.check_point_on_manifold(torch.tensor([1e6, 0, 1.001, 0]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rt.ProductManifold(), "one or more pairs"),
        (lambda: rt.ProductManifold(rt.Sphere()), "one or more pairs"),
        (lambda: rt.ProductManifold((rt.Stiefel(), (2, 3))), "no more columns"),
        (lambda: rt.ProductManifold((rt.Sphere(), 3)).projx(torch.ones(4)), "size 3"),
        (lambda: rt.ProductManifold((rt.Sphere(), 3)).pack_point(torch.ones(2)), "packs parts"),
        (lambda: rt.ProductManifold((rt.Sphere(), 3)).pack_point(), "packs parts"),
        (lambda: rt.Scaled(rt.Sphere(), -1), "scale must be one positive"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_sphere_of_radius_two():
    sphere, x, y = rt.Scaled(rt.Sphere(), 2), torch.tensor([1.0, 0]), torch.tensor([0, 1.0])
    assert_close(sphere.dist(x, y).item(), math.pi)
    assert_close(sphere.logmap(x, y), math.pi * y)
    assert_close(sphere.expmap(x, math.pi * y), y)


def test_a_scaled_ball_is_a_ball_of_less_curvature():
    """x ↦ 3x is an isometry between them."""
    scaled, wide = rt.Scaled(rt.PoincareBall(), 3.0), rt.PoincareBall(c=1 / 9)
    x, y, a = rt.PoincareBall().random(3, 4)
    assert_close(scaled.dist(x, y), wide.dist(3 * x, 3 * y))
    assert_close(scaled.dist0(x), wide.dist0(3 * x))
    assert_close(scaled.logmap0(x), wide.logmap0(3 * x))
    assert_close(3 * scaled.expmap0(a), wide.expmap0(a))
    assert_close(3 * scaled.mobius_add(x, y), wide.mobius_add(3 * x, 3 * y))
    assert_close(scaled.dist2plane(x, y, a), wide.dist2plane(3 * x, 3 * y, a))
    assert_close(
        3 * scaled.geodesic_unit(torch.tensor(0.7), x, a), wide.geodesic_unit(torch.tensor(0.7), 3 * x, a)
    )
    first, second = (m.random_normal(4, generator=torch.Generator().manual_seed(0)) for m in (scaled, wide))
    assert first.manifold is scaled
    assert_close(3 * first, second.detach())


def test_a_scale_is_learned():
    sphere, (x, y) = rt.Scaled(rt.Sphere(), learnable=True), torch.eye(2)
    optimizer = rt.optim.RiemannianSGD(sphere.parameters(), lr=0.01)
    for _ in range(200):
        optimizer.zero_grad()
        (sphere.dist(x, y) - 2 * math.pi).square().backward()
        optimizer.step()
    assert_close(sphere.scale.item(), 4.0, 1e-9)


def test_looking_through_wrappers():
    conv = rt.constrain(torch.nn.Conv2d(2, 3, 2), "weight", rt.Scaled(sphere := rt.Sphere(), 2.0))
    assert rt.utils.canonical_manifold(conv.weight.manifold) is sphere
    assert rt.ismanifold(conv.weight.manifold, rt.Sphere)
    assert not rt.ismanifold(sphere, rt.Lorentz)
    assert not rt.ismanifold(3, rt.Sphere)
    with pytest.raises(TypeError, match="subclass"):
        rt.ismanifold(sphere, int)


def mixed_curvature():
    return rt.StereographicProductManifold((rt.PoincareBall(0.5), 2), (rt.SphereProjection(), 3))


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("mobius_add", 2),
        ("mobius_cosub", 2),
        ("gyration", 3),
        ("logmap0", 1),
        ("antipode", 1),
        ("transp0", 2),
    ],
)
def test_gyrovector_operations_act_on_each_factor(name, count):
    product = mixed_curvature()
    given = product.random(count, 4, 5).detach()
    ball, sphere = (getattr(manifold, name) for manifold in product.manifolds)
    assert_close(
        getattr(product, name)(*given), torch.cat([ball(*given[..., :2]), sphere(*given[..., 2:])], -1)
    )


def test_lengths_and_maps_of_a_mixed_curvature_product():
    product = mixed_curvature()
    x, y = product.random(2, 4, 5).detach() / 3
    t = torch.rand(4, 1)
    assert_close(product.dist0(x), product.dist(0 * x, x))
    assert_close(product.dist(x, product.geodesic(t, x, y)), t[:, 0] * product.dist(x, y))
    assert_close(product.dist(x, product.geodesic_unit(t, x, y)), t[:, 0])
    assert_close(product.mobius_scalar_mul(2.0, x), product.mobius_add(x, x))
    assert_close(product.mobius_fn_apply(torch.mul, x, 2), product.mobius_add(x, x))
    assert_close(product.mobius_matvec(y[0].diag(), x), product.mobius_pointwise_mul(y[0], x))
    assert_close(product.dist2plane(x, 0 * x, x), product.dist0(x))
    assert_close(product.wrapped_normal(4, 5, mean=x, std=1e-13).detach(), x)
    with pytest.raises(TypeError, match="Stereographic"):
        rt.StereographicProductManifold((rt.Sphere(), 3))


def test_filters_on_a_product_keep_a_second_moment_for_each_factor():
    product = rt.ProductManifold((rt.Sphere(), 2), (rt.Euclidean(), 2))
    weight = rt.constrain(torch.nn.Conv1d(2, 3, 2), "weight", product).weight
    u = weight.proju(torch.randn(3, 2, 2))
    expected = product.component_inner(weight.flatten(1), u.flatten(1))
    assert_close(weight.manifold.component_inner(weight, u).flatten(1), expected)
