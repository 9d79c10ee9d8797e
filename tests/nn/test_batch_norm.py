import copy
import io

import numpy as np
import pytest
import scipy.linalg
import torch
from torch import nn

import riemtorch as rt
from riemtorch.nn import ManifoldBatchNorm
from tests.support.catalogue import SPACES, Operations, Space, assert_close, each

pytestmark = pytest.mark.usefixtures("in_float64")
SPD = rt.SymmetricPositiveDefinite()


class OwnSphere(rt.Manifold):
    """A user's manifold with geodesics, whose `transp` is the default projection."""

    ndim = 1

    def projx(self, x):
        return x / x.norm(dim=-1, keepdim=True)

    def proju(self, x, u):
        return u - (x * u).sum(-1, keepdim=True) * x

    egrad2rgrad = proju

    def inner(self, x, u, v=None, *, keepdim=False):
        return (u * (u if v is None else v)).sum(-1, keepdim=keepdim)

    def retr(self, x, u):
        return self.projx(x + u)

    def expmap(self, x, u):
        return rt.Sphere().expmap(x, u)

    def logmap(self, x, y):
        return rt.Sphere().logmap(x, y)


MAIN = {name: SPACES[name] for name in ("ball-learnable", "lorentz-k", "spd", "sphere")}
OTHERS = (
    "euclidean ball-c product scaled stereographic-negative stereographic-positive sphere-complex grassmann "
    "special-orthogonal oblique complex-circle spd-log-euclidean siegel-upper-half simplex psd-fixed-rank"
)
ALL = MAIN | {name: SPACES[name] for name in OTHERS.split()} | {"own": Space(OwnSphere(), (4,))}


def cloud(space, *batch, length=0.4):
    centre = space.random().expand(*batch, *space.point)
    lengths = length * (0.5 + torch.rand(*batch, *[1] * len(space.point)))
    return space.manifold.expmap(centre, lengths * space.tangent(centre, 1.0)).detach()


def layer_for(space, *channels, **options):
    dtype = torch.complex128 if space.complex else None
    return ManifoldBatchNorm((*channels, *space.point), copy.deepcopy(space.manifold), dtype=dtype, **options)


@torch.no_grad()
def trained(layer, space):
    layer.bias.copy_(space.manifold.expmap(layer.bias, space.tangent(layer.bias.detach(), 0.6)))
    layer.weight.mul_(0.3 + 0.2 * torch.rand_like(layer.weight))
    return layer


@each("space", ALL)
@torch.no_grad()
def test_each_channel_of_the_output_has_the_bias_as_its_mean_and_the_weight_as_its_spread(space):
    manifold, layer = space.manifold, trained(layer_for(space, 2, eps=1e-14, steps=1), space)
    y = layer(torch.stack([cloud(space, 3, 4), cloud(space, 3, 4, length=0.1)], 2)).flatten(0, 1)
    assert manifold.check_point_on_manifold(y)
    assert manifold.check_point_on_manifold(layer.running_mean)
    assert_close(space.invariant(rt.frechet_mean(manifold, y)), space.invariant(layer.bias), 1e-8)
    assert_close(manifold.dist2(layer.bias, y).mean(0), layer.weight.square(), 1e-8)


@each("space", MAIN | {name: ALL[name] for name in ("product", "spd-log-euclidean")})
@torch.no_grad()
def test_against_the_formula_of_lou_et_al(space):
    manifold, layer, x = (
        space.manifold,
        trained(layer_for(space, steps=14, momentum=0.3), space),
        cloud(space, 6),
    )

    def normalised(mean, variance):
        carried = manifold.transp(mean, layer.bias, manifold.logmap(mean, x))
        return manifold.expmap(layer.bias, layer.weight / (variance + 1e-5).sqrt() * carried)

    mean, origin = rt.frechet_mean(manifold, x), manifold.origin(space.point)
    variance = manifold.dist2(mean, x).mean()
    assert_close(layer(x), normalised(mean, variance), 1e-8)
    mean, variance = (
        manifold.expmap(origin, 0.3 * manifold.logmap(origin, mean)),
        0.7 + 0.3 * 6 / 5 * variance,
    )
    assert_close(layer.eval()(x), normalised(mean, variance), 1e-8)
    assert_close(layer(x[:1]), layer(x)[:1])
    assert layer(x[:0]).shape == x[:0].shape


