"""The solvers on problems with known answers, on every space, and as optimizers."""

import copy
import io
import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy import linalg, optimize
from torch import nn

import riemtorch as rt
from tests.support.catalogue import SPACES, assert_close, each, every_space
from tests.support.solver_problems import Mixed, every_solver, nearest_point_problem, spectral

pytestmark = pytest.mark.usefixtures("in_float64")
METHODS = ["lbfgs", "cg", "trust-regions"]
three_methods = pytest.mark.parametrize("method", METHODS)


def brockett(method, **options):
    values, weights = np.logspace(0, 4, 100), np.arange(10, 0, -1) / 10
    a, best = spectral(values), values[:10] @ weights

    def stop(intermediate_result):
        if intermediate_result.fun <= best * (1 + 1e-6):
            raise StopIteration

    result = rt.minimize(
        lambda x: (x * (a @ x) * weights).sum(),
        rt.Stiefel().random(100, 10).numpy(),
        rt.EuclideanStiefel(),
        method,
        jac=lambda x: 2 * (a @ x) * weights,
        hessp=lambda x, u: 2 * (a @ u) * weights,
        maxiter=100_000,
        callback=stop,
        options=options,
    )
    assert -1e-12 < result.fun / best - 1 <= 1e-6
    return result


@each("method", {name: name for name in METHODS}, slow=["cg"])  # thousands of steps
def test_brockett(method):
    assert brockett(method).nit < (100_000 if method == "cg" else 500)


def test_the_learned_preconditioner_spares_most_hessian_products():
    assert brockett("trust-regions").nhev < brockett("trust-regions", preconditioner=None).nhev / 5


@three_methods
def test_the_dominant_subspace(method):
    a = spectral(np.logspace(0, 2, 30))
    result = rt.minimize(
        lambda x: -(x * (torch.tensor(a) @ x)).sum(), rt.Grassmann().random(30, 4), method=method
    )
    assert result.success
    assert linalg.subspace_angles(result.x, linalg.eigh(a)[1][:, -4:]).max() < 1e-6


@three_methods
def test_procrustes(method):
    a = torch.randn(30, 6)
    b = a @ rt.SpecialOrthogonal().random(6, 6) + 0.1 * torch.randn(30, 6)
    result = rt.minimize(lambda x: (a @ x - b).square().sum(), torch.eye(6), rt.SpecialOrthogonal(), method)
    assert result.success
    assert_close(result.x.numpy(), linalg.orthogonal_procrustes(a, b)[0], 1e-7)


@three_methods
def test_the_karcher_mean(method):
    root, spread = spectral(np.logspace(0, 2, 10)), rt.linalg.sym(0.5 * torch.randn(10, 10, 10)).numpy()
    points, manifold = (
        torch.tensor(root @ linalg.expm(np.r_[spread, -spread]) @ root),
        rt.SymmetricPositiveDefinite(),
    )
    result = rt.minimize(lambda x: manifold.dist2(x, points).mean(), torch.eye(10), manifold, method)
    assert result.success
    assert manifold.dist(result.x, torch.tensor(root @ root)) < 1e-6


@three_methods
def test_low_rank_completion(method):
    manifold, seen = rt.FixedRank(40, 30, 3), torch.rand(40, 30) < 0.5
    truth = torch.randn(40, 3) @ torch.randn(3, 30)
    result = rt.minimize(
        lambda x: (manifold.to_dense(x) - truth)[seen].square().sum(), manifold.random(70, 3), None, method
    )
    assert result.success
    assert_close(manifold.to_dense(result.x), truth, 1e-5)


@three_methods
def test_rosenbrock_with_scipys_functions(method):
    result = rt.minimize(optimize.rosen, [-1.2, 1], method=method, jac=optimize.rosen_der)
    assert result.success
    assert_close(result.x, np.ones(2), 1e-5)


@pytest.mark.parametrize("manifold", [rt.EuclideanStiefel(), rt.CanonicalStiefel()], ids=str)
def test_trust_regions_converge_superlinearly(manifold):
    a, weights = torch.tensor(spectral(np.linspace(1, 30, 30))), torch.tensor([3.0, 2, 1])
    result = rt.minimize(
        lambda x: (x * (a @ x) * weights).sum(), manifold.random(30, 3), None, "trust-regions", tol=1e-13
    )
    norms = [entry.grad_norm for entry in result.history if 1e-12 < entry.grad_norm < 0.3]
    ratios = [later / earlier for earlier, later in itertools.pairwise(norms)]
    assert ratios == sorted(ratios, reverse=True)
    assert math.log(norms[-1]) / math.log(norms[-2]) > 1.7
    assert result.history[-1].grad_norm < 1e-12


