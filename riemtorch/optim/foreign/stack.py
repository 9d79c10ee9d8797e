"""Equal constrained parameters during a foreign step: what the optimizer finds in them, and where they land."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg.matrices import at_least_float32
from riemtorch.linalg.precision import can_branch_on
from riemtorch.manifolds.internals.stored_frames import read_frame, store_frame
from riemtorch.optim.engine.backends.stacked import faults
from riemtorch.optim.engine.backends.stacked.access import STACKER, RowSelector, Stacker
from riemtorch.optim.engine.backends.stacked.points import MemberStack
from riemtorch.optim.engine.distributed.stacks import DistributedStack
from riemtorch.optim.engine.params.member import Member, as_real
from riemtorch.optim.foreign.traits import Needs
from riemtorch.tensors import shards
from riemtorch.tensors.table import Labels


class PointStack:
    """The optimizer finds the gradient's frame in `.grad`, and in the parameter a value v, to which it adds z.

    The new point is retr(x, from_frame(z)). So that weight decay and trust ratios keep their meaning, v is the
    frame of -toward_origin(x), plus, where there is no origin, the part of x that no step follows. What the
    optimizer does not need of that is left out, since the sum v + z loses digits of z.

    What is kept meanwhile is this process's part of each parameter. Points that a shard cuts go to one owner.
    """

    def __init__(self, members: list[Member], needs: Needs, first: int) -> None:
        """`first` counts the members of earlier stacks, so that owners take turns across them."""
        self.members, self._lead, self._manifold = members, members[0], members[0].manifold
        self._params: list[Any] = [member.param for member in members]
        self._needs, self._labels = needs, Labels(self._params)
        self._gradients: list[Any] = [param.grad for param in self._params]
        self._distributed = DistributedStack(self._params, first) if self._lead.placement.gathered else None
        self._access: Stacker = STACKER
        if needs.by_rows:
            gradient = at_least_float32(self._gradients[0].detach()).coalesce()
            self._access = RowSelector(gradient.indices(), gradient.values())
        self._points = self._copy()
        self._shown: Tensor | None = None
        self._suspended: Tensor | None = None
        self._sound: Tensor | None = None
        """Which points have had usable gradients. None if it is known that all have."""

    def show(self) -> None:
        """Put v in the parameters and the frames in their gradients, and make them plain."""
        if self._is_idle():
            return
        with self._lead.precise():
            x = self._whole(self._points)
            self._show_gradients(x)
            self._shown = self._value(x)
        self._write(
            self._points.new_zeros(()).expand_as(self._points) if self._shown is None else self._shown
        )
        self._labels.hide()

    def landing(self) -> Tensor:
        """The points that the optimizer's change leads to so far."""
        return self._land()[0]

    def retract(self) -> Tensor | None:
        """Make the landing final. Return which members had points skipped, unless it is known that none had."""
        self._points, ok = self._land()
        skipped = None if ok is None else STACKER.any(~ok)
        return skipped if self._distributed is None else self._distributed.spread(skipped, self._lead.device)

    def restore(self) -> None:
        """Give the parameters their points and labels, and the user's gradients."""
        self._put(self._points)

    def visit(self, points: Tensor) -> None:
        """Put these points in the parameters, for a closure."""
        if self._is_idle():
            return
        self._suspended = self._copy()
        if self._lead.learnable:
            points = self._by_owners(self._manifold.refit, self._whole(points))
        self._put(points)

    def resume(self) -> None:
        """Undo `visit`, with the closure's gradients."""
        self._gradients = [param.grad for param in self._params]
        if self._suspended is not None:
            with self._lead.precise():
                self._sound = None
                self._show_gradients(self._whole(self._copy()))
            self._write(self._suspended)
            self._labels.hide()

    def _put(self, points: Tensor) -> None:
        self._write(points)
        self._labels.show()
        for param, gradient in zip(self._params, self._gradients, strict=True):
            param.grad = gradient

    def _value(self, x: Tensor) -> Tensor | None:
        """v, or None for zero."""
        manifold, needs = self._manifold, self._needs
        outward = (needs.decay or needs.norm) and not manifold.compact
        across = needs.norm and not manifold._has_origin

        def value(x: Tensor) -> Tensor:
            terms = [manifold.to_frame(x, -manifold.toward_origin(x))] if outward else []
            if across:
                entries = read_frame(manifold, x, self._frame_like(x))
                terms.append(entries - MemberStack(self._lead, x, None, True).project_direction(x, entries))
            return store_frame(manifold, sum(terms[1:], terms[0]), x)

        return self._by_owners(value, x) if outward or across else None

    def _show_gradients(self, x: Tensor) -> None:
        if all(gradient is None for gradient in self._gradients):
            return
        self._set_gradients(self._by_owners(self._frames, x, self._euclidean_gradients()))

    def _frames(self, x: Tensor, egrad: Tensor) -> Tensor:
        manifold, part = self._manifold, MemberStack(self._lead, x, None, True)
        # Without a frame, a linear optimizer can still follow the metric. Any other might then ascend.
        by_metric = self._needs.linear and not manifold._has_frame
        frames = (manifold.egrad2rgrad if by_metric else manifold._egrad2frame)(x, egrad.to(x.dtype))
        if self._lead.has_master:  # half precision may overflow
            frames = frames.to(self._points.dtype.to_real()).to(x.dtype)
        frames = store_frame(manifold, faults.zero_bad_gradients(part, frames, in_frames=True), x)
        self._sound = part.ok
        return frames

    def _euclidean_gradients(self) -> Tensor:
        if isinstance(self._access, RowSelector):
            return self._access.read_gradients(())
        dense = [
            torch.zeros_like(param) if g is None else at_least_float32(g).to_dense() if g.is_sparse else g
            for param, g in zip(self._params, self._gradients, strict=True)
        ]
        return self._whole(STACKER.read(self._local(dense)))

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

    def _land(self) -> tuple[Tensor, Tensor | None]:
        if self._is_idle():
            return self._points, None
        manifold, change = self._manifold, at_least_float32(self._access.read(self._local(self._params)))
        with self._lead.precise():
            stored = self._gathered(self._points)
            change = self._gathered(change if self._shown is None else change - self._shown)
            if not len(stored):
                return self._own(stored), None
            x = at_least_float32(stored)
            part = MemberStack(self._lead, x, None, True)
            part.ok = self._sound
            z = faults.zero_bad_gradients(part, read_frame(manifold, change, self._frame_like(x)), in_frames=True)
            y = manifold.retr(x, manifold.from_frame(x, z))
            faults.skip_overflowed_steps(part, y, [])
            # A retraction rounds, and a point that was not stepped must stay exactly where it is.
            moves = z[..., None].flatten(x.ndim - manifold.ndim).ne(0).any(-1)
            moves = moves if part.ok is None else moves & part.ok
            if self._lead.has_master:
                y = manifold.cast(faults.restore_skipped(part, y), stored.dtype)
            if not (can_branch_on(moves) and moves.all()):
                y = torch.where(moves.view(*moves.shape, *[1] * manifold.ndim), y, stored)
        return self._own(y), part.ok

    def _frame_like(self, x: Tensor) -> Tensor:
        lead = self._lead
        shape = (*x.shape[: x.ndim - self._manifold.ndim], *lead.frame_shape[lead.batch_axes :])
        return x.new_zeros(()).expand(shape)

    def _is_idle(self) -> bool:
        """Whether this process has nothing to do. With an empty shard it must still help to gather."""
        return self._points.is_meta or not (self._points.numel() or self._lead.placement.gathered)

    def _local(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """This process's part of tensors that are laid out like the parameters."""
        sharded = shards.is_sharded(self._params[0])
        return list(map(shards.own_part, tensors, self._params)) if sharded else tensors

    def _copy(self) -> Tensor:
        values = self._access.read(self._local(self._params))
        return values.clone() if len(self._params) == 1 and self._access is STACKER else values

    def _write(self, values: Tensor) -> None:
        self._access.write(self._local(self._params), values)

    def _gathered(self, own: Tensor) -> Tensor:
        """Whole points with real entries, from this process's part of them."""
        return as_real(own if self._distributed is None else self._distributed.gather(own))

    def _by_owners(self, function: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
        """This process's part of a function of whole points. One that owns none only takes its part."""
        return self._own(function(x, *others) if len(x) else x)

    def _whole(self, own: Tensor) -> Tensor:
        return at_least_float32(self._gathered(own))

    def _own(self, whole: Tensor) -> Tensor:
        """The inverse of `_whole`."""
        if self._points.is_complex():
            whole = torch.view_as_complex(whole.contiguous())
        whole = whole.to(self._points.dtype)
        return whole if self._distributed is None else self._distributed.scatter(whole, torch.empty_like(self._points))
