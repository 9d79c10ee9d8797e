"""Compile a bucket's computation, once for all steps.

An eager run notes each question that the rule puts to its clock and its random numbers. Numeric
answers become inputs of the graph, and yes-or-no answers choose between graphs. The graph is traced
at the level of operators, so it cannot break, whatever Python a rule or a manifold is written in.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from riemtorch.optim.engine.backends.stacked.access import Change
from riemtorch.optim.engine.backends.stacked.compute import compute
from riemtorch.optim.engine.backends.stacked.records import (
    BucketInputs,
    BucketSpec,
    MemberInputs,
    MemberOutputs,
)
from riemtorch.optim.engine.rule import Options
from riemtorch.optim.engine.step.clock import Clock, Number
from riemtorch.optim.engine.step.context import GraphCalls, Services, StepContext
from riemtorch.optim.engine.step.randomness import Randomness
from riemtorch.torch_private import tree_leaves, tree_map_only

Question = Callable[[Clock, Randomness], Any]
_RARE = 0.25
_SPARE_BUCKETS = 4


class _Asker(Clock, Randomness):
    """Turns each request into a question, which a subclass answers."""

    def __init__(self) -> None:
        self.eager = False

    def ask(self, question: Question) -> Any:
        raise NotImplementedError

    @property
    def lr(self) -> Number:
        return self.ask(lambda clock, _: clock.lr + 0.0)

    def fresh(self) -> bool:
        fresh = self.ask(lambda clock, _: bool(clock.fresh()))
        self.eager |= fresh
        return fresh

    def when(self, test: Callable[[int], Any]) -> bool:
        return self.ask(lambda clock, _: clock.when(test))

    def number(self, function: Callable[[int], float]) -> Number:
        return self.ask(lambda clock, _: clock.number(function) + 0.0)

    def correction(self, beta: float, lag: int = 0) -> Number:
        return self.ask(lambda clock, _: clock.correction(beta, lag) + 0.0)

    def stay_eager(self) -> None:
        self.eager = True

    def coin(self, probability: float) -> bool:
        heads = self.ask(lambda _, randomness: randomness.coin(probability))
        self.eager |= heads and probability < _RARE
        return heads

    def normal(self, like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        kind, size = like.new_empty(0), tuple(like.shape if shape is None else shape)
        return self.ask(lambda _, randomness: randomness.normal(kind, size))


class _Recording(_Asker):
    def __init__(self, clock: Clock, randomness: Randomness) -> None:
        super().__init__()
        self.sources = clock, randomness
        self.questions: list[tuple[Question, bool | None]] = []

    def ask(self, question: Question) -> Any:
        answer = question(*self.sources)
        self.questions.append((question, answer if isinstance(answer, bool) else None))
        return answer


class _Playback(_Asker):
    def __init__(self, answers: Iterator[Any]) -> None:
        super().__init__()
        self.answers = answers

    def ask(self, question: Question) -> Any:
        return next(self.answers)


class _Path(NamedTuple):
    questions: list[tuple[Question, bool | None]]
    """Each with its answer, if that is yes or no."""
    graph: Callable[..., Any] | None = None
    """None if the path stays eager."""
    compiled: Callable[..., Any] | None = None
    outputs: Any = None
    """The computation's outputs, with placeholders for the graph's."""


class Graphs:
    """One bucket's graphs, for one set of options."""

    def __init__(self, spec: BucketSpec) -> None:
        self.spec, self.paths = spec, list[_Path]()

    def run(
        self,
        given: BucketInputs,
        options: Options,
        clock: Clock,
        randomness: Callable[[], Randomness],
        services: Services,
        outer: bool,
    ) -> GraphCalls:
        """With `outer`, the caller's `torch.compile` is left to compile the graph, with its own backend."""
        for path in self.paths:
            if (numbers := self._numbers(path.questions, clock, randomness())) is not None:
                break
        else:
            recording = _Recording(clock, randomness())
            result = compute(self.spec, _copies(given), options, recording, recording, services)
            if recording.eager:
                self.paths.append(_Path(recording.questions))
                return result
            numbers = self._numbers(recording.questions, clock, randomness()) or []
            self.paths.append(path := self._trace(given, numbers, recording.questions, options, services))
        if path.graph is None or path.compiled is None:
            return compute(self.spec, given, options, clock, randomness(), services)
        inputs = _graph_inputs(given, numbers)
        return _filled(path.outputs, iter((yield path.graph, inputs) if outer else path.compiled(*inputs)))

    def _numbers(
        self, questions: list[tuple[Question, bool | None]], clock: Clock, randomness: Randomness
    ) -> list[Tensor] | None:
        """The numeric answers at this step, or None if it takes another path."""
        lead, numbers = self.spec.block.lead, []
        for question, expected in questions:
            answer = question(clock, randomness)
            if expected is None:
                numbers.append(answer)
            elif answer != expected:
                return None
        return [
            n if isinstance(n, Tensor) else torch.full((), n, dtype=lead.dtype, device=lead.device)
            for n in numbers
        ]

    def _trace(
        self,
        given: BucketInputs,
        numbers: list[Tensor],
        questions: list[tuple[Question, bool | None]],
        options: Options,
        services: Services,
    ) -> _Path:
        from torch.fx.experimental.proxy_tensor import make_fx  # it is slow to import

        outputs: list[MemberOutputs] = []

        def function(*tensors: Tensor) -> list[Tensor]:
            rest = iter(tensors)
            inputs = _filled(given, rest)
            playback = _Playback(next(rest) if expected is None else expected for _, expected in questions)
            results = compute(self.spec, _copies(inputs), options, playback, playback, services)
            outputs[:] = map(_merged, results, inputs.members)
            return _tensors(outputs)

        # A manifold's own tensors, such as a learned curvature, are read by reference.
        graph = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(
            *_graph_inputs(given, numbers)
        )
        return _Path(questions, graph, torch.compile(graph, fullgraph=True, dynamic=False), outputs)


