"""A row whose gradient has always been zero stays put."""

from functools import partial

import pytest
import torch
from torch import nn

import riemtorch as rt
from tests.support.catalogue import DENSE_ONLY, OPTIMIZERS, assert_close, each, step_with

RULES = OPTIMIZERS | DENSE_ONLY
RULES |= {
    "shampoo-stale": partial(rt.optim.Shampoo, precondition_frequency=4, block_size=5),
    "shampoo-no-momentum": partial(rt.optim.Shampoo, momentum=0.0),
    "soap-merged": partial(rt.optim.SOAP, merge_size=64, precondition_vectors=True),
    "psgd-no-momentum": partial(rt.optim.PSGD, momentum=0.0),
}
TABLES = {
    "plain": (rt.Euclidean(), (9, 4), 3),
    "plain-vector": (rt.Euclidean(), (9,), 3),
    "ball": (rt.PoincareBall(), (9, 4), 3),
    "lorentz": (rt.Lorentz(), (9, 4), 0),
    "sphere-grid": (rt.Sphere(), (3, 4, 3), (1, 2)),
    "spd": (rt.SymmetricPositiveDefinite(), (5, 2, 2), 2),
}


@each("make", RULES)
@each("manifold,shape,row", TABLES)
def test_a_row_stays_put_until_it_has_a_gradient(make, manifold, shape, row):
    table = rt.ManifoldParameter(manifold.random(*shape, dtype=torch.float64), manifold)
    params, start = [table, nn.Parameter(torch.randn(3, dtype=torch.float64))], table.detach().clone()
    optimizer = make(params, weight_decay=0.0, lr=1e-2)
    for _ in range(13):
        gradients = [torch.randn_like(param) / 10 for param in params]
        gradients[0][row] = 0
        step_with(optimizer, params, gradients)
    assert_close(table[row], start[row], 0 if manifold._is_flat else 1e-13)
    step_with(optimizer, params, list(map(torch.randn_like, params)))
    assert (table[row] - start[row]).norm() > 1e-6


@pytest.mark.parametrize("manifold", [rt.Euclidean(), rt.Sphere()], ids=str)
@pytest.mark.parametrize("kind", ["kfac", "affine", "newton"])
def test_an_unused_output_of_a_layer_stays_put(manifold, kind):
    layer = rt.constrain(nn.Linear(4, 5), "weight", manifold)
    start = [param.detach().clone() for param in layer.parameters()]
    options = {"fit": "newton"} if kind == "newton" else {"affine_pairs": [(layer.weight, layer.bias)]}
    optimizer = rt.optim.KFAC(layer) if kind == "kfac" else rt.optim.PSGD(layer.parameters(), **options)

    def closure():
        optimizer.zero_grad()
        loss = (layer(inputs)[:, [0, 1, 3, 4]] - 1).square().mean()
        loss.backward()
        return loss

    for inputs in torch.randn(12, 8, 4):  # noqa: B007
        optimizer.step(closure)
    for param, before in zip(layer.parameters(), start, strict=True):
        assert_close(param[2], before[2], 2e-7)
        assert not torch.equal(param[1], before[1])
