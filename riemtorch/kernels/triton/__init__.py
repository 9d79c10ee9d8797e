"""The Triton kernels. This module says whether they may run; the others import Triton."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable, Hashable

import torch

from riemtorch.devices import is_capturing

_DEVICE_TYPE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
_VERDICTS: dict[tuple[torch.device, Hashable], str | None] = {}


def runs_on(device: torch.device) -> bool:
    """Return whether Triton takes tensors on this device. Its interpreter takes those on the CPU, and no others."""
    return device.type == _DEVICE_TYPE and _imports()


def objection(
    device: torch.device, kernel: Hashable, name: str, self_test: Callable[[], object]
) -> str | None:
    """Return why a kernel must not run on a device, if it must not.

    At the first call `self_test` runs it on a small input, and raises unless the result is that of torch operations.
    """
    if (device, kernel) not in _VERDICTS:
        if is_capturing():
            return "its Triton kernel cannot be checked during a capture, so take a step before that"
        try:
            self_test()
            _VERDICTS[device, kernel] = None
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip()[:300]}"
            _VERDICTS[device, kernel] = f"the Triton kernel for {name} failed its check on {device} ({cause})"
            warnings.warn(f"torch operations take over, because {_VERDICTS[device, kernel]}", stacklevel=2)
    return _VERDICTS[device, kernel]


def require_close(found: torch.Tensor, expected: torch.Tensor, name: str) -> None:
    """Raise unless a self-test's results agree but for rounding. TF32's errors are beyond that."""
    tolerance = torch.finfo(expected.dtype).eps * (4 if expected.dtype.itemsize < 4 else 256)
    error = (found - expected).abs().max().item()
    if not error <= tolerance * expected.abs().max().item():
        raise ArithmeticError(f"{name} differs by {error:.2g}")


@functools.cache
def _imports() -> bool:
    try:
        importlib.import_module("triton")
    except ImportError:
        return False
    return True
