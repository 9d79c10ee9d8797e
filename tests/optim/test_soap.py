from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from riemtorch.optim import SOAP
from tests.support import transcriptions
from tests.support.catalogue import every_combination, state_tensors, step_with
from tests.support.transcriptions import problem, trajectory


# An eigenbasis is unique only if the first statistics have full rank, which these shapes give.
@pytest.mark.parametrize(
    ("shape", "viewed", "axes", "shaping"),
    [
        ((4, 4), (4, 4), (0, 1), {}),
        ((3, 1, 4, 5), (3, 4, 5), (0, 1, 2), {}),
        ((9, 3), (9, 3), (1,), {"max_dense_size": 8}),
        ((6, 2, 3), (6, 6), (0, 1), {"merge_size": 6}),
        ((5,), (5,), (), {}),
        ((2,), (2,), (0,), {"precondition_vectors": True}),
    ],
)
@every_combination(precondition_frequency=[1, 3], statistics_beta=[None, 0.5], weight_decay=[0.0, 0.2])
def test_follows_the_formulas(shape, viewed, axes, shaping, options):
    options = options | {"lr": 0.1, "betas": (0.8, 0.9)}
    start, gradients = problem(shape, 9)
    found = trajectory(partial(SOAP, **options, **shaping), start, gradients)
    expected = transcriptions.soap(start.reshape(viewed), gradients.reshape(9, *viewed), axes, **options)
    np.testing.assert_allclose(found.reshape(9, *viewed), list(expected), atol=1e-9)


def test_with_no_rotation_it_is_adamw_from_the_second_step():
    start, gradients = problem((4, 3), 6)
    adamw = partial(torch.optim.AdamW, lr=3e-3, betas=(0.95, 0.95), weight_decay=0.01)
    found = trajectory(partial(SOAP, max_dense_size=0), start, gradients)
    np.testing.assert_allclose(found, [start, *trajectory(adamw, start, gradients[1:])], rtol=1e-12)


def test_sparse_rows_are_not_rotated():
    start, gradients = problem((9, 3), 12)
    found = trajectory(SOAP, start, [torch.tensor(g).to_sparse(1) for g in gradients])
    np.testing.assert_allclose(
        found, trajectory(partial(SOAP, max_dense_size=3), start, gradients), rtol=1e-10
    )


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e15])
def test_bases_stay_orthonormal_under_extreme_gradients(scale):
    param = nn.Parameter(torch.randn(30, 4))
    optimizer = SOAP([param], precondition_frequency=2)
    for _ in range(6):
        step_with(optimizer, [param], [scale * torch.randn(30, 4)])
    basis = state_tensors(optimizer, param)["basis0"]
    torch.testing.assert_close(basis.T @ basis, torch.eye(30))
    assert param.isfinite().all()
