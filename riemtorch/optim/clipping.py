"""Gradient clipping by Riemannian length."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from types import GeneratorType
from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg.matrices import at_least_float32
from riemtorch.linalg.precision import full_precision
from riemtorch.linalg.readable import can_branch_on
from riemtorch.optim.engine.distributed.replicas import average_, processes_sharing
from riemtorch.optim.engine.params.member import as_real
from riemtorch.tensors import manifold_of, shards
from riemtorch.torch_private import foreach_mul_, sparse_values


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    per_point: bool = False,
) -> Tensor:
    """Clip gradients in place, as `torch.nn.utils.clip_grad_norm_` does, but by their Riemannian length.

    The total is the `norm_type`-norm of the lengths of all points' Riemannian gradients. Each entry
    of a plain parameter is a point. A point whose gradient is not finite makes the returned total so, as in torch.
    But the other points are clipped by their own total, so that an optimizer can skip that point alone.
    If parameters are sharded, all processes must call this together, and all get the same plain tensor.

    Args:
        parameters: A parameter or several, whose `.grad` is clipped.
        max_norm: The largest total that is left unchanged.
        norm_type: The order of the norm over the points, which may be inf.
        error_if_nonfinite: Raise, and clip nothing, if the total is NaN or infinite.
        foreach: False scales the gradients one by one, and otherwise torch's foreach operations do.
        per_point: Cut each point's length to `max_norm` instead of the total. Sparse gradients are coalesced.

    Returns:
        The total before clipping, in at least float32.

    Examples:
        >>> x = rt.ManifoldParameter(torch.tensor([1.0, 0.0]), manifold=rt.Sphere())
        >>> x.grad = torch.tensor([3.0, 4.0])  # only the 4 is tangent to the circle
        >>> rt.optim.clip_grad_norm_([x], max_norm=2.0)
        tensor(4.)
        >>> x.grad
        tensor([1.5000, 2.0000])
    """
    max_norm, norm_type = float(max_norm), float(norm_type)
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be 0 or more; got {max_norm}")
    if not norm_type > 0:
        raise ValueError(f"norm_type must be positive, or inf; got {norm_type}")
    given = [parameters] if isinstance(parameters, Tensor) else list(dict.fromkeys(parameters))
    if not given and isinstance(parameters, GeneratorType):
        warnings.warn("parameters is an empty generator, so no gradient is clipped", stacklevel=3)
    for param in given:
        if param.grad is not None:
            average_(param.grad, processes_sharing(param))
    gradients = [_Gradient(param) for param in given if param.grad is not None]
    if not gradients:
        return torch.tensor(0.0)

    total, faults = _total(gradients, norm_type)
    if error_if_nonfinite and not (total + faults).isfinite():
        raise RuntimeError(
            f"the total norm of order {norm_type} is non-finite, so no gradient was clipped: check the "
            "loss, or pass error_if_nonfinite=False to clip the points whose gradients are finite"
        )
    if per_point:
        for gradient in gradients:
            gradient.clip_points(max_norm)
    else:
        _scale(gradients, total.clamp_max(torch.finfo(total.dtype).max), max_norm, foreach)
    return total + faults


class _Gradient:
    """One parameter's gradient, or this process's shard of it."""

    def __init__(self, param: Any) -> None:
        self.param, self.grad, manifold = param, param.grad, manifold_of(param)
        cuts_points = manifold is not None and self.grad.is_sparse and self.grad.dense_dim() < manifold.ndim
        flat = manifold is not None and manifold._is_flat
        self.manifold = None if flat and (not manifold.ndim or cuts_points) else manifold
        # A shard may split a flat point, such as one of Euclidean(1), whose length needs all of it.
        self.on_shard = shards.steps_on_shard(param, whole_tensors=flat and self.manifold is not None)
        self.lengths: Tensor | None = None
        if self.grad.layout not in (torch.strided, torch.sparse_coo):
            raise ValueError(f"{self._label} has a {self.grad.layout} gradient: use to_sparse(1)")
        if cuts_points and not flat:
            raise ValueError(
                f"{self._label} has a sparse gradient that cuts through its points on {manifold!r}: "
                "index whole points, as nn.Embedding does, or use a dense gradient"
            )

    def summary(self, order: float) -> Tensor:
        """Return the norm of the points' finite lengths, and the sum of those that are NaN or infinite."""
        if self.manifold is None:
            lengths = self._read()[1]  # not kept, since a model's worth of them is too much
            if can_branch_on(lengths) and (norm := torch.linalg.vector_norm(lengths, order)).isfinite():
                return torch.stack([norm, torch.zeros_like(norm)])
            lengths = lengths.abs()
        else:
            lengths = self.lengths = self._point_lengths()
        finite = lengths.isfinite()
        return torch.stack([_norm(lengths.where(finite, 0), order), lengths.masked_fill(finite, 0).sum()])

    def clip_points(self, limit: float) -> None:
        values = self._read()[1]
        lengths = values.abs() if self.lengths is None else self.lengths
        values = values * torch.where(lengths.isfinite() & (lengths > limit), limit / lengths, 1)
        if self.grad.is_sparse:
            self._coalesced.values().copy_(values)
            self.grad.copy_(self._coalesced.to(self.grad.dtype))
        elif shards.is_sharded(self.grad):
            whole = shards.joined(values, self.param) if self.on_shard else values
            part = shards.own_part(whole, self.param).to(self.grad.dtype)
            self.param.grad = shards.joined(part.contiguous(), self.param)
        else:
            self.grad.copy_(values)

    def stored_values(self) -> Tensor:
        """Return the local, dense tensor that holds the gradient's numbers, to be scaled in place."""
        if shards.is_sharded(self.grad):
            return shards.own_part(self.grad, self.grad)
        return sparse_values(self.grad) if self.grad.is_sparse else self.grad

    @property
    def _label(self) -> str:
        return f"a parameter of shape {tuple(self.param.shape)}"

    @cached_property
    def _coalesced(self) -> Tensor:
        """The sparse gradient with duplicate rows summed, in at least float32 so that the sums do not overflow."""
        return at_least_float32(self.grad).coalesce()

    def _read(self) -> tuple[Tensor, Tensor]:
        """Return the points, and their gradients in at least float32."""
        param = self.param
        if self.grad.is_sparse:
            return param[tuple(self._coalesced.indices())], self._coalesced.values()
        if self.on_shard:
            return shards.own_part(param, param), at_least_float32(shards.own_part(self.grad, param))
        return shards.whole(param), at_least_float32(shards.whole(self.grad))

    def _point_lengths(self) -> Tensor:
        """Return the Riemannian length of each point's gradient, with the point's axes kept as size 1."""
        manifold: Any = self.manifold
        x, egrad = self._read()
        batch = egrad.shape[: egrad.ndim - manifold.ndim]
        kept = (*batch, *[1] * manifold.ndim)
        if not egrad.numel():
            return egrad.real.new_zeros(kept)
        # Measured at unit size, so that the square of a huge gradient does not overflow.
        largest = as_real(egrad).reshape(*batch, -1).abs().amax(-1).reshape(kept)
        size = largest.clamp_min(torch.finfo(largest.dtype).tiny ** 0.5)
        x, unit = x.detach().to(egrad.dtype), (egrad / size).where(largest.isfinite(), 0)
        with full_precision(x.device):
            lengths = manifold.norm(x, manifold.egrad2rgrad(x, unit)).reshape(kept)
        return torch.where(largest.isfinite(), lengths * size, largest)