def test_lbfgs_takes_the_steps_of_the_dense_bfgs_formula():
    a, seen = spectral(np.logspace(0, 2, 8)), [np.ones(8)]
    rt.minimize(
        lambda x: x @ a @ x / 2,
        seen[0],
        jac=lambda x: a @ x,
        maxiter=7,
        callback=seen.append,
        options={"history_size": 3},
    )
    steps = np.diff(seen, axis=0)
    for k in range(1, 7):
        inverse = np.eye(8) * (steps[k - 1] @ a @ steps[k - 1]) / np.square(a @ steps[k - 1]).sum()
        for s in steps[max(k - 3, 0) : k]:
            turn = np.eye(8) - np.outer(s, a @ s) / (s @ a @ s)
            inverse = turn @ inverse @ turn.T + np.outer(s, s) / (s @ a @ s)
        direction = -inverse @ a @ seen[k]
        assert_close(steps[k] / linalg.norm(steps[k]), direction / linalg.norm(direction), 1e-9)


@pytest.mark.thinned
@every_space
@pytest.mark.parametrize("method", ["lbfgs", "cg", "trust-regions", "gd"])
def test_every_method_on_every_space(space, method):
    start, cost = nearest_point_problem(space)
    result = rt.minimize(
        cost, start, space.manifold, method, tol=1e-4 * cost(start) if method == "gd" else 1e-8
    )
    assert result.success, result.message
    assert result.fun < 1e-6 * cost(start)
    space.manifold.assert_check_point_on_manifold(result.x)


@three_methods
@each("space", {name: SPACES[name] for name in ("euclidean", "sphere", "lorentz", "stiefel", "spd")})
def test_single_precision(space, method):
    start, cost = nearest_point_problem(space, torch.float32)
    result = rt.minimize(lambda x: 3 + cost(x), start, space.manifold, method)
    assert result.success, result.message
    assert result.x.dtype == torch.float32
    assert cost(result.x) < 1e-7


@every_space
def test_shortcuts_match_the_general_formulas(space):
    manifold, x = space.manifold, space.random(2)
    egrad, z = torch.randn_like(x), manifold.to_frame(x, space.tangent(x))
    own, general = manifold.hessian_at(x, egrad), rt.Manifold.hessian_at(manifold, x, egrad)
    for scale in (1, -2):  # a product must leave what the next one shares
        response = torch.randn_like(x)
        assert_close(own(scale * z, response), general(scale * z, response), 1e-9)
    assert_close(manifold._tangent_of(x, z), manifold.from_frame(x, z), 1e-9)
    y, carried = manifold.frame_step(x, 1e-3 * z, torch.stack([z, 2 * z]))
    other, expected = rt.Manifold.frame_step(manifold, x, 1e-3 * z, z[None])
    assert_close((y, carried), (other, torch.cat([expected, 2 * expected])), 1e-7)


@every_solver
@pytest.mark.parametrize("kind", ["loss", "backward", "number"])
def test_an_optimizer_takes_any_mix_of_parameters_and_any_closure(make, kind):
    model = Mixed()
    optimizer, losses = make(model.named_parameters(), tolerance_grad=1e-7), [model().item()]
    while optimizer.message is None and len(losses) < 300:
        losses.append(float(optimizer.step(partial(model.closure, kind))))
    assert "within the tolerance" in optimizer.message
    assert losses[-1] == model().item() == pytest.approx(2, abs=1e-13)
    assert np.diff(losses).max() < 1e-13
    assert model.unused.tolist() == [1, 1]


