import numpy as np
import pytest
import scipy.optimize
import scipy.spatial
import torch
from catalogue import SPACES, assert_close, each, every_space_with
from torch.utils._python_dispatch import TorchDispatchMode

import riemtorch as rt
from riemtorch.optim.engine.member import as_real

pytestmark = pytest.mark.usefixtures("in_float64")


def near(space, x, count, length=0.4):
    many = x.expand(count, *x.shape)
    return space.manifold.retr(many, space.tangent(many, length)).detach()


@every_space_with("expmap", "logmap")
def test_the_mean_of_opposite_pairs_is_their_centre(space):
    centre = space.random(2).expand(2, 2, *space.point)
    u = space.tangent(centre, 0.3)
    points = space.manifold.expmap(torch.cat([centre, centre]), torch.cat([u, -2 * u]))
    with torch.no_grad():
        mean = rt.frechet_mean(space.manifold, points, torch.tensor([2, 2, 1, 1]))
    assert_close(space.invariant(mean), space.invariant(centre[0]), 1e-9)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 1e-4)])
def test_a_wide_hyperbolic_cloud_against_scipy(dtype, tolerance):
    """Here the usual fixed-point iteration diverges."""
    manifold, weights = rt.Lorentz(), torch.rand(12)
    points = manifold.random(12, 4, std=5.0).detach()

    def cost(x):
        cosines = np.sqrt(1 + x @ x) * points[:, 0].numpy() - points[:, 1:].numpy() @ x
        return weights.numpy() @ np.arccosh(cosines) ** 2

    best = scipy.optimize.minimize(cost, np.zeros(3), jac="cs", method="BFGS", tol=1e-12).x
    mean = rt.frechet_mean(manifold, points.to(dtype)[None], weights[None], dim=1, keepdim=True)
    assert mean.shape == (1, 1, 4)
    assert_close(mean[0, 0, 1:].double(), torch.tensor(best), tolerance)


@each(
    "space",
    {name: SPACES[name] for name in ("euclidean", "sphere", "ball-c", "lorentz", "scaled", "product")},
)
def test_the_mean_has_the_gradients_of_the_exact_minimum(space):
    points = near(space, space.random(2), 3, 0.8)
    u, weights = space.tangent(points), torch.rand(3, 2).add(0.5).requires_grad_()
    t = torch.zeros(3, 2, *[1] * len(space.point), requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda t, w: rt.frechet_mean(space.manifold, space.manifold.retr(points, t * u), w),
        (t, weights),
        fast_mode=True,
    )


def test_one_point_equal_points_and_nan():
    x = rt.Sphere().random(1, 3).detach()
    assert_close(rt.frechet_mean(rt.Sphere(), x), x[0])
    assert_close(rt.frechet_mean(rt.Sphere(), x.expand(4, 3)), x[0])
    assert rt.frechet_mean(rt.Sphere(), torch.cat([x, x * torch.nan])).isnan().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": -1}, "batch axis"),
        ({"weights": torch.ones(5)}, "shape"),
        ({"weights": torch.tensor([1, -1, 1, 1])}, "not negative"),
        ({"weights": torch.zeros(4)}, "above 0"),
    ],
)
def test_bad_arguments_of_the_mean(options, message):
    with pytest.raises(ValueError, match=message):
        rt.frechet_mean(rt.Sphere(), rt.Sphere().random(4, 3), **options)


def test_a_mean_that_has_not_converged_warns():
    with pytest.warns(UserWarning, match="max_iter"):
        rt.frechet_mean(rt.Lorentz(), rt.Lorentz().random(9, 3, std=3.0), max_iter=1)


@every_space_with("dist")
def test_cdist_equals_dist_on_every_pair(space):
    centre, manifold = space.random(), space.manifold
    x, y = near(space, centre, 3).requires_grad_(), near(space, centre, 4).unflatten(0, (2, 2))
    expected = manifold.dist(x[:, None], y[:, None])
    found = manifold.cdist(x, y)
    assert_close(found, expected, 1e-9)
    slopes = [manifold.egrad2rgrad(x, torch.autograd.grad(value.sum(), x)[0]) for value in (found, expected)]
    assert_close(*map(as_real, slopes), 1e-8)
    assert manifold.cdist(x[:0], y).shape == (2, 0, 2)


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not operation.is_view:
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize(
    "manifold", [rt.Euclidean(1), rt.Sphere(), rt.PoincareBall(), rt.Lorentz()], ids=repr
)
def test_cdist_makes_and_keeps_nothing_much_larger_than_its_result(manifold):
    x, y = (manifold.random(count, 20).detach().requires_grad_() for count in (90, 110))
    saved = {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() // 8
        return tensor

    with Largest() as largest:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            distances = manifold.cdist(x, y)
        distances.sum().backward()
    assert largest.size <= 90 * 110
    assert sum(saved.values()) < 90 * 110 * 20
    assert_close(distances, manifold.dist(x[:, None], y), 1e-10)


def test_cdist_against_scipy_and_bad_shapes():
    x, y = torch.randn(70, 30), torch.randn(50, 30)
    assert_close(rt.Euclidean(1).cdist(x, y), torch.tensor(scipy.spatial.distance.cdist(x, y)))
    with pytest.raises(ValueError, match="lists of points"):
        rt.Lorentz().cdist(x[0], y)


def test_a_mean_of_scalars_and_one_in_half_precision():
    values = torch.randn(5, requires_grad=True)
    assert_close(
        torch.autograd.grad(rt.frechet_mean(rt.Euclidean(), values), values)[0], torch.full((5,), 0.2)
    )
    many = torch.rand(1000, 2).half()
    mean = rt.frechet_mean(rt.Euclidean(1), many, torch.full((1000,), 100.0))
    assert_close(mean, many.double().mean(0).half(), 1e-3)
