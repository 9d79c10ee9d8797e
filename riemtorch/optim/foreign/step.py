"""One step of a foreign optimizer, for all its constrained parameters."""

import itertools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from riemtorch.manifolds.internals.operations import Refusal, operations_allowed, refuse_operations
from riemtorch.optim.engine.backends.stacked.backend import ACCELERATOR_STACK_SIZE
from riemtorch.optim.engine.distributed.replicas import average_, processes_sharing
from riemtorch.optim.engine.params.copies import refuse_copies
from riemtorch.optim.engine.params.member import Member, parameter_name, settle_on_manifolds
from riemtorch.optim.engine.params.signature import Signature
from riemtorch.optim.engine.params.watch import PointWatch
from riemtorch.optim.engine.step.skips import Skips
from riemtorch.optim.foreign.stack import PointStack
from riemtorch.optim.foreign.traits import (
    OptimizerTraits,
    StepNeeds,
    holds_riemannian_optimizer,
    is_constrained,
)
from riemtorch.torch_private import plain_attributes

_CPU_STACK_SIZE = 2**18  # entries of points that are retracted at once


class _OptimizerCache:
    """What is kept between an optimizer's steps. None of it affects a result, so a checkpoint needs none."""

    def __init__(self, params: list[Tensor], names: list[str], skips: Skips) -> None:
        self.signature, self.skips = Signature(params), skips
        self.members = [Member(param, name, False) for param, name in zip(params, names, strict=True)]
        self.watch = PointWatch(self.members)
        self.kinds = [
            (
                member.manifold._stacking_key,
                member.shape,
                param.dtype,
                param.device,
                member.placement.distribution,
            )
            for member, param in zip(self.members, params, strict=True)
        ]
        """A key for each member, which is equal for those that can be stacked."""
        self.curvatures = list({own: None for m in self.members for own in m.manifold.parameters()})
        self.has_stepped = False

    def keep_checks_of(self, old: "_OptimizerCache") -> None:
        """Copy from the old cache which of the gathered parameters still need their points checked.

        That check is a collective call. Other processes may have kept their cache, and would not join a new one.
        """
        old.watch.flag_foreign_writes()
        self.has_stepped = old.has_stepped
        for member, before in zip(self.members, old.members, strict=True):
            if member.placement.gathered:
                member.needs_point_check = before.needs_point_check


_CACHES: weakref.WeakKeyDictionary[Optimizer, _OptimizerCache] = weakref.WeakKeyDictionary()


def skipped_steps(optimizer: Any, param: Tensor) -> int:
    """Return the number of a foreign optimizer's steps that skipped points of the parameter."""
    return _CACHES[optimizer].skips.count(param) if optimizer in _CACHES else 0


