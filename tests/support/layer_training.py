"""What the tests of the layers share."""

import torch

INDICES = torch.tensor([[1, 4, 1], [0, 2, 4]])


def linear_loss(rows):
    weights = torch.linspace(-1, 2, rows.numel(), dtype=rows.real.dtype).view(rows.shape)
    return (rows * weights * (1 + 2j if rows.is_complex() else 1)).real.sum()


def train(table, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        linear_loss(table(INDICES)).backward()
        optimizer.step()


def gradients(function, layer, *x):
    y = function(*x)
    leaves = [*layer.parameters(), *(t for t in x if t.requires_grad)]
    found = torch.autograd.grad(linear_loss(y), leaves, materialize_grads=True)
    return y, *(gradient.to_dense() for gradient in found)
