"""The CPU kernel of PSGD's default step against the torch operations that define it."""

import copy
import math

import pytest
import torch
from torch import nn

import riemtorch as rt
from riemtorch.optim import PSGD
from riemtorch.optim.engine import Clock
from riemtorch.optim.psgd import bounded
from tests.support.catalogue import Operations, assert_close, each, step_with

SHAPES = [(), (1,), (7,), (5, 5), (19, 3), (4, 37), (6, 1, 4), (5, 4, 3, 3), (40, 2, 2), (1, 9), (300, 11)]
OPTIONS = {
    "defaults": {},
    "no-momentum": {"momentum": 0, "maximize": True, "weight_decay": 0.3},
    "of-momentum": {"whiten": "momentum", "weight_decay": 0.3, "decoupled_weight_decay": False},
    "diagonal": {"max_dense_size": 5, "initial_scale": 3.0, "damping": 0.1},
    "clipped": {"max_rms": 0.2, "max_step": 0.01, "bound_decay": 0.5},
    "unclipped": {"max_rms": math.inf, "update_hold_steps": 1, "update_decay": 0.2},
}


def both(options, dtype, gradients):
    results = []
    for fused in (True, False):
        torch.manual_seed(1)
        params = [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in SHAPES]
        optimizer = PSGD(params, 0.05, fused=fused, **options)
        for own in gradients:
            step_with(optimizer, params, own)
        results.append(params)
    return results


@each("options", OPTIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 2e-5)])
def test_the_kernel_takes_the_steps_of_torch_operations(options, dtype, tolerance):
    scales = [0, 1e-3, 1e-3, 1, 1, 0, 1, 0.1, 0.1, 0.1]
    assert any(bounded.rotates_long_factors(Clock(step, False, 0)) for step in range(2, 11))
    gradients = [[scale * torch.randn(shape, dtype=dtype) for shape in SHAPES] for scale in scales]
    for own in gradients:
        own[4][3] = own[2][1] = 0  # rows that must stay put
        own[3] = own[3].T
    gradients[2][5] = None
    assert_close(*both(options, dtype, gradients), tolerance)


def test_balancing_changes_no_step(monkeypatch):
    gradients = [[torch.randn(shape).double() for shape in SHAPES] for _ in range(5)]
    expected, _ = both({}, torch.float64, gradients)
    monkeypatch.setattr("riemtorch.optim.psgd.kron.BALANCE_PROBABILITY", 1.0)
    assert_close(both({}, torch.float64, gradients)[0], expected)
    optimizer = PSGD(expected[4:5], fused=True)
    step_with(optimizer, expected[4:5], gradients[0][4:5])
    assert_close(*(optimizer.state[expected[4]][name].abs().max() for name in ("q0", "q1")))


@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_a_fault_spreads_as_in_torch_but_spares_the_factors(fault):
    param = nn.Parameter(torch.zeros(4, 3))
    optimizer = PSGD([param], fused=True)
    step_with(optimizer, [param], [torch.randn(4, 3)])
    before = copy.deepcopy(optimizer.state[param])
    step_with(optimizer, [param], [torch.randn(4, 3).index_fill(1, torch.tensor(1), fault)])
    assert param.isnan().all()
    assert all(optimizer.state[param][name].equal(before[name]) for name in ("q0", "q1", "gain"))


def test_the_default_step_is_the_kernels_and_does_not_depend_on_the_threads():
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            torch.manual_seed(0)
            params = [nn.Parameter(torch.randn(shape)) for shape in SHAPES]
            optimizer = PSGD(params)
            for _ in range(3):
                step_with(optimizer, params, list(map(torch.randn_like, params)))
            with Operations() as operations:
                optimizer.step()
            assert not [name for name in operations.names if "record_function" not in name]
            results.append(params)
    finally:
        torch.set_num_threads(threads)
    assert_close(*results, 1e-6)


def test_replaced_memory_is_followed():
    params = [nn.Parameter(torch.ones(4, 3)) for _ in range(2)]
    optimizers = [PSGD([param]) for param in params]
    for gradient in torch.randn(4, 4, 3):
        for optimizer, param in zip(optimizers, params, strict=True):
            step_with(optimizer, [param], [gradient])
        params[0].data = params[0].data.clone()
        optimizers[0].state[params[0]]["q0"] = optimizers[0].state[params[0]]["q0"].clone()
    assert params[0].equal(params[1])


@each(
    "param,options",
    {
        "manifold": (rt.ManifoldParameter(rt.Sphere().random(3)), {}),
        "half": (nn.Parameter(torch.ones(3).bfloat16()), {}),
        "triangular": (nn.Parameter(torch.ones(3)), {"update": "triangular"}),
    },
)
def test_insisting_on_the_kernel_raises_where_there_is_none(param, options):
    with pytest.raises(ValueError, match="fused=True"):
        step_with(PSGD([param], fused=True, **options), [param], [torch.ones_like(param)])
