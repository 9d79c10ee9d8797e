"""Keep precision: turn autocast and TF32 off, and find the widest float that a device has."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from riemtorch.torch_private import any_autocast, products_may_round

Function = TypeVar("Function", bound=Callable[..., Any])


def widest_float(device: torch.device) -> torch.dtype:
    """Return float64, or float32 on a device that lacks it: Apple's GPUs, and some of Intel's."""
    kind = device.type
    lacks = kind == "mps" or (kind == "xpu" and not torch.xpu.get_device_properties(device).has_fp64)
    return torch.float32 if lacks else torch.float64


def float64_device(device: torch.device) -> torch.device:
    """Return this device if it supports float64, and otherwise the CPU."""
    return device if widest_float(device) is torch.float64 else torch.device("cpu")


def may_lose_precision() -> bool:
    """Return False only if neither autocast nor a TF32 setting is on, for any device. It is quick."""
    if torch.compiler.is_compiling():  # a graph cannot hold the TF32 switch
        return autocasts("cpu") or autocasts("cuda")
    return any_autocast() or _SWITCH.is_needed()


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context in which float32 products use all their bits, whatever autocast and TF32 allow."""
    needed = not torch.compiler.is_compiling() and _SWITCH.is_needed()
    return _highest(device) if needed else without_autocast(device)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if autocasts(device.type) else nullcontext()


def in_full_precision(function: Function) -> Function:
    """Decorate a function to run in `full_precision`, on the device of its first tensor argument."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if may_lose_precision():  # a context costs as much as a small product
            for value in (*args, *kwargs.values()):
                if isinstance(value, Tensor):
                    with full_precision(value.device):
                        return function(*args, **kwargs)
        return function(*args, **kwargs)

    return functools.wraps(function)(with_own_code(wrapper, function.__name__))  # type: ignore[return-value]


def with_own_code(wrapper: Function, name: str) -> Function:
    """Give a wrapper its own code object, since `torch.compile` limits the recompilations of each code object."""
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    return wrapper


def autocasts(kind: str) -> bool:
    """Return whether autocast is on for this device type."""
    # torch 2.9 cannot compile `is_autocast_available`, so it is skipped for the usual devices.
    available = kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)
    return available and torch.is_autocast_enabled(kind)


class _TF32Switch:
    """Turns off the process-wide TF32 setting. The first thread to enter does so, and the last restores it."""

    def __init__(self) -> None:
        self._lock, self._holders = threading.Lock(), 0
        self._generation = 0
        """Odd from before the setting is changed until after it is restored."""

    def is_needed(self) -> bool:
        """Return whether TF32 is on, or is off only because another thread is inside and may soon restore it."""
        generation = self._generation
        return products_may_round() or generation % 2 == 1 or generation != self._generation

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._generation += 1
                self._turn_off()
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._restore()
                self._generation += 1

    def _turn_off(self) -> None:
        # torch has an older switch and a newer one for each backend, and raises if they are made to disagree.
        backends = [getattr(torch.backends, name).matmul for name in ("cuda", "mkldnn")]
        self._newer = [(backend, backend.fp32_precision) for backend in backends]
        try:
            self._older = torch.get_float32_matmul_precision()
        except RuntimeError:  # the user has set only the newer
            self._older = "highest"
        torch.set_float32_matmul_precision("highest")

    def _restore(self) -> None:
        torch.set_float32_matmul_precision(self._older)
        for backend, setting in self._newer:
            backend.fp32_precision = "none"  # so that a value that it inherited is inherited again
            if backend.fp32_precision != setting:
                backend.fp32_precision = setting


_SWITCH = _TF32Switch()


@contextmanager
def _highest(device: torch.device) -> Iterator[None]:
    with _SWITCH, without_autocast(device):
        yield
