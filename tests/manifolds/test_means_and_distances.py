from contextlib import nullcontext

import mpmath
import numpy as np
import pytest
import scipy.optimize
import scipy.spatial
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import riemtorch as rt
from riemtorch.optim.engine.params.member import as_real
from tests.support.catalogue import SPACES, assert_close, each, every_space_with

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


def test_one_point_and_equal_points():
    x = rt.Sphere().random(1, 3).detach()
    assert_close(rt.frechet_mean(rt.Sphere(), x), x[0])
    assert_close(rt.frechet_mean(rt.Sphere(), x.expand(4, 3)), x[0])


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
@pytest.mark.parametrize("coincide", [False, True])
def test_cdist_makes_and_keeps_nothing_much_larger_than_its_result(manifold, coincide):
    make = manifold.origin if coincide else manifold.random
    x, y = (make(count, 20).detach().requires_grad_() for count in (90, 110))
    saved = {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() // 8
        return tensor

    largest = Largest()
    for watcher in (largest, nullcontext()):  # under a dispatch mode it takes the path of a GPU
        saved.clear()
        with watcher:
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
                distances = manifold.cdist(x, y)
            distances.sum().backward()
        assert sum(saved.values()) < 90 * 110 * 20
        assert_close(distances, manifold.dist(x[:, None], y), 1e-10)
    assert largest.size <= 90 * 110


def clustered(manifold, dtype, reach):
    """Two lists, with pairs at every separation from 0 up, and on a sphere as near to opposite."""
    origin = manifold.origin(8, 6).detach()
    heading = manifold.proju(origin, torch.randn_like(origin))
    x = manifold.expmap(origin, reach * heading / manifold.norm(origin, heading, keepdim=True))
    lengths = torch.cat([torch.zeros(1), torch.logspace(-7, 0, 15)])[:, None, None]
    y = manifold.projx(x + lengths * x.norm(dim=-1, keepdim=True) * torch.randn(16, 8, 6)).flatten(0, 1)
    return x.to(dtype), torch.cat([y, -y] if manifold.compact else [y]).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("manifold", "reach"),
    [(rt.Euclidean(1), 1e3), (rt.Sphere(), 1), (rt.Lorentz(), 0.01), (rt.Lorentz(2.5), 2), (rt.Lorentz(), 8)],
    ids=repr,
)
def test_cdist_keeps_the_digits_of_near_pairs(manifold, reach, dtype):
    x, y = clustered(manifold, dtype, reach)
    found, plain = manifold.cdist(x, y), manifold.dist(x[:, None], y)
    assert found.dtype == dtype
    assert (found.diagonal() == plain.diagonal()).all()
    with mpmath.workdps(60):
        exact = torch.tensor([[exact_distance(manifold, a, b) for b in y.tolist()] for a in x.tolist()])
    allowed = torch.maximum((plain - exact).abs(), 64 * torch.finfo(dtype).eps * exact)
    assert ((found - exact).abs() <= allowed).all()


def exact_distance(manifold, x, y):
    x, y = mpmath.matrix(x), mpmath.matrix(y)
    if isinstance(manifold, rt.Sphere):
        x, y = x / mpmath.norm(x), y / mpmath.norm(y)
        return float(2 * mpmath.atan2(mpmath.norm(x - y), mpmath.norm(x + y)))
    if isinstance(manifold, rt.Euclidean):
        return float(mpmath.norm(x - y))
    k, x, y = manifold.k.item(), x[1:, 0], y[1:, 0]
    times = mpmath.sqrt((k + mpmath.fdot(x, x)) * (k + mpmath.fdot(y, y)))
    return float(mpmath.sqrt(k) * mpmath.acosh(max((times - mpmath.fdot(x, y)) / k, 1)))


@pytest.mark.parametrize(
    "manifold", [rt.Euclidean(1), rt.Sphere(), rt.Lorentz(0.7, learnable=True)], ids=repr
)
def test_cdist_has_the_gradients_of_dist_where_some_pairs_coincide(manifold):
    x = manifold.random(3, 1, 40, 5, dtype=torch.float64).detach().requires_grad_()
    y = torch.cat(
        [x.detach()[0].expand(2, -1, -1), manifold.random(2, 9, 5, dtype=x.dtype).detach()], 1
    ).requires_grad_()
    weights, results = torch.randn(3, 2, 40, 49), []
    for found in (manifold.cdist(x, y), manifold.dist(x.unsqueeze(-2), y.unsqueeze(-3))):
        of_x, of_y, *rest = torch.autograd.grad((weights * found).sum(), [x, y, *manifold.parameters()])
        results.append([found, manifold.egrad2rgrad(x, of_x), manifold.egrad2rgrad(y, of_y), *rest])
    for ours, expected in zip(*results, strict=True):
        assert_close(ours, expected, 1e-11)


def test_cdist_follows_a_subclass_and_confines_a_nan():
    class Doubled(rt.Lorentz):
        def dist(self, x, y):
            return 2 * super().dist(x, y)

    x = rt.Lorentz().random(5, 3).detach()
    assert_close(Doubled().cdist(x, x), 2 * rt.Lorentz().cdist(x, x))
    x[0] = torch.nan
    assert rt.Lorentz().cdist(x, x[1:]).isnan().sum(1).tolist() == [4, 0, 0, 0, 0]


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
