"""Two processes against one. Each test's body runs in both, and compares there."""

import copy
import math
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from catalogue import (
    DENSE_ONLY,
    OPTIMIZERS,
    VARIANTS,
    assert_close,
    each,
    kfac,
)
from processes import RANKS
from torch import distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import riemtorch as rt
from riemtorch.optim.engine.distributed.sparse import sparse_sum
from riemtorch.tensors.shards import whole

NEWTON = partial(rt.optim.PSGD, fit="newton")
DIVISIBLE = {
    name: make
    for name, make in (OPTIMIZERS | DENSE_ONLY).items()
    if name.startswith(("psgd", "shampoo", "soap"))
}
DIVIDED = {
    f"{name}-divided": partial(OPTIMIZERS[name], distributed=True) for name in ("psgd", "shampoo", "soap")
}
DAMPENED = {"sgd-dampened": partial(OPTIMIZERS["sgd"], momentum=0.9, dampening=0.5)}  # its first step differs
FOREIGN = {
    "torch-adamw": partial(torch.optim.AdamW, lr=0.03),
    "torch-adamw-fused": partial(torch.optim.AdamW, lr=0.03, fused=True),
    "torch-sgd-foreach": partial(torch.optim.SGD, lr=0.03, momentum=0.9, foreach=True),
}
# Roots and eigenvectors of nearly singular statistics magnify the rounding of a sum taken in another order.
ROUNDING = 1e-6
ALL = slice(None)


class Model(nn.Module):
    """Rows that divide unevenly, a matrix that a shard cuts, equal matrices that stack, and a single row."""

    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(1)
        self.table = nn.Embedding(7, 4, sparse=sparse)
        self.layers = nn.Sequential(
            *(m for _ in range(4) for m in (nn.Linear(4, 4), nn.Tanh())), nn.Linear(4, 1)
        )
        self.double()
        rt.constrain(self.table, "weight", rt.Lorentz())
        for index, manifold in [(0, rt.Stiefel()), (2, rt.Stiefel()), (8, rt.Sphere())]:
            rt.constrain(self.layers[index], "weight", manifold)

    def forward(self, rows, noise):
        return self.layers(self.table(rows) + noise[:, 1:]).squeeze(1).sub(noise[:, 0]).square().mean()


def optimizer_of(make, model):
    if make.func is kfac:
        return make(model)
    return make(model.named_parameters())


def train(model, optimizer, steps, share=ALL, closure="none"):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        rows, noise = (
            torch.randint(7, (32,), generator=generator),
            torch.randn(32, 5, generator=generator).double(),
        )

        def loss(rows=rows[share], noise=noise[share]):
            optimizer.zero_grad()
            if share == ALL and not isinstance(optimizer, rt.optim.KFAC):
                # Summed as two processes do: SOAP's bases for repeated eigenvalues depend on the last bit.
                value = sum(model(rows[rank::RANKS], noise[rank::RANKS]) / RANKS for rank in range(RANKS))
            else:
                value = model(rows, noise)
            if closure != "loss":
                value.backward()
            return value

        optimizer.step(loss) if closure != "none" else (loss(), optimizer.step())
    return [whole(param).detach() for param in model.parameters()]


def own_half():
    return slice(dist.get_rank(), None, RANKS)


def alone(make, steps=12, sparse=False, closure="none"):
    model, make = (
        Model(sparse),
        partial(make.func, **{k: v for k, v in make.keywords.items() if k != "distributed"}),
    )
    return train(model, optimizer_of(make, model), range(steps), closure=closure)


def assert_same_everywhere(tensors):
    everyone = [None] * RANKS
    dist.all_gather_object(everyone, tensors)
    assert_close(*everyone, 0)


def sharded(model):
    mesh = init_device_mesh("cpu", (RANKS,))
    for layer in model.layers[::2]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def state_size(optimizer):
    return sum(v.numel() for state in optimizer.state.values() for v in state.values() if torch.is_tensor(v))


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


def zero_redundancy_reaches(expected, make):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = Model()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), make.func, **make.keywords)
    assert_close(train(DistributedDataParallel(model), optimizer, range(12), own_half()), expected, ROUNDING)


@each("make", {"torch": FOREIGN["torch-adamw"], "ours": OPTIMIZERS["adam"]})
def test_a_zero_redundancy_optimizer_retracts_once(processes, make):
    processes.run(zero_redundancy_reaches, alone(make), make)


def curvature_is_shared(apart):
    def run(share):
        model = rt.constrain(Model(), "table.weight", rt.Lorentz(learnable=True).double())
        (curvature,) = model.table.weight_manifold.parameters()
        if share != ALL:
            fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)), ignored_params={curvature})
        others = [param for param in model.parameters() if param is not curvature]
        groups = [[curvature], others] if apart else [[curvature, *others]]
        optimizers = [torch.optim.AdamW(group, lr=0.03) for group in groups[::-1]]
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
    processes.run(curvature_is_shared, apart)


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


