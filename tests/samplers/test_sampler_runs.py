"""A sampler's record, checkpoints, faults and refusals."""

import copy
import io

import numpy as np
import pytest
import torch

import riemtorch as rt
from riemtorch.samplers import RHMC, RSGLD, SGRHMC
from tests.support.catalogue import SPACES, assert_close, twin
from tests.support.sampling import chains_at, every_sampler

pytestmark = pytest.mark.usefixtures("in_float64")


def mixed_parameters():
    return [SPACES["sphere-complex"].parameter(2), torch.nn.Parameter(torch.randn(3))]


def mixed_density(params):
    return lambda: params[0].real.sum() - params[1].square().sum()


@every_sampler
def test_nothing_is_recorded_during_burn_in(make):
    params = mixed_parameters()
    sampler, closure = make(params), mixed_density(params)
    sampler.step(closure)
    assert (sampler.steps, sampler.log_probs, sampler.acceptance_probs, sampler.rejection_rate) == (
        0,
        [],
        [],
        0,
    )
    sampler.burnin, sampler.n_steps = False, 1
    before, returned, after = closure().item(), sampler.step(closure).item(), closure().item()
    assert sampler.steps == 1
    assert sampler.log_probs == [returned] == [after if make.func is RHMC else before]
    assert len(sampler.acceptance_probs) == (make.func is RHMC)


@every_sampler
def test_a_checkpoint_or_a_copy_resumes_exactly(make):
    params = mixed_parameters()
    sampler, file = make(params, seed=np.int64(5)), io.BytesIO()
    sampler.burnin = False
    sampler.step(mixed_density(params))
    torch.save(sampler.state_dict(), file)
    copied, loaded = copy.deepcopy(sampler), make([twin(params[0]), copy.deepcopy(params[1])], epsilon=9.0)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for one in (sampler, copied, loaded):
        for _ in range(3):
            one.step(mixed_density(one.param_groups[0]["params"]))
        assert all(map(torch.equal, one.param_groups[0]["params"], params))
        assert one.state_dict()["sampler"] == sampler.state_dict()["sampler"]


def test_a_checkpoint_of_something_else_is_refused():
    x = torch.zeros(3, requires_grad=True)
    writer, sampler = SGRHMC([x]), SGRHMC([torch.zeros(4, requires_grad=True)], seed=1)
    writer.step(x.sum)
    before = sampler.state_dict()
    for other, complaint in [(writer, "shape"), (RHMC([x]), "RHMC"), (torch.optim.SGD([x]), "an optimizer")]:
        with pytest.raises(ValueError, match=complaint):
            sampler.load_state_dict(other.state_dict())
    assert sampler.state_dict() == before


@every_sampler
def test_an_exception_in_the_closure_changes_nothing(make):
    params = mixed_parameters()
    sampler, calls = make(params), []
    sampler.step(mixed_density(params))
    sampler.n_steps = 3
    untouched = copy.deepcopy(sampler)

    def failing():
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return mixed_density(params)()

    with pytest.raises(KeyboardInterrupt):
        sampler.step(failing)
    others = untouched.param_groups[0]["params"]
    assert all(map(torch.equal, params, others))
    sampler.step(mixed_density(params))
    untouched.step(mixed_density(others))
    assert all(map(torch.equal, params, others))


def test_rhmc_rejects_a_divergent_chain_alone():
    x = torch.full((2,), 0.5, requires_grad=True)
    sampler = RHMC([x], epsilon=0.01, n_steps=5, chains=2)
    sampler.burnin = False
    sampler.step(lambda: -torch.tensor([1, 1e8]) * x**4)
    assert x[0] != 0.5 and x[1] == 0.5
    assert sampler.acceptance_probs[0][1] == 0 and sampler.rejection_rate == 0.5


@pytest.mark.parametrize("make", [RSGLD, SGRHMC])
def test_a_chain_that_cannot_move_draws_a_warning(make):
    x = torch.ones(2, requires_grad=True)
    sampler, width = make([x], epsilon=1e-3, chains=2), torch.tensor([10, 1e-12])
    sampler.burnin = False
    for _ in range(49):
        sampler.step(lambda: (width - (x - 1).abs()).log())
    with pytest.warns(RuntimeWarning, match="has not moved"):
        sampler.step(lambda: (width - (x - 1).abs()).log())
    assert x[0] != 1 and x[1] == 1 and sampler.n_rejected == 50
    assert np.isfinite(sampler.log_probs).all()


