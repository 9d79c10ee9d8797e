"""LU factorisations. All of the package's go through this module, which avoids a fault in torch.

After `torch.set_num_threads`, torch's batched LU on a CPU gives wrong pivots for matrices above a size of about
150. Then a determinant has a random sign, and an inverse raises. Matrices that are factorised one at a time are
right.
"""

from collections.abc import Callable

import torch
from torch import Tensor

_LARGEST_BATCHED = 128


def lu_inverse(a: Tensor) -> Tensor:
    """Return the inverse. A singular matrix gives infinity or NaN, and no error."""
    return _of_each(lambda matrices: torch.linalg.inv_ex(matrices).inverse, a)


def determinant_sign(a: Tensor) -> Tensor:
    return _of_each(lambda matrices: torch.linalg.slogdet(matrices).sign, a.detach())


def _of_each(function: Callable[[Tensor], Tensor], a: Tensor) -> Tensor:
    if not a.is_cpu or a.shape[-1] <= _LARGEST_BATCHED or a.shape[:-2].numel() <= 1:
        return function(a)
    return torch.stack([function(matrix) for matrix in a.flatten(0, -3)]).unflatten(0, a.shape[:-2])
