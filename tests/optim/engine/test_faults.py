"""Gradients that are not finite or are huge, and steps that are too long."""

import copy
import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import riemtorch as rt
from tests.support.catalogue import (
    DENSE_ONLY,
    OPTIMIZERS,
    SPACES,
    Operations,
    assert_close,
    each,
    every_optimizer,
    every_space,
    every_sparse_optimizer,
    sparse_rows,
    state_tensors,
    step_with,
    twin,
)

KINDS = each(
    "space", {name: SPACES[name] for name in ("euclidean", "sphere", "ball", "lorentz", "stiefel", "spd")}
)
POINTWISE = each(
    "make", {name: make for name, make in OPTIMIZERS.items() if name.startswith(("sgd", "adam"))}
)
quietly = pytest.mark.filterwarnings("ignore:.*points skipped")


def warmed_up(make, params, steps=3):
    optimizer = make(params)
    for _ in range(steps):
        step_with(optimizer, params, [0.1 * torch.randn_like(param) for param in params])
    return optimizer


def snapshot(optimizer, param):
    return {
        name: value.clone()
        for name, value in (state_tensors(optimizer, param) | {"x": param.detach()}).items()
    }


def spoiled(param, value, row=1):
    gradient = 0.1 * torch.randn_like(param)
    gradient[row : row + 1].view(-1)[-1] = value
    return gradient


@KINDS
@every_optimizer
@pytest.mark.parametrize("value", [math.nan, -math.inf, 1e30])
def test_a_faulty_point_keeps_its_value_and_state_while_the_others_move(make, space, value):
    x = space.parameter(7, dtype=torch.float32)
    optimizer = warmed_up(make, [x])
    before = snapshot(optimizer, x)
    with pytest.warns(RuntimeWarning, match="parameter 0 of group 0.*skipped at 1 of its steps"):
        step_with(optimizer, [x], [spoiled(x, value)])
    after = snapshot(optimizer, x)
    for name, old in before.items():
        assert after[name].isfinite().all()
        if name == "x" or any(part in name for part in ("exp_avg", "momentum", "accumulator")):
            assert torch.equal(after[name][1], old[1]), name
    assert (x != before["x"]).reshape(7, -1).any(1).tolist() == [True, False, *[True] * 5]
    assert optimizer.skipped_steps(x) == 1


@pytest.mark.thinned
@quietly
@KINDS
@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_parameter_with_no_good_point_keeps_all_its_state(make, space, dtype):
    params = [space.parameter(3, dtype=dtype) for _ in range(2)]
    optimizer = warmed_up(lambda params: make([{"params": params[:1]}, {"params": params[1:]}]), params)
    before = snapshot(optimizer, params[0])
    step_with(optimizer, params, [torch.full_like(params[0], math.nan), 0.1 * torch.randn_like(params[1])])
    assert_close(snapshot(optimizer, params[0]), before, 0)
    assert list(map(optimizer.skipped_steps, params)) == [1, 0]


@quietly
@KINDS
@POINTWISE
def test_the_other_points_step_as_if_nothing_had_happened(make, space):
    x = space.parameter(40)
    optimizer = warmed_up(make, [x])
    other = copy.deepcopy(optimizer)
    (y,), gradient = other.param_groups[0]["params"], spoiled(x, math.nan, row=33)
    step_with(optimizer, [x], [gradient])
    step_with(other, [y], [gradient.nan_to_num(0)])
    rows = torch.arange(40) != 33
    for name, value in snapshot(other, y).items():
        assert torch.equal(snapshot(optimizer, x)[name][rows], value[rows])


@quietly
@every_sparse_optimizer
def test_one_bad_duplicate_skips_its_sparse_row(make):
    x = SPACES["lorentz"].parameter(9)
    optimizer, values = make([x]), 0.1 * torch.randn(4, 5, dtype=torch.float64)
    step_with(optimizer, [x], [sparse_rows([2, 5, 2, 7], values, x.shape)])
    before, values[2, 0] = x.detach().clone(), math.inf
    step_with(optimizer, [x], [sparse_rows([2, 5, 2, 7], values, x.shape)])
    assert (x != before).any(1).nonzero().flatten().tolist() == [5, 7]
    assert optimizer.skipped_steps(x) == 1


@pytest.mark.thinned
@quietly
@KINDS
@every_optimizer
@pytest.mark.parametrize("at", [0, 3], ids=["first-step", "later"])
def test_masks_and_kernels_agree_with_branches(make, space, at):
    """Under a dispatch mode nothing branches on values, as on a GPU."""
    params = [space.parameter(4), space.parameter(4)]
    gradients = [[0.1 * torch.randn_like(param) for param in params] for _ in range(6)]
    gradients[at][1] = spoiled(params[1], math.nan)
    results = []
    for context, options in [(nullcontext(), {}), (Operations(), {"fused": False})]:
        twins = list(map(twin, params))
        optimizer = make([{"params": twins, **options}])
        with context:
            for each_step in gradients:
                step_with(optimizer, twins, each_step)
        results.append(twins)
        assert list(map(optimizer.skipped_steps, twins)) == [0, 1]
    assert_close(*results, 1e-9)


