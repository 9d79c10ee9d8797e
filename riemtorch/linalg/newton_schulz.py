"""The polar factor by the Newton-Schulz iteration. It is differentiable, and a GPU runs a whole batch at once."""

import math

import torch
from torch import Tensor

from riemtorch.linalg.lu import determinant_sign
from riemtorch.linalg.matrices import add_product, hermitian, identity_like
from riemtorch.linalg.vectors import normalize

_NEAR = 0.1
_FINAL_STEPS = 4  # each squares the defect, and doubles the number of derivatives that are right


def iterate_to_polar(a: Tensor) -> tuple[Tensor, Tensor]:
    """Return Q of A = QH, and whether each matrix converged, as it does up to a condition of about eps^(-3/4).

    The host waits for the device at each step, to learn whether to go on.
    """
    info, identity = torch.finfo(a.dtype), identity_like(a)
    q = a / a.detach().abs().amax((-2, -1), keepdim=True).clamp_min(info.tiny)
    # This bound on the largest singular value is tight near the manifold.
    q = q / torch.linalg.matrix_norm(q.detach().mH @ q.detach(), 1, keepdim=True).clamp_min(1).sqrt()
    for _ in range(math.ceil(math.log(info.eps**-0.75, 1.5))):  # a small singular value grows by half
        defect = q.mH @ q - identity
        size = torch.linalg.matrix_norm(defect.detach())
        q = add_product(q, q, defect, alpha=-0.5)
        if not (size > _NEAR).any():
            break
    for _ in range(_FINAL_STEPS):
        q = add_product(q, q, q.mH @ q - identity, alpha=-0.5)
    return q, size <= _NEAR


def nearest_rotation(a: Tensor, q: Tensor) -> Tensor:
    """Return the rotation nearest to a real square A, given its polar factor Q.

    It is Q, reflected along the singular vector of the least singular value if det Q < 0.
    """
    reflects = determinant_sign(q) < 0
    if not reflects.any():
        return q
    turned = q[reflects]
    h = hermitian(turned.mT @ a[reflects])
    h = h / h.detach().abs().amax((-2, -1), keepdim=True)
    # The powers of this matrix tend to the projector onto the least eigenvalue's space, whatever the gap.
    power = identity_like(h) - h / torch.linalg.matrix_norm(h.detach(), keepdim=True)
    for _ in range(round(-math.log2(torch.finfo(a.dtype).eps)) + 4):
        power = power @ power.mT
        power = power / torch.linalg.matrix_norm(power, keepdim=True)
    longest = power.detach().diagonal(dim1=-2, dim2=-1).argmax(-1)
    least = normalize(power.take_along_dim(longest[:, None, None], -2))
    return q.index_put((reflects,), turned - 2 * (turned @ least.mT) @ least)
