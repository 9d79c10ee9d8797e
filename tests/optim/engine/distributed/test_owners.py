"""Four processes, in a row and on a grid, send each parameter to one owner."""

import copy
import math
import warnings
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import riemtorch as rt
from benchmarks.fsdp import measure
from riemtorch.optim.engine import RuleOptimizer
from riemtorch.optim.engine.distributed import backend
from riemtorch.tensors.shards import is_sharded, whole
from riemtorch.tensors.table import attach_manifold
from tests.support.catalogue import DENSE_ONLY, OPTIMIZERS, assert_close, each
from tests.support.parallel_training import ROUNDING, Model, alone, optimizer_of, state_size, train
from tests.support.processes import Processes

LAYOUTS = [
    [Shard(0)],
    [Shard(1)],
    [Replicate(), Shard(0)],
    [Shard(1), Replicate()],
    [Shard(0), Shard(1)],
    [Shard(0), Shard(0)],
    [Replicate(), Replicate()],
]
# Even, uneven and empty shards; matrices that stack; four dtypes.
PARAMETERS = [
    *[(rt.Stiefel(), (5, 3), torch.float64)] * 3,
    (None, (8, 4), torch.float64),
    (None, (1, 7), torch.float64),
    (None, (3, 3), torch.bfloat16),
    (None, (5, 2), torch.float32),
    (None, (3, 2), torch.complex128),
    (None, (0, 3), torch.float64),
]
_MESHES = {}


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    processes = Processes(tmp_path_factory, 4)
    yield processes
    processes.stop()


def mesh_of(ndim):
    if ndim not in _MESHES:
        _MESHES[ndim] = init_device_mesh("cpu", [(4,), (2, 2)][ndim - 1], mesh_dim_names=("dp", "tp")[:ndim])
    return _MESHES[ndim]


def total(count):
    counts = torch.tensor(count)
    dist.all_reduce(counts)
    return counts.item()


def step_alike(make, singles, spreads):
    """The second parameter misses a step, and the first has a gradient that is not finite at another."""
    single, spread = make(singles), make(spreads)
    for step in range(4):
        for i, (one, other) in enumerate(zip(singles, spreads, strict=True)):
            one.grad = other.grad = None
            if (i, step) != (1, 1):
                one.grad = other_grad = torch.randn_like(one) * (math.nan if (i, step) == (0, 2) else 1)
                if is_sharded(other):
                    layout = other.device_mesh, other.placements
                    other_grad = distribute_tensor(one.grad, *layout, src_data_rank=None)
                other.grad = other_grad.clone()
        for optimizer in (single, spread):
            with pytest.warns(RuntimeWarning, match="skipped at 1") if step == 2 else nullcontext():
                optimizer.step()
    assert_close(list(map(whole, spreads)), singles, 1e-12)
    if isinstance(spread, RuleOptimizer):
        assert [spread.skipped_steps(param) for param in spreads] == [1] + [0] * (len(spreads) - 1)
    return single, spread


def layouts_change_nothing(make, round_size):
    for placements in LAYOUTS:
        singles, spreads = [], []
        for manifold, shape, dtype in PARAMETERS:
            value = (
                manifold.random(shape, dtype=dtype).detach() if manifold else torch.randn(shape, dtype=dtype)
            )
            mesh = mesh_of(len(placements))
            singles.append(nn.Parameter(value.clone()))
            spreads.append(nn.Parameter(distribute_tensor(value, mesh, placements, src_data_rank=None)))
            singles[-1].manifold = spreads[-1].manifold = manifold
        with mock.patch.object(backend, "_ROUND_SIZE", round_size):
            single, spread = step_alike(make, singles, spreads)
        if spread.rule.uses_frames:
            copies = 4 if placements == LAYOUTS[-1] else 1
            assert total(state_size(spread)) == copies * state_size(single)


@pytest.mark.thinned
@pytest.mark.parametrize("round_size", [2**27, 1], ids=["one-round", "many-rounds"])
@each(
    "make",
    {name: (OPTIMIZERS | DENSE_ONLY)[name] for name in ("adam-unfused", "muon", "psgd-xmat")}
    | {"psgd-unfused": partial(OPTIMIZERS["psgd"], fused=False)},  # a kernel rounds in another way
)
def test_any_layout_takes_the_steps_of_one_process(four, make, round_size):
    four.run(layouts_change_nothing, make, round_size)


