"""Langevin dynamics."""

import math

from torch.optim.optimizer import ParamsT

from riemtorch.samplers.sampler import Outcome, Sampler
from riemtorch.samplers.unadjusted import unadjusted_steps
from riemtorch.samplers.walk import Walk


class RSGLD(Sampler):
    """Riemannian stochastic gradient Langevin dynamics: x ← expmap(x, ε/2·grad log p + √ε·noise).

    The closure is called before the move and after it, and may use a minibatch. A move out of the support is undone.
    There is no Metropolis test, so the samples have a bias of order ε. On a manifold with no `expmap`, `retr` is
    corrected to second order. `Sampler` describes the attributes.

    Args:
        params: The parameters to sample, or groups of them.
        epsilon: The step size ε, which is the variance of the noise in each direction.
        chains: The number of independent chains, which lie along the first axis of every parameter.
        seed: The seed of the noise. By default it is drawn from torch's generator.

    Examples:
        Under the density exp(5z) on the sphere, the mean of z is 0.8.

        >>> sphere = rt.Sphere()
        >>> x = rt.ManifoldParameter(sphere.random(500, 3), sphere)
        >>> sampler = rt.samplers.RSGLD([x], epsilon=0.04, chains=500)
        >>> for _ in range(60):
        ...     log_probs = sampler.step(lambda: 5 * x[:, 2])
        >>> round(x[:, 2].mean().item(), 1)
        0.8
    """

    needs_flow = False

    def __init__(
        self, params: ParamsT, epsilon: float = 1e-3, *, chains: int | None = None, seed: int | None = None
    ) -> None:
        super().__init__(params, {"epsilon": epsilon}, 1, chains, seed)

    def transition(self, walk: Walk) -> Outcome:
        return unadjusted_steps(walk, self.n_steps, _diffuse)


def _diffuse(walk: Walk) -> None:
    for particle in walk.particles:
        epsilon = particle.options["epsilon"]
        step = epsilon / 2 * particle.gradient + math.sqrt(epsilon) * particle.noise()
        particle.x = particle.site.move(particle.x, step)
