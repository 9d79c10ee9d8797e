"""Autocast, GradScaler and half-precision parameters, in a real network under every optimizer."""

import copy

import pytest
import torch

import riemtorch as rt
from tests.support.catalogue import assert_close, each, every_optimizer, every_sparse_optimizer, state_tensors
from tests.support.small_network import (
    MAIN_OPTIMIZERS,
    Network,
    assert_on_manifolds,
    assert_same_checkpoint,
    batches,
    optimizer_for,
    train,
)

pytestmark = pytest.mark.usefixtures("device")
every_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])


def scaled_step(model, optimizer, scaler, batch, dtype=None, clip=None):
    optimizer.zero_grad()
    with torch.autocast(batch.device.type, dtype, enabled=dtype is not None):
        loss = model(batch)
    scaler.scale(loss).backward()
    if clip is not None:
        scaler.unscale_(optimizer)
        rt.optim.clip_grad_norm_(model.parameters(), clip)
    scaler.step(optimizer)
    scaler.update()


def check_that_scaling_changes_nothing(make, device, sparse):
    model, scaler = Network(sparse), torch.amp.GradScaler(device, growth_interval=2)
    plain, unscaled = copy.deepcopy(model), torch.amp.GradScaler(device, enabled=False)
    optimizer, plain_optimizer = optimizer_for(make, model), optimizer_for(make, plain)
    for batch, clip in zip(batches(5), [None, None, 0.1, 0.1, None], strict=True):
        scaled_step(model, optimizer, scaler, batch, clip=clip)
        scaled_step(plain, plain_optimizer, unscaled, batch, clip=clip)
    assert scaler.get_scale() == 2.0**18
    assert_close(list(model.parameters()), list(plain.parameters()), 0)  # powers of 2 round nothing


@every_optimizer
def test_a_scaled_loss_gives_the_same_steps(make, device):
    check_that_scaling_changes_nothing(make, device, sparse=False)


@every_sparse_optimizer
def test_a_scaled_loss_gives_the_same_sparse_steps(make, device):
    check_that_scaling_changes_nothing(make, device, sparse=True)


@every_sparse_optimizer
@pytest.mark.parametrize("sparse", [False, True])
def test_a_step_that_overflows_leaves_no_trace(make, sparse, device):
    model, tokens = Network(sparse), batches(5)
    runs = []
    for network in (model, copy.deepcopy(model)):
        scaler = torch.amp.GradScaler(device, init_scale=256.0, backoff_factor=2.0**-32)
        runs.append((network, optimizer_for(make, network), scaler))
    _, optimizer, scaler = runs[0]
    for step, batch in enumerate(tokens):
        if step == 2:
            before = copy.deepcopy(optimizer.state_dict())
            scaler.update(2.0**40)
            scaled_step(*runs[0], tokens[0], torch.float16)
            assert scaler.get_scale() == 256
            assert_same_checkpoint(optimizer.state_dict(), before)
        for run in runs:
            scaled_step(*run, batch, torch.float16)
    assert_close(list(model.parameters()), list(runs[1][0].parameters()), 0)
    assert optimizer.state[model.classes]["step"] == 5


def progress(model, start):
    """How far the loss has fallen."""
    tokens = torch.arange(12)
    return start(tokens).item() - model(tokens).item()


@pytest.mark.thinned
@each("make", MAIN_OPTIMIZERS)
@every_half
@pytest.mark.parametrize("sparse", [False, True])
def test_autocast_makes_the_progress_of_float32(make, dtype, sparse, device):
    start, tokens = Network(sparse), batches(20)
    model, wide = copy.deepcopy(start), copy.deepcopy(start)
    scaler = torch.amp.GradScaler(device, init_scale=256.0, enabled=dtype is torch.float16)
    optimizer = optimizer_for(make, model)
    for batch in tokens:
        scaled_step(model, optimizer, scaler, batch, dtype)
    train(wide, optimizer_for(make, wide), tokens)
    assert progress(wide, start) > 0.05
    assert progress(model, start) == pytest.approx(progress(wide, start), rel=0.1)
    assert_on_manifolds(model)


@each("make", MAIN_OPTIMIZERS)
@every_half
def test_a_step_inside_autocast_equals_one_outside(make, dtype, device):
    model = Network()
    other = copy.deepcopy(model)
    inside, outside = optimizer_for(make, model), optimizer_for(make, other)
    for batch in batches(3):
        for network in (model, other):
            network.zero_grad()
            network(batch).backward()
        with torch.autocast(device, dtype):
            inside.step()
        outside.step()
    assert_close(list(model.parameters()), list(other.parameters()), 0)


@pytest.mark.thinned
@each("make", MAIN_OPTIMIZERS)
@every_half
def test_half_parameters_keep_float32_state_and_make_its_progress(make, dtype):
    model, tokens = Network().to(dtype), batches(60)
    wide = copy.deepcopy(model).float()
    for param in filter(lambda param: rt.manifold_of(param) is not None, wide.parameters()):
        param.proj_()
    start, lr = copy.deepcopy(wide), make.keywords["lr"] / 30
    optimizer = optimizer_for(make, model, lr=lr)
    train(model, optimizer, tokens)
    train(wide, optimizer_for(make, wide, lr=lr), tokens)
    assert_on_manifolds(model)
    for param in model.parameters():
        state = state_tensors(optimizer, param)
        assert param.dtype == dtype
        assert {value.dtype for value in state.values()} == {torch.float32}
        assert_close(state["master"].to(dtype), param, torch.finfo(dtype).eps)
        if (manifold := rt.manifold_of(param)) is not None:
            manifold.assert_check_point_on_manifold(state["master"])
    assert progress(model.float(), start) == pytest.approx(progress(wide, start), rel=0.1)