def test_spd_matrices_are_whitened_as_brooks_et_al_do_and_raised_to_a_power():
    x = SPD.random(5, 4, 4).detach()
    mean, power = x.mean(0).numpy(), scipy.linalg.fractional_matrix_power
    for _ in range(30):
        root, inverse = power(mean, 0.5), power(mean, -0.5)
        values, vectors = np.linalg.eigh(inverse @ x.numpy() @ inverse)
        logs = vectors * np.log(values)[:, None] @ vectors.swapaxes(-1, -2)
        mean = root @ scipy.linalg.expm(logs.mean(0)) @ root
    exponent = (np.square(logs).sum((1, 2)).mean() + 1e-5) ** -0.5
    expected = torch.tensor(np.stack([power(inverse @ a @ inverse, exponent) for a in x.numpy()]))
    assert_close(ManifoldBatchNorm((4, 4), SPD, affine=False, steps=12)(x), expected, 1e-9)
    assert_close(ManifoldBatchNorm((4, 4), SPD, steps=1)(x), expected, 3e-3)
    assert SPD.dist(ManifoldBatchNorm((4, 4), SPD)(x), expected).max() < 0.03


@pytest.mark.parametrize(
    "options",
    [{}, {"momentum": None}, {"affine": False, "eps": 0.1}, {"track_running_stats": False}],
    ids=str,
)
def test_in_flat_space_it_is_the_layer_of_torch(options):
    ours, theirs = ManifoldBatchNorm(3, rt.Euclidean(), **options), nn.BatchNorm1d(3, **options)
    assert len(list(ours.parameters())) == len(list(theirs.parameters()))
    for training in (True, True, False):
        x = 2 + 3 * torch.randn(4, 5, 3)
        assert_close(ours.train(training)(x), theirs.train(training)(x.mT).mT)
    for name, value in theirs.state_dict().items():
        assert_close(ours.state_dict()[name], value)


def test_a_transport_that_only_projects_does_not_flatten_the_cloud():
    own, built_in = ManifoldBatchNorm(3, OwnSphere(), steps=9), ManifoldBatchNorm(3, rt.Sphere(), steps=9)
    across = rt.Sphere().proju(own.bias.detach(), torch.randn(3))
    x = rt.Sphere().projx(across / across.norm() + 0.1 * torch.randn(8, 3))
    assert_close(own(x), built_in(x), 1e-9)


@torch.no_grad()
def test_the_mean_is_the_bias_where_no_reflection_is_an_isometry():
    space = SPACES["stiefel-canonical"]
    manifold, layer = space.manifold, layer_for(space, steps=0)
    centre = manifold.expmap(layer.bias, space.tangent(layer.bias.detach())).expand(4, *space.point)
    y = layer(manifold.expmap(centre, space.tangent(centre)))
    assert manifold.norm(layer.bias, manifold.logmap(layer.bias, y).mean(0)) < 1e-9


def test_covariances_that_are_all_but_singular_in_one_shared_direction():
    signals = torch.randn(16, 6, 30, dtype=torch.float32)
    signals = signals - signals.mean(1, keepdim=True)
    y = ManifoldBatchNorm((6, 6), SPD, dtype=torch.float32)(signals @ signals.mT)
    assert_close(rt.frechet_mean(SPD, y), torch.eye(6).float(), 1e-5)


def test_the_weight_starts_low_enough_for_a_small_sphere():
    small = rt.Sphere(radius=0.1)
    layer = ManifoldBatchNorm(5, small, affine=False)
    assert_close(rt.frechet_mean(small, layer(cloud(Space(small, (5,)), 9, length=0.03))), layer.bias, 1e-9)
    assert [ManifoldBatchNorm(5, manifold).weight for manifold in (rt.Sphere(), rt.PoincareBall())] == [1, 1]


@each("space", MAIN | {name: ALL[name] for name in ("own", "scaled", "spd-log-euclidean")})
@pytest.mark.parametrize("training", [True, False])
def test_gradients_against_finite_differences(space, training):
    layer, x = trained(layer_for(space, momentum=0.0), space).train(training), cloud(space, 4)
    params = {name: param.detach().double().requires_grad_() for name, param in layer.named_parameters()}
    assert torch.autograd.gradcheck(
        lambda x, *values: torch.func.functional_call(layer, dict(zip(params, values, strict=True)), x),
        (x.requires_grad_(), *params.values()),
        fast_mode=True,
    )


@each("space", MAIN | {"product": ALL["product"]})
def test_equal_points_go_to_the_bias_with_finite_gradients(space):
    for point in (space.random(), space.manifold.origin(space.point).detach()):
        layer, x = layer_for(space).float(), point.float().expand(3, *space.point).requires_grad_()
        y = layer(x)
        assert_close(y, layer.bias.expand_as(y), 1e-4)
        gradients = torch.autograd.grad(y, [x, *layer.parameters()], torch.randn_like(y))
        assert all(gradient.isfinite().all() for gradient in gradients)