@pytest.mark.parametrize("make", [RSGLD, SGRHMC])
def test_a_start_outside_the_support_goes_back_to_the_last_one(make):
    x = torch.ones(1, requires_grad=True)
    sampler = make([x])
    sampler.step(x.log)
    x.data.fill_(-1)
    sampler.step(x.log)
    assert x == 1


@every_sampler
def test_seeds_frozen_parameters_sparse_gradients_and_autocast(make):
    def draw(seed, sparse=False, autocast=False):
        torch.manual_seed(0)
        table = torch.nn.Embedding(4, 4, sparse=sparse, dtype=torch.float32)
        basis, frozen = SPACES["stiefel"].parameter(dtype=torch.float32), torch.ones(2)
        sampler, global_state = make([table.weight, basis, frozen], seed=seed), torch.get_rng_state()
        with torch.autocast("cpu", enabled=autocast):
            sampler.step(lambda: table(torch.tensor([1, 2])).sum() + basis.sum())
        assert frozen.eq(1).all() and torch.equal(global_state, torch.get_rng_state())
        return torch.cat([table.weight.flatten(), basis.flatten()])

    assert torch.equal(draw(1), draw(1, sparse=True, autocast=True))
    assert torch.equal(draw(None), draw(None))
    assert not torch.equal(draw(1), draw(2))


def test_under_autocast_the_closure_sees_each_new_weight():
    layer, seen = torch.nn.Linear(2, 1, dtype=torch.float32), []

    def closure():
        seen.append(layer(torch.ones(2, dtype=torch.float32)))
        return -seen[-1].float().square().sum()

    with torch.autocast("cpu"):
        RHMC(layer.parameters(), epsilon=0.3).step(closure)
    assert seen[1].dtype == torch.bfloat16 and seen[0] != seen[1]


@every_sampler
def test_bad_input_is_named(make):
    x = torch.zeros(3, requires_grad=True)
    table = rt.constrain(torch.nn.Embedding(2, 3), "weight", rt.Lorentz(learnable=True))
    for params, options, complaint in [
        ([x], {"epsilon": 0}, "epsilon must be"),
        ([x], {"chains": 2}, "first axis of size 2"),
        ([chains_at(rt.Sphere(), count=3)], {"chains": 3}, "before those of a point"),
        ([{"params": [x], "lr": 0.1}], {}, "no option lr"),
        ([x.detach().half().requires_grad_()], {}, "float32 or float64"),
        (table.parameters(), {}, "curvature or scale"),
    ]:
        with pytest.raises((TypeError, ValueError), match=complaint):
            make(params, **options)
    for closure, complaint in [
        (None, "needs a closure"),
        (lambda: 0.0, "real tensor"),
        (lambda: -x, "one number"),
        (lambda: x.sum().detach(), "no gradient"),
        (lambda: x.log().sum(), "not finite at the start"),
    ]:
        with pytest.raises((TypeError, ValueError), match=complaint):
            make([x]).step(closure)
    assert not x.any()


def test_a_start_off_the_manifold_is_projected():
    x = rt.ManifoldParameter(torch.ones(3), rt.Sphere())
    sampler = RHMC([x])
    with pytest.warns(UserWarning, match="projected"):
        sampler.step(x.sum)
    x.data *= 2
    sampler.stabilize()
    assert_close(x.norm(), torch.tensor(1.0))


def test_a_scheduler_is_refused_with_the_way_to_change_the_step():
    sampler = rt.samplers.RSGLD([torch.zeros(3, requires_grad=True)], epsilon=0.1)
    for _ in range(2):
        with pytest.raises(KeyError, match=r"no scheduler.*epsilon"):
            torch.optim.lr_scheduler.StepLR(sampler, 1)
        saved = sampler.state_dict()
        assert [(type(group), group) for group in saved["param_groups"]] == [
            (dict, {"epsilon": 0.1, "params": [0]})
        ]
        sampler.load_state_dict(saved)
