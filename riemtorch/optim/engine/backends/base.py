"""The interface of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from riemtorch.optim.engine.params.group import Group
from riemtorch.optim.engine.rule import Options
from riemtorch.optim.engine.step.context import Gradients, GraphCalls, StepContext
from riemtorch.optim.engine.step.task import Task


class Update(ABC):
    """The step of some tasks, as a back end has prepared it.

    It is reused from step to step while their parameters and state stay the same objects.

    Args:
        tasks: The tasks that it steps.

    Examples:
        >>> from riemtorch.optim.engine import Backend, Update, record_step
        >>> class Descent(Update):
        ...     def run(self, gradients, options, context):
        ...         block = self.tasks[0].block
        ...         block.lead.param.data.sub_(options["lr"] * gradients[block.positions[0]])
        ...         record_step(self.tasks)
        >>> class Unconstrained(Backend):
        ...     def take(self, group, tasks, gradients, context):
        ...         return [Descent([task]) for task in tasks if task.block.lead.flat]
        >>> x = torch.ones(2, requires_grad=True)
        >>> optimizer = rt.optim.RiemannianSGD([x], lr=0.5)
        >>> optimizer.backends = (Unconstrained(), *optimizer.backends)
        >>> x.sum().backward()
        >>> optimizer.step()
        >>> x.tolist(), optimizer.state[x]["step"]
        ([0.5, 0.5], 1)
    """

    def __init__(self, tasks: list[Task]) -> None:
        self.tasks = tasks

    def bind(self, gradients: Gradients) -> bool:
        """Prepare for a step's gradients, and return False if the tasks must be offered again.

        It is called before every `run`, while the step can still be refused, so it may raise and must move nothing.
        """
        return True

    @abstractmethod
    def run(self, gradients: Gradients, options: Options, context: StepContext) -> GraphCalls | None:
        """Move the points, write the state, and call `record_step`.

        Args:
            gradients: The gradient of each parameter of the group, or None.
            options: The group's options at this step.
            context: What all updates of this step share.
        """


class Backend(ABC):
    """The base class of a way to run a step, such as a fused kernel. `Update` shows a complete one.

    Examples:
        >>> class Report(rt.optim.engine.Backend):
        ...     def take(self, group, tasks, gradients, context):
        ...         print([task.block.label for task in tasks])
        ...         return []  # leaves them all to the next back end
        >>> x = torch.ones(2, requires_grad=True)
        >>> optimizer = rt.optim.RiemannianSGD([x], fused=False)
        >>> optimizer.backends = (Report(), *optimizer.backends)
        >>> x.sum().backward()
        >>> optimizer.step()
        ['parameter 0 of group 0 (shape (2,))']
    """

    @abstractmethod
    def take(
        self, group: Group, tasks: list[Task], gradients: Gradients, context: StepContext
    ) -> Sequence[Update]:
        """Return updates for the tasks that it can run, dense or sparse. The next back end is offered the rest.

        Args:
            group: The parameter group, with its `rule` and `options`.
            tasks: Those that no earlier back end took.
            gradients: The gradient of each parameter of the group, or None.
            context: What all updates of this step share.
        """
