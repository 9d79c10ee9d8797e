"""Hamiltonian dynamics with friction."""

import math
from typing import ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from riemtorch.optim.engine.options import Check, number
from riemtorch.samplers.sampler import Outcome, Sampler
from riemtorch.samplers.unadjusted import unadjusted_steps
from riemtorch.samplers.walk import Walk


class SGRHMC(Sampler):
    """Stochastic gradient Riemannian Hamiltonian Monte Carlo.

    A move takes the time √ε. It adds the gradient to the momentum, follows the geodesic half way,
    replaces part of the momentum by noise, and follows the geodesic again. The momentum is kept
    between steps. The closure is called before each move and after the last, and may use a minibatch.
    A move out of the support is undone, and reverses the momentum. There is no
    Metropolis test, so the samples have a bias of order ε, or ε/alpha from a minibatch's noise.
    `Sampler` describes the attributes.

    Args:
        params: The parameters to sample, or groups of them.
        epsilon: The step size ε, which multiplies the gradient as SGD's `lr` does.
        n_steps: The number of moves in a step.
        alpha: The friction. A move keeps 1 - alpha of the momentum.
        chains: The number of independent chains, which lie along the first axis of every parameter.
        seed: The seed of the noise. By default it is drawn from torch's generator.

    Examples:
        Under the density exp(5z) on the sphere, the mean of z is 0.8.

        >>> sphere = rt.Sphere()
        >>> x = rt.ManifoldParameter(sphere.random(500, 3), sphere)
        >>> sampler = rt.samplers.SGRHMC([x], epsilon=0.02, n_steps=10, alpha=0.3, chains=500)
        >>> for _ in range(6):
        ...     log_probs = sampler.step(lambda: 5 * x[:, 2])
        >>> round(x[:, 2].mean().item(), 1)
        0.8
    """

    checks: ClassVar[dict[str, Check]] = Sampler.checks | {
        "alpha": number(lambda value: 0 < value <= 1, "a number in (0, 1]")
    }

    def __init__(
        self,
        params: ParamsT,
        epsilon: float = 1e-3,
        n_steps: int = 1,
        alpha: float = 0.1,
        *,
        chains: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(params, {"epsilon": epsilon, "alpha": alpha}, n_steps, chains, seed)

    def transition(self, walk: Walk) -> Outcome:
        for particle in walk.particles:
            kept = particle.state.get("momentum")
            # The user may have moved the point since.
            particle.momentum = (
                particle.noise() if kept is None else particle.site.manifold.proju(particle.x, kept)
            )
        outcome = unadjusted_steps(walk, self.n_steps, _move, _reverse_momentum)
        for particle in walk.particles:
            particle.state["momentum"] = particle.momentum
        return outcome


def _move(walk: Walk) -> None:
    for particle in walk.particles:
        time = math.sqrt(particle.options["epsilon"])
        particle.kick(time)
        particle.start_momentum = particle.momentum
        particle.drift(time / 2)
    walk.reset_failed()
    for particle in walk.particles:
        time, alpha = math.sqrt(particle.options["epsilon"]), particle.options["alpha"]
        particle.momentum = (1 - alpha) * particle.momentum + math.sqrt(
            alpha * (2 - alpha)
        ) * particle.noise()
        particle.drift(time / 2)


def _reverse_momentum(walk: Walk, blocked: Tensor) -> None:
    """Reverse the momentum of chains whose move was undone, which keeps the density as fresh momentum would not.

    Only a chain that is blocked in both directions gets fresh momentum.
    """
    for particle in walk.particles:
        site = particle.site
        turned = site.where(
            site.finite(particle.start_momentum).to(blocked) & ~blocked,
            -particle.start_momentum,
            particle.noise(),
        )
        particle.momentum = site.where(walk.alive, particle.momentum, turned)
