"""Move data between the host and an accelerator without making the host wait."""

from typing import Any

import torch
from torch import Tensor


def is_capturing() -> bool:
    """Return whether operations are being recorded into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def upload(host: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to a device. For CUDA it is pinned first, so that the copy is asynchronous."""
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)


class Download:
    """An asynchronous copy of a tensor to the CPU."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._arrival = tensor.to("cpu", non_blocking=True, copy=True), None
        if not tensor.is_cpu:
            module: Any = torch.get_device_module(tensor.device)
            self._arrival = module.Event()
            self._arrival.record(*([module.current_stream(tensor.device)] if tensor.is_cuda else []))

    def has_arrived(self) -> bool:
        """Return whether the copy has finished, without waiting for it."""
        return self._arrival is None or self._arrival.query()

    def wait(self) -> Tensor:
        """Wait for the copy to finish, and return it. Any thread may call this."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy
