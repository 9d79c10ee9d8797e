"""A kernel that is wrong or does not compile never touches a user's parameters, on any device."""

import warnings

import pytest
import torch

import riemtorch as rt
from riemtorch.kernels import triton
from riemtorch.kernels.triton import launch, lorentz_pairs
from riemtorch.kernels.triton.job import update
from tests.support.catalogue import SPACES, assert_close, step_with, twin
from tests.support.outside import Shell, ShellWithKernel


@pytest.fixture(autouse=True)
def nothing_checked_yet(monkeypatch):
    monkeypatch.setattr(triton, "_VERDICTS", {})


def fails_to_compile(run):
    def broken(*_, **__):
        raise RuntimeError("ptxas failed")

    return broken


def steps_too_far(run):
    return lambda *args, **named: run(*args, **named | {"lr": 1.01 * named["lr"]})


@pytest.mark.parametrize(
    ("fault", "message"), [(fails_to_compile, "ptxas failed"), (steps_too_far, "differs by")]
)
@pytest.mark.parametrize("name", ["euclidean-vectors", "lorentz", "stiefel"])
def test_the_stacked_path_takes_over_with_one_warning(monkeypatch, fault, message, name):
    monkeypatch.setattr(update, "run", fault(update.run))
    params = [
        rt.ManifoldParameter(SPACES[name].random(2).contiguous(), SPACES[name].manifold) for _ in range(2)
    ]
    others = [twin(param) for param in params]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        for lr in (0.0, 0.1):  # a warm-up hides nothing
            step_with(
                rt.optim.RiemannianAdam(params, lr), params, gradients := list(map(torch.randn_like, params))
            )
            step_with(rt.optim.RiemannianAdam(others, lr, fused=False), others, gradients)
    assert [message in str(warning.message) for warning in caught] == [True]
    assert_close(params, others)


def test_a_self_test_leaves_no_trace_and_is_not_repeated(launches):
    param, tested = SPACES["ball"].parameter(3), []
    param.grad = torch.ones_like(param)
    generators = torch.get_rng_state(), *torch.cuda.get_rng_state_all()
    for _ in range(2):
        optimizer = rt.optim.RiemannianSGD([param])
        optimizer.step()
        tested.append(len(triton._VERDICTS))
    assert all(map(torch.equal, generators, (torch.get_rng_state(), *torch.cuda.get_rng_state_all())))
    assert (len(launches), optimizer.skipped_steps(param), tested[0]) == (2, 0, tested[1])


@pytest.mark.parametrize(
    "manifold", [rt.PoincareBall(1e4), rt.PoincareBall(1e-4), rt.Lorentz(1e-4), rt.Lorentz(1e4)]
)
@pytest.mark.parametrize("kind", [rt.optim.RiemannianSGD, rt.optim.RiemannianAdam])
def test_no_curvature_fails_a_sound_kernel(manifold, kind, launches):
    param = rt.ManifoldParameter(manifold.origin(2, 5), manifold)
    step_with(kind([param], lr=1e-6), [param], [torch.ones_like(param)])
    assert len(launches) == 1


def test_a_wrong_distance_kernel_is_replaced(monkeypatch):
    backward = lorentz_pairs.backward
    monkeypatch.setattr(lorentz_pairs, "backward", lambda *args: [-gradient for gradient in backward(*args)])
    x = torch.tensor([0.0, 1.0], requires_grad=True)
    with pytest.warns(UserWarning, match="the gradient differs"):
        rt.Lorentz().dist(x, torch.tensor([1.0, 0.0])).backward()
    assert x.grad.tolist() == pytest.approx([0, 0.5**0.5])


def test_a_capture_keeps_its_tables_and_leaves_eager_steps_theirs(monkeypatch, launches):
    params = [SPACES["sphere"].parameter(2) for _ in range(2)]
    others = [twin(param) for param in params]
    fused, reference = (
        rt.optim.RiemannianAdam(own, capturable=True, fused=own is params) for own in (params, others)
    )
    monkeypatch.setattr(launch, "_CAPTURED", [])
    kept = []
    for capturing in (False, True, True, False):
        monkeypatch.setattr(launch, "is_capturing", lambda capturing=capturing: capturing)
        kept.append([param.grad for param in params])  # so that each step's gradients lie elsewhere
        step_with(fused, params, gradients := list(map(torch.randn_like, params)))
        step_with(reference, others, gradients)
    assert_close(params, others)
    assert len(launches) == 4
    pinned = [held for held in launch._CAPTURED if torch.is_tensor(held)]
    assert len(pinned) == 2
    assert pinned[0]._base is pinned[1]._base  # pinned once, before the captures
    assert sum("table" in held for held in launch._CAPTURED if isinstance(held, dict)) == 2


def test_a_capture_with_no_step_before_it_warns_and_later_steps_have_the_kernel(monkeypatch, launches):
    param = SPACES["sphere"].parameter(2)
    optimizer = rt.optim.RiemannianAdam([param], capturable=True)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="a step just before the capture"):
        for module in ("optimizer", "backends.triton"):
            patch.setattr(f"riemtorch.optim.engine.{module}.is_capturing", lambda: True)
        step_with(optimizer, [param], [torch.ones_like(param)])
    assert not launches
    optimizer.step()
    assert len(launches) == 1


def test_formulas_that_triton_cannot_read_leave_the_step_to_torch(monkeypatch):
    monkeypatch.setattr(launch, "kernel_for", lambda *_: 1 / 0)
    param = SPACES["sphere"].parameter(2)
    optimizer = rt.optim.RiemannianSGD([param])
    optimizer.backends = optimizer.backends[1], optimizer.backends[-1]
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        step_with(optimizer, [param], [torch.ones_like(param)])
    assert optimizer.state[param]["step"] == 1


@pytest.mark.parametrize("sparse", [False, True])
def test_a_kernel_for_a_manifold_of_the_user(sparse, launches):
    start, results = Shell(3.0).random(20, 5, dtype=torch.float64).detach(), []
    gradients = [gradient.to_sparse(1) if sparse else gradient for gradient in torch.randn(3, 20, 5).double()]
    for manifold in (ShellWithKernel(3.0), Shell(3.0)):
        results.append(param := rt.ManifoldParameter(start.clone(), manifold))
        optimizer = rt.optim.RiemannianAdam([param], lr=0.1)
        for gradient in gradients:
            step_with(optimizer, [param], [gradient])
    assert len(launches) == 3
    assert_close(*results)
