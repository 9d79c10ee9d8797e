"""State that several processes hold is saved and resumed."""

import copy
import io
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.nn.parallel import DistributedDataParallel

from tests.support.catalogue import (
    DENSE_ONLY,
    OPTIMIZERS,
    assert_close,
    each,
)
from tests.support.parallel_training import (
    ALL,
    DAMPENED,
    DIVIDED,
    FOREIGN,
    ROUNDING,
    Model,
    optimizer_of,
    own_half,
    sharded,
    state_size,
    train,
)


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


# Momentum alone, statistics, blocks of two parameters, and one block, which leaves a process with nothing.
OWNED = {
    name: (OPTIMIZERS | DENSE_ONLY)[name] for name in ("muon", "soap", "kfac", "psgd-dense", "adam-unfused")
}


def trained(make, steps=3):
    model = sharded(Model())
    optimizer = optimizer_of(make, model)
    train(model, optimizer, range(steps), own_half())
    return model, optimizer


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def full_state_dicts(make):
    model, optimizer = trained(make)
    everywhere, on_rank_0 = (
        through_a_file(
            get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True, cpu_offload=only))
        )
        for only in (False, True)
    )
    expected = train(model, optimizer, range(3, 6), own_half())
    for (weights, state), broadcast in [(copy.deepcopy(everywhere), False), (on_rank_0, True)]:
        other, resumed = trained(make, 0)
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
        set_model_state_dict(other, weights, options=options)
        set_optimizer_state_dict(other, resumed, state, options=options)
        assert state_size(resumed) == state_size(optimizer)
        assert_close(train(other, resumed, range(3, 6), own_half()), expected, 0)
    single = optimizer_of(make, other := Model())
    set_state_dict(other, single, model_state_dict=everywhere[0], optim_state_dict=everywhere[1])
    assert_close(train(other, single, range(3, 6)), expected, ROUNDING)


@each("make", OWNED)
def test_a_full_state_dict_under_fsdp2_is_whole(processes, make):
    processes.run(full_state_dicts, make)


def other_routes(make, folder):
    model, optimizer = trained(make)
    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    weights = copy.deepcopy(model.state_dict())
    dcp.save({"optimizer": optimizer}, checkpoint_id=folder / "stateful")
    dcp.async_save(get_state_dict(model, optimizer, options=flat)[1], checkpoint_id=folder / "flat").result()
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        own_file = through_a_file(optimizer.state_dict(), weights_only=False)
    expected = train(model, optimizer, range(3, 6), own_half())

    def from_flat(other, resumed):
        state = get_state_dict(other, resumed, options=flat)[1]
        dcp.load(state, checkpoint_id=folder / "flat")
        set_state_dict(other, resumed, model_state_dict=weights, optim_state_dict=state, options=flat)

    for load in (
        lambda _, resumed: dcp.load({"optimizer": resumed}, checkpoint_id=folder / "stateful"),
        lambda _, resumed: resumed.load_state_dict(own_file),
        from_flat,
    ):
        other, resumed = trained(make, 0)
        other.load_state_dict(weights)
        load(other, resumed)
        assert_close(train(other, resumed, range(3, 6), own_half()), expected, 0)


@each("make", OWNED, slow=["soap", "psgd-dense", "adam-unfused"])
def test_shares_resume_from_a_file_each_and_from_flat_and_stateful_checkpoints(processes, tmp_path, make):
    processes.run(other_routes, make, tmp_path)


def a_share_alone(make):
    model, optimizer = trained(make)
    single = optimizer_of(make, Model())
    if dist.get_rank() == 0:  # which must not wait for the other
        with pytest.warns(UserWarning, match="consolidate_state_dict"):
            share = through_a_file(copy.deepcopy(optimizer.state_dict()))
        with pytest.raises(ValueError, match="consolidate_state_dict"):
            single.load_state_dict(share)
    share = get_state_dict(model, optimizer)[1] if dist.get_rank() == 0 else {}
    options, (other, resumed) = (
        StateDictOptions(full_state_dict=True, broadcast_from_rank0=True),
        trained(make, 0),
    )
    with pytest.raises(ValueError, match="consolidate_state_dict") if dist.get_rank() else nullcontext():
        set_optimizer_state_dict(other, resumed, share, options=options)

    optimizer.consolidate_state_dict(to=1)
    if dist.get_rank() == 1:
        with warnings.catch_warnings(action="error"):
            single.load_state_dict(through_a_file(optimizer.state_dict()))
        reference = optimizer_of(make, other := Model())
        train(other, reference, range(3))
        assert_close(single.state_dict()["state"], reference.state_dict()["state"], ROUNDING)
    train(model, optimizer, [3], own_half())
    with pytest.raises(ValueError, match="consolidate_state_dict"):
        single.load_state_dict(optimizer.state_dict())


@each("make", {name: OWNED[name] for name in ("muon", "kfac")})
def test_a_share_alone_warns_when_it_is_saved_and_is_refused_when_it_is_loaded(processes, make):
    processes.run(a_share_alone, make)


def resumes_on_shards(make, folder, expected):
    assert_close(resume(make, folder, sharded(Model()), own_half()), expected, ROUNDING)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@each("make", OWNED)
def test_a_checkpoint_of_one_process_resumes_under_fsdp2(processes, tmp_path, make):
    optimizer = optimizer_of(make, model := Model())
    train(model, optimizer, range(5))
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=tmp_path)
    processes.run(resumes_on_shards, make, tmp_path, train(model, optimizer, range(5, 12)))
