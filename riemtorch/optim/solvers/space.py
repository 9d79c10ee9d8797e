"""The product of the parameters' manifolds, with each tangent as one flat vector.

A vector holds frame coordinates, in which the metric is the dot product. For a manifold that has no
frame it holds the tangent itself, and `lower` supplies the metric. Leading axes stack vectors.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from riemtorch.manifolds import Manifold
from riemtorch.manifolds.base import Hessian
from riemtorch.optim.engine.backends.stacked.points import hessian_at
from riemtorch.optim.engine.params.member import Member
from riemtorch.optim.engine.params.watch import PointWatch

Points = Sequence[Tensor]
"""One real tensor for each member: the points themselves, their Euclidean gradients, or their velocities."""


class Space:
    """The manifold on which a solver works: the product of those of its members."""

    def __init__(self, members: Sequence[Member]) -> None:
        for member in members:
            if member.has_master or member.placement.gathered or member.device != members[0].device:
                raise ValueError(
                    f"{member.label}: a solver needs whole parameters on one device, in single or double precision"
                )
        self.members, self.watch = members, PointWatch(members)
        self.framed = [member.manifold._has_frame or member.flat for member in members]
        self.shapes: list[torch.Size] = []
        """The shape of each member's piece of a vector. They are read off the first gradient."""
        self.sizes: list[int] = []
        self.compact = all(member.manifold.compact for member in members)
        self.may_have_boundary = not all(member.flat or member.manifold.compact for member in members)
        self.has_normals = not all(member.flat for member in members)
        self.all_framed = all(self.framed)
        self._steps = list(map(_step_for, members))
        self.eps = max(torch.finfo(member.dtype).eps for member in members)

    def split(self, vectors: Tensor) -> list[Tensor]:
        """Split flat vectors into each member's piece."""
        stack = vectors.shape[:-1]
        if len(self.members) == 1:
            return [vectors.view((*stack, *self.shapes[0]))]
        pieces = zip(vectors.split(self.sizes, -1), self.shapes, self.members, strict=True)
        return [piece.reshape((*stack, *shape)).to(member.dtype) for piece, shape, member in pieces]

    def join(self, pieces: Sequence[Tensor], stack: Sequence[int] = ()) -> Tensor:
        if len(pieces) == 1:
            return pieces[0].reshape(*stack, self.sizes[0])
        return torch.cat(
            [piece.reshape(*stack, size) for piece, size in zip(pieces, self.sizes, strict=True)], -1
        )

    def gradient(self, x: Points, egrad: Points) -> Tensor:
        """Return the Riemannian gradient as a flat vector."""
        pieces = [
            member.manifold._egrad2frame(p, g) if framed else member.manifold.egrad2rgrad(p, g)
            for member, framed, p, g in self._with(x, egrad)
        ]
        self.shapes, self.sizes = [piece.shape for piece in pieces], [piece.numel() for piece in pieces]
        return self.join(pieces)

    def tangents(self, x: Points, vectors: Tensor) -> list[Tensor]:
        """Return each member's tangents, from flat vectors."""
        return [member.manifold._tangent_of(p, z) for member, _, p, z in self._with(x, self.split(vectors))]

    def vector(self, x: Points, arrays: Points) -> Tensor:
        """Undo `tangents`, after projecting the arrays onto the tangent spaces."""
        return self.join(
            [
                m.manifold.to_frame(p, m.manifold.proju(p, u)) if framed else m.manifold.proju(p, u)
                for m, framed, p, u in self._with(x, arrays)
            ]
        )

    def velocities(self, x: Points, frames: Points) -> Points:
        """Return the rate at which the stored entries change along the pieces of a vector."""
        return [m.manifold._velocity(p, m.manifold._tangent_of(p, z)) for m, _, p, z in self._with(x, frames)]

    def project(self, x: Points, vectors: Tensor) -> Tensor:
        """Project flat vectors onto the tangent space."""
        pieces = [
            member.manifold._project_frame(p, z) if framed else member.manifold.proju(p, z)
            for member, framed, p, z in self._with(x, self.split(vectors))
        ]
        return self.join(pieces, vectors.shape[:-1])

    def move(self, x: Points, vector: Tensor, to_transport: Tensor | None = None) -> tuple[Points, Any]:
        """Return the points after a step along the vector, and a stack of vectors transported there."""
        stacks: Any = [None] * len(x) if to_transport is None else self.split(to_transport)
        pieces = zip(self._steps, x, self.split(vector), stacks, strict=True)
        y, transported = zip(*(step(p, z, stack) for step, p, z, stack in pieces), strict=True)
        return y, None if to_transport is None else self.join(transported, to_transport.shape[:-1])

    def lower(self, x: Points, vectors: Tensor) -> Tensor:
        """Apply the metric, so that a dot product with the result is the inner product with these vectors."""
        if self.all_framed:
            return vectors
        pieces = [
            z if framed else _covectors(m, p, z) for m, framed, p, z in self._with(x, self.split(vectors))
        ]
        return self.join(pieces, vectors.shape[:-1])

    def inner(self, x: Points, a: Tensor, b: Tensor) -> float:
        return self.lower(x, a).dot(b).item()

    def hessian(self, x: Points, egrad: Points) -> Callable[[Points, Points], Tensor]:
        """Return a function that multiplies by the Riemannian Hessian.

        It takes a vector's pieces and their Euclidean Hessian products.
        """
        products = list(map(_hessian_of, self.members, self.framed, x, egrad))
        return lambda frames, responses: self.join(list(map(operator.call, products, frames, responses)))

    def _with(self, x: Points, others: Points) -> Iterator[tuple[Member, bool, Tensor, Tensor]]:
        return zip(self.members, self.framed, x, others, strict=True)


def _hessian_of(member: Member, framed: bool, x: Tensor, egrad: Tensor) -> Hessian:
    product = hessian_at(member, x, egrad)
    return product if framed else lambda z, response: member.manifold.egrad2rgrad(x, product(z, response))


def _step_for(member: Member) -> Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor | None]]:
    """Return the function that moves this member's points and transports its vectors.

    On an unbounded manifold it prefers the exponential map to a first-order retraction. That can reach a ball's
    boundary in a step of length 1, and no gradient leads back from there.
    """
    manifold = member.manifold
    if member.flat or manifold.compact or manifold.retraction_order > 1 or manifold._defines("frame_step"):
        return manifold.frame_step
    x = member.point()
    try:
        manifold.expmap(x, torch.zeros_like(x))
    except NotImplementedError:
        return manifold.frame_step
    return partial(_geodesic_step, manifold)


def _geodesic_step(
    manifold: Manifold, x: Tensor, z: Tensor, transported: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    u = manifold.from_frame(x, z)
    if transported is None:
        return manifold.expmap(x, u), None
    y, tangents = manifold.expmap_transp(x, u, manifold._tangent_of(x, transported))
    y = y[0] if y.ndim > x.ndim else y
    return y, manifold.to_frame(y, tangents)


@torch.enable_grad()
def _covectors(member: Member, x: Tensor, tangents: Tensor) -> Tensor:
    other = torch.zeros_like(tangents, requires_grad=True)
    return torch.autograd.grad(member.manifold.inner(x, tangents, other).sum(), other)[0]
