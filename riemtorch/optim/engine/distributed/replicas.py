"""Average across data-parallel processes what DDP and FSDP do not, since they see only what reaches `.grad`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from riemtorch.manifolds.internals.following import followers_of
from riemtorch.optim.engine.distributed.sparse import sparse_sum
from riemtorch.tensors.shards import is_sharded


@torch.no_grad()
def summed(tensors: Sequence[Tensor], processes: Any) -> list[Tensor]:
    """Return the tensors' sums across a process group, dense or sparse, and leave the tensors unchanged."""
    totals = [
        sparse_sum(t.detach(), processes) if t.is_sparse else t.detach().clone().contiguous() for t in tensors
    ]
    for work in [
        dist.all_reduce(total, group=processes, async_op=True) for total in totals if not total.is_sparse
    ]:
        work.wait()
    return totals


def processes_sharing(param: Tensor) -> list[Any]:
    """If the parameter is a curvature that FSDP ignores, return the process groups that its points are sharded over."""
    sharded: Any = None if is_sharded(param) else next(filter(is_sharded, followers_of(param)), None)
    return [] if sharded is None else sharded.device_mesh.get_all_groups()


@torch.no_grad()
def average_(gradient: Tensor, groups: list[Any]) -> None:
    for processes in groups:
        gradient.copy_(summed([gradient / processes.size()], processes)[0])


class Replicas:
    """Finds the `DistributedDataParallel` modules that a closure runs, and averages derivatives as they would."""

    def __init__(self) -> None:
        self._modules: dict[Any, None] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        def note(module: nn.Module, _: Any) -> None:
            if isinstance(module, nn.parallel.DistributedDataParallel) and module.require_backward_grad_sync:
                self._modules[module] = None

        if dist.is_available() and dist.is_initialized():
            with nn.modules.module.register_module_forward_pre_hook(note):
                yield
        else:
            yield

    def complete(self, gradients: dict[Tensor, Tensor], params: list[Tensor]) -> None:
        """Add zeros for the parameters that only other processes used."""
        for processes, shared in self._shared(params):
            used = torch.tensor([int(param in gradients) for param in shared], device=shared[0].device)
            for param, users in zip(shared, summed([used], processes)[0].tolist(), strict=True):
                if users and param not in gradients:
                    gradients[param] = torch.zeros_like(param)

    def averaged(self, values: dict[Tensor, Tensor], params: list[Tensor]) -> dict[Tensor, Tensor]:
        means = {param: value.detach() for param, value in values.items()}
        for processes, shared in self._shared([param for param in params if param in values]):
            size = dist.get_world_size(processes)
            means |= zip(shared, summed([means[param] / size for param in shared], processes), strict=True)
        return means

    def _shared(self, params: list[Tensor]) -> Iterator[tuple[Any, list[Tensor]]]:
        for module in self._modules:
            own = {
                param
                for name, param in module.module.named_parameters()
                if name not in module.parameters_to_ignore
            }
            if shared := [param for param in params if param in own]:
                yield module.process_group, shared
