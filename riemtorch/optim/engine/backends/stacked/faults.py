"""Find the points that must sit a step out, and so keep their values and state.

A point is skipped if its gradient is not finite or absurdly long, or if its step would overflow. On a
CPU one test of the whole stack usually shows that none is. Elsewhere masks decide, so nothing waits.
Each test asks for a number below a limit, which NaN fails too.
"""

import math

import torch
from torch import Tensor

from riemtorch.kernels.rule import LARGEST_GROWTH, LONGEST_GRADIENT
from riemtorch.linalg.precision import can_branch_on
from riemtorch.optim.engine.backends.stacked.access import Change
from riemtorch.optim.engine.backends.stacked.points import Part
from riemtorch.optim.engine.backends.stacked.records import BucketSpec, MemberOutputs
from riemtorch.optim.engine.rule import Kind


def moderate_only(part: Part, gradient: Tensor, in_frames: bool) -> Tensor:
    """Return a Riemannian gradient with zeros for the points that it skips, so that no rule meets a NaN."""
    if part.member.flat or in_frames:
        lengths = (
            gradient if part.member.flat else torch.linalg.vector_norm(_by_point(part, gradient), dim=-1)
        )
        _require_below(part, lengths, LONGEST_GRADIENT)
        return _cleared(part.sound, gradient)[0]
    square = part.square(gradient)
    _require_below(part, square, LONGEST_GRADIENT**2, signed=False)
    gradient, square = _cleared(part.sound, gradient, square)
    part.known_square = gradient, square
    return gradient


def skip_unlanded(part: Part, y: Tensor, carried: list[Tensor]) -> None:
    """Skip the points whose step went out of range."""
    if _all_below(y, LARGEST_GROWTH) and all(_all_below(tangent, math.inf) for tangent in carried):
        return
    size = _largest(part, y)
    for tangent in carried:  # scaled so that it counts only if it is not finite
        size = size.add(_largest(part, tangent), alpha=torch.finfo(size.dtype).tiny)
    if part.manifold.compact:  # nothing can keep growing
        _require(part, size < _storable(part))
    else:
        _require(
            part, size < _largest(part, part.x).clamp(1, _storable(part) / LARGEST_GROWTH) * LARGEST_GROWTH
        )


def skip_unstorable(part: Part, y: Tensor) -> None:
    """On flat space only half precision can overflow."""
    if part.member.has_master:
        _require_below(part, y, _storable(part))


def sound_points(part: Part, y: Tensor) -> Tensor:
    """Return the new points, but the old ones where they are skipped."""
    return y if part.sound is None else torch.where(_aligned(part.sound, y), y, part.x)


def unless_any_skipped(parts: list[Part], array: Tensor) -> Tensor:
    """Return zeros for the blocks that have a skipped point."""
    for sound in (part.sound for part in parts if part.sound is not None):
        (array,) = _cleared(~_any_after(~sound, 1), array)
    return array


def outputs(spec: BucketSpec, parts: list[Part], sets_up: bool) -> list[MemberOutputs]:
    """What a block's points share is held back only if all were skipped, and not while a rule `sets_up` its state."""
    slots, masks = spec.block.slots, [part.sound for part in parts if part.moves]
    shared = {
        name
        for name, slot in slots.items()
        if slot.kind is Kind.TENSOR or (slot.kind is Kind.ROW and len(parts) > 1)
    }
    any_sound = None
    if shared and not sets_up and all(mask is not None for mask in masks):
        any_sound = torch.stack([_any_after(mask, 1) for mask in masks if mask is not None]).any(0)

    def change(value: Tensor, sound: Tensor | None) -> Change:
        return Change(value, None if sound is None else _aligned(sound, value))

    return [
        MemberOutputs(
            None if part.y is None else change(part.y, part.sound),
            {
                name: change(value, any_sound if name in shared else part.sound)
                for name, value in part.changed.items()
            },
            None if part.sound is None else spec.access.any(~part.sound),
        )
        for part in parts
    ]


def _storable(part: Part) -> float:
    return 0.99 * torch.finfo(part.member.param.dtype).max


def _require_below(part: Part, array: Tensor, limit: float, signed: bool = True) -> None:
    if not _all_below(array, limit):
        entries = _by_point(part, array)
        _require(
            part, (_largest(part, array) if signed or entries.shape[-1] > 1 else entries[..., 0]) < limit
        )


def _all_below(array: Tensor, limit: float) -> bool:
    """Return False also where finding out would wait for a device."""
    return can_branch_on(array) and torch.linalg.vector_norm(array).item() < limit


def _require(part: Part, sound: Tensor) -> None:
    if not (can_branch_on(sound) and sound.all()):
        part.sound = sound if part.sound is None else part.sound & sound


def _cleared(sound: Tensor | None, *arrays: Tensor) -> tuple[Tensor, ...]:
    if sound is None:
        return arrays
    zero = arrays[0].new_zeros(())
    return tuple(torch.where(_aligned(sound, array), array, zero) for array in arrays)


def _by_point(part: Part, array: Tensor) -> Tensor:
    return array[..., None].flatten(part.x.ndim - part.manifold.ndim)


def _largest(part: Part, array: Tensor) -> Tensor:
    axes = tuple(range(part.x.ndim - part.manifold.ndim, array.ndim))
    return torch.linalg.vector_norm(array, math.inf, axes) if axes else array.abs()


def _any_after(mask: Tensor, axes: int) -> Tensor:
    return mask if mask.ndim == axes else mask.flatten(axes).any(-1)


def _aligned(sound: Tensor, array: Tensor) -> Tensor:
    """Shape a mask to broadcast against an array. State for a row of several points moves if any of them does."""
    shared = 1
    while shared < min(sound.ndim, array.ndim) and sound.shape[shared] == array.shape[shared]:
        shared += 1
    return _any_after(sound, shared).view(*sound.shape[:shared], *[1] * (array.ndim - shared))
