"""How a step reads and writes parameters and state: stacked, packed, or by the rows of a gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from riemtorch.linalg.modes import per_array
from riemtorch.optim.engine.params.member import as_real
from riemtorch.torch_private import foreach_copy_, foreach_norm


class Change(NamedTuple):
    """The new value of a stack."""

    value: Tensor
    sound: Tensor | None = None
    """A mask that broadcasts against it. Where that is False the old value stays."""

    def merged(self, old: Tensor) -> Tensor:
        return self.value if self.sound is None else torch.where(self.sound, self.value, old)


class Whole:
    """Stacks equal tensors along a new first axis. A single one is viewed, not copied."""

    def read(self, tensors: Sequence[Tensor]) -> Tensor:
        return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))

    def write(self, tensors: Sequence[Tensor], stacked: Tensor) -> None:
        if len(tensors) == 1:
            tensors[0].copy_(stacked[0])
        else:
            foreach_copy_(list(tensors), stacked.unbind())

    def apply(self, tensors: Sequence[Tensor], change: Change) -> None:
        value, sound = change
        if sound is None:
            self.write(tensors, value)
        elif self is WHOLE and len(tensors) == 1 and value.dtype is tensors[0].dtype:
            torch.where(sound[0], value[0], tensors[0], out=tensors[0])
        else:
            self.write(tensors, change.merged(self.read(tensors)))

    def any(self, mask: Tensor) -> Tensor:
        """Return one flag for each tensor that was read."""
        return mask if mask.ndim == 1 else mask.flatten(1).any(1)

    def read_gradients(self, gradients: Sequence[Tensor]) -> Tensor:
        return self.read(list(map(as_real, gradients)) if gradients[0].is_complex() else gradients)

    def norms(self, stacked: Tensor) -> Tensor:
        """One for each tensor that was read."""
        return torch.linalg.vector_norm(stacked.reshape(len(stacked), -1), dim=1)

    def spread(self, values: Tensor, ndim: int) -> Tensor:
        """A number for each tensor that was read, shaped to broadcast against a stack with this many axes."""
        return per_array(values, ndim)


class Packed(Whole):
    """Lays tensors of any shapes end to end, under a first axis of size 1."""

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


class SelectedRows(Whole):
    """Selects distinct rows of one tensor, under a first axis of size 1."""

    def __init__(self, indices: Tensor, values: Tensor) -> None:
        self.indices, self.values = tuple(indices), values

    def read(self, tensors: Sequence[Tensor]) -> Tensor:
        return tensors[0][self.indices][None]

    def write(self, tensors: Sequence[Tensor], stacked: Tensor) -> None:
        tensors[0].index_put_(self.indices, stacked[0].to(tensors[0].dtype))

    def read_gradients(self, gradients: Sequence[Tensor]) -> Tensor:
        return as_real(self.values)[None]


WHOLE = Whole()