def test_a_skip_on_a_device_is_reported_later_without_waiting(device):
    x = SPACES["sphere"].parameter(4)
    optimizer = warmed_up(OPTIMIZERS["adam-unfused"], [x])
    with Operations() as operations, pytest.warns(RuntimeWarning, match="skipped at 1 of"):
        for step in range(200):
            step_with(optimizer, [x], [spoiled(x, 0 if step else math.nan)])
    assert "_local_scalar_dense" not in operations.names


def test_a_run_that_stays_stuck_keeps_warning():
    params = [SPACES["sphere"].parameter(4) for _ in range(3)]
    optimizer = rt.optim.RiemannianAdam([(f"w{i}", param) for i, param in enumerate(params)])
    with pytest.warns(RuntimeWarning, match="'w0'.*2 more parameters") as caught:
        for _ in range(120):
            step_with(optimizer, params, [spoiled(param, math.nan) for param in params])
    assert [str(warning.message).split(" at ")[1].split()[0] for warning in caught] == ["1", "10", "100"]


@every_optimizer
@pytest.mark.parametrize("culprit", ["plain", "sphere"])
def test_raise_names_the_parameter_and_changes_nothing(make, culprit):
    named = {"sphere": SPACES["sphere"].parameter(3), "plain": nn.Parameter(torch.randn(4, 3).double())}
    params = list(named.values())
    optimizer = warmed_up(
        lambda _: make([{"params": [pair]} for pair in named.items()], nonfinite="raise"), params
    )
    before = copy.deepcopy([params, optimizer.state_dict()["state"]])
    with pytest.raises(FloatingPointError, match=f"'{culprit}'"):
        step_with(
            optimizer, params, [spoiled(p, math.inf if name == culprit else 0) for name, p in named.items()]
        )
    assert_close([params, optimizer.state_dict()["state"]], before, 0)


@pytest.mark.parametrize("fused", [None, False])
def test_plain_parameters_follow_torch_unless_asked(fused):
    params = [nn.Parameter(torch.ones(3)) for _ in range(3)]
    gradient = torch.tensor([1, math.nan, 1e30])
    step_with(torch.optim.Adam(params[:1]), params[:1], [gradient])
    step_with(rt.optim.RiemannianAdam(params[1:2], fused=fused), params[1:2], [gradient])
    torch.testing.assert_close(params[1], params[0], equal_nan=True)
    with pytest.warns(RuntimeWarning, match="skipped"):
        step_with(rt.optim.RiemannianAdam(params[2:], fused=fused, nonfinite="skip"), params[2:], [gradient])
    assert params[2].tolist() == pytest.approx([0.999, 1, 1])


@quietly
@every_optimizer
def test_a_nan_loss_spares_a_learned_curvature(make):
    ball = rt.PoincareBall(learnable=True)
    x = rt.ManifoldParameter(ball.random(4, 3))
    optimizer, before = make([x, *ball.parameters()]), x.detach().clone()
    (math.nan * ball.dist0(x).sum()).backward()
    optimizer.step()
    assert ball.c.item() == pytest.approx(1)
    assert_close(x, before, 1e-6)


def assert_recovers(make, space, dtype, upset):
    """After the upset all is finite, and descent toward known points comes nearer by 30% or by a distance of 1."""
    manifold, target = space.manifold, space.random(3, dtype=dtype)
    x = rt.ManifoldParameter(manifold.retr(target, space.tangent(target, 0.3)).detach(), manifold)
    in_factors = isinstance(manifold, rt.FixedRank | rt.PSDFixedRank)
    optimizer, geodesic = make([x]), manifold._has_origin and space.defines("dist2") and not in_factors

    def gap():
        if geodesic:  # near the ball's boundary the ambient distance hardly changes
            return manifold.dist2(x, target).sum()
        return (space.invariant(x) - space.invariant(target)).abs().square().sum()

    def descend(count):
        for _ in range(count):
            optimizer.zero_grad()
            gap().backward()
            optimizer.step()

    upset(optimizer, x, descend)
    manifold.assert_check_point_on_manifold(x)
    assert all(value.isfinite().all() for value in state_tensors(optimizer, x).values())
    if upset is huge_lr and (
        manifold._is_flat or in_factors or (isinstance(manifold, rt.Stereographic) and manifold.k >= 0)
    ):
        return  # nothing bounds their coordinates, so the points may now be 1e16 away
    start = gap().sqrt().item()
    for _ in range(60):
        descend(5)
        if gap().sqrt() < max(0.7 * start, start - 1, 0.05):
            return
    pytest.fail(
        f"the gap went from {start} to {gap().sqrt().item()}, with {optimizer.skipped_steps(x)} skips"
    )


