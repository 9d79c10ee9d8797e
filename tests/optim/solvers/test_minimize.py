"""`minimize`'s interface and its failures, and the Taylor checks."""

import itertools
import math

import numpy as np
import pytest
import torch

import riemtorch as rt
from tests.support.catalogue import assert_close, every_space

pytestmark = pytest.mark.usefixtures("in_float64")
every_method = pytest.mark.parametrize("method", ["lbfgs", "cg", "trust-regions", "gd"])
WEIGHTS, START = np.arange(1.0, 7), np.ones(6) / 6**0.5


def cost(x, weights=WEIGHTS):
    return weights @ x**2


def jac(x, weights=WEIGHTS):
    return 2 * weights * x


@every_method
def test_numpy_in_and_out(method):
    start, calls, seen = START.copy(), [], []

    def both(x, weights):
        calls.append(type(x))
        result = cost(x, weights), jac(x, weights)
        x[:] = 0  # it is the function's own copy
        return result

    result = rt.minimize(
        both, start, rt.Sphere(), method, args=(WEIGHTS[::-1],), jac=True, callback=seen.append
    )
    assert result.success
    assert_close(abs(result.x), np.eye(6)[5], 1e-6)
    assert (start == START).all()
    assert calls == [np.ndarray] * result.nfev
    assert len(seen) == result.nit == len(result.history) - 1
    assert result.history[-1] == (result.fun, result.grad_norm, result.nfev)
    assert result.grad_norm == pytest.approx(
        np.linalg.norm(jac(result.x, WEIGHTS[::-1] - result.fun)), rel=1e-4
    )


@every_method
def test_several_points(method):
    a = torch.randn(5, 4)
    start = [rt.Sphere().random(5), rt.Sphere().random(4), torch.tensor(1)]
    result = rt.minimize(lambda x: (a - x[2] * x[0].outer(x[1])).square().sum(), start, method=method)
    assert result.success
    assert abs(result.x[2]) == pytest.approx(torch.linalg.svdvals(a)[0])


def test_scipys_spellings():
    result = rt.minimize(cost, START.astype(">f8"), rt.Sphere(), "L-BFGS-B", jac=jac, options={"maxiter": 2})
    assert (result.success, result.nit) == (False, 2)
    assert rt.minimize(cost, START, rt.Sphere(), "CG", jac=jac, options={"gtol": 1e-11}).grad_norm <= 1e-11


def _eigenproblem(dtype):
    basis = torch.linalg.qr(torch.randn(12, 12)).Q
    return (basis * torch.arange(1.0, 13) @ basis.T).to(dtype), basis[:, 0], rt.Sphere().random(12).to(dtype)


@every_method
@pytest.mark.parametrize("scale", [1e-12, 1e12])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-3), (torch.float64, 2e-5)])
def test_the_default_tolerance_suits_any_scale(method, scale, dtype, error):
    matrix, lowest, start = _eigenproblem(dtype)
    result = rt.minimize(lambda x: scale * (x @ matrix @ x), start, rt.Sphere(), method)
    assert result.success, result.message
    assert min((result.x - sign * lowest).norm() for sign in (1, -1)) < error


@every_method
def test_a_tolerance_that_rounding_forbids_is_no_success(method):
    matrix, _, start = _eigenproblem(torch.float32)
    result = rt.minimize(lambda x: x @ matrix @ x, start, rt.Sphere(), method, tol=1e-12)
    assert not result.success
    assert "rounding" in result.message
    assert result.fun == pytest.approx(1, abs=1e-5)


@every_method
def test_terms_that_cancel_do_not_end_the_search_early(method):
    matrix, lowest, start = _eigenproblem(torch.float64)
    result = rt.minimize(lambda x: x @ matrix @ x + 1e8 * (x @ x) - 1e8, start, rt.Sphere(), method)
    assert result.success, result.message
    assert min((result.x - sign * lowest).norm() for sign in (1, -1)) < 1e-5


@every_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_long_step_does_not_strand_a_point_at_the_rim(method, dtype):
    """The metric makes every gradient vanish there, so that would pass for success."""
    target = torch.tensor([0.7, -0.4], dtype=dtype)
    result = rt.minimize(lambda x: (x - target).square().sum() + 100, 0 * target, rt.PoincareBall(), method)
    assert result.success, result.message
    assert (result.x - target).norm() < 1e-3


def test_a_start_off_the_manifold_is_projected_with_a_warning():
    with pytest.warns(UserWarning, match="x0.*projected"):
        assert_close(rt.minimize(cost, np.ones(6), rt.Sphere(), jac=jac, maxiter=0).x, START)


@every_method
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("value", "NaN"),
        ("gradient", "NaN"),
        ("maxiter", "2 iterations"),
        ("maxfev", "3 evaluations"),
        ("stop", "callback"),
    ],
)
def test_a_failure_gives_the_reason_and_the_best_point_seen(method, fault, message):
    good, calls = [], itertools.count()

    def both(x):
        late = next(calls) >= 3
        if late and fault in ("value", "gradient"):
            return (math.nan, jac(x)) if fault == "value" else (-9.0, math.inf * jac(x))
        good.append(cost(x))
        return cost(x), jac(x)

    options = {
        "maxiter": {"maxiter": 2},
        "maxfev": {"maxfev": 3},
        "stop": {"callback": lambda _: next(iter(()))},
    }
    given = {"jac": True, "hessp": lambda x, u: jac(u)} | options.get(fault, {})
    result = rt.minimize(both, START, rt.Sphere(), method, **given)
    assert not result.success
    assert message in result.message
    assert result.fun == cost(result.x) == min(good) < cost(START)


