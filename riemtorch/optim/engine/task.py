"""A block's share of one step."""

from typing import Any

from torch import Tensor

from riemtorch.optim.engine.block import Block
from riemtorch.optim.engine.closure import Probe


class Task:
    """`gradients` are Euclidean, one for each member; a member without one stays where it is."""

    __slots__ = (
        "block",
        "empty",
        "fresh",
        "gradients",
        "observed",
        "probes",
        "sparse_gradient",
        "states",
        "step",
    )

    def __init__(
        self,
        block: Block,
        states: list[dict[str, Any]],
        gradients: list[Tensor | None],
        sparse_gradient: Tensor | None,
    ) -> None:
        self.block, self.states, self.gradients, self.sparse_gradient = (
            block,
            states,
            gradients,
            sparse_gradient,
        )
        self.probes: list[Probe | None] | None = None
        self.observed: dict[str, Tensor] = {}
        self.step: int = states[0]["step"] + 1
        self.fresh: bool = states[0]["fresh"]
        self.empty = 0 in block.layout.shape or (sparse_gradient is not None and not sparse_gradient._nnz())

    def count(self) -> None:
        """Record that the step was taken."""
        state = self.states[0]
        state["step"], state["sparse"] = self.step, self.block.layout.sparse
        if self.fresh and self.block.slots and not self.empty:
            state["fresh"] = False

    def index_error(self) -> IndexError:
        return IndexError(
            f"{self.block.lead.label} has a sparse gradient with an index out of range: "
            "build it with check_invariants=True to find where"
        )
