"""The hyperbolic linear layers and classifiers."""

import copy
import io
from functools import partial

import mpmath
import numpy as np
import pytest
import torch
from scipy.optimize import linprog, minimize
from torch import nn
from torch.func import functional_call
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import riemtorch as rt
from riemtorch.nn import HyperbolicClassifier, LorentzLinear, ManifoldEmbedding, MobiusLinear, padding
from riemtorch.nn.asinh import asinh
from riemtorch.nn.hyperplanes import plane_distances
from tests.support.catalogue import (
    assert_close,
    each,
)
from tests.support.layer_training import INDICES, gradients, linear_loss, train

LAYERS = {
    "mobius": (MobiusLinear, partial(rt.PoincareBall, 0.7)),
    "lorentz": (LorentzLinear, partial(rt.Lorentz, 1.6)),
    "classifier-ball": (HyperbolicClassifier, partial(rt.PoincareBall, 0.7)),
    "classifier-lorentz": (HyperbolicClassifier, partial(rt.Lorentz, 1.6)),
}
every_layer = each("kind", LAYERS)
fixed_and_learned = each("learnable", {"fixed": False, "learned": True})


@pytest.fixture(scope="module", autouse=True)
def no_hooks_left_behind():
    yield
    for handle in padding._install_hooks():
        handle.remove()
    padding._install_hooks.cache_clear()


def build(kind, learnable=False, **options):
    layer, manifold = kind
    return layer(4, 3, manifold(learnable=learnable), **options)


@torch.no_grad()
def scattered(layer):
    """With no parameter at its special starting value."""
    for param in layer.parameters(recurse=False):
        manifold = rt.manifold_of(param)
        param.copy_(manifold.random(param.shape, std=0.6) if manifold else torch.randn_like(param) / 2)
    return layer


def inputs(layer, *batch, dtype=None):
    return layer.manifold.random(*batch, layer.in_features, dtype=dtype).detach()


def assert_valid(layer, y):
    assert y.isfinite().all()
    if not isinstance(layer, HyperbolicClassifier):
        layer.manifold.assert_check_point_on_manifold(y)


# The formulas, written as the papers have them


def product(x, y):
    return (x.T * y)[0]


def column(tensor):
    return mpmath.matrix(tensor.tolist())


def mobius_sum(c, x, y):
    xy, xx, yy = product(x, y), product(x, x), product(y, y)
    return ((1 + 2 * c * xy + c * yy) * x + (1 - c * xx) * y) / (1 + 2 * c * xy + c * c * xx * yy)


def exact_mobius_linear(layer, x):
    c, x = mpmath.mpf(float(layer.manifold.c)), column(x)
    s, image = mpmath.sqrt(c), column(layer.weight) * x
    length, size = mpmath.norm(image), mpmath.norm(x)
    turned = mpmath.tanh(length / size * mpmath.atanh(s * size)) * image / (s * length)
    return list(mobius_sum(c, turned, column(layer.bias)))


def exact_logits(layer, x):
    c = mpmath.mpf(float(layer.manifold.c))
    for p, at_origin in zip(map(column, layer.points), map(column, layer.weight), strict=True):
        factor = 2 / (1 - c * product(p, p))
        s, a, z = mpmath.sqrt(c), 2 / factor * at_origin, mobius_sum(c, -p, column(x))
        length = mpmath.norm(a)
        yield factor * length / s * mpmath.asinh(2 * s * product(z, a) / ((1 - c * product(z, z)) * length))


@pytest.mark.parametrize(
    ("name", "exact"), [("mobius", exact_mobius_linear), ("classifier-ball", exact_logits)]
)
@pytest.mark.parametrize(
    ("dtype", "radius", "tolerance"),
    [(torch.float64, 0.5, 1e-13), (torch.float64, 1 - 1e-6, 1e-9), (torch.float32, 0.999, 3e-4)],
)
def test_layers_on_the_ball_match_mpmath(name, exact, dtype, radius, tolerance):
    layer = scattered(build(LAYERS[name], dtype=dtype))
    x = functional.normalize(torch.randn(8, 4, dtype=dtype)) * radius * layer.manifold.radius
    assert_close(layer(x), exactly(exact, layer, x), tolerance)