def _norm(lengths: Tensor, order: float) -> Tensor:
    """Return the norm of the lengths, scaled so that their powers do not overflow."""
    if not lengths.numel():
        return lengths.new_zeros(())
    largest, limits = lengths.amax(), torch.finfo(lengths.dtype)
    if order == math.inf:
        return largest
    size = largest.clamp(limits.tiny, limits.max)
    return torch.linalg.vector_norm(lengths / size, order) * size


def _total(gradients: list[_Gradient], order: float) -> tuple[Tensor, Tensor]:
    """Return the `summary` of all gradients together. Parameters that are sharded alike share one exchange."""
    by_sharding = defaultdict(list)
    for gradient in gradients:
        param, sharding = gradient.param, None
        if gradient.on_shard:
            sharding = param.device_mesh, tuple(hasattr(placement, "dim") for placement in param.placements)
        by_sharding[sharding].append(gradient.summary(order))
    device, tables = gradients[0].grad.device, []
    for sharding, summaries in by_sharding.items():
        table = torch.stack([summary.to(summaries[0].device) for summary in summaries])
        tables.append((table if sharding is None else _from_all_shards(table, *sharding)).to(device))
    norms, faults = torch.cat(tables).unbind(1)
    return _norm(norms, order), faults.sum()


def _from_all_shards(table: Tensor, mesh: Any, cuts: tuple[bool, ...]) -> Tensor:
    """Gather each shard's rows once, so that replicas of a shard do not count twice."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    return shards.whole(DTensor.from_local(table, mesh, [Shard(0) if cut else Replicate() for cut in cuts]))


def _scale(gradients: list[_Gradient], total: Tensor, limit: float, foreach: bool | None) -> None:
    factor = (limit / (total + 1e-6)).clamp_max(1)  # as torch has it
    groups = defaultdict(list)
    for values in map(_Gradient.stored_values, gradients):
        groups[values.device, values.dtype].append(values)
    for (device, _), group in groups.items():
        if foreach is False:
            for values in group:
                values.mul_(factor.to(device))
        else:
            foreach_mul_(group, factor.to(device))