class ForeignStep:
    """The work around one step of a foreign optimizer.

    The order is `begin`, the optimizer's own step, `retract`, `end` and `report`. `end` always runs, so that
    after an error the parameters hold their old points.
    """

    def __init__(self, optimizer: Optimizer, step: Callable[..., Any]) -> None:
        """Raise if this optimizer cannot step these parameters."""
        self._optimizer, self._traits = optimizer, OptimizerTraits(optimizer, step)
        places = {
            param: (group, index, position)
            for index, group in enumerate(optimizer.param_groups)
            for position, param in enumerate(group["params"])
            if is_constrained(param)
        }
        self._groups = [group for group, _, _ in places.values()]
        params, cache = list(places), _CACHES.get(optimizer)
        with plain_attributes():
            if cache is None or not cache.signature.matches(params):
                names = [parameter_name(*place) for place in places.values()]
                old, cache = cache, _OptimizerCache(params, names, cache.skips if cache else Skips())
                if old and old.signature.matches_but_for_memory(params):
                    cache.keep_checks_of(old)
                _CACHES[optimizer] = cache
            cache.watch.flag_foreign_writes()
        self._cache, self._stacks = cache, list[PointStack]()
        self._old_curvatures: list[Tensor] = []
        self._outer_refusal: Refusal = None
        if params and (obstacle := self._traits.obstacle()):
            raise self._refusal(cache.members[0], obstacle)
        if not cache.has_stepped:
            for member in cache.members:
                refuse_copies(member, optimizer.state.get(member.param, {}))

    def delegate_to_inner(self) -> None:
        """Record a step of a wrapper whose inner optimizer is Riemannian already. It is called in place of `begin`."""
        self._cache.has_stepped = True

    def wrap_closure(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """Return a closure that runs the user's at points on the manifolds, and converts its gradients."""
        if self._traits.is_torch:  # torch's optimizers call it once, before anything else
            with torch.enable_grad():
                loss = closure()
            return lambda: loss

        @operations_allowed()
        def at_trial_points(*args: Any, **kwargs: Any) -> Any:
            with torch.no_grad():
                with self._old_geometry():
                    trials = [stack.trial_points() for stack in self._stacks]
                for stack, trial in zip(self._stacks, trials, strict=True):
                    stack.enter_closure(trial)
            loss = closure(*args, **kwargs)
            with torch.no_grad():
                self._check_gradients()
                for stack in self._stacks:
                    stack.exit_closure()
            return loss

        return at_trial_points

    @torch.no_grad()
    def begin(self) -> None:
        """Check the parameters, and put them and their gradients in frame coordinates."""
        cache, self._outer_refusal = self._cache, refuse_operations(None)
        self._check_gradients()
        stacks = list(self._stacked())
        settle_on_manifolds([m for members, _ in stacks for m in members if m.needs_point_check])
        self._old_curvatures = [own.clone() for own in cache.curvatures]
        # All are read before any is written, since parameters may share memory.
        firsts = itertools.accumulate((len(members) for members, _ in stacks), initial=0)
        self._stacks = [PointStack(*stack, first) for stack, first in zip(stacks, firsts, strict=False)]
        for stack in self._stacks:
            stack.expose_frames()
        if self._stacks and not (self._traits.is_torch or holds_riemannian_optimizer(self._optimizer)):
            refuse_operations(self._double_geometry_error)

    @torch.no_grad()
    def retract(self) -> None:
        """Turn the optimizer's updates into new points, and count those that were skipped."""
        refuse_operations(None)
        # A fused step under GradScaler is given gradients that have overflowed, and does nothing by itself.
        overflow = getattr(self._optimizer, "found_inf", None)
        with self._old_geometry():
            for stack in self._stacks:
                skipped = stack.retract()
                if skipped is not None:
                    counted = skipped if overflow is None else skipped & (overflow.to(skipped.device) == 0)
                    self._cache.skips.add_where(stack.members, counted)
        self._cache.has_stepped = True

    @torch.no_grad()
    def end(self) -> None:
        """Write the points back: the new ones after `retract`, and otherwise the old."""
        refuse_operations(None)
        for stack in self._stacks:
            stack.restore()
        self._cache.watch.note_own_writes()
        refuse_operations(self._outer_refusal)

    def report(self) -> None:
        """Warn of skipped points."""
        if self._cache.skips.has_pending:
            for warning in self._cache.skips.collect_warnings():
                warnings.warn(warning, stacklevel=2)

    def _check_gradients(self) -> None:
        for member in self._cache.members:
            if (gradient := member.param.grad) is None:
                continue
            if gradient.layout is not torch.strided:
                member.check_gradient(gradient, whole_rows=False)
            if gradient.requires_grad and not self._traits.is_torch:
                raise self._refusal(
                    member,
                    "its gradient has a graph, from which the optimizer would take a Hessian that ignores the "
                    'curvature. Use riemtorch.optim.PSGD(fit="newton"), or call backward without create_graph',
                )
        for group in self._optimizer.param_groups:
            for param in group["params"]:
                if not param.ndim and param.grad is not None:  # such as a curvature that FSDP ignores
                    average_(param.grad, processes_sharing(param))

    def _double_geometry_error(self) -> TypeError:
        return self._refusal(
            self._stacks[0].members[0],
            "its step calls a manifold, so the geometry would be applied twice. Set keeps_constraints = True on "
            "the optimizer, whose step then finds the points as they are",
        )

    def _refusal(self, member: Member, reason: str) -> TypeError:
        return TypeError(f"{self._traits.name} cannot keep {member.label} on {member.manifold!r}: {reason}")

    def _stacked(self) -> Iterator[tuple[list[Member], StepNeeds]]:
        """Yield the members of each stack, with what the optimizer needs of them."""
        traits, alike = self._traits, defaultdict[tuple[Hashable, StepNeeds], list[Member]](list)
        for member, kind, group in zip(self._cache.members, self._cache.kinds, self._groups, strict=True):
            gradient = member.param.grad
            if gradient is not None or not traits.is_torch:
                needs = traits.needs(group, gradient is not None and gradient.is_sparse)
                alike[member if needs.by_rows else kind, needs].append(member)
        for (_, needs), members in alike.items():
            limit = _CPU_STACK_SIZE if members[0].param.is_cpu else ACCELERATOR_STACK_SIZE
            count = max(1, limit // max(1, members[0].shape.numel()))
            if distribution := members[0].placement.distribution:  # each process retracts that many
                count *= distribution[0].size()
            for start in range(0, len(members), count):
                yield members[start : start + count], needs

    @contextmanager
    def _old_geometry(self) -> Iterator[None]:
        """Put back for a while the learned curvatures from before the step, at which the gradients were taken."""
        curvatures = self._cache.curvatures
        new = [own.clone() for own in curvatures]
        try:
            list(map(Tensor.copy_, curvatures, self._old_curvatures))
            yield
        finally:
            list(map(Tensor.copy_, curvatures, new))
