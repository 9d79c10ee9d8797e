"""Cache the division of a group's work among the back ends, from step to step.

With a thousand small parameters, checking and sorting them one by one would take several times as
long as their step. So a cached plan is validated by a few comparisons of whole lists.
"""

import functools
import itertools
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch import Tensor

from riemtorch.optim.engine.backends.base import Backend, Update
from riemtorch.optim.engine.params.block import Block, StateTable
from riemtorch.optim.engine.params.group import Group
from riemtorch.optim.engine.params.member import Member
from riemtorch.optim.engine.step.context import Gradients, GraphCalls, StepContext
from riemtorch.optim.engine.step.task import Task, record_step

_TRAITS = operator.attrgetter("shape", "dtype", "layout", "is_cpu", "__class__")


class Plan:
    """The updates that step one group. Building a plan checks the gradients and allocates state, but moves nothing."""

    def __init__(
        self,
        group: Group,
        gradients: Gradients,
        table: StateTable,
        backends: Sequence[Backend],
        context: StepContext,
    ) -> None:
        self.group, self._blocks = group, group.blocks
        self._backends, self._under_compile = backends, context.under_compile
        self._moving: list[Member] = []
        self.is_reused = False
        tasks = []
        for block in group.blocks:
            own = [gradients[position] for position in block.positions]
            if any(gradient is not None for gradient in own):
                tasks.append(self._task(block, own, table))
        self._changes = group.watch.changes
        self.unchecked = [member for member in self._moving if member.needs_point_check]
        """The members that have yet to be checked for lying on their manifold."""
        _rank_aliases(tasks)
        self.updates = self._offer(tasks, gradients, context)
        self.early = [update for update in self.updates if update.tasks[0].block.learnable]
        """The updates on manifolds with a learned curvature. They run first, before the curvature itself is stepped."""
        self.late = [update for update in self.updates if not update.tasks[0].block.learnable]
        for update in self.updates:
            if not update.bind(gradients):
                raise RuntimeError(f"a {type(update).__name__} refuses the gradients that it was made for")
        self._present = [gradient is not None for gradient in gradients]
        self._gradients, self._gradient_traits = gradients, list(self._traits(gradients))
        self._params = [member.param for task in tasks for member in task.block.members]
        self._states = [state for task in tasks for state in task.states]
        self._values: list[Any] = []

    def bind(
        self, gradients: Gradients, table: StateTable, backends: Sequence[Backend], context: StepContext
    ) -> bool:
        """Prepare for another step, and return whether the plan still holds."""
        same_setting = backends is self._backends and context.under_compile == self._under_compile
        if not (
            same_setting
            and self._blocks is self.group.blocks
            and [gradient is not None for gradient in gradients] == self._present
            and all(map(operator.eq, self._traits(gradients), self._gradient_traits))
            and self._has_same_states(table)
            and _identical(self._state_values(), self._values)
        ):
            return False
        self._gradients, self.is_reused = gradients, True
        if self._changes != self.group.watch.changes:
            self._changes = self.group.watch.changes
            self.unchecked = [member for member in self._moving if member.needs_point_check]
        for update in self.updates:  # noqa: SIM110  # a generator would slow a small sparse step
            if not update.bind(gradients):
                return False
        return True

    def run(self, updates: list[Update], context: StepContext) -> GraphCalls:
        for update in updates:
            yield from update.run(self._gradients, self.group.options, context) or ()

    def note_step(self) -> None:
        """Record the state after a step, for the next `bind` to compare with."""
        self.unchecked.clear()
        self.group.watch.note_own_writes()
        self._gradients, self._values = [], self._state_values()

    def _task(self, block: Block, gradients: list[Tensor | None], table: StateTable) -> Task:
        rule = self.group.rule
        for member, gradient in zip(block.members, gradients, strict=True):
            if gradient is not None:
                member.check_gradient(gradient, whole_rows=rule.uses_frames)
                self._moving.append(member)
        sparse = any(gradient is not None and gradient.is_sparse for gradient in gradients)
        sparse_state = sparse or table[block.lead.param].get("sparse", False)
        if sparse_state != block.layout.sparse:
            block.plan_state(rule, self.group.options, sparse_state)
        moves = tuple([gradient is not None for gradient in gradients])
        return Task(block, self.group.sharding.ensure_state(block, table), moves, sparse)

    def _offer(self, tasks: list[Task], gradients: Gradients, context: StepContext) -> list[Update]:
        """Offer the tasks to each back end in turn, and return the updates that they make."""
        updates: list[Update] = [_EmptyUpdate([task]) for task in tasks if 0 in task.block.layout.shape]
        rest = [task for task in tasks if 0 not in task.block.layout.shape]
        for backend in self._backends:
            if rest:
                offered = backend.take(self.group, rest, gradients, context)
                taken = {task for update in offered for task in update.tasks}
                updates, rest = [*updates, *offered], [task for task in rest if task not in taken]
        if rest:
            raise ValueError(f"no back end takes {rest[0].block.label}: keep the optimizer's own at the end")
        return updates

    def _traits(self, gradients: Gradients) -> Iterator[Any]:
        """Yield each gradient's shape, dtype and layout.

        A list of so many tuples would trigger the garbage collector.
        """
        return map(_TRAITS, itertools.compress(gradients, self._present))

    def _has_same_states(self, table: StateTable) -> bool:
        # A look-up hashes a tensor in Python, so the usual table, with these parameters alone, is read in order.
        if _identical(table.keys(), self._params):
            return _identical(table.values(), self._states)
        return all(map(operator.is_, map(table.get, self._params), self._states))

    def _state_values(self) -> list[Any]:
        return functools.reduce(operator.iadd, map(dict.values, self._states), [])


class _EmptyUpdate(Update):
    """Counts the step of a block with no entries."""

    def run(self, *_: Any) -> None:
        lead = self.tasks[0].block.lead
        # An empty shard must keep the same counters as the parameter's other shards.
        record_step(self.tasks, empty=lead.values.numel() == lead.param.numel())


def _rank_aliases(tasks: list[Task]) -> None:
    """Number the tasks whose parameters overlap in memory, so that they go to different buckets."""
    rank = end = 0
    for (start, stop), task in sorted(
        ((task.block.lead.memory(), task) for task in tasks), key=lambda pair: pair[0]
    ):
        task.alias_rank = rank = rank + 1 if 0 < start < end else 0
        end = max(end, stop)


def _identical(these: Collection[Any], those: Collection[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))
