"""Find the points whose step must be skipped, so that they keep their values and state.

A point is skipped if its gradient is not finite or absurdly long, or if its step would overflow. The mask
`MemberStack.ok` records the others. On a CPU one test of the whole stack usually shows that no point is skipped.
On other devices the mask is always computed, so that the host never waits. Each test asks for a number below a
limit, which NaN fails too.
"""

import math

import torch
from torch import Tensor

from riemtorch.kernels.rule import LARGEST_GROWTH, LONGEST_GRADIENT
from riemtorch.linalg.readable import can_branch_on
from riemtorch.optim.engine.backends.stacked.access import MaskedValue
from riemtorch.optim.engine.backends.stacked.points import MemberStack
from riemtorch.optim.engine.backends.stacked.records import BucketSpec, MemberOutputs
from riemtorch.optim.engine.rule import Kind


def zero_bad_gradients(part: MemberStack, gradient: Tensor, in_frames: bool) -> Tensor:
    """Skip the points whose Riemannian gradient is huge or not finite.

    Their gradient is zeroed, so that no rule meets a NaN.
    """
    if part.member.flat or in_frames:
        lengths = (
            gradient if part.member.flat else torch.linalg.vector_norm(_by_point(part, gradient), dim=-1)
        )
        _skip_unless_below(part, lengths, LONGEST_GRADIENT)
        return _zero_skipped(part.ok, gradient)[0]
    square = part.square(gradient)
    _skip_unless_below(part, square, LONGEST_GRADIENT**2, signed=False)
    gradient, square = _zero_skipped(part.ok, gradient, square)
    part.known_square = gradient, square
    return gradient


def skip_overflowed_steps(part: MemberStack, y: Tensor, carried: list[Tensor]) -> None:
    """Skip the points whose step went out of range."""
    if _all_below(y, LARGEST_GROWTH) and all(_all_below(tangent, math.inf) for tangent in carried):
        return
    size = _largest(part, y)
    for tangent in carried:  # scaled so that it counts only if it is not finite
        size = size.add(_largest(part, tangent), alpha=torch.finfo(size.dtype).tiny)
    if part.manifold.compact:  # nothing can keep growing
        _skip_unless(part, size < _largest_storable(part))
    else:
        _skip_unless(
            part,
            size < _largest(part, part.x).clamp(1, _largest_storable(part) / LARGEST_GROWTH) * LARGEST_GROWTH,
        )


def skip_half_overflow(part: MemberStack, y: Tensor) -> None:
    """Skip the entries of a plain parameter that would overflow its half-precision dtype."""
    if part.member.has_master:
        _skip_unless_below(part, y, _largest_storable(part))


def restore_skipped(part: MemberStack, y: Tensor) -> Tensor:
    """Return the new points, but the old ones where they are skipped."""
    return y if part.ok is None else torch.where(_broadcastable(part.ok, y), y, part.x)


def zero_skipped_blocks(parts: list[MemberStack], array: Tensor) -> Tensor:
    """Return zeros for the blocks that have a skipped point."""
    for ok in (part.ok for part in parts if part.ok is not None):
        (array,) = _zero_skipped(~_any_after(~ok, 1), array)
    return array


def outputs(spec: BucketSpec, parts: list[MemberStack], initializes: bool) -> list[MemberOutputs]:
    """Return each member's new points and state, masked so that skipped points keep the old ones.

    State that a block's points share is kept back only if all were skipped, and never at the step that
    `initializes` it.
    """
    slots, masks = spec.block.slots, [part.ok for part in parts if part.moves]
    shared = {
        name
        for name, slot in slots.items()
        if slot.kind is Kind.TENSOR or (slot.kind is Kind.ROW and len(parts) > 1)
    }
    any_sound = None
    if shared and not initializes and all(mask is not None for mask in masks):
        any_sound = torch.stack([_any_after(mask, 1) for mask in masks if mask is not None]).any(0)

    def change(value: Tensor, ok: Tensor | None) -> MaskedValue:
        return MaskedValue(value, None if ok is None else _broadcastable(ok, value))

    return [
        MemberOutputs(
            None if part.y is None else change(part.y, part.ok),
            {
                name: change(value, any_sound if name in shared else part.ok)
                for name, value in part.changed.items()
            },
            None if part.ok is None else spec.access.any(~part.ok),
        )
        for part in parts
    ]


def _largest_storable(part: MemberStack) -> float:
    return 0.99 * torch.finfo(part.member.param.dtype).max


def _skip_unless_below(part: MemberStack, array: Tensor, limit: float, signed: bool = True) -> None:
    if not _all_below(array, limit):
        entries = _by_point(part, array)
        _skip_unless(
            part, (_largest(part, array) if signed or entries.shape[-1] > 1 else entries[..., 0]) < limit
        )


def _all_below(array: Tensor, limit: float) -> bool:
    """Return True if the array's norm is known to be below the limit.

    It is False also if finding out would wait for a device.
    """
    return can_branch_on(array) and torch.linalg.vector_norm(array).item() < limit


def _skip_unless(part: MemberStack, ok: Tensor) -> None:
    if not (can_branch_on(ok) and ok.all()):
        part.ok = ok if part.ok is None else part.ok & ok


def _zero_skipped(ok: Tensor | None, *arrays: Tensor) -> tuple[Tensor, ...]:
    if ok is None:
        return arrays
    zero = arrays[0].new_zeros(())
    return tuple(torch.where(_broadcastable(ok, array), array, zero) for array in arrays)


def _by_point(part: MemberStack, array: Tensor) -> Tensor:
    return array[..., None].flatten(part.x.ndim - part.manifold.ndim)


def _largest(part: MemberStack, array: Tensor) -> Tensor:
    axes = tuple(range(part.x.ndim - part.manifold.ndim, array.ndim))
    return torch.linalg.vector_norm(array, math.inf, axes) if axes else array.abs()


def _any_after(mask: Tensor, axes: int) -> Tensor:
    return mask if mask.ndim == axes else mask.flatten(axes).any(-1)


def _broadcastable(ok: Tensor, array: Tensor) -> Tensor:
    """Shape a mask to broadcast against an array. State that several points share is written if any of them moves."""
    shared = 1
    while shared < min(ok.ndim, array.ndim) and ok.shape[shared] == array.shape[shared]:
        shared += 1
    return _any_after(ok, shared).view(*ok.shape[:shared], *[1] * (array.ndim - shared))
