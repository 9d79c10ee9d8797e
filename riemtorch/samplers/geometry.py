"""Isotropic noise and unbiased steps for a manifold that has no frame, or no exponential map."""

import torch
from torch import Tensor

from riemtorch.manifolds import Manifold


def tangent_with_velocity(manifold: Manifold, x: Tensor, rate: Tensor) -> Tensor:
    """Return the tangent whose `manifold._velocity` is `rate`. The two differ by a scale in each factor."""
    return manifold.proju(x, rate / manifold._velocity(x, torch.ones_like(x)))


def isotropic_tangent(manifold: Manifold, x: Tensor, white: Tensor) -> Tensor:
    """Return a standard normal tangent, from white noise of the shape of x, at O(size³) a point.

    The matrix of `egrad2rgrad` is the inverse metric, and so the covariance that is wanted.
    """
    batch, point = x.shape[: x.ndim - manifold.ndim], x.shape[x.ndim - manifold.ndim :]
    size = point.numel()
    basis = torch.eye(size, dtype=x.dtype, device=x.device).reshape(size, *[1] * len(batch), *point)
    at, basis = (tensor.contiguous() for tensor in torch.broadcast_tensors(x, basis))
    columns = manifold._velocity(at, manifold.egrad2rgrad(at, basis))
    covariance = columns.reshape(size, *batch, size).movedim(0, -1)
    overflowed = ~covariance.isfinite().all((-2, -1))[..., None]  # eigh would raise for the whole batch
    values, vectors = torch.linalg.eigh(covariance.masked_fill(overflowed[..., None], 0))
    values = values.masked_fill(overflowed, torch.nan)
    rate = vectors @ (values.clamp_min(0).sqrt()[..., None] * (vectors.mT @ white.reshape(*batch, size, 1)))
    return tangent_with_velocity(manifold, x, rate.reshape(x.shape))


def second_order_retraction(manifold: Manifold, x: Tensor, u: Tensor) -> Tensor:
    """Retract along u, with a correction so that the result agrees with the geodesic to second order.

    The noise of a step of size ε has length √ε, so a second-order error is as large as the drift,
    and changes the density however small ε is.
    """
    landed = manifold.retr(x, u)
    if manifold.retraction_order >= 2:
        return landed
    error = (x - landed) + manifold._velocity(x, u) + manifold.acc(x, u) / 2
    return manifold.retr(x, u + tangent_with_velocity(manifold, x, error))
