"""Find out whether Python, or a kernel, can read a tensor's values."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from riemtorch.torch_private import is_intercepted


def can_read(tensor: Tensor) -> bool:
    """Return whether Python can read the values: the tensor has some, and nothing traces or batches the call.

    Reading them may still wait for the device.
    """
    if torch.compiler.is_compiling() or tensor.is_meta or not tensor.numel():
        return False
    return not is_intercepted(tensor)


def can_branch_on(tensor: Tensor) -> bool:
    """Return whether Python can read the values without waiting for a device."""
    return tensor.is_cpu and can_read(tensor)


def holds_plain_numbers(tensor: Tensor) -> bool:
    """Return whether a kernel may read the tensor's memory: it has storage, and no forward-mode tangent."""
    return can_read(tensor) and bool(tensor.data_ptr()) and forward_ad.unpack_dual(tensor).tangent is None
