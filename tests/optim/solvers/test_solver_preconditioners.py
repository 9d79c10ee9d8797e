"""The preconditioner that L-BFGS learns, and one that a user gives to any solver."""

import copy
import io
import itertools
import math
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from scipy import linalg
from scipy.sparse.linalg import cg
from torch import nn

import riemtorch as rt
from tests.support.catalogue import assert_close, each, every_space
from tests.support.solver_problems import SOLVERS, Mixed, every_solver, nearest_point_problem, spectral

pytestmark = pytest.mark.usefixtures("in_float64")
every_method = pytest.mark.parametrize("method", ["lbfgs", "cg", "trust-regions", "gd"])
PLAIN = {"preconditioner": None}


def stiff(size, decades, dtype=torch.float64):
    return torch.tensor(spectral(np.logspace(0, decades, size)), dtype=dtype)


def trace(manifold, weights, dtype=torch.float64):
    """Each problem is a cost, a start, a manifold and the least cost."""
    a, weights = stiff(40, 4, dtype), torch.tensor(weights, dtype=dtype)
    best = linalg.eigvalsh(a.double())[:4] @ weights.numpy()
    return lambda x: (x * (a @ x) * weights).sum(), manifold.random(40, 4, dtype=dtype), manifold, best


def covariance():
    a, target = stiff(6, 1.5), torch.diag(torch.arange(1.0, 7))
    return lambda x: (a @ (x - target) @ a).square().sum(), torch.eye(6), rt.SymmetricPositiveDefinite(), 0


def regression():
    """Complex weights, a bias, and a parameter that the cost ignores."""
    inputs = (torch.randn(60, 20) @ stiff(20, 3) / 100).to(torch.complex128)
    targets = inputs @ torch.randn(20, 3, dtype=inputs.dtype) + 1
    start = [torch.zeros(20, 3, dtype=inputs.dtype), torch.zeros(3), torch.zeros(2)]
    return lambda x: (inputs @ x[0] + x[1] - targets).abs().square().sum(), start, None, 0


def long_vector():
    scales = torch.logspace(0, 6, 600)
    return lambda x: scales @ (x - 1).square(), torch.zeros(600), None, 0


HARD = {
    "stiefel": partial(trace, rt.CanonicalStiefel(), [4.0, 3, 2, 1]),
    "single": partial(trace, rt.EuclideanStiefel(), [4.0, 3, 2, 1], torch.float32),
    "grassmann": partial(trace, rt.Grassmann(), [1.0] * 4),
    "spd": covariance,
    "several": regression,
    "diagonal": long_vector,
}


@each("make", HARD)
def test_lbfgs_learns_to_solve_ill_conditioned_problems(make):
    cost, start, manifold, best = make()
    result = rt.minimize(cost, start, manifold, maxiter=500)
    assert result.success, result.message
    is_single = torch.is_tensor(start) and start.dtype == torch.float32
    assert result.fun == pytest.approx(best, abs=1e-2 if is_single else 1e-9)
    assert result.nhev == 0
    assert not rt.minimize(cost, start, manifold, maxiter=result.nit, options=PLAIN).success


def test_a_fit_that_does_not_help_changes_no_step():
    """The diagonal of a chain's Hessian is constant, so a fitted diagonal is only noise."""
    target = torch.randn(600)

    def run(**options):
        return rt.minimize(
            lambda x: (x - target).diff().square().sum(), torch.zeros(600), maxiter=120, options=options
        )

    learning, plain = run(), run(**PLAIN)
    assert torch.equal(learning.x, plain.x)
    assert plain.nfev < learning.nfev < 1.3 * plain.nfev


def test_probes_that_turn_nan_are_survived():
    a, calls = stiff(10, 5), itertools.count()
    before = rt.minimize(lambda x: x @ a @ x, torch.ones(10), maxiter=49).nfev
    result = rt.minimize(lambda x: x @ a @ x * (math.nan if next(calls) == before else 1), torch.ones(10))
    assert result.success
    assert result.x.norm() < 1e-6


def test_resuming_is_exact_before_and_after_a_fit():
    cost, start, manifold, _ = HARD["stiefel"]()
    x, y = (rt.ManifoldParameter(start.clone(), manifold) for _ in range(2))
    first = rt.optim.RiemannianLBFGS([x], max_iter=35)
    for _ in range(4):
        torch.save(first.state_dict(), file := io.BytesIO())
        second = rt.optim.RiemannianLBFGS([y])
        second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        first.step(lambda: cost(x))
        second.step(lambda: cost(y))
        assert torch.equal(x, y)
    assert first.state[x]["factors"]


@every_method
@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_the_exact_preconditioner_solves_a_quadratic_at_once(method, scale):
    a, b = spectral(np.logspace(0, 6, 30)), np.linspace(1, 2, 30)
    result = rt.minimize(
        lambda x, a: x @ a @ x / 2 - b @ x,
        np.zeros(30),
        method=method,
        args=(a,),
        jac=lambda x, a: a @ x - b,
        hessp=lambda x, u, a: a @ u,
        precondition=lambda x, u, a: scale * linalg.solve(a, u),
    )
    assert result.success
    assert result.nhev <= result.nit <= 4
    assert_close(result.x, linalg.solve(a, b), 1e-8)


