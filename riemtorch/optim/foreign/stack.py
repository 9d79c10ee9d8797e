"""Convert equal constrained parameters to frame coordinates for a foreign step, and then retract them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg.matrices import at_least_float32
from riemtorch.linalg.readable import can_branch_on
from riemtorch.manifolds.internals.stored_frames import read_frame, store_frame
from riemtorch.optim.engine.backends.stacked import faults
from riemtorch.optim.engine.backends.stacked.access import STACKER, RowSelector, Stacker
from riemtorch.optim.engine.backends.stacked.points import MemberStack
from riemtorch.optim.engine.distributed.stacks import DistributedStack
from riemtorch.optim.engine.params.member import Member, as_real, as_stored
from riemtorch.optim.foreign.traits import StepNeeds
from riemtorch.tensors import shards
from riemtorch.tensors.table import AttachedManifolds


class PointStack:
    """Constrained parameters of one geometry and shape, for the duration of one foreign step.

    The optimizer finds the gradient's frame coordinates in `.grad`, and in the parameter a value v, to which it
    adds an update z. The new point is retr(x, from_frame(z)).

    v is chosen so that weight decay and trust ratios keep their meaning. It is the frame array of
    -toward_origin(x), plus, on a manifold with no origin, the part of x that is normal to the manifold. Terms that
    the optimizer does not need are left out, since the sum v + z loses digits of z.

    Each process saves only its own shard of the points. Points that span shards are gathered on one owner.
    """

    def __init__(self, members: list[Member], needs: StepNeeds, first: int) -> None:
        """Save the points. `first` counts the members of earlier stacks, so that owners are assigned round-robin."""
        self.members, self._lead, self._manifold = members, members[0], members[0].manifold
        self._params: list[Any] = [member.param for member in members]
        self._needs, self._attached = needs, AttachedManifolds(self._params)
        self._gradients: list[Any] = [param.grad for param in self._params]
        self._distributed = DistributedStack(self._params, first) if self._lead.placement.gathered else None
        self._access: Stacker = STACKER
        if needs.by_rows:
            gradient = at_least_float32(self._gradients[0].detach()).coalesce()
            self._access = RowSelector(gradient.indices(), gradient.values())
        self._points = self._copy()
        self._initial_value: Tensor | None = None
        self._optimizer_values: Tensor | None = None
        self._ok: Tensor | None = None
        """A mask of the points whose gradients are usable, or None if it is known that all are."""

    def expose_frames(self) -> None:
        """Make the parameters look like plain ones to the optimizer.

        Each gradient becomes its frame coordinates, and each point the value v that the class describes.
        """
        if self._is_idle():
            return
        with self._lead.precise():
            x = self._full_points(self._points)
            self._convert_gradients(x)
            self._initial_value = self._value_for_optimizer(x)
        self._write(
            self._points.new_zeros(()).expand_as(self._points)
            if self._initial_value is None
            else self._initial_value
        )
        self._attached.hide()

    def trial_points(self) -> Tensor:
        """Return the points to which the optimizer's update so far would lead."""
        return self._retracted_points()[0]

    def retract(self) -> Tensor | None:
        """Compute the final points. Return which members had points skipped, or None if it is known that none had."""
        self._points, ok = self._retracted_points()
        skipped = None if ok is None else STACKER.any(~ok)
        return (
            skipped if self._distributed is None else self._distributed.all_flags(skipped, self._lead.device)
        )

    def restore(self) -> None:
        """Give the parameters back their points, their manifolds and the user's gradients."""
        self._install_points(self._points)

    def enter_closure(self, points: Tensor) -> None:
        """Save the optimizer's values, and put these points in the parameters for the user's closure."""
        if self._is_idle():
            return
        self._optimizer_values = self._copy()
        if self._lead.learnable:
            points = self._apply_on_owners(self._manifold.refit, self._full_points(points))
        self._install_points(points)

    def exit_closure(self) -> None:
        """Undo `enter_closure`, and convert the gradients that the closure left."""
        self._gradients = [param.grad for param in self._params]
        if self._optimizer_values is not None:
            with self._lead.precise():
                self._ok = None
                self._convert_gradients(self._full_points(self._copy()))
            self._write(self._optimizer_values)
            self._attached.hide()

    def _install_points(self, points: Tensor) -> None:
        self._write(points)
        self._attached.show()
        for param, gradient in zip(self._params, self._gradients, strict=True):
            param.grad = gradient

    def _value_for_optimizer(self, x: Tensor) -> Tensor | None:
        """Return v, or None if it is zero."""
        manifold, needs = self._manifold, self._needs
        outward = (needs.decay or needs.norm) and not manifold.compact
        across = needs.norm and not manifold._has_origin

        def value(x: Tensor) -> Tensor:
            terms = [manifold.to_frame(x, -manifold.toward_origin(x))] if outward else []
            if across:
                entries = read_frame(manifold, x, self._frame_like(x))
                terms.append(entries - MemberStack(self._lead, x, None, True).project_direction(x, entries))
            return store_frame(manifold, sum(terms[1:], terms[0]), x)

        return self._apply_on_owners(value, x) if outward or across else None

    def _convert_gradients(self, x: Tensor) -> None:
        if all(gradient is None for gradient in self._gradients):
            return
        self._set_gradients(self._apply_on_owners(self._frames, x, self._euclidean_gradients()))

    def _frames(self, x: Tensor, egrad: Tensor) -> Tensor:
        manifold, part = self._manifold, MemberStack(self._lead, x, None, True)
        # Without a frame, a linear optimizer can still follow the metric. Any other might then ascend.
        by_metric = self._needs.linear and not manifold._has_frame
        frames = (manifold.egrad2rgrad if by_metric else manifold._egrad2frame)(x, egrad.to(x.dtype))
        if self._lead.has_master:  # half precision may overflow
            frames = frames.to(self._points.dtype.to_real()).to(x.dtype)
        frames = store_frame(manifold, faults.zero_bad_gradients(part, frames, in_frames=True), x)
        self._ok = part.ok
        return frames

    def _euclidean_gradients(self) -> Tensor:
        if isinstance(self._access, RowSelector):
            return self._access.read_gradients(())
        dense = [
            torch.zeros_like(param) if g is None else at_least_float32(g).to_dense() if g.is_sparse else g
            for param, g in zip(self._params, self._gradients, strict=True)
        ]
        return self._full_points(STACKER.read(self._local(dense)))

    def _set_gradients(self, frames: Tensor) -> None:
        if isinstance(self._access, RowSelector):
            self._params[0].grad = self._sparse(torch.stack(self._access.indices), frames[0])
            return
        # Fused optimizers need each gradient to have its parameter's strides.
        dense = [torch.empty_like(param) for param in self._params]
        STACKER.write(self._local(dense), frames)
        for param, given, frame in zip(self._params, self._gradients, dense, strict=True):
            if given is not None and given.is_sparse:
                indices = given.coalesce().indices()
                frame = self._sparse(indices, frame[tuple(indices)])
            param.grad = None if given is None else frame.to(given.dtype)

    def _sparse(self, indices: Tensor, values: Tensor) -> Tensor:
        shape = self._params[0].shape
        return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=True, check_invariants=False)

    def _retracted_points(self) -> tuple[Tensor, Tensor | None]:
        """Return the points after the update so far, and the mask of those that were not skipped."""
        if self._is_idle():
            return self._points, None
        manifold, change = self._manifold, at_least_float32(self._access.read(self._local(self._params)))
        with self._lead.precise():
            stored = self._gathered(self._points)
            change = self._gathered(change if self._initial_value is None else change - self._initial_value)
            if not len(stored):
                return self._local_part(stored), None
            x = at_least_float32(stored)
            part = MemberStack(self._lead, x, None, True)
            part.ok = self._ok
            z = faults.zero_bad_gradients(
                part, read_frame(manifold, change, self._frame_like(x)), in_frames=True
            )
            y = manifold.retr(x, manifold.from_frame(x, z))
            faults.skip_overflowed_steps(part, y, [])
            # A retraction rounds, and a point that was not stepped must stay exactly where it is.
            moves = z[..., None].flatten(x.ndim - manifold.ndim).ne(0).any(-1)
            moves = moves if part.ok is None else moves & part.ok
            if self._lead.has_master:
                y = manifold.cast(faults.restore_skipped(part, y), stored.dtype)
            if not (can_branch_on(moves) and moves.all()):
                y = torch.where(moves.view(*moves.shape, *[1] * manifold.ndim), y, stored)
        return self._local_part(y), part.ok

    def _frame_like(self, x: Tensor) -> Tensor:
        lead = self._lead
        shape = (*x.shape[: x.ndim - self._manifold.ndim], *lead.frame_shape[lead.batch_axes :])
        return x.new_zeros(()).expand(shape)

    def _is_idle(self) -> bool:
        """Return whether this process has nothing to do. With an empty shard it must still take part in gathering."""
        return self._points.is_meta or not (self._points.numel() or self._lead.placement.gathered)

    def _local(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return this process's shards of tensors that are sharded like the parameters."""
        sharded = shards.is_sharded(self._params[0])
        return list(map(shards.own_part, tensors, self._params)) if sharded else tensors

    def _copy(self) -> Tensor:
        values = self._access.read(self._local(self._params))
        return values.clone() if len(self._params) == 1 and self._access is STACKER else values

    def _write(self, values: Tensor) -> None:
        self._access.write(self._local(self._params), values)

    def _gathered(self, own: Tensor) -> Tensor:
        """Gather the full points that this process owns from everyone's shards, with complex entries as real pairs."""
        return as_real(own if self._distributed is None else self._distributed.gather(own))

    def _apply_on_owners(self, function: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
        """Apply a function to the full points that this process owns, if any, and return its shard of all results."""
        return self._local_part(function(x, *others) if len(x) else x)

    def _full_points(self, own: Tensor) -> Tensor:
        return at_least_float32(self._gathered(own))

    def _local_part(self, whole: Tensor) -> Tensor:
        """Undo `_full_points`: scatter full points, and return this process's shard in the stored dtype."""
        whole = as_stored(whole, self._points).to(self._points.dtype)
        return (
            whole
            if self._distributed is None
            else self._distributed.scatter(whole, torch.empty_like(self._points))
        )
