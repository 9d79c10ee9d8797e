"""How a step reads and writes parameters and state: stacked, packed, or by the rows of a gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from riemtorch.linalg.modes import per_array
from riemtorch.optim.engine.params.member import as_real
from riemtorch.torch_private import foreach_copy_, foreach_norm


class MaskedValue(NamedTuple):
    """The new value of a stacked tensor, with a mask of where to write it."""

    value: Tensor
    ok: Tensor | None = None
    """Broadcasts against the value. Where it is False the old value stays; None writes everything."""

    def merged(self, old: Tensor) -> Tensor:
        return self.value if self.ok is None else torch.where(self.ok, self.value, old)


class Stacker:
    """Reads equal-shaped tensors as one, stacked along a new first axis, and writes the result back.

    A single tensor is viewed, not copied.
    """

    def read(self, tensors: Sequence[Tensor]) -> Tensor:
        return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))

    def write(self, tensors: Sequence[Tensor], stacked: Tensor) -> None:
        if len(tensors) == 1:
            tensors[0].copy_(stacked[0])
        else:
            foreach_copy_(list(tensors), stacked.unbind())

    def apply(self, tensors: Sequence[Tensor], change: MaskedValue) -> None:
        value, ok = change
        if ok is None:
            self.write(tensors, value)
        elif self is STACKER and len(tensors) == 1 and value.dtype is tensors[0].dtype:
            torch.where(ok[0], value[0], tensors[0], out=tensors[0])
        else:
            self.write(tensors, change.merged(self.read(tensors)))

    def any(self, mask: Tensor) -> Tensor:
        """Return one flag for each tensor that was read."""
        return mask if mask.ndim == 1 else mask.flatten(1).any(1)

    def read_gradients(self, gradients: Sequence[Tensor]) -> Tensor:
        return self.read(list(map(as_real, gradients)) if gradients[0].is_complex() else gradients)

    def norms(self, stacked: Tensor) -> Tensor:
        """Return the norm of each tensor that was read."""
        return torch.linalg.vector_norm(stacked.reshape(len(stacked), -1), dim=1)

    def spread(self, values: Tensor, ndim: int) -> Tensor:
        """Shape one number for each tensor that was read, to broadcast against a stack with `ndim` axes."""
        return per_array(values, ndim)


class PackedStacker(Stacker):
    """Concatenates flattened tensors of any shapes, under a first axis of size 1."""

    def __init__(self, shapes: Sequence[torch.Size]) -> None:
        self.sizes = tuple(shape.numel() for shape in shapes)

    def read(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([tensor.reshape(-1) for tensor in tensors])[None]

    def write(self, tensors: Sequence[Tensor], stacked: Tensor) -> None:
        pieces = zip(stacked[0].split(self.sizes), tensors, strict=True)
        foreach_copy_(list(tensors), [piece.view(tensor.shape) for piece, tensor in pieces])

    def any(self, mask: Tensor) -> Tensor:
        return self.norms(mask.float()) > 0

    def norms(self, stacked: Tensor) -> Tensor:
        return torch.stack(foreach_norm(stacked[0].split(self.sizes)))

    def spread(self, values: Tensor, ndim: int) -> Tensor:
        return torch.cat(
            [value.expand(size) for value, size in zip(values.unbind(), self.sizes, strict=True)]
        )[None]


class RowSelector(Stacker):
    """Reads and writes the rows of one tensor that a sparse gradient lists, under a first axis of size 1."""

    def __init__(self, indices: Tensor, values: Tensor) -> None:
        self.indices, self.values = tuple(indices), values

    def read(self, tensors: Sequence[Tensor]) -> Tensor:
        return tensors[0][self.indices][None]

    def write(self, tensors: Sequence[Tensor], stacked: Tensor) -> None:
        tensors[0].index_put_(self.indices, stacked[0].to(tensors[0].dtype))

    def read_gradients(self, gradients: Sequence[Tensor]) -> Tensor:
        return as_real(self.values)[None]


STACKER = Stacker()
