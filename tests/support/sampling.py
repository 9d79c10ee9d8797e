"""The samplers under test, and chains for them."""

import math
from functools import partial

import riemtorch as rt
from riemtorch.samplers import RHMC, RSGLD, SGRHMC
from tests.support.catalogue import each

CHAINS = 2000
# With the steps that each needs to forget its start, at densities about 0.5 wide.
RUNS = {
    "rsgld": (partial(RSGLD, epsilon=0.015), 200),
    "rhmc": (partial(RHMC, epsilon=0.3, n_steps=2), 25),
    "sgrhmc": (partial(SGRHMC, epsilon=0.02, n_steps=10, alpha=0.3), 6),
}
every_sampler = each("make", {name: make for name, (make, _) in RUNS.items()})


def chains_at(manifold, *point, count=CHAINS, dtype=None):
    return rt.ManifoldParameter(manifold.origin(count, *point, dtype=dtype).detach(), manifold)


def assert_mean(values, expected):
    values = values.detach()
    errors = (values.mean(0) - expected) / (values.std(0) / math.sqrt(len(values)))
    assert errors.abs().max() < 4, errors
