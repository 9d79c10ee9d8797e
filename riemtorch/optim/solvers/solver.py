"""`Solver`, which runs a `Method` as a torch optimizer with a closure."""

import copy
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from riemtorch.linalg.precision import full_precision
from riemtorch.optim.engine.checkpoint import check_stamps, without_stamps
from riemtorch.optim.engine.curvature.closure import gradients_of, run_closure
from riemtorch.optim.engine.mixin import Stabilizing
from riemtorch.optim.engine.options import check_names, plain
from riemtorch.optim.engine.params.member import (
    Member,
    as_real,
    as_stored,
    parameter_name,
    settle_on_manifolds,
)
from riemtorch.optim.engine.rule import Options
from riemtorch.optim.solvers.functions import read_arrays
from riemtorch.optim.solvers.method import Memory, Method, has_converged
from riemtorch.optim.solvers.objective import (
    EuclideanHessian,
    Iterate,
    Objective,
    SolverStop,
    double_backward,
)
from riemtorch.optim.solvers.space import Points, Space

_POINT = "point"


class LineSearchWarning(RuntimeWarning):
    """Warns that a solver found no lower point than its start."""


class Solver(Stabilizing, torch.optim.Optimizer):
    """The base class of the solvers: optimizers for a deterministic loss, which they evaluate through a closure.

    `step(closure)` takes up to `max_iter` iterations on all parameters together, and returns the loss after them.
    The closure must give the same loss whenever the parameters are the same. It returns that as a tensor, or calls
    `backward` and returns a tensor or a number. If it raises, the parameters stay at the last iterate.

    A step stops early if it finds no lower point, or once the gradient's norm is at most `tolerance_grad`, unless
    the norm is small only because the point is near the manifold's boundary. It then leaves the reason in
    `message`, which is otherwise None.

    `precondition(x, u)` gets two lists, with a point and a tangent for each parameter that requires grad, and returns
    such a list: about the inverse of the Riemannian Hessian times u, at any scale. It must be linear, symmetric and
    positive definite in the manifold's metric. Its result is projected onto the tangents. No checkpoint holds it.

    Args:
        params: Parameters, or dicts that define parameter groups, as in `torch.optim`. All groups must have the
            same options.
        **defaults: `max_iter`, `tolerance_grad`, `precondition` and the options of the subclass's `method`.

    Examples:
        >>> x = torch.nn.Parameter(torch.zeros(2))
        >>> solver = rt.optim.RiemannianLBFGS([x], tolerance_grad=1e-4)
        >>> loss = solver.step(lambda: (x - 1).square().sum())
        >>> solver.message
        "the gradient's norm is within the tolerance"
    """

    keeps_constraints = True
    method: Method
    message: str | None
    _confirmed_minimum: float | None

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        defaults, self._functions = self.method.prepare(defaults)
        self.method.check(defaults | self._functions, type(self).__name__)
        self._reset()
        super().__init__(params, defaults)
        self._current_space()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_functions": self._functions}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.defaults.pop("differentiable", None)  # torch adds it, and it is no option here
        self._functions = self.method.unsaved | self._functions  # a pickle may be older than an option
        self._reset()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. It is refused if its options differ from those of the others."""
        super().add_param_group(param_group)
        try:
            if misplaced := sorted(param_group.keys() & self.method.unsaved.keys()):
                raise ValueError(f"give {misplaced[0]} to {type(self).__name__} itself, not to a group")
            check_names(param_group, self.defaults, type(self).__name__)
            self.options()
        except ValueError:
            self.param_groups.pop()
            raise

    def options(self) -> Options:
        """Return the checked options, which all groups share."""
        first, *others = ({name: plain(group[name]) for name in self.defaults} for group in self.param_groups)
        self.method.check(first | self._functions, type(self).__name__)
        if differing := [name for other in others for name in first if other[name] != first[name]]:
            raise ValueError(
                f"{type(self).__name__} moves all parameters together: give all groups one {differing[0]}"
            )
        return first | self._functions

    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Take up to `max_iter` iterations on the closure's loss, and return the loss after them."""
        return self.solve(closure, self.options())

    @torch.no_grad()
    def solve(self, closure: Callable[[], Any], options: Options, moves: bool = True) -> Any:
        """Do the work of `step`.

        Args:
            closure: Computes the loss.
            options: The options to run with, as `options()` returns them.
            moves: If False, the parameters and state are left as they were.
        """
        if not callable(closure):
            raise TypeError(f"{type(self).__name__}.step needs a closure that returns the loss")
        space = self._current_space()
        space.watch.flag_foreign_writes()
        settle_on_manifolds([member for member in space.members if member.needs_point_check])
        objective, lead = _ClosureObjective(space, closure), space.members[0]
        with full_precision(lead.device):
            point = start = objective.at([member.point().clone() for member in space.members])
        if not start.finite:
            raise FloatingPointError(f"{type(self).__name__}: the loss or its gradient is NaN or infinite")
        memory, self.message = self._memory_at(start), None
        objective.confirmed_minimum = self._confirmed_minimum
        try:
            with full_precision(lead.device):
                iterates = self.method.iterates(objective, start, memory, options)
                for point in itertools.islice(iterates, options["max_iter"]):  # noqa: B007
                    self._steps += 1
                if has_converged(objective, point, options["tolerance_grad"]):
                    self.message = "the gradient's norm is within the tolerance"
        except SolverStop as stop:
            self.message = str(stop)
            # After some progress, a stall is the usual end and needs no warning.
            if not (self._steps or memory):
                warnings.warn(f"{type(self).__name__} took no step: {stop}", LineSearchWarning, stacklevel=4)
        finally:
            objective.write_back(point if moves else start)
            space.watch.note_own_writes()
            if moves:
                self._confirmed_minimum = objective.confirmed_minimum
                self.state.clear()
                self.state[_first_param(self.param_groups)] = memory | {_POINT: _joined(point.x)}
        self.note_step(memory if point is not start else None)
        value = (point if moves else start).value
        return objective.loss.detach().new_tensor(value) if isinstance(objective.loss, Tensor) else value

    def note_step(self, memory: Memory | None) -> None:
        """Receive the method's state after each step, or None if it found no new point. Subclasses may override it."""

    def state_dict(self) -> dict[str, Any]:
        """Return the checkpoint, stamped with the method's name and the format's version."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            group.update({name: plain(group[name]) for name in self.defaults})
            group.update(rule=self.method.name, format_version=self.method.format_version)
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint. One of another optimizer, size or newer format is refused, and nothing changes."""
        name, groups = type(self).__name__, state_dict["param_groups"]
        for group in groups:
            check_stamps(self.method.name, self.method.format_version, group, name)
        memory = copy.deepcopy(state_dict["state"].get(_first_param(groups), {}))
        members = self._current_space().members
        if memory and len(memory[_POINT]) != (size := sum(member.shape.numel() for member in members)):
            raise ValueError(
                f"the checkpoint is of {len(memory[_POINT]):,} numbers, and this {name} has {size:,}"
            )
        # torch would cast the state to the first parameter's dtype.
        super().load_state_dict(
            {"state": {}, "param_groups": [self.defaults | without_stamps(g) for g in groups]}
        )
        self.state[_first_param(self.param_groups)] = {
            key: _moved(value, members[0].device) for key, value in memory.items()
        }

    def _reset(self) -> None:
        self.message = None
        self._space: Space | None = None
        self._steps = 0
        self._confirmed_minimum = None

    def _memory_at(self, start: Iterate) -> Memory:
        """Return the method's stored state, or none if the parameters have changed, since its vectors are tangents."""
        memory, here = dict(self.state.get(_first_param(self.param_groups), {})), _joined(start.x)
        last = memory.pop(_POINT, here[:0])
        if (last.dtype, last.device) == (here.dtype, here.device) and last.equal(here):
            return memory
        self._confirmed_minimum = None
        return {}

    def _current_space(self) -> Space:
        named = {
            param: parameter_name(group, index, i)
            for index, group in enumerate(self.param_groups)
            for i, param in enumerate(group["params"])
            if param.requires_grad
        }
        if not named:
            raise ValueError(f"{type(self).__name__} has no parameter that requires grad")
        old = self._space.members if self._space else ()
        if self._space is None or len(old) != len(named) or not all(map(Member.describes, old, named)):
            members = [Member(param, name, whole_tensors=True) for param, name in named.items()]
            for member in members:
                if any(own in named for own in member.manifold.parameters()):
                    raise ValueError(
                        f"{member.label} lies on a manifold that this {type(self).__name__} would also learn, but a "
                        "search needs a fixed geometry: freeze the curvature, or give it to another optimizer"
                    )
            self._space = Space(members)
        return self._space


