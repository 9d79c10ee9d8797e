"""Two shards against one process. Each test's body runs in both, and compares there."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import riemtorch as rt
from riemtorch.tensors.shards import whole
from riemtorch.tensors.table import attach_manifold
from tests.support.catalogue import (
    DENSE_ONLY,
    OPTIMIZERS,
    VARIANTS,
    assert_close,
    each,
)
from tests.support.parallel_training import (
    ALL,
    DIVIDED,
    FOREIGN,
    NEWTON,
    ROUNDING,
    Model,
    alone,
    assert_same_everywhere,
    optimizer_of,
    own_half,
    sharded,
    train,
)
from tests.support.processes import RANKS


def curvature_is_shared(make, apart):
    def run(share):
        model = rt.constrain(Model(), "table.weight", rt.Lorentz(learnable=True).double())
        (curvature,) = model.table.weight_manifold.parameters()
        if share != ALL:
            fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)), ignored_params={curvature})
        others = [param for param in model.parameters() if param is not curvature]
        groups = [[curvature], others] if apart else [[curvature, *others]]
        optimizers = [make(group) for group in groups[::-1]]
        model.table.register_forward_hook(lambda table, _, rows: rows * table.weight_manifold.k)
        for step in range(3):
            model.zero_grad()
            train(model, optimizers[0], [step], share)
            for optimizer in optimizers[1:]:
                optimizer.step()
        return [whole(param).detach() for param in model.parameters()]

    assert_close(run(own_half()), run(ALL), ROUNDING)


@pytest.mark.parametrize("apart", [False, True], ids=["one-optimizer", "its-own-optimizer"])
def test_torchs_optimizers_average_a_curvature_that_fsdp_ignores(processes, apart):
    processes.run(curvature_is_shared, FOREIGN["torch-adamw"], apart)


@each("make", {"muon": OPTIMIZERS["muon"], "one-block": DENSE_ONLY["psgd-dense"]})
def test_owners_step_their_points_before_a_learned_curvature_moves(processes, make):
    processes.run(curvature_is_shared, make, False)


def shards_reach(expected, make):
    model = sharded(Model())
    optimizer = optimizer_of(make, model)
    assert_close(train(model, optimizer, range(12), own_half()), expected, ROUNDING)
    if make.func is rt.optim.RiemannianAdam:
        assert len(optimizer.state[model.table.weight]["exp_avg"]) == (4, 3)[dist.get_rank()]


@each("make", OPTIMIZERS | DENSE_ONLY | DIVIDED | FOREIGN, slow=VARIANTS)
def test_fsdp2(processes, make):
    processes.run(shards_reach, alone(make), make)


def copies_go_on(expected, make):
    model = sharded(Model())
    optimizer = optimizer_of(make, model)
    train(model, optimizer, range(3), own_half())
    # Of the optimizer alone: FSDP2 refuses to copy a model.
    twin = copy.deepcopy(optimizer, {id(param): param for param in model.parameters()})
    assert_close(train(model, twin, range(3, 6), own_half()), expected, ROUNDING)


@each("make", {"capturable": partial(OPTIMIZERS["muon"], capturable=True), "shampoo": OPTIMIZERS["shampoo"]})
def test_a_copy_of_an_optimizer_has_the_same_owners(processes, make):
    processes.run(copies_go_on, alone(make, 6), make)


def placements_change_nothing(make):
    mesh = init_device_mesh("cpu", (RANKS,))
    for manifold, dtype in [
        (rt.Sphere(), torch.bfloat16),
        (rt.Stiefel(), torch.float64),
        (None, torch.float64),
    ]:
        for placement in (Shard(0), Shard(1), Shard(2), Replicate()):
            single = nn.Parameter((manifold or rt.Euclidean()).random(3, 5, 3, dtype=dtype).detach())
            spread = nn.Parameter(distribute_tensor(single.detach().clone(), mesh, [placement]))
            for param in (single, spread) if manifold else ():
                attach_manifold(param, manifold)
            optimizers = make([single]), make([spread])
            for _ in range(3):
                single.grad = torch.randn_like(single)
                spread.grad = distribute_tensor(single.grad, mesh, [Replicate()])
                for optimizer in optimizers:
                    optimizer.step()
            assert_close(whole(spread), single, 1e-12)


@each("make", OPTIMIZERS | DENSE_ONLY | {"torch-adamw": FOREIGN["torch-adamw"]})
def test_dtensors_cut_along_any_axis(processes, make):
    processes.run(placements_change_nothing, make)


def from_meta_with_a_learned_curvature():
    def build():
        ball = rt.PoincareBall(learnable=True)
        return rt.constrain(nn.Linear(3, 5, bias=False), "weight", ball), ball

    with torch.device("meta"):
        model, ball = build()
    fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)), ignored_params=set(ball.parameters()))
    model.to_empty(device="cpu")
    ball.reset_parameters()
    nn.init.constant_(model.weight, 4.0)
    rt.project_(model)
    assert rt.diagnose(model)[0].constraint_error == 0 < whole(model.weight).norm(dim=1).min() < 1
    optimizer = rt.optim.RiemannianSGD(model.parameters(), lr=1.0)
    (-6 * dist.get_rank() * ball.c).backward()
    optimizer.step()
    assert ball.c > 2
    assert_same_everywhere(ball.c.detach())
    ball.assert_check_point_on_manifold(whole(model.weight))


def test_fsdp2_from_the_meta_device(processes):
    processes.run(from_meta_with_a_learned_curvature)


def faults_and_refusals():
    model = sharded(Model())
    optimizer = rt.optim.RiemannianAdam(model.named_parameters(), nonfinite="raise")
    train(model, optimizer, range(1), own_half())
    if dist.get_rank() == 1:
        model.table.weight.grad.to_local()[0, 0] = math.nan
    with pytest.raises(FloatingPointError, match=r"table\.weight"):
        optimizer.step()
    with pytest.raises(ValueError, match='fit="whiten"'):
        train(model, NEWTON(model.parameters()), range(1), closure="backward")
    with pytest.raises(ValueError, match="calls backward"):
        train(model, rt.optim.PSGD(model.parameters()), range(1), closure="loss")
    with pytest.raises(ValueError, match="same parameters"):
        rt.optim.SOAP([nn.Parameter(torch.ones(3, 2 + dist.get_rank()))], distributed=True)


def test_all_processes_raise_together(processes):
    processes.run(faults_and_refusals)


def a_shard_moves_on_one_rank():
    runs = []
    for moves in (False, True):
        model = sharded(Model())
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
        for step in range(3):
            for param in model.parameters():
                param.grad = torch.ones_like(param)
                if moves and step and dist.get_rank() == 1:  # as FSDP does when it pads the last shard
                    param._local_tensor = param._local_tensor.clone()
            optimizer.step()
        runs.append([param.full_tensor() for param in model.parameters()])
    assert_close(*runs, 0)


def test_ranks_stay_in_step_when_a_shard_moves_on_one_of_them(processes):
    processes.run(a_shard_moves_on_one_rank)