@every_solver
def test_resuming_is_exact(make):
    models = [Mixed(), Mixed()]
    first, second = (make(model.parameters()) for model in models)
    for _ in range(3):
        first.step(models[0])
    torch.save([models[0].state_dict(), first.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    models[1].load_state_dict(weights)
    second.load_state_dict(state)
    model, copied = copy.deepcopy((models[0], first))
    for _ in range(3):
        assert first.step(models[0]) == second.step(models[1]) == copied.step(model)
    assert_close(*(list(model.parameters()) for model in models), 0)
    with pytest.raises(ValueError, match="numbers"):
        make([nn.Parameter(torch.ones(1))]).load_state_dict(state)
    with pytest.raises(ValueError, match="written by riemtorch's Adam"):
        second.load_state_dict(rt.optim.RiemannianAdam(models[1].parameters()).state_dict())


@every_solver
def test_memory_is_dropped_when_the_parameters_are_set(make):
    used, new = Mixed(), Mixed()
    optimizer = make(used.parameters())
    optimizer.step(used)
    used.load_state_dict(new.state_dict())
    assert optimizer.step(used) == make(new.parameters()).step(new)


@every_solver
def test_an_error_in_the_closure_leaves_the_last_iterate(make):
    model = Mixed()
    before = copy.deepcopy(list(model.parameters()))
    with pytest.raises(ZeroDivisionError):
        make(model.parameters()).step(lambda: model() * (1 // torch.equal(model.vector, before[0])))
    assert_close(list(model.parameters()), before, 0)


@every_solver
def test_an_optimizer_that_cannot_start_says_so(make):
    x = nn.Parameter(torch.ones(2))
    with pytest.raises(FloatingPointError, match="NaN"):
        make([x]).step(lambda: x.sum() * math.nan)
    with pytest.warns(RuntimeWarning, match="took no step"):
        make([x]).step(lambda: 2 * x.detach().sum() - x.sum())  # its gradient points uphill
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize(("search", "c2"), [("armijo", None), ("wolfe", 0.05), ("wolfe", 0.7)])
@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_a_step_meets_its_conditions(search, c2, scale):
    x, start = nn.Parameter(torch.tensor([-1.2, 1.0])), np.array([-1.2, 1.0])
    optimizer = rt.optim.RiemannianLineSearch([x], search, {"c1": 0.01} | ({"c2": c2} if c2 else {}))
    optimizer.step(lambda: scale * (100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2))
    end, slope = x.detach().numpy(), optimize.rosen_der(start)
    assert_close(end, start - optimizer.last_step_size * scale * slope)
    assert optimize.rosen(end) <= optimize.rosen(start) + 0.01 * slope @ (end - start)
    assert not c2 or abs(optimize.rosen_der(end) @ slope) <= c2 * slope @ slope


def test_functions_of_ones_own_and_the_flags_of_step():
    x, seen = nn.Parameter(torch.tensor([1.0, 2.0])), []

    def search(phi, derphi, *, phi0, derphi0, old_step_size, length, **_):
        seen.append((phi(0.25), derphi(0.25), phi0, derphi0, old_step_size))
        return length

    def beta(params, states, share):
        return share * states[params[0]]["grad"][0] / states[params[0]]["grad_transported"][0]

    optimizer = rt.optim.RiemannianLineSearch(
        [x], search, {"length": 0.25}, beta, {"share": 1.0}, fallback_stepsize=0.5
    )
    step = partial(optimizer.step, lambda: x.square().sum())
    assert (step(no_step=True), x.tolist(), optimizer.last_step_size) == (5, [1, 2], 0.25)
    assert (step(), step()) == (1.25, 0)
    assert seen[1:] == [(1.25, -10, 5, -20, None), (0, 0, 1.25, -10, 0.25)]
    x.data.fill_(1)
    optimizer.param_groups[0]["line_search_params"] = {"length": None}
    assert (step(), optimizer.last_step_size) == (2, None)
    assert (step(force_step=True), optimizer.step_size_history) == (0, [0.25, 0.25, 0.25, None, 0.5])


def test_what_a_solver_refuses():
    x, ball = nn.Parameter(torch.ones(2)), rt.PoincareBall(learnable=True)
    for make, message in [
        (lambda: rt.optim.RiemannianLineSearch([x], "exact"), "line_search_method must be"),
        (lambda: rt.optim.RiemannianLineSearch([x], "wolfe", {"c1": 0.5, "c2": 0.1}), "c1 < c2"),
        (lambda: rt.optim.RiemannianLineSearch([x], "wolfe", {"c3": 1}), "has no c3"),
        (lambda: rt.optim.RiemannianLBFGS([x], history_size=0), "history_size must be"),
        (lambda: rt.optim.RiemannianLBFGS([{"params": x}, {"params": [], "max_iter": 2}]), "one max_iter"),
        (lambda: rt.optim.RiemannianLBFGS([nn.Parameter(x.bfloat16())]), "single or double"),
        (
            lambda: rt.optim.RiemannianLBFGS([rt.ManifoldParameter(ball.random(2)), *ball.parameters()]),
            "freeze",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            make()


@every_solver
def test_a_solver_that_has_converged_follows_a_new_loss(make):
    x = rt.ManifoldParameter(rt.Sphere().random(3))
    solver = make([x])
    for a in (torch.tensor([3.0, 2.0, 1.0]).diag(), torch.from_numpy(spectral(np.array([1.0, 2.0, 3.0])))):
        for _ in range(80):
            loss = solver.step(lambda a=a: x @ a @ x)
        assert loss.item() == pytest.approx(1, abs=1e-9)


@every_solver
def test_the_first_group_may_be_empty(make):
    x = nn.Parameter(torch.ones(2))
    solver = make([{"params": []}, {"params": [x]}], max_iter=50)
    solver.load_state_dict(solver.state_dict())
    assert solver.step(lambda: (x - 3).square().sum()) < 1e-12
