"""Run a closure a second time, as if it were the first."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


class RandomState:
    """The global generators of torch, NumPy and Python: dropout and sampling draw from these."""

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


class Replay:
    """Made before the closure first runs."""

    def __init__(self, params: list[Tensor]) -> None:
        self._params = params
        self._random_state = RandomState(param.device for param in params)
        # A closure need not zero the gradients: under accumulation it adds to what it finds.
        self._found = _copy_gradients(params)

    @contextmanager
    def rewound(self, moved_to: dict[Tensor, Tensor]) -> Iterator[None]:
        """Inside, all is as it was but for the moved points. Afterwards, all is as the first run left it."""
        random_state = RandomState(param.device for param in self._params)
        gradients, values = [param.grad for param in self._params], _copy_gradients(self._params)
        points = {param: param.detach().clone() for param in moved_to}
        try:
            self._set(moved_to, self._found)
            self._random_state.restore()
            yield
        finally:
            self._set(points, gradients)
            random_state.restore()
            for gradient, value in zip(gradients, values, strict=True):
                if gradient is not None and value is not None:
                    gradient.detach().copy_(value)  # DDP may have written to the same memory again

    @torch.no_grad()
    def _set(self, points: dict[Tensor, Tensor], gradients: list[Tensor | None]) -> None:
        for param, point in points.items():
            param.copy_(point)
        for param, gradient in zip(self._params, gradients, strict=True):
            param.grad = gradient


def _copy_gradients(params: list[Tensor]) -> list[Tensor | None]:
    return [None if param.grad is None else param.grad.detach().clone() for param in params]
