"""What each layer of a fully hyperbolic network must do."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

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
from tests.support.hyperbolic_layers import (
    BALL,
    EDGES,
    LORENTZ,
    MODELS,
    assert_valid,
    lift,
    plain_activation,
    plain_aggregation,
    plain_attention,
    plain_convolution,
    plain_exponential,
    plain_logarithm,
    plain_pooling,
    plain_residual,
    points,
    scattered,
)
from tests.support.layer_training import gradients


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


def build(case, learnable=True):
    layer = scattered(case.layer(MODELS[case.model](learnable=learnable)))
    return layer, [x.requires_grad_() for x in case.inputs(layer.manifold)]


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
