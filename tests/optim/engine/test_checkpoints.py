"""What every optimizer's checkpoint promises, in a real network."""

import copy
import io

import pytest
import torch

import riemtorch as rt
from tests.support.catalogue import assert_close, each, every_optimizer, state_tensors
from tests.support.small_network import (
    ALL_OPTIMIZERS,
    MAIN_OPTIMIZERS,
    Network,
    assert_on_manifolds,
    assert_same_checkpoint,
    batches,
    optimizer_for,
    train,
)


def trained(make, model, steps=3):
    optimizer = optimizer_for(make, model)
    train(model, optimizer, batches(steps))
    return model, optimizer


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resumed(make, model, optimizer, device=None):
    other = Network().to(device, model.classes.dtype)
    other_optimizer = optimizer_for(make, other, lr=123.0)
    other.load_state_dict(through_a_file(model.state_dict()))
    other_optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    return other, other_optimizer


def leaves(value):
    if type(value) is dict:
        value = [*value, *value.values()]
    return [leaf for item in value for leaf in leaves(item)] if type(value) in (list, tuple) else [value]


@every_optimizer
def test_a_checkpoint_holds_only_tensors_and_plain_data(make):
    checkpoint = trained(make, Network().bfloat16())[1].state_dict()
    assert set(map(type, leaves(checkpoint))) <= {torch.Tensor, int, float, bool, str, type(None)}
    (group,) = checkpoint["param_groups"]
    assert group["format_version"] == (2 if group["rule"] == "KFAC" else 1)


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("steps", [pytest.param(0, marks=pytest.mark.slow), 7])
def test_resuming_a_network_is_exact(make, dtype, steps, device):
    model, optimizer = trained(make, Network().to(dtype), steps)
    other, other_optimizer = resumed(make, model, optimizer)
    tokens = batches(5)  # past the tenth step, at which preconditioners are refreshed
    train(model, optimizer, tokens)
    train(other, other_optimizer, tokens)
    assert_close(list(other.parameters()), list(model.parameters()), 0)
    assert_same_checkpoint(other_optimizer.state_dict(), optimizer.state_dict())


@every_optimizer
def test_loading_shares_no_memory_with_the_checkpoint(make):
    model, optimizer = trained(make, Network())
    before = copy.deepcopy(checkpoint := optimizer.state_dict())
    other = copy.deepcopy(model)
    other_optimizer = optimizer_for(make, other)
    other_optimizer.load_state_dict(checkpoint)
    train(other, other_optimizer, batches(1))
    assert_same_checkpoint(checkpoint, before)


@every_optimizer
def test_state_is_loaded_onto_the_device_of_its_parameter(make):
    model, optimizer = trained(make, Network().bfloat16())
    other = Network().bfloat16()
    for module in other.modules():  # `to` would make new parameters, since the device's type differs
        for name, param in list(module.named_parameters(recurse=False)):
            labels = [param.manifold] if hasattr(param, "manifold") else []
            setattr(module, name, type(param)(param.detach().to("meta"), *labels))
    other_optimizer = optimizer_for(make, other)
    other_optimizer.load_state_dict(optimizer.state_dict())
    for param, moved in zip(model.parameters(), other.parameters(), strict=True):
        expected = {name: value.to("meta") for name, value in state_tensors(optimizer, param).items()}
        torch.testing.assert_close(state_tensors(other_optimizer, moved), expected)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@every_optimizer
@pytest.mark.parametrize(("home", "away"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_resuming_across_devices(make, home, away):
    model, optimizer = trained(make, rt.project_(Network().to(home, torch.float64)))
    visitor = resumed(make, model, optimizer, away)
    returned = resumed(make, *visitor, home)
    tokens = batches(3)
    for run in ((model, optimizer), visitor, returned):
        train(*run, tokens)
    assert_close(list(returned[0].parameters()), list(model.parameters()), 0)
    assert_on_manifolds(visitor[0])
    # The devices round differently, and the loss is in float32.
    assert_close([param.to(home) for param in visitor[0].parameters()], list(model.parameters()), 1e-4)


def of_another_optimizer(make):
    name = "adam" if make is MAIN_OPTIMIZERS["lamb"] else "lamb"  # their state has the same names
    return trained(MAIN_OPTIMIZERS[name], Network())[1].state_dict()


def of_torch(make):
    return torch.optim.Adam([torch.nn.Parameter(p.detach()) for p in Network().parameters()]).state_dict()


def of_another_shape(make):
    return trained(make, Network(width=5))[1].state_dict()


def of_fewer_parameters(make):
    model = Network()
    model.head.bias = None
    return trained(make, model)[1].state_dict()


def of_a_newer_format(make):
    checkpoint = trained(make, Network())[1].state_dict()
    checkpoint["param_groups"][0]["format_version"] += 1
    return checkpoint


@pytest.mark.thinned
@each("make", {name: make for name, make in ALL_OPTIMIZERS.items() if name != "sgd"})  # which has no state
@pytest.mark.parametrize(
    ("foreign", "message"),
    [
        (of_another_optimizer, "written by riemtorch's (LAMB|Adam)"),
        (of_torch, "another library"),
        (of_another_shape, "another shape|other layers"),
        (of_fewer_parameters, r"groups of \[5\]"),
        (of_a_newer_format, "format_version [23]"),
    ],
)
def test_a_refused_checkpoint_leaves_the_run_as_it_was(make, foreign, message):
    model, optimizer = trained(make, Network())
    undisturbed, tokens = copy.deepcopy((model, optimizer)), batches(2)
    checkpoint = foreign(make)
    checkpoint["param_groups"][0]["lr"] = 5.0
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint)
    assert_same_checkpoint(optimizer.state_dict(), undisturbed[1].state_dict())
    train(model, optimizer, tokens)
    train(*undisturbed, tokens)
    assert_close(list(model.parameters()), list(undisturbed[0].parameters()), 0)
