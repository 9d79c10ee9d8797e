"""KFAC takes the same steps however the loss is scaled."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from riemtorch.optim import KFAC
from tests.support.catalogue import assert_close
from tests.support.small_network import Network, batches
from tests.support.stored_networks import NETWORKS, stored_network, train_stored_network


def run(start, tokens, factor=1.0, scaler=None, clip=None, parts=1):
    model = copy.deepcopy(start)
    optimizer = KFAC(model, weight_decay=0.1, inverse_frequency=3)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for batch in tokens:
        optimizer.zero_grad()
        for part in batch.chunk(parts):
            scores = model.head(model.hidden(model.table(part)).tanh()) @ model.classes
            scaler.scale(factor * nn.functional.cross_entropy(scores, part % 3) / parts).backward()
        if clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        scaler.step(optimizer)
        scaler.update()
    return list(model.parameters())


@pytest.mark.usefixtures("in_float64")
@pytest.mark.parametrize("factor", [1e-8, 1e-4, 16, 1e4])
@pytest.mark.parametrize("parts", [1, 2])
def test_a_factor_on_the_loss_changes_nothing(factor, parts):
    start, tokens = Network(), batches(10)
    assert_close(run(start, tokens, factor, parts=parts), run(start, tokens), 1e-8)


@pytest.mark.usefixtures("in_float64")
def test_a_factor_on_the_loss_changes_nothing_while_only_the_bias_is_trained():
    start, inputs, biases = nn.Linear(4, 3), torch.randn(16, 4), []
    for factor in (1, 1e-3):
        layer = copy.deepcopy(start)
        optimizer = KFAC(layer)
        layer.weight.requires_grad_(False)
        for _ in range(5):
            optimizer.zero_grad()
            (factor * (layer(inputs) - 5).square().mean()).backward()
            optimizer.step()
        biases.append(layer.bias.detach())
    assert_close(*biases, 1e-8)
    assert (biases[0] > start.bias).all()


@pytest.mark.parametrize("clip", [None, 0.1])
def test_a_scale_that_is_no_power_of_two_changes_nothing(clip):
    start, tokens = Network().double(), batches(10)
    for param in (start.table.weight, start.hidden.weight, start.classes):
        param.proj_()
    scaler = torch.amp.GradScaler("cpu", init_scale=1000.0, growth_factor=3.0, growth_interval=2)
    # The scaler's reciprocal is in float32.
    assert_close(run(start, tokens, scaler=scaler, clip=clip, parts=2), run(start, tokens, clip=clip), 1e-6)


def test_a_scale_whose_square_overflows_changes_nothing():
    start, tokens = Network(), batches(10)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**90, growth_interval=2)
    assert_close(run(start, tokens, scaler=scaler, parts=2), run(start, tokens, parts=2), 0)


@pytest.mark.parametrize("first", [0.0, 1e-6])
def test_a_first_batch_with_hardly_any_gradient_does_not_stall_the_run(first):
    layer, inputs = nn.Linear(4, 2), torch.randn(64, 4)
    truth, optimizer = torch.randn(2, 4) / 2, KFAC(layer)
    for step in range(200):
        optimizer.zero_grad()
        ((1 if step else first) * (layer(inputs) - inputs @ truth.T).square().mean()).backward()
        optimizer.step()
    assert (layer.weight - truth).abs().max() < 0.02


def test_a_checkpoint_with_no_unit_keeps_its_own_in_an_optimizer_that_has_run():
    case = NETWORKS["kfac"]
    model, optimizer = stored_network("KFAC", case["options"])
    train_stored_network(model, optimizer, case["batches"])
    assert optimizer.rule.first_unit != 1
    model.load_state_dict(case["model"])
    optimizer.load_state_dict(case["checkpoint"])
    train_stored_network(model, optimizer, case["batches"])
    assert optimizer.rule.first_unit == 1
    assert_close(dict(model.state_dict()), case["next_model"], 1e-9)


def test_a_full_state_dict_with_no_unit_clears_that_of_an_optimizer_that_has_run():
    case, full = NETWORKS["kfac"], StateDictOptions(full_state_dict=True)
    model, optimizer = stored_network("KFAC", case["options"])
    optimizer.load_state_dict(case["checkpoint"])
    saved = get_optimizer_state_dict(model, optimizer, options=full)
    model, optimizer = stored_network("KFAC", case["options"])
    train_stored_network(model, optimizer, case["batches"])
    assert optimizer.rule.first_unit is not None
    set_optimizer_state_dict(model, optimizer, saved, options=full)
    assert optimizer.rule.first_unit is None
