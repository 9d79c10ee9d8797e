"""A block that has a gradient, with its state."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from riemtorch.optim.engine.params.block import Block
from riemtorch.torch_private import foreach_add_, sparse_indices


class Task:
    """A block to be stepped, with the state of each of its members."""

    __slots__ = ("alias_rank", "block", "moves", "observed", "obstacle", "sparse", "states")

    def __init__(
        self, block: Block, states: list[dict[str, Any]], moves: tuple[bool, ...], sparse: bool
    ) -> None:
        self.block, self.states = block, states
        self.moves = moves
        """Which members have a gradient. The others stay where they are."""
        self.sparse = sparse
        """Whether the gradient is sparse. Then the block has one member."""
        self.alias_rank = 0
        """The number of earlier tasks on the same memory. Updated at once, they would overwrite each other."""
        self.obstacle = ""
        """Why a kernel for its device has declined it, for the error under `fused=True`."""
        self.observed: dict[str, Tensor] = {}

    def bucket_key(self) -> tuple[Hashable, ...]:
        """Return a key that is equal for tasks at the same step count, unless they share memory."""
        step, fresh = self.states[0]["step"], self.states[0]["fresh"]
        return None if isinstance(step, Tensor) else step, fresh, self.alias_rank

    def index_error(self) -> IndexError:
        return IndexError(
            f"{self.block.lead.label} has a sparse gradient with an index out of range: "
            "build it with check_invariants=True to find where"
        )

    def check_indices(self, gradient: Tensor) -> None:
        """Raise if a sparse gradient has an index out of range. On a device that would wait, so nothing is done."""
        if gradient.is_cpu:
            indices = sparse_indices(gradient)
            if (
                (indices < 0) | (indices >= indices.new_tensor(gradient.shape[: len(indices)])[:, None])
            ).any():
                raise self.index_error()


def record_step(tasks: Sequence[Task], empty: bool = False) -> None:
    """Count a step for tasks with one `bucket_key`. An `empty` step has written no state."""
    first, block = tasks[0].states[0], tasks[0].block
    if isinstance(step := first["step"], Tensor):
        foreach_add_([task.states[0]["step"] for task in tasks], 1)
    else:
        step += 1
        for task in tasks:
            task.states[0]["step"] = step
    if first["fresh"] or first["sparse"] != block.layout.sparse:
        for task in tasks:
            task.states[0]["sparse"] = task.block.layout.sparse
            task.states[0]["fresh"] &= empty or not task.block.slots