class _ClosureObjective(Objective):
    def __init__(self, space: Space, closure: Callable[[], Any]) -> None:
        super().__init__(space)
        self._params, self._closure = [member.param for member in space.members], closure
        self.loss: Any = None
        self._differentiates = False

    def compute(self, x: Points) -> tuple[float, Points]:
        gradients = self._gradients(x, keep_graph=False)
        return float(self.loss), [as_real(gradient).clone() for gradient in gradients]

    def exact_hessian(self, x: Points) -> EuclideanHessian | None:
        return (
            double_backward(self._params, self._gradients(x, keep_graph=True))
            if self._differentiates
            else None
        )

    def call(self, function: Callable[..., Any], x: Points, tangents: Points, name: str) -> Points:
        given = (
            [as_stored(t.clone(), p) for t, p in zip(each, self._params, strict=True)]
            for each in (x, tangents)
        )
        for param, value in zip(self._params, x, strict=True):  # the function may read the model
            if not as_real(param).equal(value):  # a needless write would spoil the Hessian's graph
                as_real(param).copy_(value)
        with torch.enable_grad():  # the function may use autograd itself
            found = function(*given)
        if not isinstance(found, list | tuple):
            raise ValueError(
                f"{name} must return a list, with a tensor for each parameter; got {found!r:.80}"
            )
        return read_arrays(found, self._params, name)

    def write_back(self, point: Iterate) -> None:
        """Set the parameters and their gradients to those of the iterate."""
        self._set(point.x)
        for param, gradient in zip(self._params, point.egrad, strict=True):
            param.grad = torch.empty_like(param)
            as_real(param.grad).copy_(gradient)

    def _set(self, x: Points) -> None:
        for param, value in zip(self._params, x, strict=True):
            as_real(param).copy_(value)
            param.grad = None

    def _gradients(self, x: Points, keep_graph: bool) -> list[Tensor]:
        self._set(x)
        torch.clear_autocast_cache()  # or a closure that uses autocast would see the weights of its first call
        loss, self._differentiates = run_closure(self._closure, self._params)
        if loss is None:
            raise ValueError("the closure must return the loss")
        found = gradients_of(loss, self._params, self._differentiates, keep_graph)
        self.loss = loss.detach() if isinstance(loss, Tensor) else loss
        with torch.enable_grad():
            return [
                found[param].to_dense() if param in found else torch.zeros_like(param)
                for param in self._params
            ]


def _first_param(groups: list[dict[str, Any]]) -> Any:
    """Return the key under which the whole state is kept: a parameter, or in a checkpoint its number."""
    return next((param for group in groups for param in group["params"]), None)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    return value.to(device) if isinstance(value, Tensor) else value


def _joined(x: Points) -> Tensor:
    return torch.cat([part.reshape(-1) for part in x])