def exactly(formula, layer, x):
    with mpmath.workdps(60):
        return torch.tensor([[float(value) for value in formula(layer, point)] for point in x], dtype=x.dtype)


@pytest.mark.parametrize(
    ("dtype", "radius", "roundings"),
    [
        *((torch.float32, radius, 16) for radius in (1, 2.5, 6, 11)),
        *((torch.float64, radius, 16) for radius in (1, 12, 25)),
        (torch.float64, 4, 128),  # here the layer gives up to 7 bits for a matrix product's speed
    ],
)
def test_beside_a_far_hyperplane_the_ball_errs_as_rounding_its_input_does(dtype, radius, roundings):
    """Rounding moves a point by eps·cosh(radius). The radii cover each way of taking the product."""
    ball = rt.PoincareBall(0.7)
    layer = HyperbolicClassifier(6, 8, ball, dtype=dtype)
    points = ball.expmap0(radius / 2 / 0.7**0.5 * functional.normalize(torch.randn(8, 6, dtype=dtype)))
    x = ball.expmap(points, ball.from_frame(points, 0.1 * torch.randn_like(points)))
    layer.points.detach().copy_(points)
    assert_close(
        layer(x), exactly(exact_logits, layer, x), roundings * torch.finfo(dtype).eps * np.cosh(radius)
    )


def test_a_bias_near_the_rim_brings_an_opposite_point_back():
    """The textbook's Möbius sum errs by eps·cosh(radius)² there, which is 0.3."""
    layer, bias = MobiusLinear(4, 4, BALL), BALL.expmap0(torch.full((4,), 2.0))
    layer.load_state_dict(layer.state_dict() | {"weight": torch.eye(4), "bias": bias})
    x = BALL.expmap(-bias, BALL.from_frame(-bias, 0.3 * torch.randn(8, 4)))
    assert_close(layer(x), exactly(exact_mobius_linear, layer, x), 1e-3)


@fixed_and_learned
def test_the_next_layer_finds_nothing_to_project(learnable):
    layer = MobiusLinear(8, 8, ball := rt.PoincareBall(0.7, learnable))
    x = ball.expmap0(torch.randn(2000, 8) * torch.rand(2000, 1) * 5).detach()
    for length in (0, 1, 5, 9):
        layer.bias.detach().copy_(ball.expmap0(length * functional.normalize(torch.randn(8), dim=0)).detach())
        assert_close(ball.projx(y := layer(x)), y, 1e-6)
    assert_close(layer(5 * x), layer(ball.projx(5 * x)), 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("std", [0.1, 4])
def test_the_classifier_keeps_no_vector_for_each_pair(dtype, std):
    layer, sizes = HyperbolicClassifier(20, 30, BALL, dtype=dtype), []
    layer.points.detach().copy_(BALL.random(30, 20, std=std, dtype=dtype))
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.numel()), lambda _: None):
        layer(inputs(layer, 40, dtype=dtype).requires_grad_())
    assert max(sizes) == 40 * 30


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_fast_asinh_is_torchs_with_two_derivatives(dtype):
    sizes = torch.cat([torch.zeros(1), torch.logspace(-30, 37, 3000)]).to(dtype)
    x, found = torch.cat([sizes, -sizes]).requires_grad_(), []
    for function, argument in ((asinh, x), (torch.asinh, x.double())):
        y = function(argument)
        (plain,) = torch.autograd.grad(y.sum(), argument, retain_graph=True)
        (first,) = torch.autograd.grad(y.sum(), argument, create_graph=True)
        (second,) = torch.autograd.grad(first.sum(), argument)
        found.append(torch.stack([y, plain, first, second]).to(dtype))
    torch.testing.assert_close(*found, rtol=8 * torch.finfo(dtype).eps, atol=torch.finfo(torch.float32).tiny)


