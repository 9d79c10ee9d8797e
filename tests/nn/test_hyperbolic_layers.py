"""The maps to and from a manifold, centroids, and the layers of fully hyperbolic networks."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import mpmath
import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn import functional

import riemtorch as rt
from riemtorch.nn import (
    Centroid,
    FromManifold,
    GraphCentroid,
    HyperbolicActivation,
    HyperbolicDropout,
    HyperbolicResidual,
    LorentzConv2d,
    LorentzMultiheadAttention,
    ToManifold,
    squares,
)
from tests.support.catalogue import assert_close, each
from tests.support.hyperbolic_layers import BALL, LORENTZ, MODELS, K, points
from tests.support.layer_training import gradients

EDGES = torch.tensor([[0, 1, 2, 2, 0, 0, 3], [1, 0, 0, 2, 2, 2, 1]])  # one is repeated, and node 3 gets none


# The formulas, written as the papers have them


def lift(s):
    return torch.cat([(K + (s * s).sum(-1, keepdim=True)).sqrt(), s], -1)


def minkowski(x, y):
    return (x[..., 1:] * y[..., 1:]).sum(-1) - x[..., 0] * y[..., 0]


def plain_exponential(layer, u):
    t = u.norm(dim=-1, keepdim=True) / K**0.5
    if isinstance(layer.manifold, rt.Lorentz):
        return torch.cat([K**0.5 * t.cosh(), t.sinh() * u / t], -1)
    return (t / 2).tanh() * u / t


def plain_logarithm(layer, x):
    if isinstance(layer.manifold, rt.Lorentz):
        return K**0.5 * (x[..., :1] / K**0.5).acosh() * functional.normalize(x[..., 1:], dim=-1)
    return 2 * K**0.5 * (x.norm(dim=-1, keepdim=True) / K**0.5).atanh() * functional.normalize(x, dim=-1)


def plain_activation(layer, x):
    if isinstance(layer.manifold, rt.Lorentz):
        return lift(layer.activation(x[..., 1:]))
    return plain_exponential(layer, 2 * layer.activation(plain_logarithm(layer, x) / 2))


def plain_centroid(manifold, weights, x):
    """Law et al. on the hyperboloid, and Ungar's gyromidpoint on the ball."""
    if isinstance(manifold, rt.Lorentz):
        s = weights @ x
        return K**0.5 * s / minkowski(s, s).abs().sqrt()[..., None]
    factor = 2 / (1 - (x * x).sum(-1, keepdim=True) / K)
    klein = weights @ (factor * x) / (weights @ (factor - 1))
    length = klein.norm(dim=-1, keepdim=True) / K**0.5
    return (length.atanh() / 2).tanh() * klein / length


def plain_pooling(layer, x, weights):
    return plain_centroid(layer.manifold, weights[:, None], x)[:, 0]


def plain_aggregation(layer, x, weights):
    if weights.ndim == 2:
        return plain_centroid(layer.manifold, weights, x)
    matrix = torch.zeros(4, 4).index_put((EDGES[1], EDGES[0]), weights, accumulate=True)
    origin = layer.manifold.origin(1, x.shape[-1])
    return torch.cat([plain_centroid(layer.manifold, matrix[:3], x), origin])


def plain_residual(layer, x, y):
    weights = torch.stack([torch.ones(()), layer.weight.abs()])
    return plain_centroid(layer.manifold, weights[None], torch.stack([x, y], -2))[:, 0]


def plain_convolution(layer, x):
    """Pad with the origin, join each patch's points, and apply a linear layer."""
    size, groups = math.prod(layer.kernel_size), layer.groups
    patches = functional.unfold(x, layer.kernel_size, layer.dilation, layer.padding, layer.stride)
    patches = patches.mT.unflatten(-1, (x.shape[1], size))
    if groups == 1:
        time = (patches[..., 0, :].clamp_min(K**0.5).square().sum(-1, keepdim=True) - (size - 1) * K).sqrt()
        joined = [torch.cat([time, patches[..., 1:, :].flatten(-2)], -1)]
    else:
        joined = [lift(part.flatten(-2)) for part in patches[..., 1:, :].chunk(groups, -2)]
    matrices = torch.cat([layer.time_weight[:, None], layer.weight.flatten(1)], 1).chunk(groups)
    y = lift(torch.cat([z @ w.T for z, w in zip(joined, matrices, strict=True)], -1) + layer.bias)
    return y.mT.unflatten(-1, (-1, layer(x).shape[-1]))


