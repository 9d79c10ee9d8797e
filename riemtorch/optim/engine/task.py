"""A block's share of one step."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from riemtorch.optim.engine.block import Block


@dataclass(slots=True)
class Task:
    block: Block
    states: list[dict[str, Any]]
    gradients: list[Tensor | None]
    """Euclidean, for each member; a member without one stays where it is."""
    sparse_gradient: Tensor | None

    @property
    def step(self) -> int:
        return self.states[0]["step"] + 1

    @property
    def fresh(self) -> bool:
        return self.states[0]["fresh"]

    def count(self) -> None:
        """Record that the step was taken."""
        state = self.states[0]
        state["step"] += 1
        state["sparse"] = self.block.layout.sparse
        if self.block.slots and not self.is_empty():
            state["fresh"] = False

    def is_empty(self) -> bool:
        if self.sparse_gradient is not None and not self.sparse_gradient._nnz():
            return True
        return 0 in self.block.layout.shape

    def index_error(self) -> IndexError:
        return IndexError(
            f"{self.block.lead.label} has a sparse gradient with an index out of range: "
            "build it with check_invariants=True to find where"
        )
