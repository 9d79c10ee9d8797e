"""What a rule may ask of the engine besides geometry: background work, and reporting trouble."""

import warnings
from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from riemtorch.optim.engine.worker import Call, Worker


class Named(Protocol):
    label: str
    place: tuple[int, int]


class Problems:
    """Held back until a step is complete, so that none leaves it half taken."""

    def __init__(self) -> None:
        self.found: list[Exception] = []

    def announce(self) -> None:
        for problem in sorted(self.found, key=lambda problem: not isinstance(problem, Warning)):
            if not isinstance(problem, Warning):
                raise problem
            warnings.warn(problem, stacklevel=2)


class Shared(Protocol):
    worker: Worker
    problems: Problems


class Services:
    """For one stack. `index` is a position along its first axis."""

    def __init__(self, blocks: Sequence[Named], step: Shared) -> None:
        self._blocks, self._worker, self._problems = blocks, step.worker, step.problems

    def report(self, index: int, kind: type[Exception], message: str) -> None:
        """Warn or raise, with the parameter's name, once the step is complete."""
        self._problems.found.append(kind(f"{self._blocks[index].label}: {message}"))

    def start(self, name: str, call: Call, stacked: Tensor) -> None:
        """Begin the call in the background, for each entry of the stack."""
        for block, argument in zip(self._blocks, stacked, strict=True):
            self._worker.start((block.place, name), call, argument)

    def finish(self, name: str, call: Call, stacked: Tensor) -> list[Any]:
        """The call's result for each entry. Where it raised, None, and the error follows the step."""
        results = []
        for block, argument in zip(self._blocks, stacked, strict=True):
            try:
                results.append(self._worker.finish((block.place, name), call, argument))
            except Exception as error:
                error.add_note(f"It was raised on the background thread, for {block.label}.")
                self._problems.found.append(error)
                results.append(None)
        return results
