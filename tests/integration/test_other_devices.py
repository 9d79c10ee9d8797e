"""Moving to a device that has no float64, as Apple's GPUs do not."""

import copy

import pytest
import torch
from torch import nn

import riemtorch as rt
from riemtorch.linalg.roots import inverse_root
from riemtorch.optim.solvers import kronecker
from tests.support.catalogue import SPACES, WeightedSphere, assert_close, each
from tests.support.sampling import every_sampler
from tests.support.simulation import APPLE, accelerator


def test_the_simulation_refuses_what_the_device_does():
    with accelerator():
        x = torch.ones(2, device=APPLE)
        for refused in (x.double, x.numpy, lambda: x + torch.ones(2), lambda: x.cpu().double().to(APPLE)):
            with pytest.raises((TypeError, RuntimeError)):
                refused()


def chain(make, manifold, start, device):
    x = rt.ManifoldParameter(start.to(device, copy=True), manifold)
    sampler = make([x], chains=len(x), seed=0)
    sampler.burnin = False
    for _ in range(3):
        sampler.step(lambda: -x[:, 1].square().reshape(len(x), -1).sum(1))
    return x.detach().cpu(), torch.tensor(sampler.log_probs)


@every_sampler
@pytest.mark.parametrize("name", ["sphere", "lorentz", "stiefel"])
def test_samplers_draw_what_they_do_on_the_cpu(make, name):
    start, manifold = SPACES[name].random(4, dtype=torch.float32), SPACES[name].manifold
    with accelerator():
        found = chain(make, manifold, start, APPLE)
    assert_close(found, chain(make, manifold, start, "cpu"), 1e-5)


def test_a_manifold_of_the_user_is_surveyed_and_sampled():
    start = WeightedSphere().random(4, 3).detach()
    with accelerator():
        found = chain(rt.samplers.RSGLD, WeightedSphere(), start, APPLE)
    assert_close(found, chain(rt.samplers.RSGLD, WeightedSphere(), start, "cpu"), 1e-5)


def test_a_solver_fits_its_preconditioner(monkeypatch):
    weights, fits, fit = torch.logspace(0, 3, 12)[:, None] * torch.logspace(0, 1, 8), [], kronecker.fit
    monkeypatch.setattr(kronecker, "fit", lambda *args: fits.append(fit(*args)) or fits[-1])
    with accelerator():
        scales = weights.to(APPLE)
        result = rt.minimize(
            lambda x: (scales * (x - 1).square()).sum(),
            torch.zeros(12, 8, dtype=torch.int64, device=APPLE),
            method="trust-regions",
            tol=1e-4,
        )
        assert_close(result.x.cpu(), torch.ones(12, 8), 1e-4)
        assert fits[0][0].device == APPLE


def test_roots_in_float64_are_taken_on_the_cpu():
    a = torch.randn(2, 4, 4)
    a = a @ a.mT
    with accelerator():
        root = inverse_root(a.to(APPLE), 2, 0.1, wide=True)
        assert root.device == APPLE
        assert_close(root.cpu() @ (a + 0.1 * torch.eye(4)) @ root.cpu(), torch.eye(4).expand(2, 4, 4), 1e-5)


@each("kind", {"lorentz": rt.Lorentz, "ball": rt.PoincareBall})
@pytest.mark.parametrize("made_there", [False, True])
def test_a_state_dict_with_a_fixed_curvature_can_go_to_the_device(kind, made_there):
    def build(number):
        if made_there:
            return rt.nn.HyperbolicClassifier(3, 2, kind(number), device=APPLE)
        return rt.nn.HyperbolicClassifier(3, 2, kind(number)).to(APPLE).float()

    with accelerator():
        model, alike, other = build(0.7), build(0.7), build(2.0)
        state = {name: value.to(APPLE) for name, value in model.state_dict().items()}
        for loading in (alike, other):
            loading.load_state_dict(state)
        assert alike.manifold.number == 0.7
        assert other.manifold.number == pytest.approx(0.7, rel=1e-6)
        x = model.manifold.random(5, 3, device=APPLE)
        assert_close(other(x).cpu(), model(x).cpu(), 1e-5)
        model.cpu()
    exact = kind(2.0)
    exact.load_state_dict(model.manifold.state_dict())
    assert exact.number == pytest.approx(0.7, rel=1e-15)


def in_a_subspace():
    return rt.Sphere(complement=torch.ones(4, 1))


def holding(manifold):
    return nn.ParameterList([rt.ManifoldParameter(manifold.random(3, 4), manifold)])


def assigned(manifold):
    model = holding(manifold)
    model.load_state_dict({"0": model[0].detach().to(APPLE)}, assign=True)
    return model


@each(
    "place",
    {
        "to": lambda sphere: rt.constrain(nn.Linear(4, 3, bias=False), "weight", sphere).to(APPLE),
        "view": lambda sphere: rt.constrain(nn.Conv1d(2, 3, 2, bias=False), "weight", sphere).to(APPLE),
        "constrain": lambda sphere: rt.constrain(nn.Linear(4, 3, bias=False, device=APPLE), "weight", sphere),
        "parameter": lambda sphere: holding(sphere).to(APPLE),
        "assign": assigned,
    },
)
def test_a_projector_follows_its_weight_and_adds_no_key(place):
    sphere = in_a_subspace()
    with accelerator():
        model = place(sphere)
        assert sphere.projector.device == APPLE
        assert len(model.state_dict()) == 1
        model.cpu()
        assert_close(sphere.projector, torch.eye(4) - 0.25, 1e-7)


def test_a_projector_outlives_the_meta_device():
    layer = rt.constrain(nn.Linear(4, 3), "weight", in_a_subspace())
    state = copy.deepcopy(layer.state_dict())
    layer.to("meta").to_empty(device="cpu").load_state_dict(state)
    assert_close(layer.weight.manifold.projector, torch.eye(4) - 0.25, 1e-7)
