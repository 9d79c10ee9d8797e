"""Bad input is named, and nothing has changed when it is."""

import copy
import warnings

import pytest
import torch
from torch import nn

import riemtorch as rt
from tests.support.catalogue import (
    SPACES,
    assert_close,
    every_optimizer,
    every_sparse_optimizer,
    sparse_rows,
    state_tensors,
    step_with,
)

Adam, SGD = rt.optim.RiemannianAdam, rt.optim.RiemannianSGD


def plain():
    return nn.Parameter(torch.ones(3, 2))


@pytest.mark.parametrize(
    ("kind", "option", "value"),
    [
        (Adam, "lr", -1.0),
        (Adam, "lr", float("nan")),
        (Adam, "lr", "0.1"),
        (Adam, "betas", (0.9, 1.0)),
        (Adam, "betas", 0.9),
        (Adam, "eps", -1e-8),
        (Adam, "amsgrad", "no"),
        (Adam, "stabilize", 0),
        (Adam, "stabilize", 2.5),
        (SGD, "weight_decay", -0.1),
        (SGD, "momentum", -0.5),
        (SGD, "nesterov", True),
    ],
)
def test_invalid_options(kind, option, value):
    with pytest.raises(ValueError, match=option):
        kind([plain()], **{option: value})
    with pytest.raises(ValueError, match=option):
        kind([{"params": [plain()], option: value}])
    optimizer = kind([plain()])
    with pytest.raises(ValueError, match=option):
        optimizer.add_param_group({"params": [plain()], option: value})
    assert len(optimizer.param_groups) == len(optimizer.state) == 1


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("momentum", "no option momentum"),
        ("foreach", "no option foreach"),
        ("weight_decy", "did you mean weight_decay"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(option, message):
    with pytest.raises(ValueError, match=message):
        Adam([{"params": [plain()], option: 0.5}])


def test_unfit_parameters_are_named():
    with pytest.raises(TypeError, match=r"'counts'.*int64.*floating"):
        Adam([("weight", plain()), ("counts", torch.ones(2, dtype=torch.long))])
    with pytest.raises(TypeError, match="resolve_conj"):
        Adam([nn.Parameter(torch.ones(2, dtype=torch.cfloat).conj())])
    foreign = plain()
    foreign.manifold = object()
    with pytest.raises(TypeError, match=r"parameter 1 of group 0.*another library"):
        Adam([plain(), foreign])
    with pytest.raises(ValueError, match=r"twice"), pytest.warns(UserWarning, match="duplicate"):
        Adam([plain()] * 2)


def cut_points(optimizer, param):
    param.grad = param.grad.to_sparse()


def index_out_of_range(optimizer, param):
    param.grad = sparse_rows([1, 3], param.grad[:2], param.shape)


def negative_index(optimizer, param):
    param.grad = sparse_rows([-1], param.grad[:1], param.shape)


def negative_lr(optimizer, param):
    optimizer.param_groups[1]["lr"] = -1


def nan_start(optimizer, param):
    param.data[0] = torch.nan


@every_sparse_optimizer
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (cut_points, ValueError, "'table'.*cuts through.*dense"),
        (index_out_of_range, IndexError, "'table'.*out of range"),
        (negative_index, IndexError, "'table'.*out of range"),
        (negative_lr, ValueError, "group 1: lr"),
        (nan_start, ValueError, "'table'.*NaN"),
    ],
)
def test_a_refused_step_changes_nothing(make, spoil, error, message):
    first, table = plain(), SPACES["sphere"].parameter(3)
    optimizer = make([{"params": [("first", first)]}, {"params": [("table", table)]}])
    first.grad, table.grad = torch.ones_like(first), torch.ones_like(table)
    spoil(optimizer, table)
    before = copy.deepcopy(state_tensors(optimizer, first))
    with pytest.raises(error, match=message):
        optimizer.step()
    assert torch.equal(first, plain())
    assert optimizer.state[first]["step"] == 0
    assert_close(state_tensors(optimizer, first), before, 0)


def test_insisting_on_a_kernel_that_does_not_exist():
    param = SPACES["grassmann"].parameter()
    with pytest.raises(ValueError, match=r"fused=True.*Grassmann.*fused=None"):
        step_with(Adam([param], fused=True), [param], [torch.ones_like(param)])


@every_optimizer
@pytest.mark.parametrize("name", ["sphere", "ball", "lorentz", "grassmann"])
def test_a_start_off_the_manifold_is_projected_with_one_warning(make, name):
    space = SPACES[name]
    param = space.parameter(3)
    optimizer = make([("weight", param)], lr=0.0)
    nn.init.normal_(param, std=3)
    expected = space.manifold.projx(param.detach())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # torch's own first jvp calls it.
        warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")
        for _ in range(3):
            step_with(optimizer, [param], [torch.ones_like(param)])
    assert len(caught) == 1
    assert "'weight'" in str(caught[0].message)
    assert_close(param, expected)


def test_changing_the_manifold_during_a_run():
    layer = nn.Linear(3, 2, bias=False)
    optimizer = Adam(layer.parameters())
    step_with(optimizer, [layer.weight], [torch.ones(2, 3)])
    rt.constrain(layer, "weight", rt.Sphere())
    with pytest.raises(ValueError, match="new optimizer"):
        optimizer.step()
    del optimizer.state[layer.weight]
    optimizer.step()
    rt.Sphere().assert_check_point_on_manifold(layer.weight)


def newer():
    checkpoint = Adam([plain()]).state_dict()
    checkpoint["param_groups"][0]["format_version"] += 1
    return checkpoint


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        (lambda: SGD([plain()]).state_dict(), "written by riemtorch's SGD"),
        (lambda: torch.optim.Adam([plain()]).state_dict(), "another library"),
        (lambda: Adam([nn.Parameter(torch.ones(4))]).state_dict(), r"exp_avg of shape \(3, 2\)"),
        (lambda: Adam([plain(), plain()]).state_dict(), r"groups of \[2\]"),
        (newer, "upgrade"),
    ],
)
def test_a_refused_checkpoint_changes_nothing(checkpoint, message):
    param = plain()
    optimizer = Adam([param], lr=0.5)
    step_with(optimizer, [param], [torch.ones_like(param)])
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint())
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    assert_close(optimizer.state_dict()["state"], before["state"], 0)