def test_the_lorentz_layer_matches_numpy_and_holds_the_boosts(in_float64):
    layer = scattered(build(LAYERS["lorentz"]))
    x = inputs(layer, 8)
    spatial = x.numpy() @ layer.weight.detach().numpy().T + layer.bias.detach().numpy()
    assert_close(layer(x), torch.from_numpy(np.c_[np.sqrt(1.6 + (spatial**2).sum(1)), spatial]))

    boost = LorentzLinear(4, 4, layer.manifold, bias=False)
    origin = layer.manifold.origin(4).detach()
    assert_close(boost(origin), origin)
    with torch.no_grad():
        boost.weight.copy_(torch.eye(4)[1:])
        boost.weight[0, :2] = torch.tensor([np.sinh(0.8), np.cosh(0.8)])
    assert_close(layer.manifold.dist(boost(x[:4]), boost(x[4:])), layer.manifold.dist(x[:4], x[4:]))
    assert layer.manifold.dist0(boost(origin)).item() == pytest.approx(0.8 * 1.6**0.5)


@pytest.mark.parametrize("manifold", [rt.PoincareBall(0.7), rt.Lorentz(1.6), rt.Stereographic(0.2)], ids=repr)
def test_distances_are_those_to_the_nearest_point_of_each_hyperplane(manifold, in_float64):
    layer = scattered(HyperbolicClassifier(4, 3, manifold)).requires_grad_(False)
    x = inputs(layer, 2)
    for point, distances in zip(x, layer.signed_distances(x), strict=True):
        for p, a, distance in zip(layer.points, layer.weight, distances, strict=True):
            across = torch.linalg.svd(a[None]).Vh[1:]

            def square(t, p=p, across=across, point=point):
                on_plane = manifold.expmap(p, manifold.from_frame(p, torch.from_numpy(t) @ across))
                return manifold.dist2(point, on_plane).item()

            nearest = minimize(square, np.zeros(len(across))).fun ** 0.5
            side = (manifold.to_frame(p, manifold.logmap(p, point)) @ a).sign()
            assert distance.item() == pytest.approx(side.item() * nearest, abs=1e-6)


@pytest.mark.parametrize("radius", [3, 6, 9])
def test_float32_inputs_beside_a_far_hyperplane_keep_their_distance(radius):
    """The reference is the ball's formula in float64, on the same points."""
    lorentz, ball = HyperbolicClassifier(9, 50, rt.Lorentz()), HyperbolicClassifier(8, 50, rt.PoincareBall())
    manifold, outward = lorentz.manifold, radius * functional.normalize(torch.randn(50, 8), dim=-1)
    points = manifold.expmap0(functional.pad(outward, (1, 0)))
    x = manifold.expmap(points, manifold.from_frame(points, 0.3 * torch.randn(50, 8)))
    lorentz.load_state_dict(lorentz.state_dict() | {"points": points})
    x_on_ball, points_on_ball = (manifold.to_poincare(manifold.projx(a.double())) for a in (x, points))
    ball.double().load_state_dict(ball.state_dict() | {"weight": lorentz.weight, "points": points_on_ball})
    assert_close(lorentz.signed_distances(x).double(), ball.signed_distances(x_on_ball), 1e-5)


def test_the_classifier_takes_points_whose_squares_overflow():
    layer, x = build(LAYERS["classifier-lorentz"]), 1e25 * torch.randn(5, 4)
    found = gradients(layer, layer, x.requires_grad_())
    assert_close(found, [value.float() for value in gradients(layer.double(), layer, x)], 1e-4)


def test_the_classifier_is_the_same_in_both_models(in_float64):
    lorentz = scattered(build(LAYERS["classifier-lorentz"]))
    ball = HyperbolicClassifier(3, 3, rt.PoincareBall(1 / 1.6))
    to_ball, x = lorentz.manifold.to_poincare, inputs(lorentz, 20)
    ball.load_state_dict(ball.state_dict() | {"weight": lorentz.weight, "points": to_ball(lorentz.points)})
    assert_close(ball(to_ball(x)), lorentz(x))


