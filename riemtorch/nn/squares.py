"""Squared norms with fewer passes over the data than `dot(x, x)`, which takes five with its gradient."""

from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg import dot
from riemtorch.linalg.transforms import saved_primals

_LEAST_ENTRIES = 2**15  # for fewer, a function in Python costs more than it saves


def squared_norm(x: Tensor) -> Tensor:
    """Return |x|² over the last axis, which is kept with size 1."""
    return dot(x, x) if torch.compiler.is_compiling() or x.numel() < _LEAST_ENTRIES else _SquaredNorm.apply(x)


class _SquaredNorm(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor) -> Tensor:
        # torch's norm is slow unless the entries are adjacent.
        return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_() if x.stride(-1) == 1 else dot(x, x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return 2 * grad * ctx.saved_tensors[0]

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        with saved_primals(ctx) as (x,):
            return 2 * dot(x, tangent)

    @staticmethod
    def vmap(info: Any, axes: tuple[int], x: Tensor) -> tuple[Tensor, int]:
        return _SquaredNorm.apply(x.movedim(axes[0], 0)), 0