class GraphCache:
    """A group's graphs, by the kinds and shapes in a bucket. Beyond the first step's, there are only so many."""

    def __init__(self, label: str, first_step: StepContext) -> None:
        # Its list of problems identifies a step, and holds no reference to the optimizer.
        self._label, self._first_step, self._spare = label, first_step.problems, _SPARE_BUCKETS
        self._graphs: dict[Hashable, Graphs] = {}

    def find(self, key: Hashable, spec: BucketSpec, step: StepContext) -> Graphs | None:
        if key not in self._graphs:
            self._spare -= step.problems is not self._first_step
            if self._spare == -1:
                message = (
                    "the parameters that have gradients keep changing, so new combinations are not compiled"
                )
                step.problems.append(UserWarning(f"{self._label}: {message}"))
            if self._spare >= 0:
                self._graphs[key] = Graphs(spec)
        return self._graphs.get(key)


def _merged(new: MemberOutputs, old: MemberInputs) -> MemberOutputs:
    """Put the skipped points back inside the graph, where that costs no pass of its own."""
    state = {name: Change(change.merged(old.state[name])) for name, change in new.state.items()}
    return MemberOutputs(new.point and Change(new.point.merged(old.point)), state, new.skipped)


def _graph_inputs(given: BucketInputs, numbers: list[Tensor]) -> list[Tensor]:
    return [*(tensor.detach().contiguous() for tensor in _tensors(given)), *numbers]


def _tensors(record: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(record) if leaf is not None]


def _filled(record: Any, tensors: Iterator[Tensor]) -> Any:
    """Return the record with the next tensors in the places of its own."""
    return tree_map_only(Tensor, lambda _: next(tensors), record)


def _copies(given: BucketInputs) -> BucketInputs:
    """The computation works on these in place. A compiler removes the copying."""
    return tree_map_only(Tensor, Tensor.clone, given)