def plain_attention(layer, query, key, value=None, added=0):
    def heads(linear, x):
        return map(lift, (x @ linear.weight.T + linear.bias).chunk(layer.num_heads, -1))

    inputs = (
        heads(layer.q_proj, query),
        heads(layer.k_proj, key),
        heads(layer.v_proj, key if value is None else value),
    )
    q, k, v = (torch.stack(list(parts), 1) for parts in inputs)
    distances = -2 * K - 2 * minkowski(q[..., None, :], k[..., None, :, :])
    weights = (added - distances / layer.head_dim**0.5).softmax(-1)
    joined = lift(torch.cat(plain_centroid(layer.manifold, weights, v)[..., 1:].unbind(1), -1))
    return lift(joined @ layer.out_proj.weight.T + layer.out_proj.bias), weights


# What every layer must do


class Case(NamedTuple):
    model: str
    layer: Callable
    inputs: Callable
    formula: Callable
    call: Callable = lambda layer, *inputs: layer(*inputs)


def on_both(name, *parts):
    return {f"{name}-{model}": Case(model, *parts) for model in ("lorentz", "ball")}


def attention(need_weights):
    return Case(
        "lorentz",
        partial(LorentzMultiheadAttention, 5, 2, batch_first=True),
        lambda m: (points(m, 2, 3), points(m, 2, 4)),
        lambda layer, q, k: plain_attention(layer, q, k, added=torch.full((3, 4), -math.inf).triu(1))[0],
        lambda layer, q, k: layer(q, k, k, need_weights=need_weights, is_causal=True)[0],
    )


CASES = {
    **on_both("to", ToManifold, lambda m: (torch.randn(3, 4) / 2,), plain_exponential),
    **on_both("from", FromManifold, lambda m: (points(m, 3),), plain_logarithm),
    **on_both(
        "activation",
        lambda m: HyperbolicActivation(m, nn.Sequential(nn.PReLU(), nn.GELU())),
        lambda m: (points(m, 3),),
        plain_activation,
    ),
    **on_both("pooling", Centroid, lambda m: (points(m, 2, 3), torch.rand(2, 3) + 0.1), plain_pooling),
    **on_both("matrix", GraphCentroid, lambda m: (points(m, 4), torch.rand(3, 4).tril()), plain_aggregation),
    **on_both(
        "edges",
        GraphCentroid,
        lambda m: (points(m, 4), torch.rand(7) + 0.1),
        plain_aggregation,
        lambda layer, x, weights: layer(x, weights, edge_index=EDGES),
    ),
    **on_both(
        "residual",
        partial(HyperbolicResidual, learnable=True),
        lambda m: (points(m, 3), points(m, 3)),
        plain_residual,
    ),
    "convolution": Case(
        "lorentz",
        partial(LorentzConv2d, 5, 3, (2, 3), padding=1),
        lambda m: (points(m, 2, 3, 2, dim=1),),
        plain_convolution,
    ),
    "attention-fused": attention(False),
    "attention-with-weights": attention(True),
}
every_case = each("case", CASES)


@torch.no_grad()
def scattered(layer):
    for param in set(layer.parameters()) - set(layer.manifold.parameters()):
        param.copy_(torch.linspace(1, 9 * param.numel(), param.numel()).sin().view_as(param) / 2)
    return layer


def build(case, learnable=True):
    layer = scattered(case.layer(MODELS[case.model](learnable=learnable)))
    return layer, [x.requires_grad_() for x in case.inputs(layer.manifold)]


def assert_valid(layer, y):
    assert y.isfinite().all()
    if not isinstance(layer, FromManifold):
        layer.manifold.assert_check_point_on_manifold(y.movedim(1 if y.ndim == 4 else -1, -1))


@every_case
def test_layers_match_their_formulas(case, in_float64):
    layer, inputs = build(case, learnable=False)
    y = case.call(layer, *inputs)
    assert_valid(layer, y)
    assert_close(y, case.formula(layer, *inputs))


