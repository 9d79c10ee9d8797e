from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import riemtorch as rt
from riemtorch.optim import LAMB
from tests.support import transcriptions
from tests.support.catalogue import (
    SPACES,
    Operations,
    assert_close,
    every_combination,
    sparse_rows,
    step_with,
)
from tests.support.transcriptions import problem, trajectory

SHAPES = [(3, 4), (5,), (), (2, 3, 2), (3, 4), (1,)]


@every_combination(
    branch=(
        {"bias_correction": True},
        {"bias_correction": False},
        {"bias_correction": False, "lower_bound": 1.5},
        {"bias_correction": False, "lower_bound": 0.1, "upper_bound": 2.0},
    ),
    weight_decay=[0.0, 0.3],
    rescale_grad=[1.0, 0.25],
    clip_gradient=[None, 0.2],
)
@pytest.mark.parametrize("fused", [False, True])
def test_tensors_of_mixed_shapes_each_follow_the_formulas(options, fused):
    options = options | {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-2}
    problems = [problem(shape, 5, seed) for seed, shape in enumerate(SHAPES)]
    params = [nn.Parameter(torch.tensor(start)) for start, _ in problems]
    optimizer = LAMB(params, fused=fused, **options)
    for step in range(5):
        step_with(optimizer, params, [torch.tensor(gradients[step]) for _, gradients in problems])
    for param, (start, gradients) in zip(params, problems, strict=True):
        *_, expected = transcriptions.lamb(start, gradients, **options)
        np.testing.assert_allclose(param.detach(), expected, rtol=1e-11)


def test_the_ratio_is_one_where_a_norm_is_zero():
    at_zero, resting = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.ones(4))
    step_with(
        LAMB([at_zero, resting], lr=0.1, eps=1e-20), [at_zero, resting], [torch.ones(3), torch.zeros(4)]
    )
    assert_close(at_zero, torch.full((3,), -0.1), 1e-6)
    assert torch.equal(resting, torch.ones(4))


def test_coupled_decay_is_not_rescaled():
    start, gradients = problem((4,), 1)
    coupled = partial(LAMB, weight_decay=0.5, decoupled_weight_decay=False, rescale_grad=0.1)
    expected = trajectory(LAMB, start, 0.1 * gradients + 0.5 * start)
    np.testing.assert_allclose(trajectory(coupled, start, gradients), expected, rtol=1e-12)


def test_operations_do_not_grow_with_the_number_of_shapes():
    counts = []
    for many in (2, 60):
        params = [nn.Parameter(torch.randn(size + 1, 2)) for size in range(many)]
        optimizer = LAMB(params, weight_decay=0.1, clip_gradient=1.0, fused=False)
        step_with(optimizer, params, [torch.randn_like(param) for param in params])
        with Operations() as operations:
            optimizer.step()
        counts.append(len(operations.names))
        assert "_local_scalar_dense" not in operations.names
    assert counts[0] == counts[1]


@pytest.mark.parametrize("name", ["ball-exp", "lorentz-k", "sphere-exp", "stiefel-square-exp"])
@pytest.mark.parametrize("near_origin", [False, True])
def test_a_step_is_lr_times_the_distance_from_the_origin(name, near_origin):
    space = SPACES[name]
    manifold, origin = space.manifold, space.manifold.origin(6, *space.point, dtype=torch.float64).detach()
    start = manifold.expmap(origin, space.tangent(origin, 0.01 if near_origin else 0.9))
    param = rt.ManifoldParameter(start.clone(), manifold)
    step_with(LAMB([param], lr=0.05, weight_decay=0.1), [param], [torch.randn_like(start)])
    radius = start.norm() if manifold.compact else manifold.dist(origin, start).norm().clamp_min(1)
    assert_close(manifold.dist(start, param).norm(), 0.05 * radius, 1e-9)


def test_a_sparse_step_treats_its_rows_as_the_tensor():
    start, gradients = problem((6, 3), 3)
    sparse = [sparse_rows([4, 1], torch.tensor(g[[4, 1]]), g.shape) for g in gradients]
    make = partial(LAMB, lr=0.1, weight_decay=0.1)
    expected = trajectory(make, start[[4, 1]], gradients[:, [4, 1]])
    np.testing.assert_allclose(trajectory(make, start, sparse)[:, [4, 1]], expected, rtol=1e-12)


def test_bounds_that_would_do_nothing_are_refused():
    with pytest.raises(ValueError, match="bias_correction=False"):
        LAMB([nn.Parameter(torch.ones(2))], upper_bound=10.0)
    with pytest.raises(ValueError, match="lower_bound must not exceed"):
        LAMB([nn.Parameter(torch.ones(2))], bias_correction=False, lower_bound=2.0, upper_bound=1.0)