@pytest.mark.parametrize("manifold", [rt.PoincareBall(1e-10), rt.Stereographic(0.0)], ids=repr)
@pytest.mark.parametrize("bias", [True, False])
def test_the_flat_limit_is_linear(manifold, bias, in_float64):
    layer, linear = MobiusLinear(4, 3, manifold, bias), nn.Linear(4, 3, bias)
    head, x = HyperbolicClassifier(4, 3, manifold), torch.randn(9, 4)
    layer.load_state_dict(linear.state_dict(), strict=False)
    assert_close(gradients(layer, layer, x), gradients(linear, linear, x), 1e-7)
    scattered(head)
    assert_close(head(x), 4 * functional.linear(x, head.weight, -(head.weight * head.points).sum(1)), 1e-7)


def test_the_flat_limit_of_the_lorentz_layer_is_linear(in_float64):
    layer, linear = LorentzLinear(5, 4, rt.Lorentz(1e10)), nn.Linear(4, 3)
    linear.load_state_dict({"weight": layer.weight[:, 1:], "bias": layer.bias})
    u = torch.randn(9, 5)
    assert_close(layer.manifold.logmap0(layer(layer.manifold.expmap0(u)))[:, 1:], linear(u[:, 1:]), 1e-8)


# Gradients and edges


@every_layer
@pytest.mark.parametrize("at_start", [False, True], ids=["anywhere", "at-the-origin"])
def test_gradcheck_with_the_curvature(kind, at_start, in_float64):
    layer = build(kind, learnable=True)
    x = layer.manifold.origin(2, 4) if at_start else inputs(scattered(layer), 2)
    names, values = zip(*layer.named_parameters(), strict=True)
    leaves = [value.detach().clone().requires_grad_() for value in (x, *values)]

    def call(x, *values):
        return functional_call(layer, dict(zip(names, values, strict=True)), x)

    assert torch.autograd.gradcheck(call, leaves, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(call, leaves, fast_mode=True)


@each("make", {"ball": rt.PoincareBall, "lorentz": rt.Lorentz})
@fixed_and_learned
@pytest.mark.parametrize("tracked", [False, True], ids=["data", "activations"])
def test_the_fused_logits_have_the_gradients_of_the_formula(make, learnable, tracked, in_float64):
    layer = scattered(HyperbolicClassifier(6, 80, make(0.7, learnable)))
    layer.points.detach().copy_(layer.manifold.random(80, 6, std=0.4))
    x = layer.manifold.random(60, 6, std=2).detach().requires_grad_(tracked)
    assert "_Logits" in layer(x).grad_fn.name()
    expected = gradients(lambda x: 2 * layer.weight.norm(dim=1) * layer.signed_distances(x), layer, x)
    assert_close(gradients(layer, layer, x), expected, 1e-9)
    assert_close(gradients(lambda x: checkpoint(layer, x, use_reentrant=False), layer, x), expected, 1e-9)
    with torch.autocast("cpu"):
        narrow = gradients(layer.float(), layer, x.float())
    for found, exact in zip(narrow, expected, strict=True):
        assert (found - exact).norm() < 1e-3 * exact.norm()


@each("make", {"ball": rt.PoincareBall, "lorentz": rt.Lorentz})
@pytest.mark.parametrize("radius", [1, 5], ids=["near", "far"])
@pytest.mark.parametrize("sizes", [(1, 2, 1), (70, 300, 531)], ids=["one", "chunks"])
def test_the_float32_kernels_match_the_float64_formula(make, radius, sizes):
    (rows, width, classes), space = sizes, make(0.7, True)
    layer = HyperbolicClassifier(width, classes, space)
    layer.points.detach().copy_(space.random(classes, width, std=radius / 2).detach())
    x = space.random(rows, width).detach().T.contiguous().T.requires_grad_()
    assert "_Logits" in layer(x).grad_fn.name()
    found = gradients(lambda x: layer(x).mul_(1), layer, x)
    c, on_ball = float(space.number_for(x).detach()), make is rt.PoincareBall
    leaves = [own.detach().double().requires_grad_() for own in (layer.weight, layer.points, x)]
    lengths = leaves[0].norm(dim=1, keepdim=True)
    distances = plane_distances(on_ball, c if on_ball else 1 / c, leaves[2], leaves[1], leaves[0] / lengths)
    logits = 2 * lengths.T * distances
    expected = logits, *torch.autograd.grad(linear_loss(logits), leaves)
    for own, exact in zip((*found[:3], found[-1]), expected, strict=True):
        assert own.dtype == torch.float32 and (own - exact).norm() < 1e-5 * exact.norm()


@pytest.mark.parametrize("bias", [False, True], ids=["no-bias", "bias"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-11)], ids=str)
def test_the_mobius_kernels_match_the_manifolds_operations(bias, dtype, tolerance):
    layer = MobiusLinear(20, 531, ball := rt.PoincareBall(0.7, True), bias).to(dtype)
    if bias:
        layer.bias.detach().copy_(ball.random(531).detach())
    x = (ball.random(2, 35, 20).detach() * torch.logspace(-4, 0, 35)[:, None]).to(dtype).requires_grad_()
    assert "_MobiusAffine" in layer(x).grad_fn.name()
    found = gradients(lambda x: layer(x).mul_(1), layer, x)

    def by_manifold(x):
        y = ball.mobius_matvec(layer.weight, x)
        return ball.mobius_add(y, layer.bias) if bias else y

    for own, exact in zip(found, gradients(by_manifold, layer.double(), x.double()), strict=True):
        assert (own - exact).norm() < tolerance * exact.norm()


