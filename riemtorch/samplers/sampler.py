"""The driver that all samplers share."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from riemtorch.manifolds.internals.following import followers_of
from riemtorch.optim.engine import Randomness
from riemtorch.optim.engine.mixin import Stabilizing
from riemtorch.optim.engine.options import (
    FLAG,
    POSITIVE,
    Check,
    check_names,
    check_values,
    plain,
    whole_number,
)
from riemtorch.optim.engine.params.member import settle_on_manifolds
from riemtorch.samplers.site import Site
from riemtorch.samplers.walk import Particle, Walk

FORMAT_VERSION = 1
_STUCK_STEPS = 50
_SETTINGS = {
    "n_steps": whole_number(1),
    "chains": whole_number(1).or_none(),
    "seed": whole_number(0),
    "burnin": FLAG,
}
_COUNTS = ("steps", "n_rejected", "steps_taken")
_LISTS = ("log_probs", "acceptance_probs")
_RECORD = (*_SETTINGS, *_COUNTS, *_LISTS)
_REFUSED_GROUP_OPTIONS = ("lr", "weight_decay", "maximize", "alpha", *_SETTINGS)


class Outcome(NamedTuple):
    """The result of one step, with an entry for each chain."""

    log_prob: Tensor
    accepted: Tensor
    acceptance_prob: Tensor | None = None
    """None if there is no Metropolis test."""


class _Group(dict[str, Any]):
    """A parameter group that explains why it has no "lr", which torch's schedulers look up without asking."""

    def __missing__(self, name: str) -> Any:
        if name == "lr":
            raise KeyError(
                'a sampler has no lr, so it takes no scheduler: set group["epsilon"] between steps'
            )
        raise KeyError(name)


