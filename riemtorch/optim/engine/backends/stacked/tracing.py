"""Compile a bucket's computation, once for all steps.

An eager run records each query that the rule makes of its clock and its random numbers. Numeric
answers become inputs of the graph, and boolean answers choose between graphs. The graph is traced
at the level of operators, so no Python code in a rule or a manifold can cause a graph break.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from riemtorch.optim.engine.backends.stacked.access import MaskedValue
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

Query = Callable[[Clock, Randomness], Any]
_RARE = 0.25
_SPARE_BUCKETS = 4


class _QueryProxy(Clock, Randomness):
    """Stands in for the clock and the random numbers, and passes each call to `ask` as a function of the real ones."""

    def __init__(self) -> None:
        self.eager = False

    def ask(self, query: Query) -> Any:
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


class _Recording(_QueryProxy):
    """Answers from the real clock and random numbers, and records the queries."""

    def __init__(self, clock: Clock, randomness: Randomness) -> None:
        super().__init__()
        self.sources = clock, randomness
        self.queries: list[tuple[Query, bool | None]] = []

    def ask(self, query: Query) -> Any:
        answer = query(*self.sources)
        self.queries.append((query, answer if isinstance(answer, bool) else None))
        return answer


class _Playback(_QueryProxy):
    """Answers with the graph's inputs and the recorded booleans, during tracing."""

    def __init__(self, answers: Iterator[Any]) -> None:
        super().__init__()
        self.answers = answers

    def ask(self, query: Query) -> Any:
        return next(self.answers)


class _Branch(NamedTuple):
    """One way through the rule's code, with its graph."""

    queries: list[tuple[Query, bool | None]]
    """Each query with its answer if that is a bool, and otherwise with None."""
    graph: Callable[..., Any] | None = None
    """None if the branch runs eagerly."""
    compiled: Callable[..., Any] | None = None
    outputs: Any = None
    """The computation's outputs, with placeholders for the graph's."""


class Graphs:
    """One bucket's graphs, for one set of options."""

    def __init__(self, spec: BucketSpec) -> None:
        self.spec, self.branches = spec, list[_Branch]()

    def run(
        self,
        given: BucketInputs,
        options: Options,
        clock: Clock,
        randomness: Callable[[], Randomness],
        services: Services,
        caller_compiles: bool,
    ) -> GraphCalls:
        """Compute the step by the graph of the branch that it takes, tracing that first if it is new.

        With `caller_compiles` the graph is yielded, for the caller's `torch.compile` to compile with its own backend.
        """
        for branch in self.branches:
            if (numbers := self._numbers(branch.queries, clock, randomness())) is not None:
                break
        else:
            recording = _Recording(clock, randomness())
            result = compute(self.spec, _copies(given), options, recording, recording, services)
            if recording.eager:
                self.branches.append(_Branch(recording.queries))
                return result
            numbers = self._numbers(recording.queries, clock, randomness()) or []
            self.branches.append(branch := self._trace(given, numbers, recording.queries, options, services))
        if branch.graph is None or branch.compiled is None:
            return compute(self.spec, given, options, clock, randomness(), services)
        inputs = _graph_inputs(given, numbers)
        return _with_tensors(
            branch.outputs,
            iter((yield branch.graph, inputs) if caller_compiles else branch.compiled(*inputs)),
        )

    def _numbers(
        self, queries: list[tuple[Query, bool | None]], clock: Clock, randomness: Randomness
    ) -> list[Tensor] | None:
        """Return the numeric answers at this step, or None if a boolean answer differs from the recorded one."""
        lead, numbers = self.spec.block.lead, []
        for query, expected in queries:
            answer = query(clock, randomness)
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
        queries: list[tuple[Query, bool | None]],
        options: Options,
        services: Services,
    ) -> _Branch:
        from torch.fx.experimental.proxy_tensor import make_fx  # it is slow to import

        outputs: list[MemberOutputs] = []

        def function(*tensors: Tensor) -> list[Tensor]:
            rest = iter(tensors)
            inputs = _with_tensors(given, rest)
            playback = _Playback(next(rest) if expected is None else expected for _, expected in queries)
            results = compute(self.spec, _copies(inputs), options, playback, playback, services)
            outputs[:] = map(_merged, results, inputs.members)
            return _tensors(outputs)

        # A manifold's own tensors, such as a learned curvature, are read by reference.
        graph = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(
            *_graph_inputs(given, numbers)
        )
        return _Branch(queries, graph, torch.compile(graph, fullgraph=True, dynamic=False), outputs)


class GraphCache:
    """A group's graphs, keyed by the kinds and shapes in a bucket.

    After the first step only a few more buckets are compiled, in case the set of parameters with gradients keeps
    changing.
    """

    def __init__(self, label: str, first_step: StepContext) -> None:
        # A step is identified by its list of problems, because the context itself would keep the optimizer alive.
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
    """Restore the skipped points inside the graph, where the compiler fuses that with the other operations."""
    state = {name: MaskedValue(change.merged(old.state[name])) for name, change in new.state.items()}
    return MemberOutputs(new.point and MaskedValue(new.point.merged(old.point)), state, new.skipped)


def _graph_inputs(given: BucketInputs, numbers: list[Tensor]) -> list[Tensor]:
    return [*(tensor.detach().contiguous() for tensor in _tensors(given)), *numbers]


def _tensors(record: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(record) if leaf is not None]


def _with_tensors(record: Any, tensors: Iterator[Tensor]) -> Any:
    """Return the record with its tensors replaced by the next ones from the iterator."""
    return tree_map_only(Tensor, lambda _: next(tensors), record)


def _copies(given: BucketInputs) -> BucketInputs:
    """Clone the inputs, which the computation changes in place. The compiler removes the copies."""
    return tree_map_only(Tensor, Tensor.clone, given)