@every_method
@pytest.mark.parametrize(
    ("fun", "gradient", "message"),
    [
        (lambda x: math.nan, jac, "at the start"),
        (cost, lambda x: -jac(x), "wrong"),
        (lambda x: 1.0, jac, "wrong"),
        (np.sum, np.ones_like, "no minimum|budget|rounding|infinite"),
        (
            lambda x: abs(x - 0.1 * WEIGHTS).sum(),
            lambda x: np.where(x > 0.1 * WEIGHTS, 1.0, -1.0),
            "smooth|budget",
        ),
    ],
    ids=["nan", "wrong-sign", "constant", "unbounded", "kinks"],
)
def test_what_has_no_solution_is_no_success(method, fun, gradient, message):
    result = rt.minimize(fun, START, None, method, jac=gradient, maxiter=60)
    assert not result.success
    assert any(part in result.message for part in message.split("|")), result.message
    assert np.isfinite(result.x).all()


@every_method
def test_a_barrier_is_backed_away_from(method):
    result = rt.minimize(lambda x: (20 * x - x.log()).sum(), torch.tensor([3.0, 2.0]), method=method)
    assert result.success
    assert result.x.tolist() == pytest.approx([0.05, 0.05])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"jac": None}, "NumPy has no autograd"),
        ({"jac": lambda x: x[:2]}, r"jac gave shape \(2,\)"),
        ({"jac": True}, "the cost and its gradient"),
        ({"jac": lambda x: None}, "jac: expected a tensor or a dense array"),
        ({"jac": lambda x: 1j * x}, "complex numbers for a real x"),
        ({"fun": jac}, "one real number"),
        ({"method": "newton"}, "method must be"),
        ({"tol": -1}, "tol must be"),
        ({"options": {"radius": 2}}, "lbfgs has no option radius"),
        ({"options": {"history_size": 0}}, "history_size must be"),
        ({"manifold": [rt.Sphere()] * 2}, "as many points"),
        (
            {"manifold": [rt.Sphere()] * 2, "x0": [START] * 2, "fun": np.sum, "jac": lambda x: x[:1]},
            "gave 1 arrays",
        ),
        ({"manifold": rt.Stiefel()}, "a point has 2 axes"),
        ({"x0": math.nan * START}, "NaN"),
        ({"x0": torch.tensor(START), "jac": None, "fun": lambda x: x.sum().item()}, "autograd cannot trace"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        rt.minimize(**{"fun": cost, "x0": START, "manifold": rt.Sphere(), "jac": jac} | arguments)


@every_space
def test_autograd_passes_the_checks_on_every_space(space):
    x = space.random(2)
    weights = torch.randn_like(space.invariant(x))

    def fun(x):
        return (weights * space.invariant(x)).real.sum().div(9).sin()

    assert rt.check_gradient(fun, x, space.manifold).slope == pytest.approx(2, abs=0.1)
    assert rt.check_hessian(fun, x, space.manifold).slope == pytest.approx(3, abs=0.3)


@pytest.mark.parametrize("manifold", [None, rt.Sphere()], ids=str)
def test_the_checks_tell_right_from_slightly_wrong(manifold):
    turn = 0.01 * (np.eye(6, k=1) - np.eye(6, k=-1))
    assert rt.check_gradient(cost, START, manifold, jac=jac)
    wrong = rt.check_gradient(cost, START, manifold, jac=lambda x: 1.001 * jac(x))
    assert not wrong
    assert wrong.slope == pytest.approx(1, abs=0.05)
    assert rt.check_hessian(cost, START, manifold, jac=jac)
    assert rt.check_hessian(cost, START, manifold, jac=jac, hessp=lambda x, u: jac(u))
    assert not rt.check_hessian(cost, START, manifold, jac=jac, hessp=lambda x, u: 1.01 * jac(u))
    assert not rt.check_hessian(cost, START, manifold, jac=jac, hessp=lambda x, u: jac(u) + turn @ u)


@pytest.mark.parametrize("size", [1e-8, 1e8])
def test_the_checks_follow_the_size_of_plain_coordinates(size):
    def fun(x):
        return np.sin(x / size).sum()

    assert rt.check_gradient(fun, size * START, jac=lambda x: np.cos(x / size) / size)
    assert not rt.check_gradient(fun, size * START, jac=lambda x: 1.01 * np.cos(x / size) / size)


def test_a_check_that_rounding_drowns_is_refused():
    with pytest.raises(ValueError, match="constant terms"):
        rt.check_gradient(lambda x: cost(x) + 1e14, START, jac=lambda x: 1.1 * jac(x))


def test_hessp_may_use_autograd():
    def cost(x):
        return (x**4).sum() / 4 - 8 * x.sum()

    def hessp(x, u):
        (gradient,) = torch.autograd.grad(cost(x.requires_grad_()), x, create_graph=True)
        return torch.autograd.grad(gradient, x, u)[0]

    result = rt.minimize(cost, torch.ones(3), method="trust-regions", hessp=hessp)
    assert_close(result.x, torch.full((3,), 2.0), 1e-6)