def test_the_kernels_asinh_is_exact_at_any_size(in_float64):
    layer, sizes = HyperbolicClassifier(2, 1, rt.Lorentz()), torch.logspace(-30, 30, 2000)
    layer.weight.detach().fill_(0.5)
    x = functional.pad(torch.cat([sizes, -sizes])[:, None], (1, 0))
    assert "_Logits" in layer(x).grad_fn.name()
    torch.testing.assert_close(layer(x), x[:, 1:].asinh(), rtol=1e-15, atol=0)


@pytest.mark.parametrize("layer", [MobiusLinear, HyperbolicClassifier])
@pytest.mark.parametrize("batched", [False, True], ids=["eager", "vmap"])
@pytest.mark.parametrize("k", [-1e-4, -1e-8])
def test_a_nearly_flat_curvature_has_its_gradient_in_float32(layer, batched, k):
    space = rt.Stereographic(k, learnable=True)
    layer, x = scattered(layer(4, 3, space)), torch.randn(8, 4)
    found = gradients(torch.vmap(layer) if batched else layer, space, x)

    def by_manifold(x):
        if isinstance(layer, MobiusLinear):
            return space.mobius_add(space.mobius_matvec(layer.weight, x), layer.bias)
        return (
            2
            * layer.weight.norm(dim=1)
            * space.dist2plane(x[:, None], layer.points, layer.weight, signed=True)
        )

    layer.double()
    assert_close([own.double() for own in found], list(gradients(by_manifold, space, x.double())), 1e-4)


def test_gradcheck_with_far_hyperplanes_on_the_ball(in_float64):
    layer = build(LAYERS["classifier-ball"], learnable=True)
    x, points = (layer.manifold.expmap0(4 * functional.normalize(torch.randn(n, 4))) for n in (2, 3))
    names, values = zip(*(dict(layer.named_parameters()) | {"points": points}).items(), strict=True)
    leaves = [value.detach().clone().requires_grad_() for value in (x, *values)]

    def call(x, *values):
        return functional_call(layer, dict(zip(names, values, strict=True)), x)

    assert torch.autograd.gradcheck(call, leaves, eps=1e-8)


@every_layer
@fixed_and_learned
@pytest.mark.parametrize("scale", [0, 1e-22, 1, 1e3])
def test_float32_is_finite_at_the_origin_at_the_rim_and_at_any_weight(kind, learnable, scale):
    layer = build(kind, learnable)
    directions = functional.normalize(torch.randn(3, 4))
    far = layer.manifold.expmap0(14 * directions).detach()
    x = torch.cat([layer.manifold.origin(1, 4).detach(), far, -far, 2 * far]).requires_grad_()
    with torch.no_grad():
        layer.weight.mul_(scale)
    for at_rim in (False, True):
        for param in filter(rt.manifold_of, layer.parameters() if at_rim else ()):
            param.detach().copy_(far if param.ndim == 2 else layer.manifold.projx(9 * far[0, :3]).detach())
        y, *found = gradients(layer, layer, x)
        assert_valid(layer, y)
        assert all(gradient.isfinite().all() for gradient in found)
        assert at_rim or found[0].any()  # zero weights can be left


