"""A parameter, as a kernel is given it."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from riemtorch.kernels.registry import KernelGeometry
from riemtorch.kernels.spread import Spread


class Target(NamedTuple):
    """A parameter, its state and its geometry.

    The tensors are detached, so they keep their memory alive even if the user gives the parameter other data.
    """

    geometry: KernelGeometry
    points: Tensor
    slots: Sequence[Tensor]
    """Its state, in the order of the rule's slots."""
    guarded: bool
    """Whether faulty points are skipped. Only flat space may do without."""
    master: Tensor | None = None
    """The float32 points of a parameter in half precision."""
    stored_radius: float = 0.0
    """The geometry's radius in that half precision."""
    spread: Spread | None = None
    """How its gradient is to be ordered."""
    copies: Sequence[tuple[Tensor, Tensor]] = ()
    """If the tensors above are copies in the kernel's order, each is paired here with a view of its original."""
