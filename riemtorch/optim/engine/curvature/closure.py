"""Get gradients and Hessian-vector products out of a closure, whether or not it calls `backward`."""

import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from riemtorch.optim.engine.curvature.replay import Replay
from riemtorch.optim.engine.distributed.replicas import Replicas
from riemtorch.optim.engine.params.block import StateTable
from riemtorch.optim.engine.params.group import Group
from riemtorch.optim.engine.params.member import Member, as_real, as_stored, settle_on_manifolds
from riemtorch.optim.engine.step.context import Probe
from riemtorch.optim.engine.step.randomness import Randomness
from riemtorch.torch_private import version_of

Closure = Callable[[], Any]
GradientsByParam = dict[Tensor, Tensor]
_PROBE_STREAM = -1  # keeps the probes' random numbers apart from those that rules draw
_USED_GRADIENTS = WeakIdKeyDictionary()  # each with its version counter at the time


class Evaluation(NamedTuple):
    """What a closure gave: its result, and any gradients and Hessian probes that were computed from it."""

    loss: Any
    gradients: GradientsByParam | None = None
    """None if they are in `.grad`."""
    probes: dict[Tensor, Probe] | None = None


NO_CLOSURE = Evaluation(None)


def differentiate(closure: Closure | None, groups: list[Group], table: StateTable) -> Evaluation:
    """Run the closure, and measure a Hessian-vector product for the groups whose rule asks for one at this step."""
    second_order = [group for group in groups if group.rule.needs_closure(group.options)]
    if closure is None:
        if second_order:
            raise ValueError(
                f"{second_order[0].label} measures curvature, which needs step(closure) with a closure "
                "that returns the loss"
            )
        return NO_CLOSURE

    members = [member for group in groups for member in group.members if member.param.requires_grad]
    for member in members if second_order else ():
        member.placement.require_local(member.label, 'so its curvature cannot be measured: use fit="whiten"')
    settle_on_manifolds([member for member in members if member.needs_point_check])  # a probe starts there
    params = [member.param for member in members]
    directions = {member: v for group in second_order for member, v in _draw_directions(group, table).items()}
    replay, replicas = Replay(params) if directions else None, Replicas()
    with nullcontext() if replay is None else replay.recording(), replicas.watching():
        loss, loss_only = run_closure(closure, params)
    if loss_only and not second_order and _has_unused_gradient(params):
        loss_only = False  # as in torch, `backward` may have come before `step`
    for member in members if loss_only else ():
        member.placement.require_local(
            member.label, "and gets its gradient only if the closure calls backward()"
        )
    gradients = gradients_of(loss, params, loss_only, keep_graph=bool(directions))
    if loss_only:
        replicas.complete(gradients, params)
    _refuse_sparse(second_order, gradients)
    if params and not gradients and all(group.next_step(table) == 1 for group in groups):
        warnings.warn("the closure returned nothing and gave no gradient: return the loss", stacklevel=2)

    directions = {member: v for member, v in directions.items() if member.param in gradients}
    probes = None
    if replay is not None and directions:
        responses = _exact_responses(directions, gradients, replicas) if loss_only else None
        if responses is None:
            directions, responses = _differenced_responses(directions, gradients, closure, params, replay)
            responses = replicas.averaged(responses, params) if loss_only else responses
        probes = {member.param: Probe(v, responses[member.param]) for member, v in directions.items()}
        for group in groups:
            group.watch.note_own_writes()  # a replay has moved the points and put them back
    if not loss_only:
        return Evaluation(loss, None, probes)
    return Evaluation(loss.detach(), replicas.averaged(gradients, params), probes)


def _has_unused_gradient(params: list[Tensor]) -> bool:
    """Return whether some `.grad` is new or changed since the last call. One that is not was only left behind."""
    versions = {param.grad: version_of(param.grad) for param in params if param.grad is not None}
    is_unused = any(_USED_GRADIENTS.get(gradient) != version for gradient, version in versions.items())
    _USED_GRADIENTS.update(versions)
    return is_unused


def run_closure(closure: Closure, params: list[Tensor]) -> tuple[Any, bool]:
    """Return the closure's result, and whether that is a loss on which it has not called `backward`."""
    before = [param.grad for param in params]
    accumulated: list[Tensor] = []
    with ExitStack() as hooks, torch.enable_grad():
        for param in params:
            hooks.enter_context(param.register_post_accumulate_grad_hook(accumulated.append))
        loss = closure()
    assigned = any(
        param.grad is not None and param.grad is not old for param, old in zip(params, before, strict=True)
    )
    return loss, isinstance(loss, Tensor) and loss.requires_grad and not accumulated and not assigned


