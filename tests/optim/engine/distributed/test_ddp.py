"""Replicas against one process. Each test's body runs in both, and compares there."""

import copy
import gc
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

import riemtorch as rt
from riemtorch.optim.engine.distributed.sparse import sparse_sum
from tests.support.catalogue import (
    DENSE_ONLY,
    OPTIMIZERS,
    assert_close,
    each,
)
from tests.support.parallel_training import (
    DIVIDED,
    DIVISIBLE,
    FOREIGN,
    NEWTON,
    ROUNDING,
    Model,
    alone,
    assert_same_everywhere,
    optimizer_of,
    own_half,
    state_size,
    train,
)
from tests.support.processes import RANKS


def replicas_reach(expected, make, sparse, closure):
    model = Model(sparse)
    wrapped, optimizer = DistributedDataParallel(model), optimizer_of(make, model)
    torch.manual_seed(dist.get_rank())  # the optimizer must not draw from it
    points = train(wrapped, optimizer, range(12), own_half(), closure)
    assert_same_everywhere(points)
    assert_close(points, expected, ROUNDING)


def assert_replicas_match_one_process(processes, make, sparse=False, closure="none"):
    # One process goes first, so the ranks find its kernels compiled.
    processes.run(replicas_reach, alone(make, 12, sparse, closure), make, sparse, closure)


@each("make", OPTIMIZERS | DENSE_ONLY | DIVIDED | FOREIGN)
def test_ddp(processes, make):
    assert_replicas_match_one_process(processes, make)


@each("make", OPTIMIZERS | DIVIDED | {"torch-sgd": FOREIGN["torch-sgd-foreach"]})
def test_ddp_with_sparse_gradients(processes, make):
    assert_replicas_match_one_process(processes, make, sparse=True)


@pytest.mark.parametrize("closure", ["loss", "backward"])
@each("make", {"newton": NEWTON, "divided": partial(NEWTON, distributed=True), "whiten": OPTIMIZERS["psgd"]})
def test_ddp_with_closures_and_probes(processes, make, closure):
    assert_replicas_match_one_process(processes, make, closure=closure)


def group_is_freed(make, closure):
    model, group = Model(), dist.new_group()
    optimizer = optimizer_of(make, model)
    train(DistributedDataParallel(model, process_group=group), optimizer, range(2), own_half(), closure)
    reference = weakref.ref(group)
    gc.collect()
    dist.barrier()  # no rank closes its connections while another still reads from them
    dist.destroy_process_group(group)
    del group
    assert reference() is None


@each("make", OPTIMIZERS | {"newton": NEWTON, "torch-adamw": FOREIGN["torch-adamw"]})
def test_no_optimizer_keeps_the_group_of_a_wrapper_alive(processes, make):
    processes.run(group_is_freed, make, "loss" if make is NEWTON else "none")


def zero_redundancy_reaches(expected, make):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = Model()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), make.func, **make.keywords)
    assert_close(train(DistributedDataParallel(model), optimizer, range(12), own_half()), expected, ROUNDING)


@each("make", {"torch": FOREIGN["torch-adamw"], "ours": OPTIMIZERS["adam"]})
def test_a_zero_redundancy_optimizer_retracts_once(processes, make):
    processes.run(zero_redundancy_reaches, alone(make), make)


def division_changes_nothing(make, expected):
    model = Model()
    points = train(model, optimizer_of(partial(make, distributed=True), model), range(12))
    assert_same_everywhere(points)
    assert_close(points, expected, 1e-12)


@each("make", DIVISIBLE)
def test_a_divided_optimizer_takes_the_steps_of_one(processes, make):
    processes.run(division_changes_nothing, make, alone(make))


def state_is_halved(make):
    params = [nn.Parameter(torch.randn(shape)) for shape in [(40, 40), *[(16, 16)] * 9, (8, 30), (30,)]]
    divided, single = make(params, distributed=True), make(params)
    for param in params:
        param.grad = torch.ones_like(param)
    divided.step()
    assert state_size(divided) / state_size(single) == pytest.approx(1 / RANKS, abs=0.04)


@each("make", {name: OPTIMIZERS[name] for name in ("psgd", "shampoo", "soap")})
def test_each_process_keeps_its_share_of_the_state(processes, make):
    processes.run(state_is_halved, make)


def test_distributed_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        rt.optim.Shampoo([nn.Parameter(torch.ones(3))], distributed=True)


def without_sparse_reduction(expected, make, closure, own_hook):
    """Gloo under NCCL's name, and with its refusal."""
    all_reduce = dist.all_reduce

    def dense_only(tensor, *args, **kwargs):
        assert not tensor.is_sparse
        return all_reduce(tensor, *args, **kwargs)

    with (
        mock.patch.object(dist, "get_backend_config", lambda _: "cpu:nccl"),
        mock.patch.object(dist, "all_reduce", dense_only),
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers,
    ):
        if own_hook:
            wrapped = DistributedDataParallel(model := Model(True))
            wrapped.register_comm_hook(None, noop_hook)
            train(wrapped, optimizer_of(make, model), range(2), own_half())
        else:
            replicas_reach(expected, make, True, closure)
            plain = DistributedDataParallel(nn.Embedding(3, 1, sparse=True))
            for _ in range(2):  # a copy needs a hook of its own
                before = gathers.call_count
                plain(torch.tensor([dist.get_rank()])).sum().backward()
                assert plain.module.weight.grad.to_dense().flatten().tolist() == [0.5, 0.5, 0]
                assert gathers.call_count > before
                plain.zero_grad()
                plain = copy.deepcopy(plain)
        assert bool(gathers.call_count) != own_hook


@pytest.mark.parametrize(
    ("name", "closure", "own_hook"), [("adam", "none", False), ("psgd", "loss", False), ("sgd", "none", True)]
)
def test_ddp_with_sparse_gradients_where_they_cannot_be_reduced(processes, name, closure, own_hook):
    expected = alone(OPTIMIZERS[name], 12, True, closure)
    processes.run(without_sparse_reduction, expected, OPTIMIZERS[name], closure, own_hook)


def sums_lists_of_other_lengths():
    own = [torch.zeros(3, 2), torch.tensor([[1.0, 2], [0, 0], [3, 4]])]
    assert_close(sparse_sum(own[dist.get_rank()].to_sparse(1), None).to_dense(), own[1], 0)
    assert not sparse_sum(own[0].to_sparse(1), None).values().numel()


def test_a_sparse_sum_takes_empty_gradients(processes):
    processes.run(sums_lists_of_other_lengths)
