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


def can_branch_on(tensor: Tensor) -> bool:
    """Whether reading a value costs nothing: it is on the CPU, and nothing traces or batches the call."""
    if torch.compiler.is_compiling() or not tensor.is_cpu or not tensor.numel():
        return False
    return not is_intercepted(tensor)


def holds_plain_numbers(tensor: Tensor) -> bool:
    """Whether its memory is all there is to it, so that a kernel may read that."""
    if torch.compiler.is_compiling() or is_intercepted(tensor) or not tensor.numel():
        return False
    return bool(tensor.data_ptr()) and forward_ad.unpack_dual(tensor).tangent is None


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Inside, float32 products are not rounded to TF32 or bfloat16, whatever the user has allowed."""
    if torch.compiler.is_compiling():
        return nullcontext()
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return nullcontext() if backend.matmul.fp32_precision in ("none", "ieee") else _highest()


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    # torch 2.9 cannot compile the question, so it is not asked of the usual devices.
    available = device.type in ("cpu", "cuda") or torch.amp.is_autocast_available(device.type)
    if available and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def in_full_precision(function: Function) -> Function:
    """`full_precision` on the device of the first tensor among the arguments."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        tensor = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        with full_precision(tensor.device):
            return function(*args, **kwargs)

    return wrapper  # type: ignore[return-value]


@contextmanager
def _highest() -> Iterator[None]:
    # torch has an older switch and a newer one for each backend, and raises if they are made to disagree.
    backends = [getattr(torch.backends, name).matmul for name in ("cuda", "mkldnn")]
    newer = [backend.fp32_precision for backend in backends]
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:  # the user has set only the newer
        older = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for backend, setting in zip(backends, newer, strict=True):
            backend.fp32_precision = "none"  # so that a value that it inherited is inherited again
            if backend.fp32_precision != setting:
                backend.fp32_precision = setting