@every_case
@pytest.mark.parametrize("at_origin", [False, True], ids=["anywhere", "at-the-origin"])
def test_gradcheck_with_the_curvature(case, at_origin, in_float64):
    layer, inputs = build(case)
    inputs[0] = inputs[0] * (not at_origin)  # no layer reads an input's time coordinate
    names, values = zip(*layer.named_parameters(), strict=True)
    leaves = [value.detach().clone().requires_grad_() for value in (*inputs, *values)]

    def call(*leaves):
        state = dict(zip(names, leaves[len(inputs) :], strict=True))
        return case.call(
            lambda *a, **options: functional_call(layer, state, a, options), *leaves[: len(inputs)]
        )

    if at_origin and isinstance(layer, HyperbolicActivation):
        layer.activation[0].forward = torch.tanh  # PReLU has a corner there
    twice = case is not CASES["attention-fused"]  # torch's kernel has only a first, reverse derivative
    assert torch.autograd.gradcheck(call, leaves, fast_mode=True, check_forward_ad=twice)
    assert not twice or torch.autograd.gradgradcheck(call, leaves, fast_mode=True)


@every_case
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_rounds_only_the_result(case, dtype):
    layer, inputs = build(case)
    halves = [x.detach().to(dtype).requires_grad_() for x in inputs]
    with torch.autocast("cpu", dtype):
        mixed, from_half = case.call(layer, *inputs), case.call(layer, *halves)
    assert torch.equal(mixed, case.call(layer, *inputs)) and from_half.dtype == torch.float32
    assert_valid(layer, from_half)

    y, *found = gradients(partial(case.call, layer.to(dtype)), layer, *halves)
    assert y.dtype == dtype and all(gradient.isfinite().all() for gradient in found)
    assert_valid(layer, y)
    exact = case.call(layer.double(), *(x.double() for x in halves))
    assert_close(y.double(), exact, 2 * torch.finfo(dtype).eps)


@every_case
@pytest.mark.parametrize("distance", [6, 12, 100])
def test_far_points_give_points_and_finite_gradients(case, distance):
    layer, (x, *others) = build(case)
    if isinstance(layer, ToManifold):
        x, layer.max_distance = distance * x, math.inf
    else:
        dim = 1 if x.ndim == 4 else -1
        directions = functional.normalize(FromManifold(layer.manifold, dim=dim)(x), dim=dim)
        x = ToManifold(layer.manifold, math.inf, dim=dim)(distance * directions)
    others = [x if other.shape == x.shape else other for other in others]
    y, *found = gradients(partial(case.call, layer), layer, x.detach().requires_grad_(), *others)
    assert_valid(layer, y)
    assert all(gradient.isfinite().all() for gradient in found)


QUICK_TO_COMPILE = (
    "to-lorentz",
    "activation-ball",
    "pooling-lorentz",
    "edges-ball",
    "convolution",
    "attention-fused",
)


@each("case", CASES, slow=set(CASES) - set(QUICK_TO_COMPILE))
@each("learnable", {"learned": True, "fixed": False}, slow=["fixed"])
def test_layers_compile_to_one_graph(case, learnable):
    torch.compiler.reset()
    layer, inputs = build(case, learnable)
    with torch.autocast("cpu"), torch._functorch.config.patch(backward_pass_autocast="off"):
        y = case.call(torch.compile(layer, fullgraph=True, backend="aot_eager"), *inputs)
    expected = gradients(partial(case.call, layer), layer, *inputs)
    assert_close(gradients(lambda *_: y, layer, *inputs), expected, 1e-4)


@every_case
def test_layers_are_initialised_after_the_meta_device_and_copied(case):
    with torch.device("meta"):
        layer = case.layer(MODELS[case.model](learnable=True))
    for param in layer.to_empty(device="cpu").parameters():
        param.detach().fill_(torch.nan)
    for part in layer.modules():
        getattr(part, "reset_parameters", lambda: None)()
    inputs = case.inputs(layer.manifold)
    assert_valid(layer, y := case.call(layer, *inputs))
    assert torch.equal(case.call(copy.deepcopy(layer), *inputs), y)


def test_the_squared_norm_of_a_large_tensor_has_every_derivative(monkeypatch, in_float64):
    monkeypatch.setattr(squares, "_LEAST_ENTRIES", 0)
    for x in (torch.randn(2, 3), torch.randn(3, 2).T, torch.zeros(2, 3)):
        assert_close(torch.vmap(squares.squared_norm, 1)(x), x.square().sum(0)[:, None])
        assert torch.autograd.gradcheck(squares.squared_norm, x.requires_grad_(), check_forward_ad=True)
        assert torch.autograd.gradgradcheck(squares.squared_norm, x, check_fwd_over_rev=True)


# Features


