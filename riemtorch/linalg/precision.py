"""What the surroundings allow a computation to do."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from riemtorch.torch_private import is_intercepted

Function = TypeVar("Function", bound=Callable[..., Any])


def can_read(tensor: Tensor) -> bool:
    """Whether it has values, if perhaps after a wait for the device, and nothing traces or batches the call."""
    if torch.compiler.is_compiling() or tensor.is_meta or not tensor.numel():
        return False
    return not is_intercepted(tensor)


def can_branch_on(tensor: Tensor) -> bool:
    """Whether reading a value costs nothing."""
    return tensor.is_cpu and can_read(tensor)


def holds_plain_numbers(tensor: Tensor) -> bool:
    """Whether its memory is all there is to it, so that a kernel may read that."""
    return can_read(tensor) and bool(tensor.data_ptr()) and forward_ad.unpack_dual(tensor).tangent is None


def widest_float(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device that lacks it: Apple's GPUs, and some of Intel's."""
    kind = device.type
    lacks = kind == "mps" or (kind == "xpu" and not torch.xpu.get_device_properties(device).has_fp64)
    return torch.float32 if lacks else torch.float64


def float64_device(device: torch.device) -> torch.device:
    """Where to do what needs float64: on this device if it can, and otherwise on the CPU."""
    return device if widest_float(device) is torch.float64 else torch.device("cpu")


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Inside, float32 products are not rounded, whatever autocast and the TF32 settings allow."""
    return _highest(device) if _may_round(device.type) else without_autocast(device)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if _autocasts(device.type) else nullcontext()


def in_full_precision(function: Function) -> Function:
    """`full_precision` on the device of the first tensor among the arguments."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor):
                kind = value.device.type
                if not (_autocasts(kind) or _may_round(kind)):
                    break  # a context costs as much as a small product
                with full_precision(value.device):
                    return function(*args, **kwargs)
        return function(*args, **kwargs)

    # torch.compile counts recompilations by code object, so each function needs its own.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(wrapper)  # type: ignore[return-value]


def _autocasts(kind: str) -> bool:
    # torch 2.9 cannot compile the question, so it is not asked of the usual devices.
    available = kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)
    return available and torch.is_autocast_enabled(kind)


def _may_round(kind: str) -> bool:
    if torch.compiler.is_compiling():  # a graph cannot hold the switch
        return False
    backend: Any = torch.backends.cuda if kind == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision not in ("none", "ieee")


@contextmanager
def _highest(device: torch.device) -> Iterator[None]:
    # torch has an older switch and a newer one for each backend, and raises if they are made to disagree.
    backends = [getattr(torch.backends, name).matmul for name in ("cuda", "mkldnn")]
    newer = [backend.fp32_precision for backend in backends]
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:  # the user has set only the newer
        older = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        with without_autocast(device):
            yield
    finally:
        torch.set_float32_matmul_precision(older)
        for backend, setting in zip(backends, newer, strict=True):
            backend.fp32_precision = "none"  # so that a value that it inherited is inherited again
            if backend.fp32_precision != setting:
                backend.fp32_precision = setting
