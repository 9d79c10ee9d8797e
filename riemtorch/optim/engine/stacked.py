"""The step in stacked torch operations: any rule, manifold and device. It defines the result."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from riemtorch.optim.engine.access import WHOLE, Packed, Rows, Whole
from riemtorch.optim.engine.points import Part, Points
from riemtorch.optim.engine.randomness import Randomness
from riemtorch.optim.engine.rule import IN_FRAMES, Inputs, Kind, Options, Rule, State
from riemtorch.optim.engine.services import Problems, Services
from riemtorch.optim.engine.task import Task
from riemtorch.optim.engine.worker import Worker

# Entries of parameters and state in one stack. Past the cache, copying costs a CPU more than it saves.
_CPU_BUCKET_SIZE = 2**20
_ACCELERATOR_BUCKET_SIZE = 2**26


@torch.no_grad()
def prepare(
    rule: Rule, tasks: list[Task], options: Options, worker: Worker, problems: Problems
) -> list[Callable[[], None]]:
    """Sort tasks into buckets, and return a call for each that takes its step."""
    alike: dict[Hashable, list[Task]] = defaultdict(list)
    buckets: list[tuple[list[Task], Whole]] = []
    for task in tasks:
        if task.sparse_gradient is None:
            alike[_signature(rule, task)].append(task)
        else:
            buckets.append(([task], Rows(*_distinct_rows(task, task.sparse_gradient))))
    for bucket in (bucket for similar in alike.values() for bucket in _capped(similar)):
        shapes = [task.block.lead.shape for task in bucket]
        buckets.append((bucket, WHOLE if len(set(shapes)) == 1 else Packed(shapes)))
    return [
        partial(_update, rule, bucket, options, access, Services([t.block for t in bucket], worker, problems))
        for bucket, access in buckets
    ]


def _signature(rule: Rule, task: Task) -> Hashable:
    block, lead = task.block, task.block.lead
    timing = lead.device, block.twins_before, task.step, task.fresh
    if rule.entrywise and lead.flat:
        return lead.param.dtype, *timing
    members = tuple(
        (member.manifold.geometry, member.shape, member.param.dtype, gradient is None)
        for member, gradient in zip(block.members, task.gradients, strict=True)
    )
    return members, block.layout, tuple(task.observed), *timing


def _capped(tasks: list[Task]) -> Iterator[list[Task]]:
    limit = _CPU_BUCKET_SIZE if tasks[0].block.lead.param.is_cpu else _ACCELERATOR_BUCKET_SIZE
    bucket: list[Task] = []
    total = 0
    for task in tasks:
        if bucket and total + task.block.size > limit:
            yield bucket
            bucket, total = [], 0
        bucket.append(task)
        total += task.block.size
    yield bucket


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


def _update(rule: Rule, tasks: list[Task], options: Options, access: Whole, services: Services) -> None:
    first = tasks[0]
    with torch.no_grad(), first.block.lead.without_autocast():
        points = Points(tasks, access)
        measured = [
            _measure(rule, part, tasks, position, options) for position, part in enumerate(points.parts)
        ]
        gradient, *pair = (points.join(list(pieces)) for pieces in zip(*measured, strict=True))
        inputs = Inputs(
            gradient=gradient,
            step=first.step,
            fresh=first.fresh,
            layout=first.block.layout,
            geometry=points,
            randomness=Randomness(options.get("seed", 0), first.step, *first.block.place),
            curvature=(pair[0], pair[1]) if pair else None,
            observed={
                name: WHOLE.read([t.observed[name] for t in tasks]).to(gradient) for name in first.observed
            },
            services=services,
        )
        state = _read_state(first, points)
        direction, changed = rule.direction(inputs, state, options)
        if direction is not None:
            _move(rule, first, points, direction, state | changed, options)
        _write_unmoved_state(first, points, changed)
    for task in tasks:
        task.count()


def _measure(
    rule: Rule, part: Part, tasks: list[Task], position: int, options: Options
) -> tuple[Tensor, ...]:
    """A part's gradient as the rule takes it; then, if it was probed, the probe and its Hessian product."""
    probes: list[Any] = [task.probes[position] for task in tasks if task.probes]
    if not part.moves:
        return (part.zero_frame(),) * (3 if probes else 1)
    manifold, x = part.manifold, part.x
    given: list[Any] = [task.gradients[position] for task in tasks]
    egrad = _of_objective(rule, part.access.read_gradients(given), x, options)
    gradient = manifold.egrad2frame(x, egrad) if rule.uses_frames else manifold.egrad2rgrad(x, egrad)
    if not probes:
        return (gradient,)
    v = WHOLE.read([probe.frame for probe in probes])
    response = WHOLE.read_gradients([probe.response for probe in probes])
    product = manifold.egrad2frame(x, _of_objective(rule, response, part.lift(v), options))
    return gradient, v, product if part.member.flat else product + manifold.curvature_term(x, egrad, v)


def _of_objective(rule: Rule, of_loss: Tensor, of_decay: Tensor, options: Options) -> Tensor:
    """A derivative of what is minimised: ±loss, plus weight_decay·|x|²/2 if that is coupled."""
    derivative = of_loss.to(of_decay.dtype)
    if (scale := rule.gradient_scale(options) * (-1 if options["maximize"] else 1)) != 1:
        derivative = scale * derivative
    if options["weight_decay"] and not options["decoupled_weight_decay"]:
        derivative = derivative.add(of_decay, alpha=options["weight_decay"])
    return derivative


def _read_state(task: Task, points: Points) -> State:
    lead, state = points.parts[0], {}
    for name, slot in task.block.slots.items():
        if slot.kind in IN_FRAMES:
            state[name] = points.join(
                [part.read(name) if part.moves else part.zero_frame() for part in points.parts]
            )
        elif slot.kind is Kind.TENSOR:
            state[name] = WHOLE.read([stored[name] for stored in lead.states])
        else:
            state[name] = lead.read(name)
    return state


def _move(rule: Rule, task: Task, points: Points, direction: Tensor, state: State, options: Options) -> None:
    """Move the points, carry their tangents and frames along, and write those back."""
    slots = task.block.slots
    tangents = {name: state[name] for name, slot in slots.items() if slot.kind is Kind.TANGENT}
    frames = {name: points.split(state[name]) for name, slot in slots.items() if slot.kind in IN_FRAMES}
    stabilize = bool(options["stabilize"]) and task.step % options["stabilize"] == 0

    for position, (part, heading) in enumerate(zip(points.parts, points.split(direction), strict=True)):
        if not part.moves:
            continue
        manifold = part.manifold
        u = -options["lr"] * (manifold.from_frame(part.x, heading) if rule.uses_frames else heading)
        if options["weight_decay"] and options["decoupled_weight_decay"] and not rule.applies_decay:
            u = u.add(manifold.toward_origin(part.x), alpha=options["lr"] * options["weight_decay"])
        y, carried = _retract(part, u, tangents)
        if stabilize:
            y = manifold.projx(y)
            carried = {name: manifold.proju(y, v) for name, v in carried.items()}
        for name, pieces in frames.items():
            project = manifold.project_frame if slots[name].kind is Kind.FRAME else part.project_direction
            carried[name] = project(y, pieces[position])
        part.move_to(y)
        for name, value in carried.items():
            part.write(name, value)


def _write_unmoved_state(task: Task, points: Points, changed: State) -> None:
    slots, lead = task.block.slots, points.parts[0]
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
