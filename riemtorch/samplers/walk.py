"""The state of one sampler step: each parameter's position and momentum, and which chains have failed."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg.precision import full_precision, widest_float, without_autocast
from riemtorch.optim.engine import Randomness
from riemtorch.optim.engine.params.member import as_real
from riemtorch.samplers.site import Site


@dataclass
class Particle:
    """A parameter during a step. Its tensors are replaced, never changed in place."""

    site: Site
    options: dict[str, Any]
    randomness: Randomness
    state: dict[str, Tensor]
    """A copy of the sampler's state for the parameter, which is kept only if the step completes."""
    start: Tensor
    x: Tensor
    gradient: Tensor = field(init=False)
    """The Riemannian gradient of the log-probability."""
    momentum: Tensor = field(init=False)
    start_momentum: Tensor = field(init=False)
    """The momentum with which the last move left `start`."""

    def noise(self) -> Tensor:
        return self.site.noise(self.x, self.randomness)

    def kick(self, time: float) -> None:
        """Add the gradient, times this time, to the momentum."""
        self.momentum = self.momentum.add(self.gradient, alpha=time)

    def drift(self, time: float) -> None:
        """Follow the geodesic along the momentum for this time."""
        self.x, self.momentum = self.site.flow(self.x, self.momentum, time)


class Walk:
    """One step of all chains. It holds the particles, calls the closure, and tracks the chains that have failed.

    `alive` is False for a chain that has met NaN or infinity. It waits at its start, so the closure never sees NaN.
    """

    def __init__(
        self,
        particles: list[Particle],
        closure: Callable[[], Tensor],
        chains: int | None,
        randomness: Randomness,
    ) -> None:
        self.particles, self.randomness = particles, randomness
        self._closure, self._chains = closure, chains
        self._device = particles[0].x.device
        self._precision = ExitStack()
        self.alive = torch.ones(chains or 1, dtype=torch.bool, device=self._device)

    def full_precision(self) -> ExitStack:
        """Switch autocast and TF32 off for the geometry. The closure runs with them as the caller had them."""
        for device in {particle.x.device for particle in self.particles}:
            self._precision.enter_context(full_precision(device))
        return self._precision

    def evaluate(self, differentiate: bool = True) -> Tensor:
        """Call the closure, and return each chain's log-probability. With `differentiate`, set the gradients too."""
        for particle in self.particles:
            particle.site.write(particle.x)
        params = [particle.site.param for particle in self.particles]
        self._precision.close()
        torch.clear_autocast_cache()  # or the closure would see the weights of its first call
        with torch.enable_grad():
            log_prob = self._checked(self._closure())
            if differentiate:
                with without_autocast(self._device):
                    gradients = torch.autograd.grad(log_prob.sum(), params, allow_unused=True)
        self.full_precision()
        log_prob = self._as_energies(log_prob.detach()).reshape(-1)
        self.require(log_prob.isfinite())
        if not differentiate:
            return log_prob
        for particle, gradient in zip(self.particles, gradients, strict=True):
            site, x = particle.site, particle.x
            euclidean = torch.zeros_like(x) if gradient is None else as_real(gradient.to_dense())
            self.require(site.finite(euclidean))
            euclidean = site.free_part(site.where(self.alive, euclidean, 0))
            particle.gradient = site.manifold.egrad2rgrad(x, euclidean)
        return log_prob

    def require(self, condition: Tensor) -> None:
        """Mark the chains where the condition is False as failed."""
        self.alive = self.alive & condition.to(self._device)

    def reset_failed(self) -> None:
        """Put failed chains back at their start, with no momentum. Call it after each move."""
        moving = [particle for particle in self.particles if hasattr(particle, "momentum")]
        for particle in self.particles:
            self.require(particle.site.finite(particle.x))
        for particle in moving:
            self.require(particle.site.finite(particle.momentum))
        for particle in self.particles:
            particle.x = particle.site.where(self.alive, particle.x, particle.start)
        for particle in moving:
            particle.momentum = particle.site.where(self.alive, particle.momentum, 0)

    def total(self, values: Iterable[Tensor]) -> Tensor:
        """Sum the parameters' energies, for each chain."""
        return torch.stack([self._as_energies(value) for value in values]).sum(0)

    def require_finite_start(self) -> None:
        if not self.alive.all():
            failed = (~self.alive).nonzero().flatten().tolist()
            which = "" if self._chains is None else f" of {len(failed)} chains, first chain {failed[0]}"
            raise ValueError(
                f"the log-probability or its gradient is not finite at the start{which}: "
                "initialise the parameters where the density is positive and smooth"
            )

    def _as_energies(self, energies: Tensor) -> Tensor:
        """Move energies to the walk's device and its widest dtype, by way of a dtype that both devices have."""
        wide = widest_float(self._device)
        if wide is torch.float32:
            return energies.to(wide).to(self._device)
        return energies.to(self._device).to(wide)

    def _checked(self, log_prob: Any) -> Tensor:
        if not isinstance(log_prob, Tensor) or not log_prob.is_floating_point():
            found = log_prob.dtype if isinstance(log_prob, Tensor) else type(log_prob).__name__
            raise TypeError(f"the closure must return the log-probability as a real tensor; got {found}")
        if not (log_prob.numel() == 1 if self._chains is None else log_prob.shape == (self._chains,)):
            wanted = (
                "one number: sum it, or give the sampler chains= if these are independent chains"
                if self._chains is None
                else f"shape ({self._chains},), one number a chain"
            )
            raise ValueError(f"the closure returned shape {tuple(log_prob.shape)}, and must return {wanted}")
        if not log_prob.requires_grad:
            raise ValueError(
                "the closure's result has no gradient: compute it from the parameters, with no detach() or "
                "no_grad(). For the uniform density, return 0 * x.sum()"
            )
        return log_prob
