"""The Riemannian Hessian product that the engine hands to a rule."""

import random
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch import nn

import riemtorch as rt
from riemtorch.optim.engine import Rule, RuleOptimizer
from riemtorch.optim.engine.params.member import Member, as_real
from tests.support.catalogue import (
    SPACES,
    WeightedSphere,
    assert_close,
    every_built_in_space,
    every_space_with,
)

both_closures = pytest.mark.parametrize("calls_backward", [False, True], ids=["exact", "differences"])


def measure(params, loss, calls_backward, **options):
    """The (gradient, v, Hv) of each stack, from one step of a rule that stays put."""
    seen = []

    class Spy(Rule):
        name, uses_frames, differentiates_closure = "spy", True, True
        checks: ClassVar = {"seed": rt.optim.PSGD.rule.checks["seed"]}

        def slots(self, layout, options):
            return {}

        def needs_closure(self, options):
            return True

        def wants_curvature(self, step, options):
            return True

        def direction(self, inputs, state, options):
            seen.append((inputs.gradient, *inputs.curvature))
            return 0 * inputs.gradient, {}

    def closure():
        value = loss()
        if calls_backward:
            value.backward()
        return value

    kind = type("Spying", (RuleOptimizer,), {"rule": Spy()})
    kind(params, **{"lr": 0.0, "weight_decay": 0.0, "seed": 0} | options).step(closure)
    return seen


def bumpy(shape):
    weights = torch.randn(5, torch.Size(shape).numel(), dtype=torch.float64) / 3
    return lambda x: (weights @ x.flatten()).sin().sum()


def hessian_form(cost, geodesic, u, w, step=1e-3):
    """Hess(u, w), by polarising second differences along geodesics."""

    def along(tangent):
        values = [cost(geodesic(t * step * tangent)) for t in (-2, -1, 0, 1, 2)]
        return sum(c * value for c, value in zip((-1, 16, -30, 16, -1), values, strict=True)) / 12 / step**2

    return (along(u + w) - along(u - w)) / 4


@every_space_with("expmap")
@both_closures
def test_product_matches_differences_along_geodesics(space, calls_backward):
    param = space.parameter(3)
    manifold, x = Member(param, "x", whole_tensors=True).manifold, as_real(param.detach().clone())
    cost = bumpy(x.shape)
    ((_, v, product),) = measure(
        [param], lambda: cost(as_real(param)), calls_backward, weight_decay=0.3, maximize=True
    )
    assert_close(manifold._project_frame(x, v[0]), v[0])
    for w in torch.randn(3, *v.shape[1:], dtype=torch.float64):
        tangents = manifold.from_frame(x, v[0]), manifold.from_frame(x, w)
        expected = hessian_form(
            lambda y: 0.15 * y.square().sum() - cost(y), lambda u: manifold.expmap(x, u), *tangents
        )
        assert_close((product[0] * w).sum(), expected, 1e-5 if calls_backward else 1e-7)


@every_built_in_space
def test_the_derived_acceleration_equals_the_closed_form(space):
    x = space.random(3)
    u = space.tangent(x)
    scaled, rate = isinstance(space.manifold, rt.Scaled), space.manifold._velocity(x, u)
    derived = rt.Manifold.acc(
        rt.utils.canonical_manifold(space.manifold) if scaled else space.manifold, x, rate
    )
    assert_close(derived, space.manifold.acc(x, u), 1e-10)


@both_closures
def test_product_on_a_manifold_that_gives_no_acceleration(calls_backward):
    """In a chart the Hessian is ∂²f - Γ·∂f, with Christoffel symbols from the chart's metric."""
    manifold = WeightedSphere()
    x = torch.tensor([0.5, -0.3, 0.66**0.5], dtype=torch.float64)
    param, cost, at = rt.ManifoldParameter(x.clone(), manifold), bumpy((3,)), x[:2]
    ((_, v, product),) = measure([param], lambda: cost(param), calls_backward)

    def chart(a):
        return torch.cat([a, (1 - a @ a).sqrt()[None]])

    def metric(a):
        basis = torch.func.jacrev(chart)(a)
        return basis.T @ (manifold.weights(chart(a))[:, None] * basis)

    slopes = torch.func.jacrev(metric)(at)  # [i, j, k] is ∂ₖ gᵢⱼ
    lowered = (slopes + slopes.transpose(1, 2) - slopes.permute(2, 0, 1)) / 2
    gradient = torch.linalg.solve(metric(at), torch.func.grad(lambda a: cost(chart(a)))(at))
    hessian = torch.autograd.functional.hessian(lambda a: cost(chart(a)), at) - torch.tensordot(
        gradient, lowered, 1
    )
    for w in torch.eye(3, dtype=torch.float64):
        expected = manifold.from_frame(x, w)[:2] @ hessian @ manifold.from_frame(x, v[0])[:2]
        assert_close(product[0] @ w, expected, 1e-6 if calls_backward else 1e-11)


@both_closures
def test_product_couples_parameters_and_takes_complex_ones(calls_backward):
    real, complex_ = (
        nn.Parameter(torch.randn(6, dtype=torch.float64)),
        nn.Parameter(torch.randn(2, dtype=torch.complex128)),
    )
    linear, unused, cost = (
        nn.Parameter(torch.ones(4, dtype=torch.float64)),
        nn.Parameter(torch.ones(1)),
        bumpy((10,)),
    )

    def joined(a, b):
        return torch.cat([a.flatten(), b.flatten()])

    def loss():
        return cost(joined(real, torch.view_as_real(complex_))) + linear.sum()

    first, second, third = measure([real, complex_, linear, unused], loss, calls_backward)
    hessian = torch.autograd.functional.hessian(cost, joined(real, torch.view_as_real(complex_)).detach())
    assert_close(joined(first[2], second[2]), hessian @ joined(first[1], second[1]), 1e-6)
    assert not third[2].any()


def test_differences_replay_the_random_state_and_leave_everything_as_one_run_would():
    def run(step):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        x = nn.Parameter(torch.ones(50, dtype=torch.float64))
        x.grad, drawn = torch.full_like(x, 100.0), []  # as if accumulated from earlier batches

        def loss():
            drawn.append(nn.functional.dropout(torch.ones_like(x)) * np.random.rand() * random.random())
            return (drawn[-1] * x**2).sum() / 2

        return step(x, loss), drawn[0], (x, x.grad, torch.rand(1), np.random.rand(), random.random())

    ((_, v, product),), curvature, after = run(lambda x, loss: measure([x], loss, True))
    assert_close(product, curvature * v, 1e-5)
    assert_close(after, run(lambda x, loss: loss().backward())[2], 0)


def test_a_closure_that_fails_when_replayed_leaves_the_point():
    param, calls = SPACES["lorentz"].parameter(2), []
    start = param.detach().clone()

    def loss():
        calls.append(1 / (1 - len(calls)))
        return param.sum()

    with pytest.raises(ZeroDivisionError):
        measure([param], loss, True)
    assert torch.equal(param, start)


def test_without_double_backward_it_falls_back_to_differences():
    x = nn.Parameter(torch.randn(1, 1, 3, 4, dtype=torch.float64))

    def loss():
        return nn.functional.scaled_dot_product_attention(x, x, x).square().sum()

    with pytest.warns(UserWarning, match="double backward failed"):
        ((_, _, product),) = measure([x], loss, False)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        assert_close(product, measure([x], loss, False)[0][2], 1e-5)
    assert x.grad is None
