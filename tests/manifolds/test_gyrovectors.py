"""The gyrovector algebra of the stereographic models, and the arguments of their methods."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import riemtorch as rt
from tests.support.catalogue import assert_close, each

pytestmark = pytest.mark.usefixtures("in_float64")
CURVATURES = [-1.5, 0.0, 2.0]
every_sign = each("space", {str(k): rt.Stereographic(k) for k in CURVATURES})


def points(count, *batch):
    return (
        torch.nn.functional.normalize(torch.randn(count, *batch, 3), dim=-1)
        * torch.rand(count, *batch, 1)
        / 2
    )


def calls(x, y, u, t):
    """Arguments for each method that takes `dim`, all with their coordinates on the last axis."""
    table = {
        "projx expmap0 logmap0 dist0 lambda_x antipode inv_sproj sproj": (x,),
        "proju egrad2rgrad norm retr expmap transp0 transp0back": (x, u),
        "logmap dist dist2 mobius_add mobius_sub mobius_coadd mobius_cosub": (x, y),
        "transp gyration dist2plane inner retr_transp expmap_transp": (x, y, u),
        "transp_follow_retr transp_follow_expmap": (x, y, u),
        "mobius_scalar_mul": (t, x),
        "mobius_pointwise_mul": (u, x),
        "geodesic": (t, x, y),
        "geodesic_unit": (t, x, u),
    }
    return {name: arguments for names, arguments in table.items() for name in names.split()}


def results(space, x, y, u, t, without=()):
    values = [
        getattr(space, name)(*given) for name, given in calls(x, y, u, t).items() if name not in without
    ]
    values += [space.mobius_matvec(u.T @ y, x), space.cdist(x, y + 0.1), space.mobius_fn_apply(torch.sin, x)]
    values.append(space.weighted_midpoint(torch.stack([x, y]), 1 + t[:, 0], reducedim=[0], lincomb=True))
    return [value[1] if isinstance(value, tuple) else value for value in values]


@every_sign
def test_gyrogroup_laws(space):
    (x, y, z), add = points(3, 20), space.mobius_add
    assert_close(add(-x, add(x, y)), y)
    assert_close(add(x, add(y, z)), add(add(x, y), space.gyration(x, y, z)))
    assert_close(add(x, y), space.gyration(x, y, add(y, x)))
    assert_close(space.mobius_cosub(add(x, y), y), x)
    assert_close(space.mobius_sub(space.mobius_coadd(x, y), y), x)
    assert_close(space.mobius_scalar_mul(3, x), add(x, add(x, x)))
    assert_close(space.dist(add(z, x), add(z, y)), space.dist(x, y))


@every_sign
def test_maps_through_the_origin(space):
    (x, u), origin, m = points(2, 4), torch.zeros(3), torch.randn(4, 2, 3)
    assert_close(space.transp0(x, u), space.transp(origin, x, u))
    assert_close(space.transp0back(x, u), space.transp(x, origin, u))
    assert_close(space.lambda_x(x), space.norm(x, u) / u.norm(dim=-1))
    assert_close(space.mobius_matvec(m[0], x), space.expmap(origin[:2], space.logmap(origin, x) @ m[0].T))
    assert_close(space.mobius_matvec(m[0], x.T, dim=0), space.mobius_matvec(m[0], x).T)
    assert_close(space.mobius_matvec(m, x), torch.stack(list(map(space.mobius_matvec, m, x))))
    assert_close(space.mobius_pointwise_mul(u[0], x), space.mobius_matvec(u[0].diag(), x))
    assert_close(space.mobius_fn_apply(torch.mul, x.T, other=2, dim=0).T, space.mobius_add(x, x))
    nested = space.mobius_fn_apply(torch.relu, space.mobius_fn_apply(torch.neg, x))
    assert_close(space.mobius_fn_apply_chain(x.T, torch.neg, torch.relu, dim=0).T, nested)


@every_sign
def test_geodesics(space):
    (x, y), t = points(2, 6), torch.linspace(0, 1, 5)[:, None, None]
    path, length = space.geodesic(t, x, y), space.dist(x, y)
    assert_close(space.dist(x, path), t[..., 0] * length)
    assert_close(space.dist(path, y), (1 - t[..., 0]) * length)
    assert_close(space.geodesic_unit(t * length[:, None], x, 7 * space.logmap(x, y)), path)
    assert_close(space.geodesic(0.5, x, y), space.weighted_midpoint(torch.stack([x, y]), reducedim=0))


@every_sign
def test_distance_to_a_plane_is_the_height_above_a_foot_point(space):
    p, a, u = points(3, 7)
    height = torch.linspace(-1.1, 1.1, 7)
    foot = space.expmap(p, torch.linalg.cross(a, u))
    x = space.geodesic_unit(height[:, None], foot, space.transp(p, foot, a))
    assert_close(space.dist2plane(x, p, a, signed=True), height)
    assert_close(space.dist2plane(x, p, a, scaled=True), height.abs() * a.norm(dim=-1))


def test_a_layer_of_planes_can_leave_zero_normals():
    (x, p), a = points(2), torch.zeros(3, requires_grad=True)
    score = rt.Stereographic().dist2plane(x, p, a, signed=True, scaled=True)
    assert score == 0
    assert_close(torch.autograd.grad(score, a)[0], 2 * (x - p))


@pytest.mark.parametrize("k", [-1.5, 2.0])
def test_the_embedding(k):
    """Distances are angles in it, and the midpoint is the weighted sum, scaled back."""
    space, signs = rt.Stereographic(k), torch.tensor([1, 1, 1, math.copysign(1, k)])
    xs, weights = points(20, 4) * (1.6 if k < 0 else 6), torch.rand(20, 4) - 0.02
    lifted = space.inv_sproj(xs)
    assert_close(space.sproj(lifted), xs)
    angles = space.dist(xs[0], xs) / space.radius
    assert_close(k * (signs * lifted[0] * lifted).sum(-1), angles.cos() if k > 0 else angles.cosh(), 1e-9)
    total = (weights[..., None] * lifted).sum(1)
    total = total / (k * (signs * total**2).sum(-1, keepdim=True)).sqrt()
    for scale in (1, -3):
        assert_close(
            space.inv_sproj(space.weighted_midpoint(xs, scale * weights, reducedim=[1])), total, 1e-9
        )
    if k > 0:
        assert_close(space.inv_sproj(space.antipode(xs)), -lifted)


@every_sign
def test_midpoint_options(space):
    xs, weights, midpoint = points(4, 5), torch.randn(4, 5), space.weighted_midpoint
    assert_close(midpoint(xs), midpoint(xs.flatten(0, 1), torch.tensor(0.3)))
    assert_close(midpoint(xs[0, 0]), xs[0, 0])
    flipped = torch.where(weights[..., None] < 0, space.antipode(xs), xs)
    rows = midpoint(flipped, weights.abs(), reducedim=[1], keepdim=True)
    assert_close(midpoint(xs, weights, reducedim=[-2], posweight=True), rows[:, 0])
    turned = midpoint(xs.movedim(-1, 1), weights, reducedim=[2], dim=1, posweight=True, keepdim=True)
    assert_close(turned, rows.movedim(-1, 1))
    combined = midpoint(xs[0], weights.abs(), reducedim=[1], lincomb=True)
    each_row = torch.stack([space.mobius_scalar_mul(w.sum(), midpoint(xs[0], w)) for w in weights.abs()])
    assert_close(combined, each_row, 1e-9)
    assert not midpoint(xs, 0 * weights).any()


def test_in_flat_space_lincomb_is_the_linear_combination():
    xs = points(3)
    for weights in torch.tensor([[1.0, -2.0, 0.5], [1.0, -2.0, 1.0]]):
        assert_close(rt.Stereographic().weighted_midpoint(xs, weights, lincomb=True), weights @ xs)


@pytest.mark.parametrize("dim", [0, 1, -2, 2])
def test_dim_names_the_axis_of_the_coordinates(dim):
    space, (x, y, u) = rt.PoincareBall(), points(3, 4, 5)
    for name, arguments in calls(x, y[:1], u, torch.rand(4, 1, 1)).items():
        method, moved = getattr(space, name), [argument.movedim(-1, dim) for argument in arguments]
        want, got = method(*arguments), method(*moved, dim=dim)
        if isinstance(want, tuple):
            want, got = want[0] + want[1], got[0] + got[1]
        if want.ndim == 2:
            assert_close(method(*moved, dim=dim, keepdim=True), want.unsqueeze(dim))
        assert_close(got, want if want.ndim == 2 else want.movedim(-1, dim))


def test_project_can_be_left_out():
    ball, u = rt.PoincareBall(), torch.tensor([30.0, 0.0])
    x, t = ball.expmap0(u), torch.tensor([50.0])
    for name, arguments in (calls(x, x, u, t) | {"expmap0": (u,), "mobius_matvec": (u.diag(), x)}).items():
        if name.startswith(("mobius", "expmap", "geodesic_")) and not name.endswith(("sub", "transp")):
            method = getattr(ball, name)
            assert method(*arguments)[0] < method(*arguments, project=False)[0], name


class Holder(torch.nn.Module):
    def __init__(self, space):
        super().__init__()
        self.space = space

    def forward(self, *arguments, without):
        return torch.cat([value.flatten() for value in results(self.space, *arguments, without)])


@pytest.mark.parametrize(("k", "scale"), [(-1.5, 1), (0.0, 1), (2.0, 3), (-1.5, 0), (2.0, 0)])
def test_first_and_second_derivatives_in_the_arguments_and_in_k(k, scale):
    holder, start = Holder(rt.Stereographic(k, learnable=True)), (*points(3, 2) * scale, torch.rand(2, 1))
    directions = [torch.randn_like(tensor) for tensor in start]
    # These have a kink or a jump at the origin, or at k = 0.
    without = {"norm", "dist", "dist0", "dist2plane", "antipode", "geodesic_unit"} if scale == 0 else set()
    without |= {"antipode", "sproj", "inv_sproj"} if k == 0 else set()

    def values(t, without=without):
        moved = tuple(a + t[1] * direction for a, direction in zip(start, directions, strict=True))
        return torch.func.functional_call(holder, {"space.k": k + t[0]}, moved, {"without": without})

    t = torch.zeros(2, requires_grad=True)
    assert torch.autograd.grad(values(t, ()).sum(), t)[0].isfinite().all()
    weights = torch.randn_like(values(t))
    assert torch.autograd.gradcheck(lambda t: values(t) @ weights, t)
    assert torch.autograd.gradgradcheck(lambda t: values(t) @ weights, t)


@pytest.mark.parametrize("k", CURVATURES)
def test_a_learned_curvature_computes_what_a_fixed_one_does(k):
    given = (*points(3, 9) * (3 if k > 0 else 1), torch.rand(9, 1))
    fixed, kinds = results(rt.Stereographic(k), *given), [rt.Stereographic(k, learnable=True)]
    if k:
        kinds.append((rt.SphereProjection if k > 0 else rt.PoincareBall)(abs(k), learnable=True))
    for space in kinds:
        assert_close(results(space, *given), fixed, 1e-10)
        assert all(value.is_meta for value in results(space.to("meta"), *(a.to("meta") for a in given)))


@every_sign
def test_empty_batches(space):
    assert not any(value.numel() for value in results(space, *points(3, 0), torch.rand(0, 1)))


def test_the_algebra_traces_as_one_graph():
    space, (x, y, u) = rt.Stereographic(0.3, learnable=True), points(3, 3)

    def layer(x):
        hidden = space.mobius_add(space.mobius_matvec(u, x), y, dim=0)
        pooled = space.weighted_midpoint(hidden, u[0], posweight=True)
        return space.dist2plane(hidden, pooled, u) + space.cdist(x, x) + space.sproj(space.inv_sproj(x))

    torch.compiler.reset()
    assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x.requires_grad_()), layer(x))


class LargestResult(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.entries = max(self.entries, result.numel() if torch.is_tensor(result) else 0)
        return result


@every_sign
def test_cdist_is_dist_of_every_pair_and_needs_no_more_room(space):
    x, y = (space.random(*shape, 40, std=0.3).requires_grad_() for shape in ((2, 90), (1, 1, 100)))
    with LargestResult() as largest:
        got = space.cdist(x, y)
        slopes = torch.autograd.grad(got.sum(), (x, y))
    assert largest.entries < got.numel() * 40 / 2
    want = space.dist(x[:, :, None], y[:, :, None])
    assert_close((got, slopes), (want, torch.autograd.grad(want.sum(), (x, y))))
    own = space.cdist(x[0], x[0])
    assert not own.diagonal().any()
    assert torch.autograd.grad(own.sum(), x)[0].isfinite().all()
    assert_close(space.cdist(x.bfloat16(), y.bfloat16()).double(), got, 0.03)


@every_sign
def test_normal_distributions(space):
    mean, std = points(1)[0], torch.tensor([0.05, 0.1, 0.2])
    wrapped = space.wrapped_normal(20000, 3, mean=mean, std=std)
    noise = space.to_frame(mean, space.logmap(mean, wrapped))
    assert_close((noise.mean(0), noise.std(0)), (0 * std, std), 5e-3)
    noise = space.logmap0(space.random_normal(20000, 3, mean=mean, std=std))
    assert_close((noise.mean(0), noise.std(0)), (mean, std / math.sqrt(3)), 5e-3)
    assert rt.manifold_of(wrapped) is space


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ball, x: ball.mobius_matvec(x[0], x), "must be a matrix"),
        (lambda ball, x: ball.mobius_matvec(x[None], x, dim=0), "dim=-1"),
        (lambda ball, x: ball.weighted_midpoint(x, reducedim=[1]), "holds the coordinates"),
        (lambda ball, x: ball.weighted_midpoint(x, reducedim=[2]), "2 axes"),
        (lambda ball, x: ball.cdist(x, x[0]), "two lists"),
        (lambda ball, x: rt.SphereProjection(0), "positive"),
        (lambda ball, x: rt.Stereographic(math.inf), "finite"),
        (lambda ball, x: rt.Stereographic(retraction="qr"), "retraction"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(rt.PoincareBall(), points(3))


def test_points_outside_the_ball_have_no_distance():
    ball, x = rt.PoincareBall(), torch.tensor([[1.1, 0.0], [0.0, 1.2]])
    for value in (
        ball.dist(*x),
        ball.dist2(*x),
        ball.dist0(x),
        ball.logmap(*x),
        ball.logmap0(x),
        ball.cdist(x, x),
    ):
        assert value.isnan().all()
