"""Optimizers from outside the package, and a network to train with them."""

import torch
from torch import nn, optim

import riemtorch as rt


class Descent(optim.Optimizer):
    """As many are written: it goes through `.data`, rebinds it, and changes the gradient in place."""

    def __init__(self, params, lr=0.1, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    def step(self, closure=None):
        loss = closure() if closure else None
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                param.grad.data.add_(param.data, alpha=group["weight_decay"])
                param.data = param.data - group["lr"] * param.grad.data
        return loss


class Wrapper(optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner = inner

    def step(self):
        self.inner.step()


class Child(optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


def descended(space, x, gradient, lr=0.1):
    return space.manifold.retr(x, -lr * space.manifold.egrad2rgrad(x, gradient))


def network(dtype=torch.float32):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    rt.constrain(model, "0.weight", rt.Lorentz(learnable=True))
    rt.constrain(model, "1.weight", rt.Sphere())
    return rt.project_(rt.constrain(model, "3.weight", rt.Stiefel()).to(dtype))


def loss_of(model, step=0):
    return (model(torch.arange(step, step + 4) % 6) - 0.3).square().mean()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
    return [param.detach() for param in model.parameters()]