class Sampler(Stabilizing, torch.optim.Optimizer):
    """The base class of samplers: a Markov chain whose density under the Riemannian volume is exp(closure()).

    Args:
        params: The parameters to sample, or groups of them.
        defaults: The options of a group that sets none, such as `epsilon`.
        n_steps: The number of moves in a step.
        chains: The number of independent chains, which lie along the first axis of every parameter. The closure then
            returns that many log-probabilities, each of which must depend on its own chain alone.
        seed: The seed, which with the count of steps is the whole state of the random numbers. By default it is drawn
            from torch's generator.

    Attributes:
        burnin: While it is True, as at first, the next four attributes are not updated.
        steps: The number of steps.
        n_rejected: How many of them were rejected, summed over the chains.
        log_probs: Each step's log-probability: a number, or with `chains` a list. RHMC records the new sample's.
            RSGLD and SGRHMC record the value before the last move.
        acceptance_probs: Each step's acceptance probability, likewise, for a sampler with a Metropolis test.
        steps_taken: The number of steps, with those of the burn-in.

    Examples:
        >>> x = torch.nn.Parameter(torch.zeros(2))
        >>> sampler = rt.samplers.RHMC([x], epsilon=0.5)
        >>> for step in range(8):
        ...     sampler.burnin = step < 5
        ...     log_prob = sampler.step(lambda: -x.square().sum() / 2)
        >>> sampler.steps_taken, len(sampler.log_probs)
        (8, 3)
    """

    keeps_constraints: ClassVar[bool] = True
    checks: ClassVar[dict[str, Check]] = {"epsilon": POSITIVE}
    needs_flow: ClassVar[bool] = True
    _idle: Tensor | None = None
    """For each chain, the number of steps in a row in which it has not moved."""

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        n_steps: int = 1,
        chains: int | None = None,
        seed: int | None = None,
    ) -> None:
        self.n_steps, self.chains, self.burnin = n_steps, chains, True
        self.seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        check_values(defaults | vars(self), self.checks | _SETTINGS, type(self).__name__)
        self.steps = self.n_rejected = self.steps_taken = 0
        self.log_probs: list[Any] = []
        self.acceptance_probs: list[Any] = []
        self._sites: dict[Tensor, Site] = {}
        self._has_warned = False
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | self._record() | {"_sites": {}, "_has_warned": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"param_groups": list(map(_Group, state["param_groups"]))})

    @property
    def rejection_rate(self) -> float:
        """The share of steps after the burn-in that were rejected."""
        return self.n_rejected / (self.steps * (self.chains or 1)) if self.steps else 0.0

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. If it is refused, the sampler stays as it was."""
        super().add_param_group(param_group)
        self.param_groups[-1] = _Group(param_group)
        try:
            self._current_sites()
        except BaseException:
            self.param_groups.pop()
            raise

    def transition(self, walk: Walk) -> Outcome:
        """Make one step, which each subclass defines.

        It leaves the next sample in each particle's `x`, and what the next step needs in the particle's `state`.

        Args:
            walk: The parameters' particles and the closure.
        """
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Callable[[], Tensor]) -> Tensor:  # type: ignore[override]
        """Draw the next sample, and return this step's entry of `log_probs` as a tensor.

        Args:
            closure: A function that returns the log-probability, up to a constant, and does not call `backward`. If it
                raises, the parameters and the sampler are left as they were.
        """
        if not callable(closure):
            raise TypeError(f"{type(self).__name__}.step needs a closure that returns the log-probability")
        walk = self._begin(closure)
        starts = [particle.start for particle in walk.particles]
        try:
            with walk.full_precision():
                outcome = self.transition(walk)
            for particle in walk.particles:
                particle.site.write(particle.x)
        except BaseException:
            for particle, start in zip(walk.particles, starts, strict=True):
                particle.site.write(start)
            raise
        self.state.update({particle.site.param: particle.state for particle in walk.particles})
        self._log_step(outcome)
        return self._as_returned(outcome.log_prob)

    def state_dict(self) -> dict[str, Any]:
        """Return torch's entries, and under "sampler" the seed, counts and lists."""

        def complete(_: Any, saved: dict[str, Any]) -> None:
            saved["sampler"] = self._record() | {"name": self._name(), "format_version": FORMAT_VERSION}
            for group in saved["param_groups"]:
                group.update({name: plain(group[name]) for name in self.checks})

        with self.register_state_dict_post_hook(complete, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint. One of another sampler, shape or newer format is refused, and nothing changes."""
        record: dict[str, Any] = {}
        with (
            self.register_load_state_dict_pre_hook(lambda _, saved: record.update(self._read_record(saved))),
            self.register_load_state_dict_post_hook(lambda _: vars(self).update(record), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _begin(self, closure: Callable[[], Tensor]) -> Walk:
        """Check the settings and parameters, and return the state with which a step starts."""
        check_values(vars(self), _SETTINGS, type(self).__name__)
        sites = self._current_sites()
        if not sites:
            raise ValueError(f"{type(self).__name__} has nothing to sample: no parameter requires grad")
        for site, _ in sites:
            site.watch.flag_foreign_writes()
        settle_on_manifolds([site.member for site, _ in sites if site.member.needs_point_check])
        key, particles = (int(self.seed), self.steps_taken), []
        for position, (site, group) in enumerate(sites):
            x, options = site.read(), {name: plain(group[name]) for name in self.checks}
            # State from before a parameter was cast, moved or resized is of no use.
            state = {
                name: value
                for name, value in self.state.get(site.param, {}).items()
                if (value.shape, value.dtype, value.device) == (x.shape, x.dtype, x.device)
            }
            particles.append(Particle(site, options, Randomness(*key, position), state, x, x))
        return Walk(particles, closure, self.chains, Randomness(*key))

    def _current_sites(self) -> list[tuple[Site, dict[str, Any]]]:
        """Return the unfrozen parameters with their groups, checking all again, since users may change anything."""
        found: dict[Tensor, tuple[Site, dict[str, Any]]] = {}
        for index, group in enumerate(self.param_groups):
            where = f"group {index} of {type(self).__name__}"
            self._check_group(group, where)
            for position, param in enumerate(group["params"]):
                if not param.requires_grad:
                    continue
                site = self._sites.get(param)
                if site is None or site.chains != self.chains or not site.member.describes(param):
                    site = Site(param, f"parameter {position} in {where}", self.chains, self.needs_flow)
                if param in found:
                    raise ValueError(f"{site.member.label} is listed twice")
                found[param] = site, group
        sites = {param: site for param, (site, _) in found.items()}
        _refuse_changing_geometry(sites)
        self._sites = sites
        return list(found.values())

    def _check_group(self, group: dict[str, Any], where: str) -> None:
        check_names(group, self.checks, where)
        check_values(group, self.checks, where)
        for name in _REFUSED_GROUP_OPTIONS:
            if name in group and name not in self.checks:
                raise ValueError(f"{where}: a group has no option {name}, only {' and '.join(self.checks)}")

    def _log_step(self, outcome: Outcome) -> None:
        rejected = int((~outcome.accepted).sum())
        self.steps_taken += 1
        if not self.burnin:
            self.steps += 1
            self.n_rejected += rejected
            self.log_probs.append(self._as_returned(outcome.log_prob).tolist())
            if outcome.acceptance_prob is not None:
                self.acceptance_probs.append(self._as_returned(outcome.acceptance_prob).tolist())
        if outcome.acceptance_prob is None and not self._has_warned:
            self._warn_if_stuck(outcome.accepted.cpu())

    def _warn_if_stuck(self, accepted: Tensor) -> None:
        idle = self._idle if self._idle is not None and self._idle.shape == accepted.shape else 0
        self._idle = ~accepted * (idle + 1)
        if self._idle.max() >= _STUCK_STEPS:
            self._has_warned = True
            warnings.warn(
                f"a chain of {type(self).__name__} has not moved for {_STUCK_STEPS} steps, since the log-probability "
                "was NaN or infinite after every move: lower epsilon",
                RuntimeWarning,
                stacklevel=6,
            )

    def _as_returned(self, by_chain: Tensor) -> Tensor:
        return by_chain[0] if self.chains is None else by_chain

    def _name(self) -> str:
        """Return the name of the class that defines `transition`, so that its subclasses share checkpoints."""
        return next(kind.__name__ for kind in type(self).__mro__ if "transition" in vars(kind))

    def _record(self) -> dict[str, Any]:
        numbers = {name: plain(getattr(self, name)) for name in (*_SETTINGS, *_COUNTS)}
        return numbers | {name: list(getattr(self, name)) for name in _LISTS}

    def _read_record(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Check a checkpoint against this sampler, and return the attributes that it stores."""
        name, record = self._name(), saved.get("sampler", {})
        if record.get("name") != name:
            writer = record.get("name", "an optimizer, or by another library")
            raise ValueError(f"{name} cannot load a checkpoint written by {writer}")
        if record["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"the checkpoint's format_version is {record['format_version']}, newer than this release's "
                f"{FORMAT_VERSION}: upgrade riemtorch"
            )
        if record["chains"] != self.chains:
            raise ValueError(f"the checkpoint has chains={record['chains']}, and this {name} {self.chains}")
        # torch refuses groups of other sizes, before it changes anything.
        for stored, live in zip(saved["param_groups"], self.param_groups, strict=False):
            self._check_group(stored, f"the checkpoint of {name}")
            for key, param in zip(stored["params"], live["params"], strict=False):
                shape = (*param.shape, *[2] * param.is_complex())
                if any(value.shape != shape for value in saved["state"].get(key, {}).values()):
                    raise ValueError(f"the checkpoint is not for a parameter of shape {tuple(param.shape)}")
        return {key: list(record[key]) if key in _LISTS else record[key] for key in _RECORD}


def _refuse_changing_geometry(sites: dict[Tensor, Site]) -> None:
    shaping = {own for site in sites.values() if site.member.learnable for own in site.manifold.parameters()}
    for param, site in sites.items():
        if param in shaping or followers_of(param):
            raise ValueError(
                f"{site.member.label} is a manifold's curvature or scale. The volume that the density refers "
                "to would change with it, so leave it out of the sampler, or freeze it"
            )
