"""The unit of work that back ends are offered."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from riemtorch.optim.engine.params.block import Block
from riemtorch.torch_private import foreach_add_, sparse_indices


class Task:
    """A parameter that has a gradient, with its state. The engine makes tasks and offers them to the back ends.

    Args:
        block: The parameter, or several that the rule treats as one array. `block.lead.param` is the first, and
            `block.positions` are their positions in the group.
        states: Each parameter's entry of `optimizer.state`.
        moves: Whether each parameter has a gradient. The others stay where they are.
        sparse: Whether the gradient is sparse. Then the block has one parameter.

    Examples:
        >>> class Report(rt.optim.engine.Backend):
        ...     def take(self, group, tasks, gradients, context):
        ...         print([(task.block.positions, task.sparse, task.states[0]["step"]) for task in tasks])
        ...         return []
        >>> unused, x = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
        >>> optimizer = rt.optim.RiemannianSGD([unused, x], fused=False)
        >>> optimizer.backends = (Report(), *optimizer.backends)
        >>> x.sum().backward()
        >>> optimizer.step()
        [((1,), False, 0)]
    """

    __slots__ = ("alias_rank", "block", "moves", "observed", "obstacle", "sparse", "states")

    def __init__(
        self, block: Block, states: list[dict[str, Any]], moves: tuple[bool, ...], sparse: bool
    ) -> None:
        self.block, self.states = block, states
        self.moves = moves
        self.sparse = sparse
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
        """Return the error for a sparse gradient with an index out of range."""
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
    """Advance the step count in the tasks' state. Every `Update.run` ends with it.

    Args:
        tasks: Tasks that have the same `bucket_key`.
        empty: Whether the step wrote no state, as for a sparse gradient with no rows.

    Examples:
        >>> from riemtorch.optim.engine import Backend, Update, record_step
        >>> class Hold(Update):
        ...     def run(self, gradients, options, context):
        ...         record_step(self.tasks, empty=True)
        >>> class Frozen(Backend):
        ...     def take(self, group, tasks, gradients, context):
        ...         return [Hold([task]) for task in tasks]
        >>> x = torch.ones(2, requires_grad=True)
        >>> optimizer = rt.optim.RiemannianAdam([x])
        >>> optimizer.backends = (Frozen(),)
        >>> x.sum().backward()
        >>> optimizer.step()
        >>> x.tolist(), optimizer.state[x]["step"]
        ([1.0, 1.0], 1)
    """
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