@each("space", MAIN)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_and_autocast(space, dtype):
    layer, x = layer_for(space).float(), space.manifold.cast(cloud(space, 8).float(), dtype)
    exact = layer(x.float())
    with torch.autocast("cpu", dtype):
        assert torch.equal(layer(x), exact)
    y = layer.to(dtype)(x.requires_grad_())
    assert y.dtype == layer.running_mean.dtype == dtype
    assert layer.manifold.check_point_on_manifold(y)
    assert_close(y.float(), exact, 8 * torch.finfo(dtype).eps)
    assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize(
    ("manifold", "point"),
    [(rt.PoincareBall(), [0.9999, 0]), (SPD, [[1, 0.9999], [0.9999, 1]])],
    ids=["ball", "spd"],
)
def test_a_running_mean_near_the_boundary_survives_rounding(manifold, point):
    point = torch.tensor(point)
    layer = ManifoldBatchNorm(point.shape, manifold)
    layer.running_mean.copy_(point)
    loaded = ManifoldBatchNorm(point.shape, manifold, dtype=torch.bfloat16)
    loaded.load_state_dict(layer.state_dict())
    for narrow in (loaded, layer.bfloat16()):
        assert manifold.check_point_on_manifold(narrow.running_mean)
        assert_close(narrow.running_mean.double(), point, 0.05)


def reloaded(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assigned(layer):
    with torch.device("meta"):
        empty = ManifoldBatchNorm(3, rt.Lorentz(learnable=True), affine=False)
    empty.load_state_dict(layer.state_dict(), assign=True)
    return empty


@pytest.mark.parametrize("change", [nn.Module.train, nn.Module.float, copy.deepcopy, reloaded, assigned])
def test_the_buffers_follow_a_learned_curvature(change):
    layer = ManifoldBatchNorm(3, rt.Lorentz(learnable=True), affine=False)
    layer(rt.Lorentz().random(4, 3))
    layer = change(layer)
    layer.manifold.k.backward()
    torch.optim.SGD(layer.parameters(), lr=0.5).step()
    assert layer.manifold.k < 0.9
    assert layer.manifold.check_point_on_manifold(torch.stack([layer.bias, layer.running_mean]))


def test_to_empty_and_a_batch_that_is_not_finite():
    layer = ManifoldBatchNorm((2, 3, 3), SPD, device="meta").to_empty(device="cpu")
    layer.reset_parameters()
    x = SPD.random(4, 2, 3, 3).detach()
    x[0, 0] = torch.nan
    assert layer(x).isnan().flatten(2).all(2).tolist() == [[True, False]] * 4
    assert torch.equal(layer.running_mean[0], torch.eye(3))
    assert (layer.running_var == 1).tolist() == [True, False]


def test_two_forward_passes_under_ddp(group_of_one):
    alone, x = layer_for(MAIN["ball-learnable"]), cloud(MAIN["ball-learnable"], 2, 5)
    shared = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    for model in (alone, shared):
        (model(x[0]) * model(x[1])).sum().backward()
    assert_close(shared.module.running_mean, alone.running_mean)
    assert_close(shared.module.bias.grad, alone.bias.grad)


@each("space", MAIN | {"product": ALL["product"]}, slow=("lorentz-k", "spd", "ball-learnable", "product"))
def test_it_compiles_whole(space):
    eager = layer_for(space, momentum=None, steps=1)
    layer, x = copy.deepcopy(eager), cloud(space, 4).requires_grad_()
    results = [model(x) for model in (eager, torch.compile(layer, fullgraph=True, backend="aot_eager"))]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.square().sum(), x)[0] for y in results), 1e-9)
    assert_close(layer.running_mean, eager.running_mean)


