"""A bucket's step as a function of stacked tensors: any rule, manifold and device. It defines the result."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from riemtorch.optim.engine import faults
from riemtorch.optim.engine.access import Whole
from riemtorch.optim.engine.block import MASTER, Block
from riemtorch.optim.engine.clock import Clock
from riemtorch.optim.engine.points import Part, Points, hessian_at
from riemtorch.optim.engine.randomness import Randomness
from riemtorch.optim.engine.rule import IN_FRAMES, Inputs, Kind, Options, Rule, State
from riemtorch.optim.engine.services import Services

# By a member's position in its block, and a slot's name or one of these.
Arrays = dict[tuple[int, str], Tensor]
POINT, GRADIENT, PROBE, RESPONSE, OBSERVED = "<point>", "<gradient>", "<probe>", "<response>", "<observed>"
SKIPPED = "<skipped>"


class Recipe(NamedTuple):
    """All that is the same at every step. `block` stands for each in the bucket."""

    rule: Rule
    block: Block
    access: Whole


def compute(
    recipe: Recipe,
    given: Arrays,
    before: Callable[[tuple[int, str]], Tensor],
    options: Options,
    clock: Clock,
    randomness: Randomness,
    services: Services,
) -> Arrays:
    """What is to be written back, and for each member which of the stack had points `SKIPPED`, if any may have.

    `given` may change in place; in a guarded block `before` gives what it held. A member with no gradient stays put.
    """
    rule, block, access = recipe
    parts = [
        Part(member, given[i, POINT], given.get((i, MASTER)), (i, GRADIENT) in given)
        for i, member in enumerate(block.members)
    ]
    points, probed = Points(parts, block.rows, access), any(name == PROBE for _, name in given)
    measured = [_measure(recipe, part, given, i, probed, options) for i, part in enumerate(parts)]
    gradient, *pair = (points.join(list(pieces)) for pieces in zip(*measured, strict=True))
    observed = {
        name.removeprefix(OBSERVED): faults.unless_any_skipped(parts, value.to(gradient))
        for (_, name), value in given.items()
        if OBSERVED in name
    }
    curvature = (pair[0], pair[1]) if pair else None
    inputs = Inputs(gradient, clock, block.layout, points, randomness, curvature, observed, services)
    state = {
        name: points.join(
            [given[i, name] if part.moves else part.zero_frame() for i, part in enumerate(parts)]
        )
        if slot.kind in IN_FRAMES
        else given[0, name]
        for name, slot in block.slots.items()
    }
    direction, changed = rule.direction(inputs, state, options)
    result = {(0, name): value for name, value in changed.items() if block.slots[name].kind not in IN_FRAMES}
    if direction is not None:
        result |= _move(recipe, points, direction, state | changed, options, clock)
    sets_up = (
        block.guarded and any(slot.kind is Kind.TENSOR for slot in block.slots.values()) and clock.fresh()
    )
    if skipped := {(i, SKIPPED): part.skipped for i, part in enumerate(parts) if part.skipped is not None}:
        faults.restore(block, parts, result, before, sets_up)
        result |= {key: access.norms(mask.float()) > 0 for key, mask in skipped.items()}
    return result


def _measure(
    recipe: Recipe, part: Part, given: Arrays, position: int, probed: bool, options: Options
) -> tuple[Tensor, ...]:
    """A part's gradient as the rule takes it; then, if it was probed, the probe and its Hessian product."""
    if not part.moves:
        return (part.zero_frame(),) * (3 if probed else 1)
    rule, guarded, manifold, x = recipe.rule, recipe.block.guarded, part.manifold, part.x
    egrad = _of_objective(rule, given[position, GRADIENT], x, options)
    egrad = faults.finite_only(part, egrad) if guarded else egrad
    gradient = manifold.egrad2frame(x, egrad) if rule.uses_frames else manifold.egrad2rgrad(x, egrad)
    gradient = faults.moderate_only(part, gradient, rule.uses_frames) if guarded else gradient
    if not probed:
        return (gradient,)
    v = given[position, PROBE]
    response = _of_objective(rule, given[position, RESPONSE], part.lift(v), options)
    product = hessian_at(part.member, x, egrad)(v, response)
    if guarded:
        product = faults.moderate_only(part, faults.finite_only(part, product), in_frames=True)
    return gradient, v, product


def _of_objective(rule: Rule, of_loss: Tensor, of_decay: Tensor, options: Options) -> Tensor:
    """A derivative of what is minimised: ±loss, plus weight_decay·|x|²/2 if that is coupled."""
    derivative = of_loss.to(of_decay.dtype)
    if (scale := rule.gradient_scale(options) * (-1 if options["maximize"] else 1)) != 1:
        derivative = scale * derivative
    if options["weight_decay"] and not options["decoupled_weight_decay"]:
        derivative = derivative.add(of_decay, alpha=options["weight_decay"])
    return derivative


def _move(
    recipe: Recipe, points: Points, direction: Tensor, state: State, options: Options, clock: Clock
) -> Arrays:
    """Move the points, and carry their tangents and frames along."""
    rule, slots = recipe.rule, recipe.block.slots
    result: Arrays = {}
    tangents = {name: state[name] for name, slot in slots.items() if slot.kind is Kind.TANGENT}
    frames = {name: points.split(state[name]) for name, slot in slots.items() if slot.kind in IN_FRAMES}
    decay = options["weight_decay"] if options["decoupled_weight_decay"] and not rule.applies_decay else 0
    if stabilize := bool(options["stabilize"]) and clock.when(lambda step: step % options["stabilize"] == 0):
        clock.stay_eager()

    for position, (part, heading) in enumerate(zip(points.parts, points.split(direction), strict=True)):
        if not part.moves:
            continue
        manifold = part.manifold
        if part.member.flat:
            y, carried = _flat_step(part.x, heading, clock.lr, decay), tangents
            if recipe.block.guarded:
                faults.skip_unstorable(part, y)
        else:
            u = manifold.from_frame(part.x, heading) if rule.uses_frames else heading
            u = u.add(manifold.toward_origin(part.x), alpha=-decay) if decay else u
            y, carried = _retract(part, u * -clock.lr, tangents)
            y = faults.landed_only(part, y, list(carried.values()))
        if stabilize:
            y = manifold.projx(y)
            carried = {name: manifold.proju(y, v) for name, v in carried.items()}
        result |= {(position, name): value for name, value in carried.items()}
        for name, pieces in frames.items():
            project = manifold.project_frame if slots[name].kind is Kind.FRAME else part.project_direction
            result[position, name] = pieces[position] if part.member.flat else project(y, pieces[position])
        if part.member.has_master:
            result[position, MASTER], y = y, manifold.cast(y, part.member.param.dtype.to_real())
        result[position, POINT] = y
    return result


def _flat_step(x: Tensor, heading: Tensor, lr: Any, decay: float) -> Tensor:
    if decay:
        x.mul_(1 - lr * decay)
    return x.addcmul_(heading, -lr) if isinstance(lr, Tensor) else x.add_(heading, alpha=-lr)


def _retract(part: Part, u: Tensor, tangents: State) -> tuple[Tensor, State]:
    if not tangents:
        return part.manifold.retr(part.x, u), {}
    (first, v), *others = tangents.items()
    y, v = part.manifold.retr_transp(part.x, u, v)
    return y, {first: v} | {name: part.manifold.transp(part.x, y, w) for name, w in others}
