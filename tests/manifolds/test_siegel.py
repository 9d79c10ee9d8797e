"""The Siegel spaces, against the cross ratio in mpmath and against each other."""

import mpmath
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import riemtorch as rt
from riemtorch.manifolds.siegel import SiegelMetricType
from tests.support.catalogue import Operations, Space, assert_close

both_models = pytest.mark.parametrize("model", [rt.UpperHalf, rt.BoundedDomain])
every_metric = pytest.mark.parametrize("metric", list(SiegelMetricType))


def space_of(manifold):
    return Space(manifold, (3, 3), complex=True)


def cayley(z):
    identity = torch.eye(z.shape[-1], dtype=z.dtype)
    return (z - 1j * identity) @ torch.linalg.inv(z + 1j * identity)


def exact_vector_distance(model, *points):
    """The eigenvalues of the cross ratio are tanh²(vᵢ/2)."""
    with mpmath.workdps(50):
        x, y = (mpmath.matrix(z.tolist()) for z in points)
        if model is rt.BoundedDomain:
            x, y = (1j * (mpmath.eye(3) + z) * (mpmath.eye(3) - z) ** -1 for z in (x, y))
        ratio = (x - y) * (x - y.H) ** -1 * (x.H - y.H) * (x.H - y) ** -1
        lengths = [
            float(2 * mpmath.atanh(mpmath.sqrt(abs(value)))) for value in mpmath.eig(ratio, right=False)
        ]
    return torch.tensor(sorted(lengths), dtype=torch.float64)