@each("model", MODELS)
def test_features_land_as_far_as_they_are_long_and_come_back(model, in_float64):
    manifold, u = model(), torch.randn(20, 3)
    x = ToManifold(manifold)(u)
    assert_close(manifold.dist0(x), u.norm(dim=-1))
    assert_close(FromManifold(manifold)(x), u)
    assert_close(manifold.dist0(ToManifold(manifold, 1.5)(u)), u.norm(dim=-1).clamp_max(1.5))


@each("model", MODELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize("max_distance", [None, math.inf])
def test_features_of_any_length_give_points_and_gradients(model, dtype, learnable, max_distance):
    manifold, largest = model(learnable=learnable), torch.finfo(dtype).max
    lengths = torch.tensor([0, 1e-30, 1e-3, 1, 10, 12, 17, 100, 1e4, largest**0.6, largest / 2])
    directions = functional.normalize(torch.randn(len(lengths), 3))
    u = (lengths[:, None] * directions).to(dtype).requires_grad_()
    x = ToManifold(manifold, max_distance)(u)
    manifold.assert_check_point_on_manifold(x)
    assert_close(functional.normalize(x[2:, -3:].double()), directions[2:].double(), 0.01)
    assert torch.autograd.grad(x.float().sum(), u)[0].isfinite().all()


def test_both_models_give_the_same_point_however_long_the_features():
    lorentz, ball = MODELS["lorentz"](), MODELS["ball"]()
    u = torch.randn(30, 3) * torch.logspace(-3, 5, 30)[:, None]
    x, y = ToManifold(lorentz, math.inf)(u), ToManifold(ball, math.inf)(u)
    assert_close(lorentz.to_poincare(x), y, 1e-6)
    assert_close(lorentz.dist0(x), ball.dist0(y), 0.01)
    assert_close(lorentz.dist0(x), u.norm(dim=-1).clamp_max(13.17 * K**0.5), 0.01)


@each("model", {**MODELS, "negative": partial(rt.Stereographic, -1 / K)})
@pytest.mark.parametrize("learnable", [False, True])
def test_features_stop_at_four_radii_by_default(model, learnable, in_float64):
    manifold, u = model(learnable=learnable), torch.randn(20, 3) * torch.logspace(-1, 2, 20)[:, None]
    others = {MODELS["flat"]: math.inf, MODELS["sphere"]: (math.pi - 0.01) / 0.3**0.5}
    expected = u.norm(dim=-1).clamp_max(others.get(model, 4 * K**0.5))
    assert_close(manifold.dist0(ToManifold(manifold)(u)), expected, 1e-6)


@pytest.mark.parametrize("width", [64, 512])
def test_features_of_unit_variance_get_right_gradients_through_attention(width):
    manifold, u = rt.Lorentz(), torch.randn(6, width)
    layer = LorentzMultiheadAttention(width + 1, 4, manifold)

    def gradient(u):
        x = ToManifold(manifold)(u.requires_grad_())
        y = HyperbolicResidual(manifold)(x, layer.to(u.dtype)(x, x, x, need_weights=False)[0])
        return torch.autograd.grad(FromManifold(manifold)(y).sin().sum(), u)[0]

    exact = gradient(u.double())
    assert (gradient(u) - exact).norm() < 1e-3 * exact.norm()


@each("model", MODELS)
def test_images_have_their_coordinates_in_the_channels(model):
    manifold, u = model(), torch.randn(2, 4, 3, 5) / 2

    def run(u, dim, pooled):
        x = ToManifold(manifold, dim=dim)(u)
        x = HyperbolicResidual(manifold, 0.5, dim=dim)(x, HyperbolicActivation(manifold, dim=dim)(x))
        return FromManifold(manifold, dim=dim)(Centroid(manifold, pooled, dim=dim, keepdim=True)(x))

    expected = torch.vmap(lambda u: run(u.flatten(1).T, -1, 0)[0])(u)
    assert_close(run(u, 1, (3, 2)), expected[..., None, None], 1e-6)
    assert run(u[:0], 1, (2, 3)).shape == (0, 4, 1, 1)


# Centroids


@pytest.mark.parametrize("k", [-0.7, 0.0, 0.7])
@pytest.mark.parametrize("learnable", [False, True])
def test_pooling_is_the_gyromidpoint_at_any_curvature(k, learnable, in_float64):
    manifold, weights = rt.Stereographic(k, learnable), torch.rand(30, 3)
    x = ToManifold(manifold)(1.5 * torch.randn(30, 3, 2))
    assert_close(Centroid(manifold)(x, weights), manifold.weighted_midpoint(x, weights, reducedim=1), 1e-9)


@pytest.mark.parametrize("manifold", [LORENTZ, BALL], ids=repr)
@pytest.mark.parametrize("radius", [4, 8, 12])
def test_a_far_cluster_keeps_its_centroid_in_float32(manifold, radius):
    centre = ToManifold(manifold, math.inf)(
        radius * K**0.5 * functional.normalize(torch.randn(1, 3).double())
    )
    x = manifold.expmap(centre, manifold.from_frame(centre, torch.randn(6, 3).double() / 3)).float()
    weights = torch.rand(6)
    with mpmath.workdps(50):
        rows = [mpmath.matrix(row[-3:]) for row in x.tolist()]
        if manifold is BALL:
            rows = [2 * row / (1 - mpmath.norm(row) ** 2 / K) for row in rows]
        space = sum((w * row for w, row in zip(weights.tolist(), rows, strict=True)), mpmath.zeros(3, 1))
        time = sum(
            w * mpmath.sqrt(1 + mpmath.norm(row) ** 2 / K)
            for w, row in zip(weights.tolist(), rows, strict=True)
        )
        length = mpmath.sqrt(time**2 - mpmath.norm(space) ** 2 / K)
        exact = torch.tensor([float(entry / (length + time * (manifold is BALL))) for entry in space])
    for mean in (Centroid(manifold)(x, weights), GraphCentroid(manifold)(x, weights[None].to_sparse())[0]):
        assert (mean[-3:] - exact).norm() < (2e-7 if manifold is BALL else 1e-5) * exact.norm()


@pytest.mark.skipif(torch.__version__ < "2.11", reason="a transform loses a sparse tensor's layout")
def test_sparse_weights_work_under_function_transforms():
    layer, x, dense = GraphCentroid(BALL), points(BALL, 2, 4), torch.rand(3, 4).tril()
    sparse = partial(layer, weights=dense.to_sparse())
    assert_close(torch.vmap(sparse)(x), layer(x, dense), 1e-6)
    assert_close(torch.func.jacrev(sparse)(x[0]), torch.func.jacrev(layer)(x[0], dense), 1e-6)


@pytest.mark.parametrize("radius", [0, 10, 20, 40])
def test_the_centroid_of_copies_is_the_point(radius):
    x = lift(math.sinh(radius) * functional.normalize(torch.randn(20, 1, 4), dim=-1))
    assert_close(Centroid(LORENTZ)(x.expand(20, 3, 5)), x[:, 0], 1e-6)


@pytest.mark.parametrize("manifold", [LORENTZ, BALL], ids=repr)
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
def test_sparse_weights_give_what_dense_ones_do(manifold, layout, batch):
    layer, x = GraphCentroid(manifold), points(manifold, *batch, 4).requires_grad_()

    def sparse(x, values):
        matrix = torch.sparse_coo_tensor(EDGES.flip(0), values, (5, 4), check_invariants=True)
        return layer(x, matrix if layout == torch.sparse_coo else matrix.coalesce().to_sparse_csr())

    def dense(x, values):
        return layer(x, torch.zeros(5, 4).index_put((EDGES[1], EDGES[0]), values, accumulate=True))

    for values in (torch.rand(7), torch.rand(7, requires_grad=True)):
        assert_close(gradients(sparse, layer, x, values), gradients(dense, layer, x, values), 1e-5)
    assert_close(layer(x, edge_index=EDGES.int(), num_targets=5), dense(x, torch.ones(7)), 1e-6)


@pytest.mark.parametrize("manifold", [LORENTZ, BALL], ids=repr)
def test_weights_count_by_their_ratios(manifold):
    layer, x, weights = Centroid(manifold), points(manifold, 4), torch.rand(4)
    for factor in (1e-30, 1e30, -1):
        assert_close(layer(x, factor * weights), layer(x, weights), 1e-6)
    assert_close(layer(x, torch.tensor([True, True, False, False])), layer(x[:2]), 1e-6)
    assert_close(layer(x, 0 * weights), manifold.origin(x.shape[-1]).detach(), 1e-6)
    assert_close(layer(x[:0]), layer(x, 0 * weights))
    assert layer(x[:2], torch.tensor([100.0, -99])).isnan().all()


def test_a_vector_outside_the_ball_gives_nan_and_one_on_the_rim_a_point():
    rim = functional.normalize(torch.randn(50, 1, 4), dim=-1) * K**0.5
    for layer in (Centroid(BALL), HyperbolicActivation(BALL, nn.Identity())):
        BALL.assert_check_point_on_manifold(layer(rim))
        assert layer(1.1 * rim).isnan().all()


# Dropout, convolution and attention


@pytest.mark.parametrize("manifold", [LORENTZ, BALL], ids=repr)
def test_dropout_acts_only_in_training(manifold, in_float64):
    layer, x = HyperbolicDropout(manifold, 0.25), points(manifold, 500)
    y = layer(x)
    before, after = (a[:, 1:] if manifold is LORENTZ else manifold.logmap0(a) for a in (x, y))
    assert_valid(layer, y)
    assert_close(after, before * (after != 0) / 0.75)
    assert 0.2 < (after == 0).double().mean() < 0.3
    assert layer.eval()(x) is x


def test_an_inplace_activation_leaves_the_input_alone():
    x = points(LORENTZ, 5)
    saved = x.clone()
    assert_close(HyperbolicActivation(LORENTZ, nn.ReLU(inplace=True))(x), lift(saved[:, 1:].relu()), 1e-6)
    assert torch.equal(x, saved)


@pytest.mark.parametrize(
    "options",
    [
        {"stride": (2, 1), "padding": (1, 2), "dilation": 2, "groups": 2},
        {"padding": "same", "padding_mode": "reflect", "groups": 4},
        {"padding": (2, 1), "padding_mode": "circular", "bias": False},
        {"padding": "valid", "padding_mode": "replicate"},
    ],
    ids=str,
)
def test_the_convolution_takes_torchs_options(options, in_float64):
    layer, x = scattered(LorentzConv2d(5, 9, (2, 3), LORENTZ, **options)), points(LORENTZ, 2, 5, 6, dim=1)
    plain = nn.Conv2d(4, 8, (2, 3), **options)
    plain.load_state_dict(layer.state_dict(), strict=False)
    if "padding_mode" not in options:
        assert_close(layer(x), plain_convolution(layer, x))
    assert_close(layer(x[0]), layer(x.contiguous(memory_format=torch.channels_last))[0])
    nn.init.zeros_(layer.time_weight)
    assert_close(layer(x)[:, 1:], plain(x[:, 1:]))


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("boolean", [False, True])
def test_attention_takes_torchs_masks_and_layouts(need_weights, is_causal, boolean, in_float64):
    layer = scattered(LorentzMultiheadAttention(5, 2, LORENTZ, 0.5, kdim=3, vdim=4)).eval()
    q, k, v = points(LORENTZ, 2, 3), lift(torch.randn(2, 4, 2)), lift(torch.randn(2, 4, 3))
    mask, padding = (
        torch.randn(4, 3, 4),
        torch.tensor([[False, False, False, True], [False, True, False, False]]),
    )
    if boolean:
        mask = (mask > 0) & (torch.arange(4) > 0)
    added = (torch.zeros(4, 3, 4).masked_fill(mask, -math.inf) if boolean else mask).view(2, 2, 3, 4)
    hidden = padding[:, None, None] | (torch.ones(3, 4, dtype=torch.bool).triu(1) & is_causal)
    expected, weights = plain_attention(layer, q, k, v, added.masked_fill(hidden, -math.inf))

    y, found = layer(*(x.transpose(0, 1) for x in (q, k, v)), padding, need_weights, mask, False, is_causal)
    assert_close((y.transpose(0, 1), found), (expected, weights if need_weights else None))
    y, found = layer(q[1], k[1], v[1], padding[1], need_weights, mask[2:], is_causal=is_causal)
    assert_close((y, found), (expected[1], weights[1].mean(0) if need_weights else None))


@pytest.mark.parametrize("need_weights", [False, True])
def test_attention_with_dropped_and_hidden_keys(need_weights):
    layer, x = LorentzMultiheadAttention(5, 2, LORENTZ, 0.5), points(LORENTZ, 3, 40).requires_grad_()
    padding = (torch.arange(40) == 0)[:, None].expand(40, 3)
    y, *found = gradients(lambda x: layer(x, x, x, padding, need_weights)[0], layer, x)
    assert_valid(layer, y)
    assert all(gradient.isfinite().all() for gradient in found) and not y[:, 0, 1:].any()

    # A single key is either dropped or kept whole: the scaling by 1/(1 - p) must cancel.
    layer, x = LorentzMultiheadAttention(5, 1, LORENTZ, 0.5), x[:1]
    y, whole = layer(x, x, x, need_weights=need_weights)[0], layer.eval()(x, x, x)[0]
    kept = y[..., 1:].any(-1)
    assert 5 < kept.sum() < 35
    assert_close(y[kept], whole[kept], 1e-5)


def test_attention_multiplies_in_full_precision(monkeypatch):
    layer, x, seen = LorentzMultiheadAttention(5, 2, LORENTZ), points(LORENTZ, 3), []
    monkeypatch.setattr(
        functional, "dropout", lambda a, p: seen.append(torch.get_float32_matmul_precision()) or a
    )
    torch.set_float32_matmul_precision("medium")
    try:
        layer(x, x, x)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == ["highest"]


X, ATTENTION = lift(torch.zeros(4, 4)), partial(LorentzMultiheadAttention, 5, 2, LORENTZ)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ToManifold(rt.Sphere()), TypeError, "Lorentz or PoincareBall or Stereographic"),
        (lambda: ToManifold(BALL._with_number(torch.ones(3, 1))), ValueError, "one curvature"),
        (lambda: ToManifold(BALL, 0), ValueError, "max_distance must be a positive"),
        (lambda: ToManifold(BALL)(EDGES), TypeError, "takes features in a real"),
        (lambda: ToManifold(BALL, dim=2)(X), ValueError, "along dim=2"),
        (lambda: FromManifold(LORENTZ)(X[:, :1]), ValueError, "time coordinate"),
        (lambda: HyperbolicActivation(BALL, nn.ReLU), TypeError, r"such as nn.ReLU\(\)"),
        (lambda: HyperbolicDropout(BALL, 2), ValueError, "probability"),
        (lambda: Centroid(LORENTZ, -1)(X), ValueError, "holds the coordinates"),
        (lambda: Centroid(LORENTZ, (0, -2))(X), ValueError, "twice"),
        (lambda: Centroid(LORENTZ, ()), ValueError, "an axis"),
        (lambda: Centroid(LORENTZ)(X, torch.ones(4, 1)), ValueError, r"shape \(4,\)"),
        (lambda: GraphCentroid(LORENTZ)(X), TypeError, "or edge_index"),
        (lambda: GraphCentroid(LORENTZ)(X[0], torch.eye(4)), ValueError, "nodes, size"),
        (lambda: GraphCentroid(LORENTZ)(X, EDGES), TypeError, "as edge_index="),
        (lambda: GraphCentroid(LORENTZ)(X, torch.eye(3)), ValueError, "each of the 4 nodes"),
        (lambda: GraphCentroid(LORENTZ)(X, edge_index=EDGES.T), ValueError, r"\(2, edges\)"),
        (lambda: GraphCentroid(LORENTZ)(X, edge_index=EDGES.float()), TypeError, "int64"),
        (lambda: GraphCentroid(LORENTZ)(X, torch.ones(3), edge_index=EDGES), ValueError, "the 7 edges"),
        (lambda: HyperbolicResidual(LORENTZ)(X, X[:, :2]), ValueError, "of one size"),
        (lambda: HyperbolicResidual(LORENTZ, -1), ValueError, "weight must be a positive"),
        (lambda: LorentzConv2d(1, 3, 3, LORENTZ), ValueError, "in_channels=1.*time coordinate"),
        (lambda: LorentzConv2d(4, 4, 3, LORENTZ, groups=2), ValueError, "less the time coordinate"),
        (lambda: LorentzConv2d(3, 3, 3, BALL), TypeError, "instance of Lorentz"),
        (lambda: LorentzConv2d(3, 3, 1, LORENTZ)(X[None]), ValueError, "channel 0"),
        (lambda: LorentzMultiheadAttention(8, 2, LORENTZ), ValueError, "1 more than a multiple"),
        (lambda: ATTENTION(dropout=2), ValueError, "probability"),
        (lambda: ATTENTION()(X, X, X[:2]), ValueError, "as many values as keys"),
        (lambda: ATTENTION()(X, X, X, attn_mask=torch.zeros(1, 4)), ValueError, "attn_mask must have shape"),
        (
            lambda: ATTENTION()(X, X, X, torch.zeros(4).long()),
            TypeError,
            "key_padding_mask must be a boolean",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
