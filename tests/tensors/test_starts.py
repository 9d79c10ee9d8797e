"""Where a parameter starts, or starts again."""

import copy

import pytest
import torch
from torch import nn

import riemtorch as rt
from tests.support.catalogue import (
    OPTIMIZERS,
    SPACES,
    Operations,
    assert_close,
    each,
    every_built_in_space,
    step_with,
)

BALL = rt.PoincareBall()


def by_constrain(values, manifold):
    return rt.constrain(nn.Embedding.from_pretrained(values, freeze=False), "weight", manifold).weight


def by_a_step(values, manifold):
    x = rt.ManifoldParameter(values, manifold)
    step_with(rt.optim.RiemannianSGD([x]), [x], [torch.zeros_like(x)])
    return x


PROJECTIONS = {
    "constrain": by_constrain,
    "projx": lambda values, manifold: rt.ManifoldParameter(manifold.projx(values), manifold),
    "proj_": lambda values, manifold: rt.ManifoldParameter(values, manifold).proj_(),
    "first step": by_a_step,
}


@each("start", PROJECTIONS)
@each(
    "manifold",
    {
        "ball": BALL,
        "exact": rt.PoincareBallExact(3.0),
        "learned": rt.Stereographic(-2.0, learnable=True),
        "product": rt.ProductManifold((BALL, 10)),
    },
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.filterwarnings("ignore:.*is projected onto")
def test_a_projected_start_moves_at_the_pace_of_lr(start, manifold, dtype):
    values = torch.cat([3 * torch.randn(20, 10), nn.functional.normalize(torch.randn(20, 10))]).to(dtype)
    x = start(values * 1.0001, manifold)
    optimizer, distances = rt.optim.RiemannianAdam([x], lr=1e-3), []
    for _ in range(51):
        optimizer.zero_grad()
        manifold.dist(x, torch.zeros_like(x)).sum().backward()
        optimizer.step()
        distances.append(manifold.dist(x.detach().double(), torch.zeros_like(x).double()))
    assert_close((distances[0] - distances[-1]) / 0.05, torch.ones(40).double(), 0.05)


def test_projx_leaves_far_points_and_a_step_still_reaches_them():
    far = BALL.retr(torch.zeros(50, 4), 5 * nn.functional.normalize(torch.randn(50, 4)))
    assert BALL.dist0(far).min() > 13
    assert_close(BALL.projx(far), far, 2e-7)


def load(layer, values):
    layer.load_state_dict({"weight": values})


CHANGES = {
    "loaded": load,
    "initialised": lambda layer, values: nn.init.zeros_(layer.weight).detach().add_(values),
    "new data": lambda layer, values: setattr(layer.weight, "data", values),
}
STEPPERS = {name: OPTIMIZERS[name] for name in ("adam", "adam-unfused", "psgd", "kfac")}
STEPPERS |= {"lbfgs": rt.optim.RiemannianLBFGS, "rsgld": rt.samplers.RSGLD}


@pytest.mark.thinned(times=2)
@each("change", CHANGES)
@each("make", STEPPERS)
@each("manifold", {"spd": rt.SymmetricPositiveDefinite(), "rotations": rt.SpecialOrthogonal(), "ball": BALL})
def test_weights_that_are_changed_mid_run_are_checked_again(change, make, manifold):
    layer = rt.constrain(nn.Linear(3, 3, bias=False), "weight", manifold)
    optimizer, target = make(layer.parameters()), manifold.random(3, 3).detach()

    def step():
        def loss():
            return (layer.weight - target).square().sum()

        if make is rt.samplers.RSGLD:
            return optimizer.step(lambda: -loss())
        optimizer.zero_grad()
        return (
            optimizer.step(loss)
            if make is rt.optim.RiemannianLBFGS
            else (loss().backward(), optimizer.step())
        )

    step(), step()
    change(layer, torch.tensor([2.0, 3.0, -1.5]).diag())
    with pytest.warns(UserWarning, match="is projected onto its manifold"):
        step()
    step()
    manifold.assert_check_point_on_manifold(layer.weight)


def test_padding_rows_and_a_learned_curvature_cause_no_check_at_each_step(monkeypatch):
    table = rt.nn.ManifoldEmbedding(5, 3, rt.Lorentz(learnable=True), padding_idx=0)
    optimizer, checks = rt.optim.RiemannianAdam(table.parameters()), []
    defect = rt.Lorentz._point_defect
    monkeypatch.setattr(rt.Lorentz, "_point_defect", lambda *args: checks.append(1) or defect(*args))
    for _ in range(3):
        table.manifold.dist(*table(torch.tensor([1, 2]))).backward()
        optimizer.step()
    assert len(checks) == 1


def test_watching_the_weights_dispatches_nothing():
    param = SPACES["sphere"].parameter(3)
    optimizer = rt.optim.RiemannianSGD([param])
    step_with(optimizer, [param], [torch.ones_like(param)])
    with Operations() as operations:
        optimizer.step()
    assert all(name.startswith("_record_function") for name in operations.names)


@pytest.mark.parametrize(
    "manifold",
    [rt.Stiefel(), rt.Sphere(), rt.SymmetricPositiveDefinite(), rt.SpecialOrthogonal(), rt.Oblique()],
    ids=str,
)
def test_an_all_zero_weight_is_refused(manifold):
    layer = nn.Linear(4, 4)
    constrained = rt.constrain(copy.deepcopy(layer), "weight", manifold)
    for module, call in (
        (layer, lambda: rt.constrain(layer, "weight", manifold)),
        (constrained, lambda: rt.project_(constrained)),
    ):
        nn.init.zeros_(module.weight)
        with pytest.raises(ValueError, match="all zero"):
            call()
        assert not module.weight.any()
    assert rt.manifold_of(layer.weight) is None


@pytest.mark.parametrize("manifold", [BALL, rt.Lorentz(), rt.Simplex(), rt.BirkhoffPolytope()], ids=str)
def test_zeros_stand_for_the_origin_where_that_is_the_nearest_point(manifold):
    layer = nn.Linear(4, 4)
    nn.init.zeros_(layer.weight)
    assert_close(rt.constrain(layer, "weight", manifold).weight, manifold.origin(4, 4), 1e-6)


@every_built_in_space
def test_the_default_device_does_not_override_the_datas(space):
    x = space.random(2)
    u = space.tangent(x)
    with torch.device("meta"):
        manifold, param = space.manifold, rt.ManifoldParameter(x.clone(), space.manifold)
        made = [make(x.shape, dtype=x.dtype, device="cpu") for make in (manifold.random, manifold.origin)]
        found = [param, copy.deepcopy(param), *made, manifold.projx(x), *manifold.retr_transp(x, u, u)]
        if space.defines("logmap", "expmap"):
            found += [
                manifold.cdist(x[:1], x[:1]),
                rt.frechet_mean(manifold, torch.stack([x[0], manifold.retr(x, u)[0]])),
            ]
        assert manifold.check_point_on_manifold(x)
    assert {tensor.device.type for tensor in found} == {"cpu"}


@each("make", STEPPERS | {name: OPTIMIZERS[name] for name in ("shampoo", "soap", "muon", "lamb")})
def test_the_default_device_does_not_change_a_step(make):
    start, results = SPACES["stiefel"].random(2), []
    for default in ("cpu", "meta"):
        x = rt.ManifoldParameter(start.clone(), SPACES["stiefel"].manifold)
        with torch.device(default):
            optimizer = make([x], seed=0) if make is rt.samplers.RSGLD else make([x])
            for _ in range(3):
                x.grad = torch.ones_like(x)
                optimizer.step(lambda x=x: x.sum())
        results.append(x)
    assert_close(*results, 0)


def test_a_point_that_a_learned_ball_shrinks_past_can_still_move():
    ball = rt.PoincareBall(learnable=True)
    x = rt.ManifoldParameter(torch.tensor([0.6, 0.799]), ball)
    step_with(torch.optim.SGD(ball.parameters(), lr=0.1), ball.parameters(), [torch.tensor(-1.0)])
    assert ball.dist0(x).item() * ball.c.item() ** 0.5 == pytest.approx(6.21, abs=0.01)
