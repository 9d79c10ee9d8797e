"""The networks whose checkpoints are among the fixtures."""

import torch
from torch import nn

import riemtorch as rt
from tests.support.paths import FIXTURES

NETWORKS = {
    name: case
    for file in ("networks_v1.pt", "kfac_v2.pt")
    for name, case in torch.load(FIXTURES / file, weights_only=True).items()
}


def stored_network(optimizer, options):
    """The layers that networks_v1.pt was written for, and their optimizer."""
    table = rt.constrain(nn.Embedding(4, 3, sparse=True), "weight", rt.Sphere())
    filters = rt.constrain(nn.Conv2d(1, 2, 2), "weight", rt.Stiefel())
    model = nn.Sequential(table, filters, nn.Tanh(), nn.Flatten(), nn.Linear(4, 2)).double()
    for layer in (table, filters):
        layer.weight.proj_()
    table.sparse = options.get("fit") != "newton"
    if "affine_pairs" in options:
        options = options | {"affine_pairs": [(model[4].weight, model[4].bias)]}
    return model, getattr(rt.optim, optimizer)(
        model if optimizer == "KFAC" else model.parameters(), **options
    )


def train_stored_network(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        if optimizer.defaults.get("fit") == "newton":
            optimizer.step(lambda batch=batch: model(batch).sin().mean())
        else:
            model(batch).sin().mean().backward()
            optimizer.step()