@each("space", MAIN)
def test_it_reads_no_value(space):
    layer, x = layer_for(space).float(), cloud(space, 4).float()
    with Operations() as operations:
        layer(x).sum().backward()
    assert "_local_scalar_dense" not in operations.names


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ManifoldBatchNorm((3, 4), SPD), ValueError, "square"),
        (lambda: ManifoldBatchNorm(3, SPD), ValueError, "2 axes"),
        (lambda: ManifoldBatchNorm((0, 3), rt.Sphere()), ValueError, "shape must be 1 or more"),
        (lambda: ManifoldBatchNorm(4, SPACES["user-defined"].manifold), TypeError, "geodesics"),
        (lambda: ManifoldBatchNorm(3, rt.Sphere), TypeError, "Sphere"),
        (lambda: ManifoldBatchNorm(3, rt.Sphere(), eps=0), ValueError, "eps"),
        (lambda: ManifoldBatchNorm(3, rt.Sphere(), momentum=2), ValueError, "momentum"),
        (lambda: ManifoldBatchNorm(3, rt.Sphere(), steps=-1), ValueError, "steps"),
        (lambda: ManifoldBatchNorm(3, rt.Sphere())(torch.ones(1, 3)), ValueError, "more than 1 point"),
        (lambda: ManifoldBatchNorm(3, rt.Sphere())(torch.ones(3, 4)), ValueError, r"then \(3,\)"),
        (lambda: ManifoldBatchNorm(3, rt.Sphere())(torch.ones(4, 3).long()), TypeError, "floating"),
        (lambda: ManifoldBatchNorm(3, rt.Sphere())(1j * torch.ones(4, 3)), TypeError, "dtype"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def far_cloud(manifold, distance, spread, *shape):
    """float32 points of hyperbolic space about a centre at this distance from the origin."""
    origin = manifold.origin(shape[1:]).detach()
    heading = manifold.proju(origin, torch.randn_like(origin))
    centre = manifold.expmap(origin, distance * heading / manifold.norm(origin, heading, keepdim=True))
    z = spread * torch.randn_like(manifold.to_frame(centre, heading).expand(*shape[:-1], -1))
    return manifold.expmap(centre, manifold.from_frame(centre, z)).detach().float()


HYPERBOLIC = {"ball": rt.PoincareBall(0.7, learnable=True), "lorentz": rt.Lorentz(1.5, learnable=True)}


@each("manifold", HYPERBOLIC)
@pytest.mark.parametrize(("distance", "spread"), [(0, 1e-3), (2, 1), (9, 0.3)])
def test_float32_hyperbolic_points_lose_no_digit_to_the_general_formulas(manifold, distance, spread):
    layer = ManifoldBatchNorm((2, 5), copy.deepcopy(manifold), steps=1, momentum=0.4).float()
    layer.bias.data.copy_(far_cloud(manifold, 1, 0, 1, 2, 5)[0])
    x, gradient = (
        far_cloud(manifold, distance, spread, 6, 2, 5).requires_grad_(),
        torch.randn(6, 2, 5).float(),
    )
    results = []
    for model in (copy.deepcopy(layer).double(), layer):
        y = model(x)
        slopes = torch.autograd.grad(y, [x, *model.parameters()], gradient.to(y), create_graph=True)
        second = torch.autograd.grad(slopes[0], x, gradient)
        results.append([y, model.running_mean, model.running_var, *slopes, *second])
    for exact, found in zip(*results, strict=True):
        assert (found - exact).norm() < 1e-5 * exact.norm()


@each("manifold", HYPERBOLIC)
def test_equal_points_far_from_the_origin_go_to_the_bias(manifold):
    layer = ManifoldBatchNorm((8, 5), copy.deepcopy(manifold)).float()
    layer.bias.data.copy_(far_cloud(manifold, 1, 0, 1, 8, 5)[0])
    y = layer(far_cloud(manifold, 14, 0, 3, 8, 5))
    assert_close(y, layer.bias.expand_as(y), 1e-2)


def test_an_outlier_that_is_scaled_far_beyond_the_rim_stays_in_the_ball():
    layer, x = ManifoldBatchNorm(2, rt.PoincareBall()).float(), torch.zeros(100, 2).float()
    x[0, 0], layer.weight.data = 0.5, torch.tensor(100.0).float()
    y = layer(x.requires_grad_())
    assert layer.manifold.check_point_on_manifold(y)
    assert_close(y[0], torch.tensor([1.0, 0]).float(), 1e-5)
    assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()


def test_a_batch_that_is_not_finite_has_no_share_in_a_plain_average():
    layer, x = ManifoldBatchNorm(3, rt.Euclidean(), momentum=None), torch.randn(4, 3)
    layer(x * torch.nan)
    layer(x)
    assert_close(layer.running_mean, x.mean(0))
    assert_close(layer.running_var, x.var(0))


def test_steps_beyond_convergence_stay_at_a_mean_far_from_the_origin():
    lorentz = rt.Lorentz()
    x = far_cloud(lorentz, 9, 0.25, 16, 8, 9)
    mean = rt.frechet_mean(rt.ProductManifold((lorentz, 9)), x, steps=12)
    assert lorentz.dist(mean.double(), rt.frechet_mean(lorentz, x.double())).max() < 2e-3
