"""Dropout, activations, convolution and attention on points."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from riemtorch.nn import (
    HyperbolicActivation,
    HyperbolicDropout,
    LorentzConv2d,
    LorentzMultiheadAttention,
)
from tests.support.catalogue import assert_close
from tests.support.hyperbolic_layers import (
    BALL,
    LORENTZ,
    assert_valid,
    lift,
    plain_attention,
    plain_convolution,
    points,
    scattered,
)
from tests.support.layer_training import gradients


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
