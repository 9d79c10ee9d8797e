"""The maps between features and points."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional

import riemtorch as rt
from riemtorch.nn import (
    Centroid,
    FromManifold,
    HyperbolicActivation,
    HyperbolicResidual,
    LorentzMultiheadAttention,
    ToManifold,
)
from tests.support.catalogue import assert_close, each
from tests.support.hyperbolic_layers import MODELS, K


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