def foreign_layouts_change_nothing(make):
    """More matrices than ranks, and stacks that leave some ranks with none."""
    spaces = [*[(rt.Stiefel(), (5, 3))] * 5, (rt.Lorentz(), (1, 6)), (rt.SymmetricPositiveDefinite(), (3, 3))]
    for placements in LAYOUTS[:5]:
        singles, spreads, mesh = [], [], mesh_of(len(placements))
        for manifold, shape in spaces:
            value = manifold.random(shape, dtype=torch.float64).detach()
            singles.append(nn.Parameter(value.clone()))
            spreads.append(nn.Parameter(distribute_tensor(value, mesh, placements, src_data_rank=None)))
            attach_manifold(singles[-1], manifold)
            attach_manifold(spreads[-1], manifold)
        step_alike(make, singles, spreads)


def test_torchs_optimizers_send_a_cut_point_to_one_owner(four):
    four.run(foreign_layouts_change_nothing, partial(torch.optim.AdamW, lr=0.03, weight_decay=0.1))


def beside_tensor_parallelism(make):
    """FSDP2 interleaves the first weight's shards, and puts the second on a smaller mesh. The scalar is on none."""
    mesh = mesh_of(2)
    single = nn.Sequential(nn.Linear(3, 8, bias=False), nn.Linear(8, 3)).double()
    single.scale = nn.Parameter(torch.tensor(1.0, dtype=torch.float64))
    model = copy.deepcopy(single)
    model[0].weight = nn.Parameter(
        distribute_tensor(single[0].weight.detach().clone(), mesh["tp"], [Shard(0)])
    )
    fully_shard(model, mesh=mesh["dp"], ignored_params={model.scale})
    params = [[net[0].weight, *net[1].parameters(), net.scale] for net in (single, model)]
    params[0][0].manifold = params[1][0].manifold = rt.Stiefel()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the first step projects the weight
        step_alike(make, *params)


@each("make", {"muon": OPTIMIZERS["muon"], "one-block": DENSE_ONLY["psgd-dense"]})
def test_fsdp2_beside_tensor_parallelism(four, make):
    four.run(beside_tensor_parallelism, make)


def hybrid_run(make, folder, expected):
    def build(ndim):
        model = fully_shard(Model(), mesh=mesh_of(ndim))
        return model, optimizer_of(make, model)

    (model, optimizer), share = build(2), slice(dist.get_rank(), None, 4)
    train(model, optimizer, range(3), share)
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)
    full = StateDictOptions(full_state_dict=True)
    weights, state = copy.deepcopy(get_state_dict(model, optimizer, options=full))
    assert_close(train(model, optimizer, range(3, 6), share), expected, ROUNDING)

    model, optimizer = build(1)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state, options=full)
    assert_close(train(model, optimizer, range(3, 6), share), expected, ROUNDING)

    model, optimizer = build(1)
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    assert_close(train(model, optimizer, range(3, 6), share), expected, ROUNDING)


@each("make", {"kfac": OPTIMIZERS["kfac"], "psgd-divided": partial(OPTIMIZERS["psgd"], distributed=True)})
def test_hsdp_trains_as_one_process_and_resumes_on_another_mesh(four, tmp_path, make):
    four.run(hybrid_run, make, tmp_path, alone(make, 6))


def bytes_fall(case, trips):
    (two, _), (four, difference) = (measure(case, mesh, 8, 16) for mesh in (mesh_of(2)["tp"], mesh_of(1)))
    assert difference < 1e-9
    for counts, ranks in [(two, 2), (four, 4)]:
        assert counts.traffic == pytest.approx(trips * (ranks - 1) / ranks**2, rel=0.02)
    assert four.state == pytest.approx(two.state / 2, rel=0.01)  # torch's step counts are everywhere
    assert four.temporary < 0.7 * two.temporary


@each("case, trips", {"muon": ("Muon", 3), "soap": ("SOAP", 3), "torch": ("torch's AdamW on Stiefel", 6)})
def test_traffic_state_and_memory_fall_with_the_ranks(four, case, trips):
    """A point and a gradient go to the owner, and a point comes back. torch's optimizers need that twice."""
    four.run(bytes_fall, case, trips)