@every_layer
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has removed it")
def test_a_traced_layer_follows_its_input(kind):
    layer = scattered(build(kind))
    example, x = inputs(layer, 2, 5)
    assert_close(torch.jit.trace(layer, example, check_trace=False)(x), layer(x), 1e-5)


@every_layer
def test_any_batch_axes(kind):
    layer = scattered(build(kind))
    x = inputs(layer, 2, 3, 3)
    one_by_one = torch.stack([layer(point) for point in x.view(-1, 4)])
    assert_close(layer(x), one_by_one.view(2, 3, 3, 3), 1e-5)
    assert_close(torch.vmap(layer)(x), layer(x), 1e-5)
    assert layer(x[:0]).shape == (0, 3, 3, 3)


@every_layer
@fixed_and_learned
def test_half_precision_rounds_only_the_result(kind, learnable):
    layer = scattered(build(kind, learnable))
    x = torch.cat([inputs(layer, 50), layer.manifold.expmap0(4 * torch.randn(50, 4)).detach()])
    with torch.autocast("cpu"):
        mixed, from_half = layer(x), layer(x.bfloat16())
    assert torch.equal(mixed, layer(x)) and from_half.dtype == torch.float32
    assert_valid(layer, from_half)

    y, *found = gradients(layer.bfloat16(), layer, x.bfloat16())
    assert y.dtype == torch.bfloat16 and all(gradient.isfinite().all() for gradient in found)
    assert_valid(layer, y)
    assert_close(y[:50].double(), layer.double()(x[:50].bfloat16().double()), 0.02)
    if isinstance(layer, MobiusLinear):  # inside the ball in exact arithmetic too
        assert_valid(layer, y.double())


@pytest.mark.thinned
@every_layer
@fixed_and_learned
def test_layers_compile_to_one_graph(kind, learnable):
    torch.compiler.reset()
    layer = scattered(build(kind, learnable))
    x = inputs(layer, 5).requires_grad_()
    # By default torch assumes that the backward pass runs under autocast too.
    with (
        torch.autocast("cpu", enabled=not learnable),
        torch._functorch.config.patch(backward_pass_autocast="off"),
    ):
        y = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert_close(gradients(lambda _: y, layer, x), gradients(layer, layer, x), 1e-5)


# As modules


@every_layer
def test_layers_are_initialised_after_the_meta_device(kind):
    with torch.device("meta"):
        layer = build(kind, learnable=True)
        assert layer(torch.empty(5, 4)).shape == (5, 3)
    for param in layer.to_empty(device="cpu").parameters():
        param.detach().fill_(torch.nan)
    torch.manual_seed(1)
    layer.reset_parameters()
    torch.manual_seed(1)
    direct = build(kind, learnable=True)
    assert_close(layer.state_dict(), direct.state_dict(), 0)
    assert [rt.manifold_of(p) is layer.manifold for p in layer.parameters()] == [
        rt.manifold_of(p) is direct.manifold for p in direct.parameters()
    ]


def network(manifold, linear):
    return nn.Sequential(
        ManifoldEmbedding(6, 4, manifold, padding_idx=3, sparse=True),
        linear(4, 3, manifold),
        HyperbolicClassifier(3, 2, manifold),
    )


@pytest.mark.parametrize(
    ("manifold", "linear"), [(rt.PoincareBall, MobiusLinear), (rt.Lorentz, LorentzLinear)]
)
@pytest.mark.parametrize("assign", [False, True])
def test_a_shared_curvature_is_trained_once_and_saved(manifold, linear, assign):
    model = network(shared := manifold(0.5, learnable=True), linear)
    assert len(list(model.parameters())) == 6
    train(model, rt.optim.RiemannianAdam(model.parameters(), lr=0.05, fused=False), 5)
    learned = shared.number.item()
    assert abs(learned - 0.5) > 0.01
    HyperbolicClassifier(3, 2, shared).reset_parameters(keep_manifold=True)
    assert shared.number.item() == learned

    torch.save(model.state_dict(), file := io.BytesIO())
    loaded = network(manifold(2.0, learnable=True), linear)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True), assign=assign)
    for twin in (loaded, copy.deepcopy(model)):
        assert torch.equal(twin(INDICES), model(INDICES)) and len(list(twin.parameters())) == 6
        assert twin[0].weight.manifold is twin[2].points.manifold is twin[1].manifold is not shared


