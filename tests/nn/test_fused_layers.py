"""The CPU kernels of the hyperbolic layers against the formulas that define them."""

import math
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn import functional

import riemtorch as rt
from riemtorch.nn import (
    Centroid,
    FromManifold,
    ToManifold,
)
from riemtorch.nn.fused import points as fused_points
from tests.support.catalogue import assert_close, each
from tests.support.hyperbolic_layers import BALL, LORENTZ, MODELS, K, points
from tests.support.layer_training import gradients

HYPERBOLIC = {
    "lorentz": MODELS["lorentz"],
    "ball": MODELS["ball"],
    "negative": partial(rt.Stereographic, -1.0),
}


def assert_as_the_formula(layer, inputs, tolerance, by_kernel=True, floor=0.0):
    """Compare the result and all gradients with those of the torch formula in float64."""
    with mock.patch.object(fused_points._Points, "apply", wraps=fused_points._Points.apply) as apply:
        found = gradients(layer, layer, *(x.requires_grad_() for x in inputs))
    assert apply.call_count == by_kernel
    with mock.patch.object(fused_points, "can_use_kernels", return_value=False):
        exact = gradients(layer.double(), layer, *(x.detach().double().requires_grad_() for x in inputs))
    for a, b in zip(found, exact, strict=True):
        assert a.shape == b.shape and (a - b).norm() <= tolerance * b.norm() + floor


@each("model", HYPERBOLIC)
@pytest.mark.parametrize("radius", [0, 1, 3, 8])
@pytest.mark.parametrize("kind", [Centroid, FromManifold])
def test_kernels_keep_the_digits_of_float32_at_any_distance(model, radius, kind):
    layer, centres = kind(model(learnable=True)), radius * functional.normalize(torch.randn(5, 1, 4), dim=-1)
    x = ToManifold(layer.manifold, math.inf)(centres + torch.randn(5, 6, 4) / math.exp(radius + 1)).detach()
    assert_as_the_formula(layer, [x, torch.rand(5, 6)][: 1 + (kind is Centroid)], 1e-5)


LAYOUTS = {
    "contiguous": torch.Tensor.contiguous,
    "channels-last": partial(torch.Tensor.contiguous, memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: x.contiguous()[:, :, ::2],
    "one-pixel": lambda x: x.contiguous()[:, :, :1, :1],
    "expanded": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("model", ["lorentz", "ball"])
@each("layout", LAYOUTS)
@pytest.mark.parametrize("pooled", [None, (2, 3), (0,), (3,)], ids=str)
def test_kernels_take_images_in_any_layout(model, layout, pooled, in_float64):
    manifold = MODELS[model](learnable=True)
    x = layout(ToManifold(manifold, dim=1)(torch.randn(3, 61, 17, 19) / 8).detach())  # of several blocks
    if pooled is None:
        assert_as_the_formula(FromManifold(manifold, dim=1), [x], 1e-11)
    else:
        # The centroid of one point, or of copies, has gradients that are 0 but for rounding.
        weights = torch.rand(3, 1, x.shape[3]) + 0.1
        assert_as_the_formula(Centroid(manifold, pooled, dim=1), [x, weights], 1e-11, floor=1e-12)


@pytest.mark.parametrize("k", [-1e-3, -1e-5, -1e-12, 0.0, 1e-12])
def test_the_gradient_of_a_curvature_near_zero(k, in_float64):
    manifold, x = rt.Stereographic(k, learnable=True), torch.randn(3, 5, 4)
    assert_as_the_formula(Centroid(manifold), [x], 1e-10, by_kernel=k < 0)

    def series(x):
        z = -manifold.k * x.square().sum(-1, keepdim=True)
        return 2 * x * sum(z**n / (2 * n + 1) for n in range(12))

    assert_close(gradients(FromManifold(manifold), manifold, x), gradients(series, manifold, x), 1e-10)


@each("model", HYPERBOLIC)
@pytest.mark.parametrize("first", [0.0, -0.01])
def test_sets_with_no_weight_or_negative_ones(model, first, in_float64):
    layer, weights = Centroid(model(learnable=True)), torch.rand(3, 4) + 0.5
    weights[0], weights[1, 0] = 0, first
    assert_as_the_formula(layer, [points(layer.manifold, 3, 4), weights], 1e-11, by_kernel=first == 0)


@each("model", HYPERBOLIC)
@pytest.mark.parametrize("kind", [Centroid, FromManifold])
@pytest.mark.parametrize("value", [math.nan, math.inf, 1.0, K**0.5])
def test_a_point_that_is_nan_or_on_the_rim_gives_what_the_formula_does(model, kind, value):
    layer = kind(model())
    x = points(layer.manifold, 3, 4)
    x[0, 0, :-1], x[0, 0, -1] = 0, value
    with mock.patch.object(fused_points, "can_use_kernels", return_value=False):
        expected = layer(x)
    torch.testing.assert_close(layer(x), expected, equal_nan=True)
    assert expected[1:].isfinite().all()


@pytest.mark.parametrize("kind", [partial(Centroid, reducedim=2), FromManifold])
def test_images_have_batched_and_second_derivatives(kind, in_float64):
    layer, x = kind(BALL, dim=1), points(BALL, 2, 3, dim=1).requires_grad_()
    assert torch.autograd.gradcheck(layer, x, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(layer, x, fast_mode=True)
    assert_close(torch.vmap(layer)(x[None])[0], layer(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", [Centroid, FromManifold])
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has removed it")
def test_a_trace_follows_its_input(kind):
    layer, x = kind(LORENTZ), points(LORENTZ, 2, 3)
    assert_close(torch.jit.trace(layer, x[0])(x[1]), layer(x[1]), 1e-6)
