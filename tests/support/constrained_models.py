"""A model to constrain, and checks that a refusal leaves it as it was."""

import copy

from torch import nn

import riemtorch as rt
from tests.support.catalogue import assert_close


def network():
    return nn.Sequential(nn.Embedding(6, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 6))


def holder(values):
    return nn.ParameterDict({"w": nn.Parameter(values.detach().clone())})


def constrained_names(model):
    return [name for name, param in model.named_parameters() if rt.manifold_of(param) is not None]


def snapshot(model):
    return (
        copy.deepcopy(model.state_dict()),
        list(map(rt.manifold_of, model.parameters())),
        [*model.modules()],
    )


def assert_unchanged(model, before):
    assert_close(model.state_dict(), before[0], 0)
    assert snapshot(model)[1:] == before[1:]
