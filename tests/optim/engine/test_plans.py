"""A step reuses the last one's plan. Whatever a user changes in between must be noticed."""

import gc
import importlib
import weakref
from functools import partial

import pytest
import torch
from torch import nn

import riemtorch as rt
from tests.support.catalogue import SPACES, assert_close, each, sparse_rows, step_with, twin


def replace_moment(optimizer, param):
    optimizer.state[param]["exp_avg"] = torch.zeros_like(param)


def swap_moment_memory(optimizer, param):
    optimizer.state[param]["exp_avg"].data = torch.zeros_like(param)


def swap_memory(optimizer, param):
    param.data = param.data.roll(1, 0)


def transpose_memory(optimizer, param):
    param.data = param.data.mT.contiguous().mT


def cast(optimizer, param):
    param.data, param.grad = param.data.float(), None
    param.grad = torch.ones_like(param)


def replace_parameter(optimizer, param):
    optimizer.param_groups[0]["params"][1] = twin(param)


CHANGES = {
    "moment": replace_moment,
    "moment's memory": swap_moment_memory,
    "count": lambda optimizer, param: optimizer.state[param].update(step=50),
    "state": lambda optimizer, param: optimizer.state.pop(param),
    "all state": lambda optimizer, param: optimizer.state.clear(),
    "memory": swap_memory,
    "strides": transpose_memory,
    "dtype": cast,
    "parameter": replace_parameter,
    "no gradient": lambda optimizer, param: setattr(param, "grad", None),
    "strided gradient": lambda optimizer, param: setattr(param, "grad", param.grad.mT.contiguous().mT),
    "sparse gradient": lambda optimizer, param: setattr(param, "grad", param.grad.to_sparse(1)),
    "betas": lambda optimizer, param: optimizer.param_groups[0].update(betas=(0.5, 0.6), weight_decay=0.1),
    "amsgrad": lambda optimizer, param: optimizer.param_groups[0].update(amsgrad=True),
}


@each("change", CHANGES)
@pytest.mark.parametrize("name", ["euclidean-vectors", "sphere", "stiefel"])
@each("make", {"kernels": rt.optim.RiemannianAdam, "torch": partial(rt.optim.RiemannianAdam, fused=False)})
def test_a_kept_plan_gives_what_a_new_one_does(make, name, change):
    results = []
    for replan in (False, True):
        torch.manual_seed(0)
        optimizer = make([SPACES[name].parameter(4) for _ in range(3)], lr=0.1)
        params = optimizer.param_groups[0]["params"]
        for step in range(5):
            for param in params:
                param.grad = torch.randn_like(param)
            if step == 3:
                change(optimizer, params[1])
            if replan:
                optimizer.close()
            optimizer.step()
        results.append(params)
    assert_close(*results, 0)


def test_the_plan_outlasts_a_schedule_and_new_gradient_tensors():
    params = [nn.Parameter(torch.ones(3)), SPACES["stiefel"].parameter()]
    optimizer, plans = rt.optim.RiemannianAdam(params), set()
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 9)
    for _ in range(5):
        optimizer.zero_grad()
        sum(param.sum() for param in params).backward()
        optimizer.step()
        schedule.step()
        plans.update(optimizer._plans.values())
    assert len(plans) == 1


def test_state_is_freed_with_the_optimizer_and_no_collector():
    params = [nn.Parameter(torch.ones(3)), SPACES["grassmann"].parameter()]
    optimizer = rt.optim.RiemannianAdam(params)
    step_with(optimizer, params, list(map(torch.ones_like, params)))
    moments = [weakref.ref(optimizer.state[param]["exp_avg"]) for param in params]
    gc.disable()
    try:
        del optimizer
        assert [moment() for moment in moments] == [None, None]
    finally:
        gc.enable()


def test_a_retraction_that_raises_leaves_the_momentum(monkeypatch):
    param = rt.ManifoldParameter(rt.Stiefel(retraction="polar").random(4, 2))
    optimizer = rt.optim.RiemannianAdam([param])
    monkeypatch.setattr(param.manifold, "retr_transp", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        step_with(optimizer, [param], [torch.ones(4, 2)])
    assert not optimizer.state[param]["exp_avg"].any()


@pytest.mark.parametrize("fused", [False, True])
def test_parameters_that_overlap_each_take_their_step(fused):
    memory = torch.ones(6)
    params = [nn.Parameter(memory[:4]), nn.Parameter(torch.ones(4))]
    optimizer = rt.optim.RiemannianSGD(params, lr=0.25, fused=fused)
    params[1].data = memory[2:]
    step_with(optimizer, params, torch.ones(2, 4))
    assert memory.tolist() == [0.75, 0.75, 0.5, 0.5, 0.75, 0.75]


@pytest.mark.parametrize("where", ["pre", "post"])
@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_hooks_and_the_profiler_see_each_step_once(where):
    param, calls = nn.Parameter(torch.ones(3)), []
    optimizer = rt.optim.SparseRiemannianSGD([param])
    own = getattr(optimizer, f"register_step_{where}_hook")
    for register in (
        own,
        getattr(importlib.import_module("torch.optim.optimizer"), f"register_optimizer_step_{where}_hook"),
    ):
        with register(lambda *_: calls.append(where)):
            step_with(optimizer, [param], [torch.ones(3)])
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert calls == [where, where]
    assert [event.name for event in profile.events()].count("Optimizer.step#SparseRiemannianSGD.step") == 1


@each("change", {name: CHANGES[name] for name in ("moment", "moment's memory", "state", "memory", "strides")})
def test_a_kept_plan_notices_changes_to_a_sparse_table(change):
    results = []
    for fused in (None, False):
        torch.manual_seed(0)
        table = SPACES["sphere"].parameter(40)
        optimizer = rt.optim.RiemannianAdam([table], lr=0.1, fused=fused)
        for step, count in enumerate((3, 0, 30, 2, 90)):
            table.grad = sparse_rows(torch.randint(40, (count,)), torch.randn(count, 5).double(), table.shape)
            if step == 3:
                change(optimizer, table)
            optimizer.step()
        results.append(table)
    assert_close(*results)
