"""Hamiltonian Monte Carlo."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from riemtorch.samplers.sampler import Outcome, Sampler
from riemtorch.samplers.walk import Walk

DIVERGENT_ENERGY = 1000.0
"""A trajectory whose energy has risen by this much is given up, before it overflows in the closure."""


class RHMC(Sampler):
    """Riemannian Hamiltonian Monte Carlo: leapfrog steps along geodesics, then a Metropolis test.

    The geodesic flow is reversible and keeps volume, so the chain has no bias at any step size.
    The closure is called n_steps + 1 times a step, and must be deterministic. A trajectory that
    diverges, or meets NaN or infinity, is rejected. `Sampler` describes the attributes.

    Args:
        params: The parameters to sample, or groups of them.
        epsilon: The time of a leapfrog step, at a speed of about 1 in each direction.
        n_steps: The number of leapfrog steps. One makes it Metropolis-adjusted Langevin.
        chains: The number of independent chains, which lie along the first axis of every parameter.
        seed: The seed of the noise. By default it is drawn from torch's generator.

    Examples:
        Under the density exp(5z) on the sphere, the mean of z is 0.8.

        >>> sphere = rt.Sphere()
        >>> x = rt.ManifoldParameter(sphere.random(500, 3), sphere)
        >>> sampler = rt.samplers.RHMC([x], epsilon=0.2, n_steps=4, chains=500)
        >>> for _ in range(10):
        ...     log_probs = sampler.step(lambda: 5 * x[:, 2])
        >>> round(x[:, 2].mean().item(), 1)
        0.8
    """

    def __init__(
        self,
        params: ParamsT,
        epsilon: float = 1e-3,
        n_steps: int = 1,
        *,
        chains: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(params, {"epsilon": epsilon}, n_steps, chains, seed)

    def transition(self, walk: Walk) -> Outcome:
        log_prob = at_start = walk.evaluate()
        walk.require_finite_start()
        for particle in walk.particles:
            particle.momentum = particle.noise()
        kinetic_at_start, rise = _kinetic_energy(walk), torch.zeros_like(at_start)
        for _ in range(self.n_steps):
            for particle in walk.particles:
                particle.kick(particle.options["epsilon"] / 2)
                particle.drift(particle.options["epsilon"])
            walk.reset_failed()
            log_prob = walk.evaluate()
            for particle in walk.particles:
                particle.kick(particle.options["epsilon"] / 2)
            kinetic = _kinetic_energy(walk)
            rise = (kinetic - kinetic_at_start) - (log_prob - at_start)
            # Under an indefinite ambient product, a square that has lost its digits can be negative.
            walk.require((rise < DIVERGENT_ENERGY) & (kinetic >= 0))
            if not walk.alive.any():
                break
        probability = torch.where(walk.alive, (-rise).clamp_max(0).exp(), 0)
        walk.require(torch.special.ndtr(walk.randomness.normal(probability)) < probability)
        walk.reset_failed()
        return Outcome(torch.where(walk.alive, log_prob, at_start), walk.alive, probability)


def _kinetic_energy(walk: Walk) -> Tensor:
    return walk.total(
        particle.site.kinetic_energy(particle.x, particle.momentum) for particle in walk.particles
    )