def shards_reach(expected, make):
    model = sharded(Model())
    optimizer = optimizer_of(make, model)
    assert_close(train(model, optimizer, range(12), own_half()), expected, ROUNDING)
    if make.func is rt.optim.RiemannianAdam:
        assert len(optimizer.state[model.table.weight]["exp_avg"]) == (4, 3)[dist.get_rank()]


@each("make", OPTIMIZERS | DENSE_ONLY | DIVIDED | FOREIGN, slow=VARIANTS)
def test_fsdp2(processes, make):
    processes.run(shards_reach, alone(make), make)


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
            single.manifold = spread.manifold = manifold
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


def save(make, folder, shard):
    model = sharded(Model()) if shard else DistributedDataParallel(Model())
    optimizer = optimizer_of(make, model)
    train(model, optimizer, range(5), own_half())
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder
    )
    expected = train(model, optimizer, range(5, 12), own_half())
    model = sharded(Model()) if shard else DistributedDataParallel(Model())
    assert_close(resume(make, folder, model, own_half()), expected, 0)
    if dist.get_rank() == 0:
        torch.save(expected, folder / "expected")


def resume(make, folder, model, share):
    optimizer = optimizer_of(make, model)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return train(model, optimizer, range(5, 12), share)


@pytest.mark.thinned
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("shard", [True, False], ids=["fsdp2", "ddp"])
@each(
    "make",
    {name: make for name, make in OPTIMIZERS.items() if "-" not in name} | DIVIDED | DAMPENED | FOREIGN,
)
def test_a_checkpoint_of_two_processes_resumes_on_two_and_on_one(processes, tmp_path, make, shard):
    processes.run(save, make, tmp_path, shard)
    single = partial(
        make.func, **{name: value for name, value in make.keywords.items() if name != "distributed"}
    )
    assert_close(resume(single, tmp_path, Model(), ALL), torch.load(tmp_path / "expected"), ROUNDING)


def consolidation(make):
    model = Model()
    optimizer = optimizer_of(make, model)
    train(model, optimizer, range(5))
    others = [copy.deepcopy(model) for _ in range(2)]
    single = optimizer_of(partial(make, distributed=False), others[0])
    with pytest.raises(ValueError, match="consolidate_state_dict"):
        single.load_state_dict(optimizer.state_dict())
    full = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    weights, share = get_state_dict(
        model, optimizer, options=StateDictOptions(full_state_dict=True, cpu_offload=True)
    )
    with pytest.raises(ValueError, match="consolidate_state_dict"):
        set_state_dict(
            others[1],
            optimizer_of(make, others[1]),
            model_state_dict=weights,
            optim_state_dict=share,
            options=full,
        )
    optimizer.consolidate_state_dict(to=1)
    stored = [optimizer.state_dict()]
    dist.broadcast_object_list(stored, src=1)
    divided = optimizer_of(make, others[1])
    single.load_state_dict(stored[0])
    divided.load_state_dict(stored[0])
    assert state_size(divided) == state_size(optimizer) < state_size(single)
    expected = train(model, optimizer, range(5, 9))
    assert_close(train(others[0], single, range(5, 9)), expected, 1e-12)
    assert_close(train(others[1], divided, range(5, 9)), expected, 0)


@each("make", DIVIDED)
def test_a_consolidated_state_dict_is_whole(processes, make):
    processes.run(consolidation, make)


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


def test_distributed_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        rt.optim.Shampoo([nn.Parameter(torch.ones(3))], distributed=True)


@pytest.mark.parametrize("flatten", [False, True])
@each("make", {name: OPTIMIZERS[name] for name in ("adam", "soap", "kfac")})
def test_torchs_state_dicts_resume_after_a_layer_is_unfrozen(make, flatten):
    def build():
        model = Model()
        model.layers[2].requires_grad_(False)
        optimizer = optimizer_of(make, model)
        return model.requires_grad_(True), optimizer

    (model, optimizer), options = build(), StateDictOptions(flatten_optimizer_state_dict=flatten)
    train(model, optimizer, range(3))
    weights, state = copy.deepcopy(get_state_dict(model, optimizer, options=options))
    other, resumed = build()
    assert get_state_dict(other, resumed, options=options)[1].keys() == state.keys()
    set_state_dict(other, resumed, model_state_dict=weights, optim_state_dict=state, options=options)
    assert_close(train(other, resumed, range(3, 6)), train(model, optimizer, range(3, 6)), 0)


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
