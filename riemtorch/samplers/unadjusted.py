"""The loop of the samplers that have no Metropolis test."""

from collections.abc import Callable

import torch
from torch import Tensor

from riemtorch.samplers.sampler import Outcome
from riemtorch.samplers.walk import Walk


def unadjusted_steps(
    walk: Walk, count: int, move: Callable[[Walk], None], bounce: Callable[[Walk, Tensor], None] | None = None
) -> Outcome:
    """Move and evaluate, `count` times. A move to where the density is not finite is undone.

    That makes the support's edge a reflecting wall. After a move that some chains had undone, `bounce` is
    told which of them could not take the move before it either.
    """
    log_prob = _evaluate_start(walk)
    blocked, moved = torch.ones_like(walk.alive), torch.zeros_like(walk.alive)
    for particle in walk.particles:
        earlier = particle.state.get("fallback")
        blocked = blocked & (earlier is not None and particle.site.equal(particle.x, earlier).to(blocked))
        particle.state["fallback"] = particle.start
    usable, before = walk.alive, log_prob
    for remaining in reversed(range(count)):
        walk.alive, before = usable, log_prob
        gradients = [particle.gradient for particle in walk.particles]
        for particle in walk.particles:
            particle.start = particle.x
        move(walk)
        walk.reset_failed()
        proposed = walk.evaluate(differentiate=remaining > 0)
        log_prob = torch.where(walk.alive, proposed, before)
        if not walk.alive.all():
            walk.reset_failed()
            for particle, gradient in zip(walk.particles, gradients, strict=True):
                particle.gradient = particle.site.where(walk.alive, particle.gradient, gradient)
            if bounce is not None:
                bounce(walk, blocked)
        blocked, moved = ~walk.alive, moved | walk.alive
    return Outcome(before, moved)


def _evaluate_start(walk: Walk) -> Tensor:
    """Evaluate the starting points. Chains whose density is not finite there return to the last step's start.

    That happens when the closure has changed since the last step, as with minibatches. The state "fallback" holds it.
    """
    log_prob = walk.evaluate()
    if walk.alive.all():
        return log_prob
    if any("fallback" not in particle.state for particle in walk.particles):
        walk.require_finite_start()
    for particle in walk.particles:
        particle.x = particle.site.where(walk.alive, particle.start, particle.state["fallback"])
        particle.start = particle.x
    return walk.evaluate()
