"""The stacked points of a bucket, with the geometry that a step needs of them."""

import torch
from torch import Tensor

from riemtorch.linalg.readable import can_branch_on
from riemtorch.manifolds.base import Hessian
from riemtorch.optim.engine.backends.stacked.access import Stacker
from riemtorch.optim.engine.backends.stacked.matrices import WeightMatrices
from riemtorch.optim.engine.params.member import Member


class MemberStack:
    """The i-th member of each block in a bucket, stacked, with the results that the step collects for them.

    They share a geometry, shape and dtype. A bucket has several such stacks only if its rule joins parameters.
    """

    def __init__(self, member: Member, x: Tensor, master: Tensor | None, moves: bool) -> None:
        self.member, self.moves, self.x = member, moves, x
        if master is not None:
            # The float32 master copy is valid only while it rounds to the parameter, which the user may have set.
            # Where `cast` does more than round, its result may differ slightly between devices.
            stored = member.manifold.cast(master, x.dtype)
            valid = stored == x if member.flat else (stored - x).abs() <= (stored - master.to(x.dtype)).abs()
            self.x = torch.where(valid, master, x)
        self.manifold = member.manifold
        self.ok: Tensor | None = None
        """A mask of the points that take this step, or None if it is known that all do."""
        self.y: Tensor | None = None
        """The new points."""
        self.changed: dict[str, Tensor] = {}
        """The new state."""
        self.known_square: tuple[Tensor, Tensor] | None = None
        """A tangent with its cached `component_inner`."""

    def square(self, tangent: Tensor) -> Tensor:
        if self.known_square is not None and self.known_square[0] is tangent:
            return self.known_square[1]
        return self.manifold.component_inner(self.x, tangent)

    def zero_frame(self) -> Tensor:
        return self.x.new_zeros(len(self.x), *self.member.frame_shape)

    def lift(self, z: Tensor) -> Tensor:
        """Return the rate at which the stored entries change along a frame array."""
        return self.manifold._velocity(self.x, self.manifold.from_frame(self.x, z))

    def active_rows(self, frame: Tensor) -> Tensor | None:
        """Return a mask of the rows or points at which a frame array is not zero, or None if no mask is needed."""
        member = self.member
        axes = min(member.param.ndim, 1) if member.frame_axes is None else member.frame_axes
        if not axes:  # the rows of one point cannot move separately
            return None
        within = tuple(range(1 + axes, frame.ndim))
        active = (torch.linalg.vector_norm(frame, dim=within, keepdim=True) if within else frame).bool()
        return None if can_branch_on(active) and active.all() else active

    def project_direction(self, x: Tensor, z: Tensor) -> Tensor:
        manifold = self.manifold
        return (
            manifold._project_frame(x, z)
            if manifold._has_frame
            else manifold.to_frame(x, manifold.from_frame(x, z))
        )


class Points:
    """The implementation of `Geometry` for a bucket, over all its member stacks."""

    def __init__(self, parts: list[MemberStack], rows: int | None, access: Stacker) -> None:
        self.parts, self.access = parts, access
        self.flat = all(part.member.flat and part.moves for part in parts)
        self._leading = (len(parts[0].x),) if rows is None else (len(parts[0].x), rows)

    def join(self, frames: list[Tensor]) -> Tensor:
        """Concatenate the members' frame arrays into the one array that the rule sees."""
        if len(frames) == 1:
            return frames[0]
        return torch.cat([frame.reshape(*self._leading, -1) for frame in frames], -1)

    def split(self, joined: Tensor) -> list[Tensor]:
        """Undo `join`."""
        if len(self.parts) == 1:
            return [joined]
        shapes = [part.member.frame_shape for part in self.parts]
        rows = torch.Size(self._leading[1:]).numel()
        pieces = joined.split([shape.numel() // rows for shape in shapes], -1)
        return [piece.reshape(len(joined), *shape) for piece, shape in zip(pieces, shapes, strict=True)]

    def square(self, tangent: Tensor) -> Tensor:
        (part,) = self.parts
        return part.square(tangent)

    def project(self, frame: Tensor) -> Tensor:
        if self.flat:
            return frame
        return self.join(
            [
                part.manifold._project_frame(part.x, piece) if part.moves else torch.zeros_like(piece)
                for part, piece in zip(self.parts, self.split(frame), strict=True)
            ]
        )

    def project_direction(self, frame: Tensor) -> Tensor:
        (part,) = self.parts
        return frame if self.flat else part.project_direction(part.x, frame)

    def without_idle_rows(self, direction: Tensor, history: Tensor) -> Tensor:
        masks = list(map(MemberStack.active_rows, self.parts, self.split(history)))
        if all(mask is None for mask in masks):
            return direction
        pieces = zip(self.split(direction), masks, strict=True)
        return self.join([piece if mask is None else piece * mask for piece, mask in pieces])

    def norms(self, frame: Tensor) -> Tensor:
        return self.access.norms(frame)

    def scale(self, frame: Tensor, factors: Tensor) -> Tensor:
        return frame * self.access.spread(factors, frame.ndim)

    def radii(self) -> Tensor:
        (part,) = self.parts
        manifold, x = part.manifold, part.x
        measured = manifold._has_origin and not self.flat
        return self.norms(manifold.norm(x, manifold.toward_origin(x)) if measured else x)

    def outward(self) -> Tensor:
        (part,) = self.parts
        return part.x if self.flat else part.manifold.to_frame(part.x, -part.manifold.toward_origin(part.x))

    def lift(self, frame: Tensor) -> list[Tensor]:
        return [
            part.lift(piece) if part.moves else torch.zeros_like(part.x)
            for part, piece in zip(self.parts, self.split(frame), strict=True)
        ]

    def lower(self, arrays: list[Tensor]) -> Tensor:
        return self.join(
            [
                part.manifold._egrad2frame(part.x, array) if part.moves else part.zero_frame()
                for part, array in zip(self.parts, arrays, strict=True)
            ]
        )

    def matrices(self) -> WeightMatrices:
        (part,) = self.parts
        return WeightMatrices(part.member, part.x)


def hessian_at(member: Member, x: Tensor, egrad: Tensor) -> Hessian:
    """Return the function that gives Riemannian Hessian products at x, from the Euclidean gradient there."""
    manifold = member.manifold
    return (
        (lambda _, response: manifold._egrad2frame(x, response))
        if member.flat
        else manifold.hessian_at(x, egrad)
    )
