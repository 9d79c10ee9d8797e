"""What a GPU does to a computation, imitated on the CPU."""

from contextlib import contextmanager

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

APPLE = torch.device("mps")


class RoundedProducts(TorchDispatchMode):
    """Round the factors of float32 products to TF32's ten bits, wherever the setting allows it."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        allowed = torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee")
        if allowed and name in ("mm", "bmm", "addmm", "baddbmm"):
            args = (*args[:-2], *map(_rounded, args[-2:]))
        return operation(*args, **(kwargs or {}))


def _rounded(a):
    if a.dtype == torch.complex64:
        return torch.complex(_rounded(a.real), _rounded(a.resolve_conj().imag))
    if a.dtype != torch.float32:
        return a
    return ((a.resolve_neg().view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


@contextmanager
def tf32():
    torch.set_float32_matmul_precision("high")
    try:
        with RoundedProducts():
            yield
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


class _Accelerator(TorchFunctionMode):
    """A tensor is on the device if its storage bears a mark. Results inherit it from their arguments."""

    def __init__(self, has_float64):
        super().__init__()
        self.has_float64, self.calls = has_float64, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        inputs = [a for a in tree_leaves((args, kwargs)) if isinstance(a, Tensor)]
        there = any(map(_is_marked, inputs))
        if name == "__get__" and there and function.__self__.__name__ in ("device", "is_cpu"):
            return APPLE if function.__self__.__name__ == "device" else False
        if name in ("to", "cpu"):
            return self._moved(name, *args, **kwargs)
        if name in ("numpy", "__array__") and there:
            raise TypeError("copy the tensor to the CPU first")
        if kwargs.get("device") is not None:
            there = torch.device(kwargs["device"]).type == APPLE.type
            kwargs["device"] = "cpu" if there else kwargs["device"]
        elif name not in _MIXING and there and any(a.ndim and not _is_marked(a) for a in inputs):
            raise RuntimeError(f"{name} was given tensors on two devices")
        self.calls += [(name, inputs[0].shape)] if there and inputs else []
        result = function(*args, **kwargs)
        for tensor in tree_leaves(result) if there and name != "copy_" else ():
            if isinstance(tensor, Tensor):
                self._marked(tensor)
        return result

    def _moved(self, name, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = (APPLE if _is_marked(args[0]) else args[0].device, args[0].dtype)
        device, dtype, *_ = torch._C._nn._parse_to(*(args if name == "to" else ["cpu"]), **kwargs)
        there = _is_marked(tensor) if device is None else device.type == APPLE.type
        result = Tensor.to(tensor, None if there else device, dtype, copy=copy or there != _is_marked(tensor))
        return self._marked(result) if there else result

    def _marked(self, tensor):
        if tensor.dtype in (torch.float64, torch.complex128) and not self.has_float64:
            raise TypeError("this device has no float64")
        _storage(tensor).on_accelerator = True
        return tensor


_MIXING = {"copy_", "__set__", "__getitem__", "__setitem__", "_has_compatible_shallow_copy_type"}


def _storage(tensor):
    tensor = torch.func.debug_unwrap(tensor)
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _is_marked(tensor):
    return hasattr(_storage(tensor), "on_accelerator")


@contextmanager
def accelerator(has_float64=False):
    """Inside, `APPLE` is a device. It yields the calls that run there, with their first tensor's shape."""

    class Generator(torch.Generator):
        def __new__(cls, device="cpu"):
            return super().__new__(cls, "cpu")

    with pytest.MonkeyPatch.context() as patch, _Accelerator(has_float64) as mode:
        patch.setattr(torch, "Generator", Generator)
        yield mode.calls