@pytest.mark.parametrize("on_lorentz", [False, True], ids=["ball", "lorentz"])
def test_the_classifier_finds_a_boundary_that_no_flat_one_can(on_lorentz):
    """In the disk a geodesic is a circle that meets the rim at right angles."""
    x = functional.normalize(torch.randn(600, 2)) * torch.rand(600, 1).sqrt() * 0.97
    outside = (x - torch.tensor([1.25, 0.0])).norm(dim=1) - 0.75
    x, labels = x[outside.abs() > 0.02], (outside[outside.abs() > 0.02] > 0).long()
    signs = 2.0 * labels.numpy() - 1
    rows = -signs[:, None] * np.c_[x.numpy(), np.ones(len(x))]
    assert linprog(np.zeros(3), rows, -np.ones(len(x)), bounds=(None, None)).status == 2  # infeasible

    manifold = rt.Lorentz() if on_lorentz else rt.PoincareBall()
    x = manifold.from_poincare(x) if on_lorentz else x
    head = HyperbolicClassifier(x.shape[1], 2, manifold)
    optimizer = rt.optim.RiemannianAdam(head.parameters(), lr=0.1, fused=False)
    for _ in range(150):
        optimizer.zero_grad()
        functional.cross_entropy(head(x), labels).backward()
        optimizer.step()
    assert torch.equal(head(x).argmax(1), labels)


BALL = rt.PoincareBall()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ManifoldEmbedding(5, 3, rt.Sphere), TypeError, "instance of riemtorch.Manifold"),
        (lambda: ManifoldEmbedding(0, 3, BALL), ValueError, "num_embeddings must be 1 or more"),
        (lambda: ManifoldEmbedding(5, 2.5, BALL), TypeError, "shape_or_dim must be a whole number"),
        (lambda: ManifoldEmbedding(5, 3, rt.Stiefel()), ValueError, r"rows of shape \(3,\)"),
        (lambda: ManifoldEmbedding(5, 3, BALL, padding_idx=5), ValueError, "one of the 5 rows"),
        (lambda: ManifoldEmbedding(5, 3, BALL, True), TypeError, "padding_idx must be a whole number"),
        (lambda: ManifoldEmbedding(5, 3, BALL, init_std=-1), ValueError, "init_std"),
        (lambda: ManifoldEmbedding(5, 3, BALL, dtype=torch.cfloat), TypeError, "cannot hold torch.complex64"),
        (lambda: ManifoldEmbedding(5, 3, BALL)(torch.ones(2)), TypeError, "takes indices"),
        (lambda: ManifoldEmbedding.from_pretrained(np.zeros((5, 3)), BALL), TypeError, "must be a tensor"),
        (lambda: MobiusLinear(3, 3, rt.Lorentz()), TypeError, "PoincareBall or Stereographic"),
        (lambda: MobiusLinear(3, 3, BALL, dtype=torch.long), TypeError, "real floating-point"),
        (lambda: MobiusLinear(3, 3, rt.PoincareBall(learnable=True).to("meta")), ValueError, "meta device"),
        (lambda: MobiusLinear(3, 3, BALL)(torch.zeros(3, 1)), ValueError, "last axis has size 3"),
        (lambda: LorentzLinear(3, 3, BALL), TypeError, "instance of Lorentz"),
        (lambda: LorentzLinear(3, 1, rt.Lorentz()), ValueError, "out_features=1.*time coordinate"),
        (lambda: HyperbolicClassifier(3, 0, BALL), ValueError, "num_classes"),
        (lambda: HyperbolicClassifier(3, 2, rt.Sphere()), TypeError, "or Lorentz"),
        (lambda: HyperbolicClassifier(3, 2, BALL)(INDICES), TypeError, "takes points"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