@both_models
@pytest.mark.parametrize(("apart", "tolerance"), [(1e-5, 6), (1e-2, 6), (1, 6), (6, 80)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_distances_against_mpmath(model, apart, tolerance, dtype):
    space = space_of(model())
    start = space.random(5)
    x, y = (
        z.to(dtype.to_complex()) for z in (start, space.manifold.expmap(start, space.tangent(start, apart)))
    )
    expected = torch.stack([exact_vector_distance(model, *pair) for pair in zip(x, y, strict=True)])
    lengths, bound = expected.norm(dim=-1), tolerance * torch.finfo(dtype).eps
    assert (space.manifold.dist(x, y) / lengths - 1).abs().max() < bound
    assert ((space.manifold.vector_dist(x, y) - expected).norm(dim=-1) / lengths).max() < bound
    assert (space.manifold.norm(x, space.manifold.logmap(x, y)) / lengths - 1).abs().max() < 3 * bound


@both_models
def test_each_metric_is_its_norm_of_the_vector_distance(model):
    x, y = space_of(model()).random(2)
    a, b, c = v = exact_vector_distance(model, x, y)
    table = {"riem": v.norm(), "fone": v.sum(), "finf": c, "fmin": 2 * a + 4 * b + 6 * c, "wsum": v.sum()}
    for metric, expected in table.items():
        manifold = model(metric, rank=3)
        assert_close(manifold.dist(x, y), expected)
        assert_close(manifold.dist2(x, y[None], keepdim=True), expected.square().view(1, 1, 1))


@every_metric
def test_derivatives_of_each_metric(metric):
    manifold = rt.UpperHalf(metric, rank=3)
    x, y = space_of(manifold).random(2)

    def distance(z):
        return manifold.dist(rt.linalg.sym(z), y)

    # Only these two are smooth where components tie.
    tied = [(y + 1j * y.imag).requires_grad_()] if metric in ("riem", "fone") else []
    for z in (x.requires_grad_(), *tied):
        assert gradcheck(distance, z, fast_mode=True)
        assert gradgradcheck(distance, z, fast_mode=True)
    same = y.clone().requires_grad_()
    assert distance(same) == 0
    assert torch.autograd.grad(distance(same), same)[0].isfinite().all()
    assert manifold.dist(x.expand(0, 3, 3), y).shape == (0,)
    assert manifold.dist(x, y.conj()).isnan()


@every_metric
def test_each_metric_traces_as_one_graph(metric):
    manifold = rt.BoundedDomain(metric, rank=3)
    x, y = space_of(manifold).random(2)
    torch.compiler.reset()
    with torch.no_grad():
        assert_close(torch.compile(manifold.dist, fullgraph=True, backend="eager")(x, y), manifold.dist(x, y))


def test_the_cayley_transform_is_an_isometry():
    upper, disc = rt.UpperHalf(), rt.BoundedDomain()
    x, y = space_of(upper).random(2, 4)
    u = space_of(upper).tangent(x, 2.0)

    def pushed(at, tangent):
        return torch.func.jvp(cayley, (at.clone(),), (tangent.clone(),))[1]

    assert_close(disc.inner(cayley(x), pushed(x, u)), upper.inner(x, u))
    assert_close(disc.expmap(cayley(x), pushed(x, u)), cayley(upper.expmap(x, u)))
    assert_close(disc.logmap(cayley(x), cayley(y)), pushed(x, upper.logmap(x, y)))
    assert_close(disc.transp(cayley(x), cayley(y), pushed(x, u)), pushed(y, upper.transp(x, y, u)))


def test_imaginary_matrices_are_the_positive_definite_ones():
    upper, spd = rt.UpperHalf(), rt.SymmetricPositiveDefinite()
    x, y, u = Space(spd, (3, 3)).random(3, 4)
    assert_close(upper.expmap(1j * x, 1j * u), 1j * spd.expmap(x, u), 1e-9)
    assert_close(upper.logmap(1j * x, 1j * y), 1j * spd.logmap(x, y))
    assert_close(upper.transp(1j * x, 1j * y, 1j * u), 1j * spd.transp(x, y, u))


@both_models
@pytest.mark.parametrize("retraction", ["rational", "exp"])
def test_steps_are_reversible_and_transport_is_parallel(model, retraction):
    space = space_of(model(retraction=retraction))
    manifold, x = space.manifold, space.random(4)
    u, v = space.tangent(x, 3.0), space.tangent(x)
    with Operations() as seen:
        y, carried = manifold.retr_transp(x, u, v)
    assert any("svd" in name or "eig" in name for name in seen.names) == (retraction == "exp")
    assert_close(manifold.transp(x, y, v), carried)
    assert_close(manifold.inner(y, carried), manifold.inner(x, v))
    assert_close(manifold.transp(x, y, manifold.logmap(x, y)), -manifold.logmap(y, x))
    assert_close(manifold.retr(y, -manifold.transp(x, y, u)), x)


@both_models
@pytest.mark.parametrize("retraction", ["rational", "exp"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_long_steps_stay_inside(model, retraction, dtype):
    space = space_of(model(retraction=retraction))
    x = space.random(100, dtype=dtype)
    for length in (10, 30, 1e3):
        space.manifold.assert_check_point_on_manifold(space.manifold.retr(x, space.tangent(x, length)))


@both_models
def test_walking_toward_the_boundary_stays_inside(model):
    space = space_of(model())
    x = space.random(20, dtype=torch.float32)
    u = space.tangent(x, 2.0)
    for _ in range(25):
        x, u = space.manifold.retr_transp(x, u, u)
    space.manifold.assert_check_point_on_manifold(x)


@both_models
def test_weights_load_and_are_learned(model):
    manifold = model(SiegelMetricType.WEIGHTED_SUM, 3)
    manifold.load_state_dict({"metric.weights": torch.tensor([[-1.0, 2, 3]])})
    x, y = space_of(manifold).random(2)
    v, point = exact_vector_distance(model, x, y), rt.ManifoldParameter(x.clone(), manifold)
    distance = manifold.dist(point, y)
    assert_close(distance, 2 * v[1] + 3 * v[2])
    distance.backward()
    rt.optim.RiemannianSGD([point, *manifold.parameters()], lr=0.01).step()
    assert_close(
        manifold.metric.weights[0].double(),
        torch.stack([v.new_tensor(-1), 2 - v[1] / 100, 3 - v[2] / 100]),
        1e-6,
    )
    assert model().dist(point, y) < model().dist(x, y)
    model("fmin", 3).load_state_dict({})


@both_models
def test_bad_input(model):
    for arguments, message in [
        (("one",), "metric must be"),
        (("wsum",), "rank"),
        (("riem", 0), "positive integer"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(*arguments)
    x = model().random(2, 2)
    with pytest.raises(ValueError, match="3×3"):
        model("wsum", 3).dist(x, x)
    with pytest.raises(TypeError, match="complex"):
        model().dist(x.real, x.real)
    with pytest.raises(ValueError, match="not positive definite"):
        model().assert_check_point_on_manifold(torch.eye(2) + 0j)


def test_a_scale_multiplies_the_vector_distance():
    logs = torch.tensor([0.5, 1.5])
    found = rt.Scaled(rt.UpperHalf(), 2.0).vector_dist(1j * torch.eye(2), 1j * logs.exp().diag())
    assert_close(found, 2 * logs, 1e-5)
