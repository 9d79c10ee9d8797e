"""What a back end is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from riemtorch.optim.engine.params.group import Group
from riemtorch.optim.engine.rule import Options
from riemtorch.optim.engine.step.context import Gradients, GraphCalls, StepContext
from riemtorch.optim.engine.step.task import Task


class Update(ABC):
    """Steps some tasks. It is kept from step to step while their parameters and state stay the same objects."""

    def __init__(self, tasks: list[Task]) -> None:
        self.tasks = tasks

    def bind(self, gradients: Gradients) -> bool:
        """Prepare for a step's gradients, and return False if the tasks must be offered again.

        It is called before every `run`, while the step can still be refused, so it may raise and must move nothing.
        """
        return True

    @abstractmethod
    def run(self, gradients: Gradients, options: Options, context: StepContext) -> GraphCalls | None:
        """Move the points, write the state, and call `record_step`."""


class Backend(ABC):
    """One way to run a step."""

    @abstractmethod
    def take(
        self, group: Group, tasks: list[Task], gradients: Gradients, context: StepContext
    ) -> Sequence[Update]:
        """Return updates for the tasks that it can run, dense or sparse. The next back end is offered the rest."""
