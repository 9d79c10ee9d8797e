"""Compute a bucket's step from stacked tensors, for any rule, manifold and device."""

from typing import Any

from torch import Tensor

from riemtorch.optim.engine.backends.stacked import faults
from riemtorch.optim.engine.backends.stacked.points import MemberStack, Points, hessian_at
from riemtorch.optim.engine.backends.stacked.records import (
    BucketInputs,
    BucketSpec,
    MemberInputs,
    MemberOutputs,
)
from riemtorch.optim.engine.params.block import MASTER
from riemtorch.optim.engine.rule import IN_FRAMES, Inputs, Kind, Options, State
from riemtorch.optim.engine.step.clock import Clock
from riemtorch.optim.engine.step.context import Services
from riemtorch.optim.engine.step.randomness import Randomness


def compute(
    spec: BucketSpec,
    given: BucketInputs,
    options: Options,
    clock: Clock,
    randomness: Randomness,
    services: Services,
) -> list[MemberOutputs]:
    """Return what is to be written back for each member. The given points and state may change in place."""
    rule, block, access = spec
    parts = [
        MemberStack(member, own.point, own.state.get(MASTER), own.gradient is not None)
        for member, own in zip(block.members, given.members, strict=True)
    ]
    pairs = list(zip(parts, given.members, strict=True))
    points, probed = Points(parts, block.rows, access), any(own.probe for own in given.members)
    derivatives = [_derivatives(spec, part, own, probed, options) for part, own in pairs]
    gradient, *pair = (points.join(list(pieces)) for pieces in zip(*derivatives, strict=True))
    observed = {
        name: faults.zero_skipped_blocks(parts, value.to(gradient)) for name, value in given.observed.items()
    }
    curvature = (pair[0], pair[1]) if pair else None
    inputs = Inputs(gradient, clock, block.layout, points, randomness, curvature, observed, services)
    state = {
        name: points.join([own.state[name] if part.moves else part.zero_frame() for part, own in pairs])
        if slot.kind in IN_FRAMES
        else given.members[0].state[name]
        for name, slot in block.slots.items()
    }
    direction, changed = rule.direction(inputs, state, options)
    parts[0].changed |= {
        name: value for name, value in changed.items() if block.slots[name].kind not in IN_FRAMES
    }
    # The gradient's memory is used again by the move, which spares a large step many page faults.
    del derivatives, gradient, inputs
    parts[0].known_square = None
    if direction is not None:
        _move(spec, points, direction, state | changed, options, clock)
    initializes = (
        block.guarded and any(slot.kind is Kind.TENSOR for slot in block.slots.values()) and clock.fresh()
    )
    return faults.outputs(spec, parts, initializes)


def _derivatives(
    spec: BucketSpec, part: MemberStack, given: MemberInputs, probed: bool, options: Options
) -> tuple[Tensor, ...]:
    """Return the gradient in the rule's coordinates. If `probed`, the probe and its Hessian product follow it."""
    if given.gradient is None:
        return (part.zero_frame(),) * (3 if probed else 1)
    rule, guarded, manifold, x = spec.rule, spec.block.guarded, part.manifold, part.x
    egrad = objective_derivative(given.gradient, x, options, rule.gradient_scale(options))
    if rule.uses_frames:
        gradient = manifold._egrad2frame(x, egrad)
    else:
        gradient, square = manifold._gradient_with_square(x, egrad)
        part.known_square = None if square is None else (gradient, square)
    gradient = faults.zero_bad_gradients(part, gradient, rule.uses_frames) if guarded else gradient
    if given.probe is None:
        return (gradient,)
    v = given.probe.frame
    response = objective_derivative(given.probe.response, part.lift(v), options, rule.gradient_scale(options))
    product = hessian_at(part.member, x, egrad)(v, response)
    return gradient, v, faults.zero_bad_gradients(part, product, in_frames=True) if guarded else product


def objective_derivative(
    of_loss: Tensor, of_decay: Tensor, options: Options, loss_scale: float = 1.0
) -> Tensor:
    """Return a derivative of what is minimised: ±loss_scale·loss, plus weight_decay·|x|²/2 if the decay is coupled.

    `of_loss` and `of_decay` are that derivative of the loss and of |x|²/2: for a gradient, `.grad` and x.
    """
    derivative = of_loss.to(of_decay.dtype)
    if (scale := loss_scale * (-1 if options["maximize"] else 1)) != 1:
        derivative = scale * derivative
    if options["weight_decay"] and not options["decoupled_weight_decay"]:
        derivative = derivative.add(of_decay, alpha=options["weight_decay"])
    return derivative


def _move(
    spec: BucketSpec, points: Points, direction: Tensor, state: State, options: Options, clock: Clock
) -> None:
    """Retract the points along -lr·direction, and transport or project the state that is tied to them."""
    rule, slots = spec.rule, spec.block.slots
    tangents = {name: state[name] for name, slot in slots.items() if slot.kind is Kind.TANGENT}
    frames = {name: points.split(state[name]) for name, slot in slots.items() if slot.kind in IN_FRAMES}
    decay = options["weight_decay"] if options["decoupled_weight_decay"] and not rule.applies_decay else 0
    if stabilize := bool(options["stabilize"]) and clock.when(lambda step: step % options["stabilize"] == 0):
        clock.stay_eager()

    for position, (part, own_direction) in enumerate(zip(points.parts, points.split(direction), strict=True)):
        if not part.moves:
            continue
        manifold = part.manifold
        if part.member.flat:
            y, carried = _flat_step(part.x, own_direction, clock.lr, decay), tangents
            if spec.block.guarded:
                faults.skip_half_overflow(part, y)
        else:
            u = manifold.from_frame(part.x, own_direction) if rule.uses_frames else own_direction
            u = u.add(manifold.toward_origin(part.x), alpha=-decay) if decay else u
            y, carried = _retract(part, u * -clock.lr, tangents)
            faults.skip_overflowed_steps(part, y, list(carried.values()))
            if (
                stabilize or frames or part.member.has_master
            ):  # more geometry follows, which needs valid points
                y = faults.restore_skipped(part, y)
        if stabilize:
            y = manifold.projx(y)
            carried = {name: manifold.proju(y, v) for name, v in carried.items()}
        part.changed |= carried
        for name, pieces in frames.items():
            project = manifold._project_frame if slots[name].kind is Kind.FRAME else part.project_direction
            part.changed[name] = pieces[position] if part.member.flat else project(y, pieces[position])
        if part.member.has_master:
            part.changed[MASTER], y = y, manifold.cast(y, part.member.param.dtype.to_real())
        part.y = y


def _flat_step(x: Tensor, own_direction: Tensor, lr: Any, decay: float) -> Tensor:
    if decay:
        x.mul_(1 - lr * decay)
    return x.addcmul_(own_direction, -lr) if isinstance(lr, Tensor) else x.add_(own_direction, alpha=-lr)


def _retract(part: MemberStack, u: Tensor, tangents: State) -> tuple[Tensor, State]:
    if not tangents:
        return part.manifold.retr(part.x, u), {}
    (first, v), *others = tangents.items()
    y, v = part.manifold.retr_transp(part.x, u, v)
    return y, {first: v} | {name: part.manifold.transp(part.x, y, w) for name, w in others}
