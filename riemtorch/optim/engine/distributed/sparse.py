"""Sum sparse gradients over data-parallel processes. Of torch's back ends only gloo can, and NCCL raises."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from riemtorch.torch_private import offer_communication_hook

_SEEN: weakref.WeakSet[nn.Module] = weakref.WeakSet()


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


def _gathered(own: Tensor, processes: Any) -> list[Tensor]:
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size(processes))]
    dist.all_gather(parts, own, processes)
    return parts


def _tables(model: nn.Module) -> list[Tensor]:
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
    return [layer.weight for layer in layers if layer.sparse]


def _on_submodule(module: nn.Module, name: str, submodule: nn.Module | None) -> None:
    if (
        isinstance(module, nn.parallel.DistributedDataParallel)
        and submodule is not None
        and _tables(submodule)
    ):
        module.register_forward_pre_hook(_before_forward)


def _before_forward(wrapper: nn.parallel.DistributedDataParallel, _: Any) -> None:
    """Register the hook that averages sparse gradients, at the first forward pass.

    DDP takes only one communication hook, so this waits until the user has had the chance to register theirs.
    """
    if torch.compiler.is_compiling():
        torch.compiler.disable(_before_forward)(wrapper, _)
    elif wrapper not in _SEEN:
        _SEEN.add(wrapper)
        backends = dist.get_backend_config(wrapper.process_group).split(",")
        if any(f"{table.device.type}:gloo" not in backends for table in _tables(wrapper)):
            offer_communication_hook(wrapper, _average)


def _average(processes: Any, bucket: Any) -> Any:
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    gradient = bucket.buffer()
    if not gradient.is_sparse:
        return allreduce_hook(processes, bucket)
    done: Any = torch.futures.Future(devices=None if gradient.is_cpu else [gradient.device])
    done.set_result(sparse_sum(gradient / dist.get_world_size(processes), processes))
    return done


# An optimizer is never given the DDP wrapper, so a global hook finds it when it registers its model.
nn.modules.module.register_module_module_registration_hook(_on_submodule)
