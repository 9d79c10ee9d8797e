"""A model that processes train together, and the same run in one process."""

from functools import partial

import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import riemtorch as rt
from riemtorch.tensors.shards import whole
from tests.support.catalogue import (
    DENSE_ONLY,
    OPTIMIZERS,
    assert_close,
    kfac,
)
from tests.support.processes import RANKS

NEWTON = partial(rt.optim.PSGD, fit="newton")
DIVISIBLE = {
    name: make
    for name, make in (OPTIMIZERS | DENSE_ONLY).items()
    if name.startswith(("psgd", "shampoo", "soap"))
}
DIVIDED = {
    f"{name}-divided": partial(OPTIMIZERS[name], distributed=True) for name in ("psgd", "shampoo", "soap")
}
DAMPENED = {"sgd-dampened": partial(OPTIMIZERS["sgd"], momentum=0.9, dampening=0.5)}  # its first step differs
FOREIGN = {
    "torch-adamw": partial(torch.optim.AdamW, lr=0.03),
    "torch-adamw-fused": partial(torch.optim.AdamW, lr=0.03, fused=True),
    "torch-sgd-foreach": partial(torch.optim.SGD, lr=0.03, momentum=0.9, foreach=True),
}
# Roots and eigenvectors of nearly singular statistics magnify the rounding of a sum taken in another order.
ROUNDING = 1e-6
ALL = slice(None)


class Model(nn.Module):
    """Rows that divide unevenly, a matrix that a shard cuts, equal matrices that stack, and a single row."""

    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(1)
        self.table = nn.Embedding(7, 4, sparse=sparse)
        self.layers = nn.Sequential(
            *(m for _ in range(4) for m in (nn.Linear(4, 4), nn.Tanh())), nn.Linear(4, 1)
        )
        self.double()
        rt.constrain(self.table, "weight", rt.Lorentz())
        for index, manifold in [(0, rt.Stiefel()), (2, rt.Stiefel()), (8, rt.Sphere())]:
            rt.constrain(self.layers[index], "weight", manifold)

    def forward(self, rows, noise):
        return self.layers(self.table(rows) + noise[:, 1:]).squeeze(1).sub(noise[:, 0]).square().mean()


def optimizer_of(make, model):
    if make.func is kfac:
        return make(model)
    return make(model.named_parameters())


def train(model, optimizer, steps, share=ALL, closure="none"):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        rows, noise = (
            torch.randint(7, (32,), generator=generator),
            torch.randn(32, 5, generator=generator).double(),
        )

        def loss(rows=rows[share], noise=noise[share]):
            optimizer.zero_grad()
            if share == ALL and not isinstance(optimizer, rt.optim.KFAC):
                # Summed as two processes do: SOAP's bases for repeated eigenvalues depend on the last bit.
                value = sum(model(rows[rank::RANKS], noise[rank::RANKS]) / RANKS for rank in range(RANKS))
            else:
                value = model(rows, noise)
            if closure != "loss":
                value.backward()
            return value

        optimizer.step(loss) if closure != "none" else (loss(), optimizer.step())
    return [whole(param).detach() for param in model.parameters()]


def own_half():
    return slice(dist.get_rank(), None, RANKS)


def alone(make, steps=12, sparse=False, closure="none"):
    model, make = (
        Model(sparse),
        partial(make.func, **{k: v for k, v in make.keywords.items() if k != "distributed"}),
    )
    return train(model, optimizer_of(make, model), range(steps), closure=closure)


def assert_same_everywhere(tensors):
    everyone = [None] * RANKS
    dist.all_gather_object(everyone, tensors)
    assert_close(*everyone, 0)


def sharded(model):
    mesh = init_device_mesh("cpu", (RANKS,))
    for layer in model.layers[::2]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def state_size(optimizer):
    return sum(v.numel() for state in optimizer.state.values() for v in state.values() if torch.is_tensor(v))
