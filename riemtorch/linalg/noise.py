"""Seeded noise that works under `vmap` and `torch.compile`, which refuse to draw from a generator."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from riemtorch.torch_private import outside_transforms, transforms_are_active


def seeded_noise(shape: Sequence[int], seed: int, dtype: torch.dtype) -> Tensor:
    """Return Gaussian noise on the CPU that depends only on the arguments."""
    return (torch.ops.riemtorch.seeded_noise if torch.compiler.is_compiling() else _draw)(shape, seed, dtype)


def _draw(shape: Sequence[int], seed: int, dtype: torch.dtype) -> Tensor:
    with outside_transforms() if transforms_are_active() else nullcontext():
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu", dtype=dtype)


torch.library.define("riemtorch::seeded_noise", "(SymInt[] shape, int seed, ScalarType dtype) -> Tensor")
torch.library.impl("riemtorch::seeded_noise", "default", _draw)
torch.library.register_fake(
    "riemtorch::seeded_noise", lambda shape, seed, dtype: torch.empty(shape, dtype=dtype, device="cpu")
)
