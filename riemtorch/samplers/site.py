"""The operations that samplers need on one parameter."""

import math
from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg.precision import full_precision, widest_float
from riemtorch.nn.padding import padding_rows
from riemtorch.optim.engine import Randomness
from riemtorch.optim.engine.params.member import Member, as_real
from riemtorch.optim.engine.params.watch import PointWatch
from riemtorch.samplers.capabilities import find_capabilities
from riemtorch.samplers.geometry import isotropic_tangent, second_order_retraction
from riemtorch.tensors import shards

LARGEST_FRAMELESS_POINT = 256
"""The most entries in a point with no frame, where each draw of noise decomposes a matrix of that side."""


class Site:
    """One sampled parameter, with its manifold's operations on real tensors.

    The constructor raises if the parameter cannot be sampled. Masks and totals have one entry for each chain. With
    `chains=None` the whole parameter is one chain.
    """

    def __init__(self, param: Tensor, name: str, chains: int | None, needs_flow: bool) -> None:
        self.member = member = Member(param, name, whole_tensors=True)
        self.param, self.manifold, self.chains = param, member.manifold, chains
        self._check_storage()
        self.watch = PointWatch([member])
        with torch.no_grad(), full_precision(member.device):
            self._capabilities = find_capabilities(member)
        self._check_capabilities(needs_flow)

    def read(self) -> Tensor:
        return self.member.point().clone()

    def write(self, x: Tensor) -> None:
        as_real(self.param.detach()).copy_(x)
        self.watch.note_own_writes()

    def noise(self, x: Tensor, randomness: Randomness) -> Tensor:
        """Draw a tangent at x that is standard normal under the metric."""
        if self._capabilities.frame:
            return self.free_part(self.manifold.from_frame(x, randomness.normal(x, self.member.frame_shape)))
        return self.free_part(isotropic_tangent(self.manifold, x, randomness.normal(x)))

    def free_part(self, tangent: Tensor) -> Tensor:
        """Zero the tangent in a table's padding row, which is restored after the step and so must not move."""
        rows = padding_rows(self.param)
        return tangent.index_fill(0, torch.tensor(rows, device=tangent.device), 0) if rows else tangent

    def move(self, x: Tensor, u: Tensor) -> Tensor:
        """Follow the geodesic from x along u, to second order at least. Return NaN where that fails."""
        try:
            if self._capabilities.expmap:
                return self.manifold.expmap(x, u)
            return second_order_retraction(self.manifold, x, u)
        except torch.linalg.LinAlgError:
            return torch.full_like(x, math.nan)

    def flow(self, x: Tensor, momentum: Tensor, time: float) -> tuple[Tensor, Tensor]:
        """Return the point and momentum after following the geodesic for this time, or NaN where that fails."""
        try:
            y, tangent = self.manifold.geodesic_flow(x, time * momentum)
            return y, self.manifold.proju(y, tangent / time)
        except torch.linalg.LinAlgError:
            return torch.full_like(x, math.nan), torch.full_like(x, math.nan)

    def kinetic_energy(self, x: Tensor, momentum: Tensor) -> Tensor:
        squares = self._by_chain(self.manifold.inner(x, momentum, momentum))
        return squares.sum(-1, dtype=widest_float(x.device)) / 2

    def finite(self, tensor: Tensor) -> Tensor:
        return self._by_chain(tensor.isfinite()).all(-1)

    def equal(self, x: Tensor, y: Tensor) -> Tensor:
        return self._by_chain(x == y).all(-1)

    def where(self, mask: Tensor, chosen: Tensor, other: Any) -> Tensor:
        """Select like `torch.where`, by a mask with one entry for each chain."""
        shape = () if self.chains is None else (self.chains, *[1] * (chosen.ndim - 1))
        return torch.where(mask.to(chosen.device).reshape(shape), chosen, other)

    def _by_chain(self, tensor: Tensor) -> Tensor:
        count = self.chains or 1
        return tensor.reshape(count, tensor.numel() // count)

    def _check_storage(self) -> None:
        member, param = self.member, self.param
        if shards.is_sharded(param) or param.is_meta:
            raise TypeError(
                f"{member.label} is sharded or on the meta device, and a sampler needs all its values"
            )
        if member.has_master:
            raise TypeError(
                f"{member.label} is {param.dtype}, whose rounding would distort the density: use float32 or float64"
            )
        if self.chains is not None and (param.shape[:1] != (self.chains,) or member.table_axes == 0):
            raise ValueError(
                f"{member.label} needs a first axis of size {self.chains}, before those of a point, "
                f"since chains={self.chains}"
            )

    def _check_capabilities(self, needs_flow: bool) -> None:
        member, capabilities = self.member, self._capabilities
        if needs_flow and not capabilities.flow:
            cause = (
                "its geodesic_flow does not give the tangent at the end of expmap. Define that, or a parallel transp,"
                if capabilities.expmap
                else "it has no expmap. Define that,"
            )
            raise ValueError(
                f"{member.label} is on {self.manifold!r}, which has no reversible geodesic flow: {cause} or use RSGLD"
            )
        size = member.shape[member.batch_axes :].numel()
        if not capabilities.frame and size > LARGEST_FRAMELESS_POINT:
            raise ValueError(
                f"{member.label} is on {self.manifold!r}, whose points of {size} entries need an isometric "
                f"to_frame and from_frame for their noise. Without them the limit is {LARGEST_FRAMELESS_POINT}"
            )