def gradients_of(
    loss: Any, params: list[Tensor], loss_only: bool, keep_graph: bool = False
) -> GradientsByParam:
    """Return the parameters' gradients: by autograd if `loss_only`, and otherwise from `.grad`."""
    if loss_only and loss.numel() != 1:
        raise ValueError(f"the closure must return one number, the loss; got shape {tuple(loss.shape)}")
    found: Any = [param.grad for param in params]
    if loss_only and params:
        found = torch.autograd.grad(loss, params, create_graph=keep_graph, allow_unused=True)
        if any(gradient is None for gradient in found) and _has_reentrant_checkpoint(loss):
            raise ValueError(
                "a checkpoint with use_reentrant=True hides parameters from a closure that only returns "
                "the loss: use use_reentrant=False, or call backward() in the closure"
            )
    elif loss is not None and params and all(gradient is None for gradient in found):
        raise ValueError(
            "the closure gave no gradient: return the loss as a tensor that requires grad, "
            "without item() or detach(), or call backward() in the closure"
        )
    return {param: gradient for param, gradient in zip(params, found, strict=True) if gradient is not None}


def _has_reentrant_checkpoint(loss: Tensor) -> bool:
    pending, seen = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return any(node.name() == "CheckpointFunctionBackward" for node in seen)


def _refuse_sparse(groups: list[Group], gradients: GradientsByParam) -> None:
    for member in (member for group in groups for member in group.members):
        if member.param in gradients and gradients[member.param].is_sparse:
            raise ValueError(
                f"{member.label} has a sparse gradient, whose curvature cannot be measured: "
                'give it a parameter group with fit="whiten", or a dense gradient'
            )


@torch.no_grad()
def _draw_directions(group: Group, table: StateTable) -> dict[Member, Tensor]:
    """Return a random frame array for each parameter, if the rule wants a Hessian-vector product at this step."""
    step = group.next_step(table)
    if not group.rule.wants_curvature(step, group.options):
        return {}
    directions = {}
    for position, member in enumerate(group.members):
        if member.param.requires_grad:
            x = member.point()
            noise = Randomness(group.options["seed"], step, group.index, position, _PROBE_STREAM)
            with member.precise():
                directions[member] = member.manifold._project_frame(x, noise.normal(x, member.frame_shape))
    return directions


@torch.no_grad()
def _velocity(member: Member, v: Tensor) -> Tensor:
    with member.precise():
        x = member.point()
        return member.manifold._velocity(x, member.manifold.from_frame(x, v))


@torch.enable_grad()
def _exact_responses(
    directions: dict[Member, Tensor], gradients: GradientsByParam, replicas: Replicas
) -> GradientsByParam | None:
    """Return Hessian-vector products by double backward, or None with a warning if the model does not support that."""
    params = [member.param for member in directions]
    curved = [member for member in directions if gradients[member.param].requires_grad]
    outputs = [as_real(gradients[member.param]) for member in curved]
    tangents = [
        _velocity(m, directions[m]).to(output.dtype) for m, output in zip(curved, outputs, strict=True)
    ]
    responses: Any = list(map(torch.zeros_like, params))
    try:
        if curved:
            responses = torch.autograd.grad(outputs, params, tangents, materialize_grads=True)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        warnings.warn(f"using gradient differences, since double backward failed: {error}", stacklevel=2)
        return None
    found = replicas.averaged(dict(zip(params, responses, strict=True)), params)
    # Where the gradient itself is not finite, differences would do no better.
    if not _all_finite(found) and _all_finite(replicas.averaged(gradients, params)):
        warnings.warn(
            "using gradient differences, since double backward failed: it is not finite", stacklevel=2
        )
        return None
    return found


def _all_finite(tensors: GradientsByParam) -> bool:
    return bool(torch.stack([tensor.sum().isfinite().cpu() for tensor in tensors.values()]).all())


def _differenced_responses(
    directions: dict[Member, Tensor],
    gradients: GradientsByParam,
    closure: Closure,
    params: list[Tensor],
    replay: Replay,
) -> tuple[dict[Member, Tensor], GradientsByParam]:
    """Approximate Hessian-vector products by running the closure again a short way along the directions.

    Return the directions as rounding left them, and the products.
    """
    for member in directions:
        if member.has_master or replay.saw_autocast:
            raise ValueError(
                f"{member.label} is computed with in half precision, too coarse for gradient differences: use "
                "float32 without autocast, or a closure that returns the loss without calling backward"
            )
    length = max(math.sqrt(torch.finfo(member.dtype).eps) for member in directions)
    first = {member: gradients[member.param].detach().clone() for member in directions}
    moved_to, taken = {}, {}
    for member, v in directions.items():
        with torch.no_grad(), member.precise():
            x = member.point()
            y = member.manifold.retr(x, length * member.manifold.from_frame(x, v))
        # Large entries round the step, and the response belongs to the step that was really taken.
        taken[member] = (y - x) / length if member.flat else v
        moved_to[member.param] = as_stored(y, member.param)
    with replay.rewound(moved_to):
        loss, loss_only = run_closure(closure, params)
        second = gradients_of(loss, params, loss_only)
        return taken, {m.param: (second.get(m.param, first[m]).detach() - first[m]) / length for m in taken}
