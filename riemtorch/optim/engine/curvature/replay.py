"""Run a closure a second time, with the random numbers, buffers and gradients that it first found."""

import random
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class RandomState:
    """A snapshot of the global generators of torch, NumPy and Python, from which dropout and sampling draw."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._devices = {device for device in devices if device.type not in ("cpu", "meta")}
        self._of_devices = {
            device: torch.get_device_module(device).get_rng_state(device) for device in self._devices
        }
        self._torch, self._numpy, self._python = (
            torch.get_rng_state(),
            np.random.get_state(),
            random.getstate(),
        )

    def restore(self) -> None:
        for device, state in self._of_devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
        torch.set_rng_state(self._torch)
        np.random.set_state(self._numpy)
        random.setstate(self._python)


class Buffers:
    """A snapshot of a module's own buffers, such as running statistics."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._saved = [
            (name, buffer, buffer.detach().clone()) for name, buffer in module.named_buffers(recurse=False)
        ]

    @torch.no_grad()
    def restore(self) -> None:
        for name, buffer, value in self._saved:
            setattr(self._module, name, buffer)
            if (
                not buffer.is_inference() and 0 not in buffer.stride()
            ):  # or else nothing can have written to it
                buffer.copy_(value)


class Replay:
    """Saves what a closure may change. Create it before the first run, and make that run inside `recording`."""

    def __init__(self, params: list[Tensor]) -> None:
        self._params = params
        self._random_state = RandomState(param.device for param in params)
        # A closure need not zero the gradients: under accumulation it adds to what it finds.
        self._found = _copy_gradients(params)
        self._buffers: dict[nn.Module, Buffers] = {}
        self._device_types = {param.device.type for param in params} - {"meta"}
        self.saw_autocast = any(map(torch.is_autocast_enabled, self._device_types))

    def recording(self) -> AbstractContextManager[Any]:
        """Snapshot the buffers of each module as it is called, since an optimizer is not given the model."""

        def note(module: nn.Module, _: Any) -> None:
            self.saw_autocast = self.saw_autocast or any(map(torch.is_autocast_enabled, self._device_types))
            lazy = any(map(nn.parameter.is_lazy, module.buffers(recurse=False)))
            if module not in self._buffers and not lazy:
                self._buffers[module] = Buffers(module)

        return nn.modules.module.register_module_forward_pre_hook(note)

    @contextmanager
    def rewound(self, moved_to: dict[Tensor, Tensor]) -> Iterator[None]:
        """Restore the state from before the first run, with the parameters at `moved_to`. On exit, undo all that."""
        before = [self._random_state, *self._buffers.values()]
        after = [RandomState(param.device for param in self._params), *map(Buffers, self._buffers)]
        gradients, values = [param.grad for param in self._params], _copy_gradients(self._params)
        points = {param: param.detach().clone() for param in moved_to}
        try:
            self._set(moved_to, self._found, before)
            yield
        finally:
            self._set(points, gradients, after)
            for gradient, value in zip(gradients, values, strict=True):
                if gradient is not None and value is not None:
                    gradient.detach().copy_(value)  # DDP may have written to the same memory again

    @torch.no_grad()
    def _set(self, points: dict[Tensor, Tensor], gradients: list[Tensor | None], others: list[Any]) -> None:
        for other in others:
            other.restore()
        for param, point in points.items():
            param.copy_(point)
        for param, gradient in zip(self._params, gradients, strict=True):
            param.grad = gradient


def _copy_gradients(params: list[Tensor]) -> list[Tensor | None]:
    return [None if param.grad is None else param.grad.detach().clone() for param in params]
