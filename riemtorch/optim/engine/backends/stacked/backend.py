"""Sort tasks into buckets. A bucket's parameters are stacked, and stepped by one sequence of torch operations."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from riemtorch.optim.engine.backends.base import Backend, Update
from riemtorch.optim.engine.backends.stacked.bucket import Bucket, SparseBucket, stacking_key
from riemtorch.optim.engine.params.group import Group
from riemtorch.optim.engine.step.context import Gradients, StepContext
from riemtorch.optim.engine.step.task import Task

ACCELERATOR_STACK_SIZE = 2**26  # the most entries in a stack, on a device other than the CPU


class StackedBackend(Backend):
    """Takes every task, on any manifold and device."""

    def take(
        self, group: Group, tasks: list[Task], gradients: Gradients, context: StepContext
    ) -> list[Update]:
        dense = stacks(group, [task for task in tasks if not task.sparse], context)
        return [
            *(Bucket(group, stack) for stack in dense),
            *(SparseBucket(group, [task]) for task in tasks if task.sparse),
        ]


def stacks(group: Group, tasks: list[Task], context: StepContext) -> Iterator[list[Task]]:
    """Yield the tasks of each bucket."""
    alike: dict[Hashable, list[Task]] = defaultdict(list)
    for task in tasks:
        task.observed = task.observed or context.observe(task.block.lead.param)
        alike[stacking_key(group.rule, task), task.bucket_key()].append(task)
    return (stack for similar in alike.values() for stack in _capped(group, similar))


def _capped(group: Group, tasks: list[Task]) -> Iterator[list[Task]]:
    """Split similar tasks into buckets that stay within the size limit."""
    # Random numbers are drawn for a whole bucket, so a rule with a seed has the same buckets on every device.
    as_on_cpu = tasks[0].block.lead.param.is_cpu or "seed" in group.options
    limit = group.rule.stack_size if as_on_cpu else ACCELERATOR_STACK_SIZE
    bucket: list[Task] = []
    total = 0
    for task in tasks:
        if bucket and total + task.block.size > limit:
            yield bucket
            bucket, total = [], 0
        bucket.append(task)
        total += task.block.size
    yield bucket
