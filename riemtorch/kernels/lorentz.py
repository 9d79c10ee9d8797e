"""Choose the kernels, if any, for distances on the hyperboloid."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from riemtorch.kernels import triton
from riemtorch.kernels.distance import Formula, fused_distances
from riemtorch.linalg.readable import holds_plain_numbers

_CPU_ENTRIES = 2**15  # for fewer, loading the kernel would not pay


def paired_distances(x: Tensor, y: Tensor, k: float, formula: Formula) -> Tensor:
    """Return the distances between points that broadcast, with the last axis kept: by a kernel, or else `formula`."""
    if torch.compiler.is_compiling():
        return formula(x, y)
    kernels = _triton_kernels("lorentz_pairs", x, y, k, formula)
    many = x.is_cpu and max(x.numel(), y.numel()) >= _CPU_ENTRIES
    if kernels is None and many and x.dtype is torch.float32 and _are_plain(x, y):
        kernels = importlib.import_module("riemtorch.kernels.cpu.lorentz_distance")  # it imports numba
    if kernels is None:
        return formula(x, y)
    x, y = torch.broadcast_tensors(x, y)
    return fused_distances(kernels, x, y, k, formula)


def all_distances(x: Tensor, y: Tensor, k: float, formula: Formula) -> Tensor:
    """Return the matrix of distances between two lists of points: by a kernel, or else `formula`."""
    if (
        torch.compiler.is_compiling()
        or (kernels := _triton_kernels("lorentz_cdist", x, y, k, formula)) is None
    ):
        return formula(x, y)
    batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    x, y = (points.expand(*batch, -1, -1).reshape(-1, *points.shape[-2:]) for points in (x, y))
    return fused_distances(kernels, x, y, k, formula).view(*batch, x.shape[1], y.shape[1])


def _are_plain(x: Tensor, y: Tensor) -> bool:
    alike = x.dtype is y.dtype and x.device == y.device and x.shape[-1:] == y.shape[-1:]
    return alike and holds_plain_numbers(x) and holds_plain_numbers(y)


def _triton_kernels(name: str, x: Tensor, y: Tensor, k: float, formula: Formula) -> Any:
    if not triton.runs_on(x.device):
        return None
    if x.dtype not in (torch.float32, torch.float64) or not _are_plain(x, y) or x.shape[-1] < 2:
        return None
    module = f"riemtorch.kernels.triton.{name}"
    self_test = functools.partial(_self_test, module, x.new_empty(0, x.shape[-1]).detach(), k, formula)
    refused = triton.objection(x.device, (name, x.dtype, x.shape[-1]), "Lorentz distances", self_test)
    return None if refused else importlib.import_module(module)


@torch.no_grad()
def _self_test(module: str, like: Tensor, k: float, formula: Formula) -> None:
    """Check a Triton kernel on a small input. It avoids autograd, which would disturb an activation checkpoint."""
    kernels, width = importlib.import_module(module), like.shape[-1]
    noise = torch.randn(2, 1, 4, width, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    x, y = (noise * (k / width) ** 0.5).to(like)
    y[0, 0] = x[0, 0] * (1.0001 if like.dtype is torch.float32 else 1.1)  # so close that a product cancels
    found, notes = kernels.forward(x, y, k)
    gradients = kernels.backward(x, y, k, notes, torch.ones_like(found))
    distances = formula(x.double(), y.double())
    triton.require_close(found, distances.to(like), "the distance")

    # The textbook's gradient, whose cancellation float64 can afford here.
    weights = 1 / (k**0.5 * torch.sinh(distances / k**0.5))
    weights = torch.diag_embed(weights[..., 0]) if distances.shape[-1] == 1 else weights
    for gradient, own, other, slopes in zip(gradients, (x, y), (y, x), (weights, weights.mT), strict=True):
        a, b = own[..., 1:].double(), other[..., 1:].double()
        own_time, other_time = ((k + points.square().sum(-1, keepdim=True)).sqrt() for points in (a, b))
        expected = torch.nn.functional.pad(slopes @ other_time / own_time * a - slopes @ b, (1, 0))
        triton.require_close(gradient, expected.to(like), "the gradient")
