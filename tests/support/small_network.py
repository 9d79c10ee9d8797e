"""A network with a parameter of each kind and real layers for KFAC, and the means to train it."""

import torch
from torch import nn

import riemtorch as rt
from tests.support.catalogue import DENSE_ONLY, OPTIMIZERS, kfac

ALL_OPTIMIZERS = OPTIMIZERS | DENSE_ONLY
MAIN_OPTIMIZERS = {name: make for name, make in OPTIMIZERS.items() if "-" not in name}


class Network(nn.Module):
    def __init__(self, sparse=False, width=6):
        super().__init__()
        self.table = rt.constrain(nn.Embedding(12, 4, sparse=sparse), "weight", rt.Sphere())
        self.hidden = rt.constrain(nn.Linear(4, width), "weight", rt.Stiefel())
        self.head = nn.Linear(width, 3)
        self.classes = rt.ManifoldParameter(rt.Lorentz().projx(torch.randn(3, 3) / 2), rt.Lorentz())

    def forward(self, tokens):
        """The loss of telling each token's remainder by 3."""
        scores = self.head(self.hidden(self.table(tokens)).tanh()) @ self.classes
        return nn.functional.cross_entropy(scores.float(), tokens % 3)


def optimizer_for(make, model, **options):
    if make.func is kfac:
        return make(model, **options)
    return make(model.parameters(), **options)


def batches(count):
    return torch.randint(12, (count, 16))


def train(model, optimizer, tokens):
    for batch in tokens:
        optimizer.zero_grad()
        model(batch.to(model.classes.device)).backward()
        optimizer.step()


def assert_on_manifolds(model):
    points = [param for param in model.parameters() if rt.manifold_of(param) is not None]
    assert points
    for param in points:
        param.manifold.assert_check_point_on_manifold(param)


def assert_same_checkpoint(actual, expected):
    assert actual["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(actual["state"], expected["state"], rtol=0, atol=0, equal_nan=True)
