"""Sum sparse gradients over data-parallel processes. Of torch's back ends only gloo can, and NCCL raises."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from riemtorch.tensors.protocol import manifold_of
from riemtorch.torch_private import has_communication_hook


def sparse_sum(tensor: Tensor, processes: Any) -> Tensor:
    """Gather each process's rows as dense tensors, padded to the longest list. All must call this together."""
    tensor = tensor.coalesce()
    indices, values = tensor.indices().T, tensor.values()
    counts = torch.cat(_gathered(indices.new_tensor([len(values)]), processes)).tolist()

    def everyones(own: Tensor) -> Tensor:
        padded = torch.cat([own, own.new_zeros(max(*counts, 1) - len(own), *own.shape[1:])])
        return torch.cat(
            [part[:count] for part, count in zip(_gathered(padded, processes), counts, strict=True)]
        )

    total = torch.sparse_coo_tensor(
        everyones(indices).T, everyones(values), tensor.shape, check_invariants=False
    )
    return total.coalesce()


@functools.cache
def watch_for_ddp() -> None:
    """From now on, notice when DDP wraps a model that has a constrained table with sparse gradients."""
    nn.modules.module.register_module_module_registration_hook(_on_submodule)


def _on_submodule(module: nn.Module, name: str, submodule: nn.Module | None) -> None:
    if (
        isinstance(module, nn.parallel.DistributedDataParallel)
        and submodule is not None
        and _tables(submodule)
    ):
        module.register_forward_pre_hook(_before_forward)


def _gathered(own: Tensor, processes: Any) -> list[Tensor]:
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size(processes))]
    dist.all_gather(parts, own, processes)
    return parts


def _tables(model: nn.Module) -> list[Tensor]:
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
    return [layer.weight for layer in layers if layer.sparse and manifold_of(layer.weight) is not None]


def _before_forward(wrapper: nn.parallel.DistributedDataParallel, _: Any) -> None:
    """DDP takes one communication hook, so ours waits until the user has had the chance to register theirs."""
    if torch.compiler.is_compiling():
        torch.compiler.disable(_before_forward)(wrapper, _)
    elif dist.get_backend(wrapper.process_group) != "gloo" and not has_communication_hook(wrapper):
        wrapper.register_comm_hook(wrapper.process_group, _average)


# DDP allows only annotations that a torch without the distributed package lacks.
def _average(processes, bucket):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    gradient = bucket.buffer()
    if not gradient.is_sparse:
        return allreduce_hook(processes, bucket)
    done = torch.futures.Future(devices=None if gradient.is_cpu else [gradient.device])
    done.set_result(sparse_sum(gradient / dist.get_world_size(processes), processes))
    return done