def huge_gradient(optimizer, x, descend):
    for _ in range(2):
        step_with(optimizer, [x], [1e30 * torch.randn_like(x)])
        descend(1)


def huge_lr(optimizer, x, descend):
    group = optimizer.param_groups[0]
    lr, group["lr"] = group["lr"], 1e3
    descend(20)
    group["lr"] = lr


UPSETS = pytest.mark.parametrize("upset", [huge_gradient, huge_lr])


@pytest.mark.thinned
@quietly
@UPSETS
@every_space
@each("make", {name: OPTIMIZERS[name] for name in ("sgd", "adam", "adam-unfused", "psgd")})
def test_training_goes_on_in_every_space(make, space, upset):
    assert_recovers(make, space, torch.float32, upset)


@pytest.mark.thinned
@quietly
@UPSETS
@each("space", {name: SPACES[name] for name in ("lorentz", "stiefel", "ball")})
@each("make", OPTIMIZERS | DENSE_ONLY)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_training_goes_on_under_every_optimizer(make, space, upset, dtype):
    assert_recovers(make, space, dtype, upset)


@each("space", {name: space for name, space in SPACES.items() if space.manifold.compact})
def test_float32_points_do_not_drift(space):
    """`benchmarks/drift.py` takes 100,000 steps. Drift that grew even as their root would pass 1e-5 from here."""
    x = space.parameter(3, dtype=torch.float32)
    optimizer = warmed_up(OPTIMIZERS["adam"], [x], steps=500)
    assert rt.diagnose(optimizer)[0].constraint_error < 1e-5 / math.sqrt(100_000 / 500)


@quietly
@pytest.mark.parametrize("kind", [rt.optim.RiemannianSGD, torch.optim.SGD])
def test_a_diagnosis_has_names_manifolds_errors_and_skips(kind):
    model = rt.constrain(nn.Linear(3, 4), "weight", rt.Sphere())
    optimizer, params = kind(model.parameters()), list(model.parameters())
    step_with(optimizer, params, [spoiled(param, math.nan) for param in params])
    model.weight.data[0] = torch.tensor([0, 0.75, 0])
    assert rt.diagnose(model, optimizer) == [
        ("weight", model.weight.manifold, 0.25, 1),
        ("bias", None, math.inf, 0),
    ]
    assert [row.name for row in rt.diagnose(optimizer)] == [
        "parameter 0 of group 0",
        "parameter 1 of group 0",
    ]
    with pytest.raises(TypeError, match="a module, an optimizer or both"):
        rt.diagnose(model.parameters())


@every_space
def test_a_diagnosis_tells_points_from_others(space):
    x = space.parameter(3, dtype=torch.float32)
    assert rt.diagnose(nn.ParameterList([x]))[0].constraint_error < 1e-5
    x.data.normal_(std=9)
    assert (
        rt.diagnose(nn.ParameterList([x]))[0].constraint_error < 1e-5
    ) == space.manifold.check_point_on_manifold(x)


@quietly
def test_kfacs_factors_leave_out_a_pass_with_a_skipped_point():
    layer = rt.constrain(nn.Linear(6, 4), "weight", rt.Sphere())
    optimizer = rt.optim.KFAC(layer)
    for spike in (0, 1e17):
        before = snapshot(optimizer, layer.weight)
        optimizer.zero_grad()
        outputs = layer(torch.randn(8, 6))
        (outputs.square().mean() + spike * outputs[:, 0].mean()).backward()
        optimizer.step()
    assert torch.equal(optimizer.state[layer.weight]["outputs_factor"], before["outputs_factor"])


def test_a_huge_hessian_product_is_no_part_of_a_newton_fit():
    x = SPACES["sphere"].parameter(4, dtype=torch.float32)
    optimizer = rt.optim.PSGD([x], fit="newton")
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step(lambda: x.sum() + 1e30 * (x[0] - x[0].detach()).square().sum())
    assert optimizer.state[x]["gain"] > 1e-2


@quietly
@pytest.mark.parametrize("manifold", [rt.SymmetricPositiveDefinite(), rt.Euclidean()], ids=str)
def test_float16_points_do_not_overflow(manifold):
    x = rt.ManifoldParameter(torch.eye(2, dtype=torch.float16), manifold)
    optimizer = rt.optim.RiemannianAdam([x], lr=1e3)
    for _ in range(80):
        step_with(optimizer, [x], [-torch.eye(2, dtype=torch.float16)])
    assert 5e3 < x.max() < math.inf
