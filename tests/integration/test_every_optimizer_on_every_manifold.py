"""With default options. A new manifold or optimizer joins by its line in the catalogue."""

import pytest
import torch
from torch import nn

import riemtorch as rt
from tests.support.catalogue import DENSE_ONLY, OPTIMIZERS, every_space, kfac

pytestmark = pytest.mark.usefixtures("device")
CONTENDERS = OPTIMIZERS | DENSE_ONLY


def layer_holding(space):
    """A layer whose weight is points of the space, so that optimizers that watch layers see one."""
    if len(space.point) > 2 or space.complex:
        return None
    weight = space.parameter(*(4, 3)[: 2 - len(space.point)], dtype=torch.float32)
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight = weight
    return layer


@pytest.mark.parametrize("name", [name for name in CONTENDERS if "-" not in name])
@every_space
def test_the_loss_halves_and_points_stay_on_the_manifold(name, space):
    kind, lr, layer = CONTENDERS[name].func, CONTENDERS[name].keywords["lr"], layer_holding(space)
    param = space.parameter(3, dtype=torch.float32) if layer is None else layer.weight
    target = space.manifold.retr(param.detach(), space.tangent(param.detach(), 0.8)).detach()
    inputs = torch.eye(param.shape[-1])
    optimizer = kind(layer if kind is kfac and layer else [param], lr=lr)

    def loss():
        miss = space.invariant(param if layer is None else layer(inputs).T) - space.invariant(target)
        return miss.abs().square().sum(-1).mean()

    first = loss().item()
    for step in range(1, 151):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        if step % 25 == 0 and loss() < first / 2:
            break
    assert loss() < first / 2
    space.manifold.assert_check_point_on_manifold(param)


def test_every_exported_optimizer_is_in_the_catalogue():
    rules = {
        make([nn.Parameter(torch.ones(1))]).rule.name for name, make in CONTENDERS.items() if "-" not in name
    }
    exported = [getattr(rt.optim, name) for name in rt.optim.__all__]
    assert rules == {
        kind.rule.name for kind in exported if hasattr(kind, "rule")
    }  # solvers have their own test
