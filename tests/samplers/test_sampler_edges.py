"""Densities with an edge. Bounds are four standard errors of independent chains."""

import math
from functools import partial

import pytest
import torch

import riemtorch as rt
from riemtorch.samplers import RSGLD, SGRHMC
from tests.support.catalogue import each
from tests.support.sampling import assert_mean

every_unadjusted = each(
    "make,steps",
    {
        "rsgld": (partial(RSGLD, epsilon=0.004), 300),
        "sgrhmc": (partial(SGRHMC, epsilon=0.004), 150),
        "sgrhmc-5": (partial(SGRHMC, epsilon=0.004, n_steps=5), 30),
    },
)


@every_unadjusted
@pytest.mark.parametrize("outside", [-math.inf, math.nan])
def test_the_exponential_density(make, steps, outside):
    x = torch.empty(20_000).exponential_().requires_grad_()
    sampler = make([x], chains=len(x), seed=0)
    for _ in range(steps):
        sampler.step(lambda: torch.where(x > 0, -x, outside))
        assert (x > 0).all()
    assert_mean(x, 1)
    for width in (0.03, 0.2):
        assert_mean((x < width).float(), 1 - math.exp(-width))


@every_unadjusted
def test_a_uniform_cap_of_the_sphere(make, steps):
    """Its height is uniform."""
    x = rt.ManifoldParameter(torch.tensor([0.0, 0, 1]).repeat(4000, 1), rt.Sphere())
    sampler = make([x], chains=len(x), seed=0)
    for _ in range(steps):
        sampler.step(lambda: torch.where(x[:, 2] > 0.8, 0 * x[:, 2], -math.inf))
    assert (x[:, 2] > 0.8).all()
    assert_mean(x[:, 2], 0.9)


@every_unadjusted
def test_a_start_in_a_corner_is_left(make, steps):
    x = torch.full((2000, 2), 1e-6, requires_grad=True)
    sampler = make([x], chains=len(x), seed=0)
    for _ in range(steps):
        sampler.step(lambda: torch.where((x > 0) & (x < 0.5), 0 * x, -math.inf).sum(1))
    assert_mean(x, 0.25)


@pytest.mark.parametrize(("make", "calls"), [(RSGLD, 2), (partial(SGRHMC, n_steps=3), 4)])
def test_the_closure_is_called_once_more_than_there_are_moves(make, calls):
    x, seen = torch.ones(2, requires_grad=True), []
    make([x]).step(lambda: (seen.append(x.detach().clone()), -x.square().sum())[1])
    assert len(seen) == calls and torch.equal(seen[-1], x)
