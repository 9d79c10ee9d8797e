import numpy as np
import pytest
import torch

import riemtorch as rt
from tests.support.catalogue import SPACES, WeightedSphere, each

constrained = each(
    "space",
    {name: SPACES[name] for name in ("sphere", "lorentz", "stiefel", "stiefel-wide-filters", "user-defined")},
)


@constrained
def test_tolerances_follow_the_dtype(space):
    manifold, x = space.manifold, space.random(3) * (1 + 1e-6)
    assert manifold.check_point_on_manifold(x.float())
    assert manifold.check_point_on_manifold(x, atol=1e-5)
    ok, reason = manifold.check_point_on_manifold(x, explain=True)
    assert not ok
    assert "off by" in reason
    with pytest.raises(ValueError, match="not on"):
        manifold.assert_check_point_on_manifold(x)


@constrained
def test_a_normal_vector_is_not_tangent(space):
    x = space.random(3)
    assert not space.manifold.check_vector_on_tangent(x, x)
    assert not space.manifold.check_vector_on_tangent(2 * x, 0 * x)
    with pytest.raises(ValueError, match="not tangent"):
        space.manifold.assert_check_vector_on_tangent(x, x)


@pytest.mark.parametrize(
    ("manifold", "point"),
    [
        (rt.PoincareBall(), [1.0, 0.0]),
        (rt.PoincareBall(4.0), [0.6, 0.0]),
        (rt.Lorentz(), [-1.0, 0.0]),
        (rt.Sphere(), [float("nan"), 0.0]),
        (rt.Euclidean(), [float("inf")]),
    ],
)
def test_points_outside(manifold, point):
    assert not manifold.check_point_on_manifold(torch.tensor(point))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rt.PoincareBall(c=0), "c must be"),
        (lambda: rt.Lorentz(k=float("nan")), "k must be"),
        (lambda: rt.Lorentz(k=torch.ones((), requires_grad=True)), "fixed"),
        (lambda: rt.Euclidean(-1), "ndim"),
        (lambda: rt.Sphere(retraction="qr"), "retraction"),
        (lambda: rt.CanonicalStiefel(canonical=False), "contradicts"),
        (lambda: rt.Stiefel().random(2, 3), "transpose"),
        (lambda: rt.Stiefel().origin(3), "2 axes"),
        (lambda: rt.Lorentz().random(4, 1), "time coordinate"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_geometry_tells_manifolds_apart():
    class Hidden(rt.PoincareBall):
        pass

    assert rt.PoincareBall(2)._stacking_key == rt.PoincareBall(torch.tensor(2.0))._stacking_key
    assert rt.Stiefel(canonical=False)._stacking_key == rt.EuclideanStiefel()._stacking_key
    different = [
        rt.PoincareBall(),
        rt.PoincareBall(2),
        rt.Lorentz(),
        Hidden(),
        Hidden(),
        WeightedSphere(),
        WeightedSphere(),
    ]
    assert len({manifold._stacking_key for manifold in different}) == len(different)


def test_instances_of_a_subclass_of_a_product_step_by_their_own_metrics():
    class Weighted(rt.ProductManifold):
        def __init__(self, weight):
            super().__init__((rt.Euclidean(), 2))
            self.weight = weight

        def egrad2rgrad(self, x, u):
            return u / self.weight

    params = [rt.ManifoldParameter(torch.zeros(2), Weighted(weight)) for weight in (1, 4)]
    sum(params).sum().backward()
    rt.optim.RiemannianSGD(params, lr=1.0).step()
    assert [param.tolist() for param in params] == [[-1, -1], [-0.25, -0.25]]


def test_curvature_cannot_change_under_an_optimizer():
    with pytest.raises(AttributeError, match="c is fixed"):
        rt.PoincareBall(learnable=False).c = 4.0
    with pytest.raises(ValueError, match="learnable"):
        rt.Lorentz(torch.ones((), requires_grad=True))


@pytest.mark.parametrize("name", ["velocity", "point_defect", "for_weight", "geometry"])
def test_a_hook_under_its_old_name_is_refused(name):
    hook = {name: lambda self, x, u: u}
    for bases, members in [((rt.Sphere,), hook), ((type("Mixin", (), hook), rt.Manifold), {})]:
        with pytest.raises(TypeError, match=f"Own defines {name}, which riemtorch does not call: define _"):
            type("Own", bases, members | {"settings": ()})


def test_a_subclass_may_name_its_own_members_with_common_words():
    class Own(rt.Sphere):
        geometry = "spherical"

        def flat(self, x, u):  # the musical isomorphism
            return u

        def velocity(self, x, y, t):
            return self.logmap(x, y) / t

        def release(self):
            raise AssertionError

        adopt = release

    x = rt.ManifoldParameter(torch.tensor([1.0, 0.0]), Own())
    x.grad = torch.tensor([0.0, -0.75])
    rt.optim.RiemannianSGD([x], lr=1.0).step()
    torch.testing.assert_close(x.detach(), torch.tensor([0.8, 0.6]))


@pytest.mark.parametrize("make", [rt.Euclidean, rt.FixedNorm, rt.BirkhoffPolytope])
def test_a_count_may_come_from_numpy_and_is_no_bool(make):
    assert repr(make(np.int64(2))) == repr(make(2))
    with pytest.raises(ValueError, match="got True"):
        make(True)
