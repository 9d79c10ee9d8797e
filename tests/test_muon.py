from functools import partial

import numpy as np
import pytest
import torch
import transcriptions
from catalogue import assert_close, every_combination, sparse_rows, step_with, twin
from torch import nn
from transcriptions import problem, trajectory

import riemtorch as rt
from riemtorch.optim import Muon

combinations = every_combination(
    nesterov=[True, False],
    adjust_lr_fn=[None, "original", "match_rms_adamw"],
    others=(
        {"weight_decay": 0.1, "momentum": 0.95, "ns_steps": 5},
        {"weight_decay": 0.0, "momentum": 0.5, "ns_steps": 2},
    ),
)


@combinations
def test_equals_torch_on_plain_matrices(options):
    shapes = [(8, 3), (8, 3), (5, 12), (6, 6), (1, 4), (70, 40), (70, 40), (40, 90)]
    ours = [nn.Parameter(torch.randn(shape)) for shape in shapes]
    theirs = [nn.Parameter(param.detach().clone()) for param in ours]
    optimizers = Muon(ours, lr=0.02, **options), torch.optim.Muon(theirs, lr=0.02, **options)
    for _ in range(5):
        gradients = [torch.randn(shape) for shape in shapes]
        step_with(optimizers[0], ours, gradients)
        step_with(optimizers[1], theirs, gradients)
    assert_close(ours, theirs, 1e-6)


def test_defaults_are_torchs():
    params = [nn.Parameter(torch.ones(2, 2))]
    assert torch.optim.Muon(params).defaults.items() <= Muon(params).defaults.items()


@combinations
@pytest.mark.parametrize("shape", [(7, 3), (4, 2, 3, 3)])
def test_follows_the_formulas(options, shape):
    start, gradients = problem(shape, 4)
    found = trajectory(partial(Muon, lr=0.1, ns_bfloat16=False, **options), start, gradients)
    np.testing.assert_allclose(found, list(transcriptions.muon(start, gradients, 0.1, **options)), atol=1e-12)


@pytest.mark.parametrize(("shape", "options"), [((5,), {}), ((), {}), ((3, 4), {"use_muon": False})])
def test_the_rest_is_adamw(shape, options):
    start, gradients = problem(shape, 4)
    found = trajectory(
        partial(Muon, lr=0.1, adam_lr_ratio=0.5, adam_betas=(0.8, 0.9), **options), start, gradients
    )
    adamw = partial(torch.optim.AdamW, lr=0.05, betas=(0.8, 0.9), weight_decay=0.2)
    np.testing.assert_allclose(found, trajectory(adamw, start, gradients), rtol=1e-12)


def test_sparse_rows_take_adam():
    start, gradients = problem((5, 3), 4)
    sparse = [sparse_rows([0, 3], torch.tensor(g[[0, 3]]), g.shape) for g in gradients]
    expected = trajectory(partial(torch.optim.AdamW, weight_decay=0.1), start[[0, 3]], gradients[:, [0, 3]])
    np.testing.assert_allclose(trajectory(Muon, start, sparse)[:, [0, 3]], expected, rtol=1e-12)
    with pytest.raises(ValueError, match="sparsity"):
        trajectory(Muon, start, [gradients[0], sparse[1]])


def test_each_matrix_point_of_a_batch_is_orthogonalised_alone():
    batch = rt.ManifoldParameter(rt.Stiefel().random(3, 6, 2, dtype=torch.float64))
    singles = [twin(rt.ManifoldParameter(point, batch.manifold)) for point in batch]
    gradient = torch.randn_like(batch)
    step_with(Muon([batch], lr=0.1, ns_bfloat16=False), [batch], [gradient])
    step_with(Muon(singles, lr=0.1, ns_bfloat16=False), singles, gradient)
    assert_close(batch, torch.stack(singles))