@pytest.mark.parametrize("rule", ["fr", "pr"])
def test_conjugate_gradients_take_scipys_preconditioned_steps(rule):
    a, b, p = stiff(8, 2), torch.ones(8), torch.logspace(0, 1, 8)
    x, expected = nn.Parameter(torch.zeros(8)), []
    cg(a.numpy(), b.numpy(), M=np.diag(p.numpy()), maxiter=5, callback=lambda x: expected.append(x.copy()))

    def exact(phi, derphi, *, derphi0, **_):
        return derphi0 / (derphi0 - derphi(1.0))

    optimizer = rt.optim.RiemannianLineSearch(
        [x], exact, cg_method=rule, precondition=lambda _, u: [p * u[0]]
    )
    assert len(expected) == 5
    for point in expected:
        optimizer.step(lambda: x @ a @ x / 2 - b @ x)
        assert_close(x.detach().numpy(), point, 1e-9)


@pytest.mark.parametrize("method", ["lbfgs", "cg", "trust-regions"])
def test_a_preconditioner_works_on_tangents_not_frames(method):
    """The Hessian of |A(X - T)A|² at T, in the affine-invariant metric, is U ↦ 2·X·A²UA²·X."""
    cost, _, manifold, _ = covariance()
    inverse, target, seen = stiff(6, 1.5).matrix_power(-2), torch.diag(torch.arange(1.0, 7)), []
    start = (target + stiff(6, 1) / 10).requires_grad_()

    def precondition(x, u):
        return inverse @ x.inverse() @ u @ x.inverse() @ inverse

    options = {"max_inner": 1} if method == "trust-regions" else {}
    result = rt.minimize(
        cost, start, manifold, method, precondition=precondition, callback=seen.append, options=options
    )
    assert result.success
    assert_close(result.x, target, 1e-6)
    expected = -precondition(start, start @ torch.autograd.grad(cost(start), start)[0] @ start)
    first = manifold.logmap(start, seen[0])
    assert torch.cosine_similarity(first.flatten(), expected.flatten(), 0) > 0.99


@pytest.mark.thinned
@every_space
@every_method
def test_a_multiple_of_the_identity_changes_nothing(space, method):
    start, cost = nearest_point_problem(space)
    run = partial(rt.minimize, cost, start, space.manifold, method, maxiter=2)
    assert_close(run(precondition=lambda x, u: 4 * u).x, run().x, 1e-6)


@every_solver
def test_an_optimizer_hands_over_a_point_and_a_tangent_for_each_parameter(make):
    model = Mixed()
    params = [param for param in model.parameters() if param.requires_grad]

    def precondition(x, u):
        assert all(map(torch.equal, x, params))
        assert abs(x[0] @ u[0]) < 1e-12
        x[0].zero_()  # they are its own copies
        return [tangent.mul_(1 + i / 4) for i, tangent in enumerate(u)]

    optimizer = make(model.parameters(), tolerance_grad=1e-7, precondition=precondition)
    for _ in range(300):
        if optimizer.message is None:
            optimizer.step(model)
    assert "within the tolerance" in optimizer.message
    assert model().item() == pytest.approx(2, abs=1e-13)
    torch.save(optimizer.state_dict(), io.BytesIO())  # a local function would not pickle


FAULTS = {
    "shape": (lambda u: u[:2], r"precondition gave shape \(2,\)"),
    "negative": (torch.neg, "positive definite.* is -1 "),
    "zero": (torch.zeros_like, "positive definite"),
    "nan": (lambda u: u * math.nan, "precondition gave NaN"),
    "none": (lambda u: None, "precondition: expected a tensor"),
}


@pytest.mark.parametrize(("fault", "message"), FAULTS.values(), ids=FAULTS)
@pytest.mark.parametrize("name", ["lbfgs", "pr-wolfe", "trust-regions"])
def test_a_faulty_preconditioner_is_refused_and_nothing_moves(name, fault, message):
    start = rt.Sphere().random(4)
    with pytest.raises(ValueError, match=message):
        rt.minimize(
            torch.sum, start, rt.Sphere(), name.replace("pr-wolfe", "cg"), precondition=lambda x, u: fault(u)
        )
    x = rt.ManifoldParameter(start.clone(), rt.Sphere())
    with pytest.raises(ValueError, match=message):
        SOLVERS[name]([x], precondition=lambda x, u: [fault(u[0])]).step(x.sum)
    assert torch.equal(x, start)


def test_a_misplaced_preconditioner_is_refused():
    x, make = nn.Parameter(torch.ones(1)), rt.optim.RiemannianLBFGS
    for attempt, message in [
        (lambda: make([x], precondition="kron"), "precondition must be None or a function"),
        (lambda: make([x], preconditioner=torch.mul), "preconditioner must be"),
        (lambda: make([{"params": x, "precondition": torch.mul}]), "not to a group"),
        (lambda: make([x], precondition=lambda x, u: u[0]).step(x.sum), "must return a list"),
        (lambda: make([x], precondition=lambda x, u: u + u).step(x.sum), "gave 2 arrays"),
        (lambda: rt.minimize(torch.sum, x, precondition=torch.eye(1)), "a function"),
        (lambda: rt.minimize(torch.sum, x, options={"precondition": torch.mul}), "minimize itself"),
    ]:
        with pytest.raises(ValueError, match=message):
            attempt()


@every_solver
def test_a_pickle_from_before_these_options_goes_on(make):
    model = Mixed()
    optimizer = make(model.parameters())
    expected = copy.deepcopy((model, optimizer))
    for name in optimizer.method.unsaved:
        del optimizer._functions[name]
    model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    assert optimizer.step(model) == expected[1].step(expected[0])
