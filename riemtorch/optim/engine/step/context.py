"""What the updates of one step share, and the part of it that a rule may use."""

import warnings
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from riemtorch.devices import Download
from riemtorch.optim.engine.step.skips import Skips
from riemtorch.optim.engine.step.worker import Call, Worker

Gradients = list[Any]  # a tensor or None, for each parameter of a group
# A step is a generator that yields each compiled graph with its inputs, and is sent the outputs. That lets a
# caller's `torch.compile` see the graphs without tracing the engine.
GraphCalls = Generator[tuple[Callable[..., Any], list[Tensor]], Any, Any]


class Probe(NamedTuple):
    """A Euclidean Hessian-vector product for one parameter."""

    frame: Tensor
    """A random direction, in frame coordinates."""
    response: Tensor
    """The derivative of the Euclidean gradient along it."""


@dataclass(slots=True)
class StepContext:
    """What all updates of one step share."""

    worker: Worker
    skips: Skips
    observe: Callable[[Tensor], dict[str, Tensor]]
    probes: dict[Tensor, Probe] | None = None
    under_compile: bool = False
    """Whether the caller has compiled `step`."""
    problems: list[Exception] = field(default_factory=list)
    """Warnings and errors, held back until the step is complete so that none leaves it half taken."""

    def emit_problems(self) -> None:
        """Issue the warnings, and then raise the first error."""
        for problem in sorted(self.problems, key=lambda problem: not isinstance(problem, Warning)):
            if not isinstance(problem, Warning):
                raise problem
            warnings.warn(problem, stacklevel=2)


class Services:
    """Lets a rule run functions in the background and report problems, for the blocks of one bucket."""

    def __init__(
        self, labels: Sequence[str], places: Sequence[tuple[int, int]], context: StepContext
    ) -> None:
        self._labels, self._places, self._context = labels, places, context

    def report(self, index: int, kind: type[Exception], message: str) -> None:
        """Warn or raise once the step is complete, with the name of the parameter at this index of the stack."""
        self._context.problems.append(kind(f"{self._labels[index]}: {message}"))

    def start(self, name: str, call: Call, stacked: Tensor) -> None:
        """Begin the call in the background, for each entry of the stack. The host waits for no device."""
        download = Download(stacked)
        for index, place in enumerate(self._places):
            self._context.worker.start((place, name), call, download, index)

    def finish(self, name: str, call: Call, stacked: Tensor) -> list[Any]:
        """Return each entry's result, on the CPU.

        If a call raised, its result is None and the error is raised after the step.
        """
        results = []
        for label, place, argument in zip(self._labels, self._places, stacked.cpu(), strict=True):
            try:
                results.append(self._context.worker.finish((place, name), call, argument))
            except Exception as error:
                error.add_note(f"It was raised on the background thread, for {label}.")
                self._context.problems.append(error)
                results.append(None)
        return results
