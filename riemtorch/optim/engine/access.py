"""How a step reads and writes parameters and state: stacked whole, or by the rows of a gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Whole:
    """Stacks equal tensors along a new first axis. A single one is viewed, not copied."""

    def read(self, tensors: Sequence[Tensor]) -> Tensor:
        return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))

    def write(self, tensors: Sequence[Tensor], stacked: Tensor) -> None:
        torch._foreach_copy_(list(tensors), stacked.unbind())


class Rows:
    """Selects distinct rows of one tensor, under a first axis of size 1."""

    def __init__(self, indices: Tensor) -> None:
        self.indices = tuple(indices)

    def read(self, tensors: Sequence[Tensor]) -> Tensor:
        return tensors[0][self.indices][None]

    def write(self, tensors: Sequence[Tensor], stacked: Tensor) -> None:
        tensors[0].index_put_(self.indices, stacked[0].to(tensors[0].dtype))


Access = Whole | Rows
WHOLE = Whole()
