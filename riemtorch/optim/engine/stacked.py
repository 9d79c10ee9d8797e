"""The step in stacked torch operations: any rule, manifold and device. It defines the result."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from riemtorch.optim.engine.access import WHOLE, Access, Rows
from riemtorch.optim.engine.member import as_real
from riemtorch.optim.engine.points import Part, Points
from riemtorch.optim.engine.randomness import Randomness
from riemtorch.optim.engine.rule import Inputs, Kind, Options, Rule, State
from riemtorch.optim.engine.task import Task

# Entries of parameters and state in one stack. Past the cache, copying costs a CPU more than it saves.
_CPU_BUCKET_SIZE = 2**20
_ACCELERATOR_BUCKET_SIZE = 2**26


@torch.no_grad()
def prepare(rule: Rule, tasks: list[Task], options: Options) -> list[Callable[[], None]]:
    """Sort tasks into buckets, and return a call for each that takes its step."""
    alike: dict[Hashable, list[Task]] = defaultdict(list)
    calls: list[Callable[[], None]] = []
    for task in tasks:
        if task.sparse_gradient is None:
            alike[_signature(task)].append(task)
        else:
            indices, values = _distinct_rows(task, task.sparse_gradient)
            calls.append(partial(_update, rule, [task], options, Rows(indices), values))
    for similar in alike.values():
        block = similar[0].block
        size = sum(m.shape.numel() for m in block.members) + sum(e.shape.numel() for e in block.entries)
        count = max(1, (_CPU_BUCKET_SIZE if block.lead.param.is_cpu else _ACCELERATOR_BUCKET_SIZE) // size)
        calls += [
            partial(_update, rule, similar[i : i + count], options) for i in range(0, len(similar), count)
        ]
    return calls


def _signature(task: Task) -> Hashable:
    block = task.block
    members = tuple(
        (member.manifold.geometry, member.shape, member.param.dtype, gradient is None)
        for member, gradient in zip(block.members, task.gradients, strict=True)
    )
    return members, block.layout, block.lead.device, block.twins_before, task.step, task.fresh


def _distinct_rows(task: Task, gradient: Tensor) -> tuple[Tensor, Tensor]:
    if gradient.is_cpu:
        indices = gradient._indices()
        if (indices < 0).any() or (
            indices >= indices.new_tensor(gradient.shape[: len(indices)])[:, None]
        ).any():
            raise task.index_error()
    if task.block.lead.has_master and not gradient.is_complex():
        gradient = gradient.float()  # duplicates are summed at full precision
    gradient = gradient.coalesce()
    return gradient.indices(), gradient.values()


def _update(
    rule: Rule, tasks: list[Task], options: Options, access: Access = WHOLE, row_values: Tensor | None = None
) -> None:
    first = tasks[0]
    with torch.no_grad(), first.block.lead.without_autocast():
        points = Points(tasks, access)
        measured = [
            _measure(rule, part, tasks, position, row_values, options)
            for position, part in enumerate(points.parts)
        ]
        gradient, *pair = (points.join(list(pieces)) for pieces in zip(*measured, strict=True))
        randomness = Randomness(options.get("seed", 0), first.step, *first.block.place)
        curvature = (pair[0], pair[1]) if pair else None
        inputs = Inputs(gradient, first.step, first.fresh, first.block.layout, points, randomness, curvature)
        state = _read_state(first, points)
        direction, changed = rule.direction(inputs, state, options)
        _finish(rule, first, points, direction, state, changed, options)
    for task in tasks:
        task.count()


def _measure(
    rule: Rule, part: Part, tasks: list[Task], position: int, row_values: Tensor | None, options: Options
) -> tuple[Tensor, ...]:
    """A part's gradient as the rule takes it; then, if it was probed, the probe and its Hessian product."""
    probes: list[Any] = [task.probes[position] for task in tasks if task.probes]
    if not part.moves:
        return (part.zero_frame(),) * (3 if probes else 1)
    manifold, x = part.manifold, part.x
    given = [task.gradients[position] for task in tasks] if row_values is None else [row_values]
    egrad = _of_objective(given, x, options)
    gradient = manifold.egrad2frame(x, egrad) if rule.uses_frames else manifold.egrad2rgrad(x, egrad)
    if not probes:
        return (gradient,)
    v = WHOLE.read([probe.frame for probe in probes])
    change = _of_objective([probe.response for probe in probes], manifold.from_frame(x, v), options)
    product = manifold.egrad2frame(x, change)
    return gradient, v, product if part.member.flat else product + manifold.curvature_term(x, egrad, v)


def _of_objective(of_loss: list[Any], of_decay: Tensor, options: Options) -> Tensor:
    """A derivative of what is minimised: ±loss, plus weight_decay·|x|²/2 if that is coupled."""
    derivative = WHOLE.read([as_real(tensor) for tensor in of_loss]).to(of_decay.dtype)
    if options["maximize"]:
        derivative = -derivative
    if options["weight_decay"] and not options["decoupled_weight_decay"]:
        derivative = derivative.add(of_decay, alpha=options["weight_decay"])
    return derivative


def _read_state(task: Task, points: Points) -> State:
    lead, state = points.parts[0], {}
    for name, slot in task.block.slots.items():
        if slot.kind is Kind.FRAME:
            state[name] = points.join(
                [part.read(name) if part.moves else part.zero_frame() for part in points.parts]
            )
        elif slot.kind is Kind.TENSOR:
            state[name] = WHOLE.read([stored[name] for stored in lead.states])
        else:
            state[name] = lead.read(name)
    return state


def _finish(
    rule: Rule, task: Task, points: Points, direction: Tensor, state: State, changed: State, options: Options
) -> None:
    """Move the points, carry the state along, and write both back."""
    slots, lead, state = task.block.slots, points.parts[0], state | changed
    tangents = {name: state[name] for name, slot in slots.items() if slot.kind is Kind.TANGENT}
    frames = {name: points.split(state[name]) for name, slot in slots.items() if slot.kind is Kind.FRAME}
    stabilize = bool(options["stabilize"]) and task.step % options["stabilize"] == 0

    for position, (part, heading) in enumerate(zip(points.parts, points.split(direction), strict=True)):
        if not part.moves:
            continue
        manifold = part.manifold
        u = -options["lr"] * (manifold.from_frame(part.x, heading) if rule.uses_frames else heading)
        if options["weight_decay"] and options["decoupled_weight_decay"]:
            u = u.add(manifold.toward_origin(part.x), alpha=options["lr"] * options["weight_decay"])
        y, carried = _retract(part, u, tangents)
        if stabilize:
            y = manifold.projx(y)
            carried = {name: manifold.proju(y, v) for name, v in carried.items()}
        carried |= {name: manifold.project_frame(y, pieces[position]) for name, pieces in frames.items()}
        part.move_to(y)
        for name, value in carried.items():
            part.write(name, value)

    for name, value in changed.items():
        if slots[name].kind is Kind.TENSOR:
            WHOLE.write([stored[name] for stored in lead.states], value)
        elif slots[name].kind in (Kind.POINT, Kind.ROW):
            lead.write(name, value)


def _retract(part: Part, u: Tensor, tangents: State) -> tuple[Tensor, State]:
    if not tangents:
        return part.manifold.retr(part.x, u), {}
    (first, v), *others = tangents.items()
    y, v = part.manifold.retr_transp(part.x, u, v)
    return y, {first: v} | {name: part.manifold.transp(part.x, y, w) for name, w in others}
