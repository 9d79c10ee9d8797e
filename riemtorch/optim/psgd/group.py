"""The interface of a Lie group of preconditioners."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from riemtorch.optim.engine import Clock, Layout, Options, Randomness, State
from riemtorch.optim.engine.options import Check, one_of, whole_number


class Settings(NamedTuple):
    """The options of `PSGD` and `Preconditioner` that a Lie group may read.

    Args:
        update: How Q is fitted: "inverse_free", "triangular" or "bounded".
        max_dense_size: The longest axis that gets a dense Kronecker factor.
        max_dense_bytes: The most memory that a dense factor may take.
        rank: The number of columns of a low-rank factor.

    Examples:
        >>> rt.optim.psgd.Preconditioner(8, "lra", rank=2).group.settings.rank
        2
    """

    update: str = "inverse_free"
    max_dense_size: int = 1024
    max_dense_bytes: int = 2**28
    rank: int = 10


class Step(NamedTuple):
    """The step size and random numbers that `LieGroup.fit` is given.

    Args:
        rate: The share of Q's error that the fit may remove; PSGD's `preconditioner_lr`.
        bound_decay: The decay rate of the running bound on the gradient's norm.
        randomness: The source of any random numbers that the fit needs.
        clock: The optimizer's step count.

    Examples:
        >>> step = rt.optim.psgd.Step(0.5, 0.9, rt.optim.engine.Randomness(0))
        >>> step.size(remembered=torch.tensor([0.0]), bound=torch.tensor([4.0]))
        (tensor([0.1250]), tensor([4.]))
    """

    rate: float
    bound_decay: float
    randomness: Randomness
    clock: Clock = Clock(1, False, 0.0)

    def size(self, remembered: Tensor, bound: Tensor) -> tuple[Tensor, Tensor]:
        """Return a step size that cannot overshoot, and the running bound to store for the next fit.

        Args:
            remembered: The running bound that the last fit returned, one for each preconditioner.
            bound: A bound on the norm of this fit's gradient.
        """
        remembered = torch.maximum(bound, bound.lerp(remembered, self.bound_decay))
        return self.rate / remembered.clamp_min(torch.finfo(bound.dtype).tiny), remembered


class LieGroup(ABC):
    """The base class for a group of matrices Q, whose preconditioners P = Q'Q act on arrays of one layout.

    Fitting descends E[h'Ph + v'P⁻¹v], whose minimum has P·E[hh']·P = E[vv']. The methods are pure,
    and every tensor has a first axis of independent preconditioners. The constructor raises
    ValueError, with the remedy, for a layout that it cannot serve. `register_group` shows a subclass.

    Args:
        layout: The shape, dtype and sparsity of the arrays.
        settings: The user's options for the group.

    Examples:
        >>> from riemtorch.optim.engine import Layout, Randomness
        >>> group = rt.optim.psgd.Diagonal(Layout((3,)), rt.optim.psgd.Settings())
        >>> state = group.initialize(torch.empty(1), Randomness(0))  # one preconditioner, the identity
        >>> group.apply(state, torch.tensor([[1.0, 2.0, 3.0]]))
        tensor([[1., 2., 3.]])
    """

    flattens: ClassVar[bool] = False
    """Whether it treats an array as one vector, so that it can span several parameters."""
    settings_used: ClassVar[tuple[str, ...]] = ()
    """The fields of `Settings` that it reads. Setting another is refused."""
    row_state: tuple[str, ...] = ()
    """State that starts as ones and follows the array's first axis. Sparse gradients need some."""
    needs_probe = True
    """If False, `fit` also takes v=None for white noise, whose expectation it then uses."""

    def __init__(self, layout: Layout, settings: Settings) -> None:
        self.layout, self.settings = layout, settings

    @abstractmethod
    def initialize(self, like: Tensor, randomness: Randomness) -> State:
        """Return a Q at or near the identity for each entry of the vector `like`, with its dtype and device."""

    @abstractmethod
    def fit(self, state: State, v: Tensor, h: Tensor, step: Step) -> State:
        """Return the state after one step on the probe v and its response h."""

    @abstractmethod
    def apply(self, state: State, g: Tensor) -> Tensor:
        """Return P·g."""


GROUPS: dict[str, type[LieGroup]] = {}
_Group = TypeVar("_Group", bound=type[LieGroup])


def register_group(name: str) -> Callable[[_Group], _Group]:
    """Return a class decorator that makes a Lie group available as `preconditioner=name`.

    Args:
        name: The name for the option `preconditioner`, which checkpoints store.

    Examples:
        >>> @rt.optim.psgd.register_group("identity")
        ... class Identity(rt.optim.psgd.LieGroup):
        ...     def initialize(self, like, randomness):
        ...         return dict(q=torch.ones_like(like))
        ...     def fit(self, state, v, h, step):
        ...         return state
        ...     def apply(self, state, g):
        ...         return g
        >>> rt.optim.psgd.Preconditioner(2, "identity").apply(torch.tensor([1.0, 2.0]))
        tensor([1., 2.])
    """
    if not isinstance(name, str):
        raise TypeError(f'register_group takes a name, as in @register_group("mine"); got {name!r}')

    def register(group: _Group) -> _Group:
        if name in GROUPS and GROUPS[name].__module__ != group.__module__:
            raise ValueError(f"the name {name!r} belongs to {GROUPS[name].__name__}: choose another")
        GROUPS[name] = group
        return group

    return register


class _GroupCheck(Check):
    """A check whose message lists the groups that are registered when it fails."""

    @property
    def expected(self) -> str:
        return f"{', '.join(map(repr, GROUPS))}, or a name given to register_group"


SETTING_CHECKS = {
    "preconditioner": _GroupCheck(lambda name: isinstance(name, str) and name in GROUPS, ""),
    "update": one_of("bounded", "inverse_free", "triangular").or_none(),
    "max_dense_size": whole_number(0),
    "max_dense_bytes": whole_number(0),
    "rank": whole_number(1),
}


def update_of(options: Options) -> str:
    """Return the update that is run. Only Kronecker factors have the bounded one, the default for whitening."""
    update, is_kronecker = options["update"], options["preconditioner"] == "kron"
    if update is None:
        update = "bounded" if options.get("fit") == "whiten" else "inverse_free"
    return "inverse_free" if update == "bounded" and not is_kronecker else update


def make_group(layout: Layout, options: Options) -> LieGroup:
    name = options["preconditioner"]
    settings = Settings(*(options[field] for field in Settings._fields))
    group = GROUPS[name](layout, settings._replace(update=update_of(options)))
    if layout.sparse and not group.row_state:
        raise ValueError(
            f"preconditioner={name!r} couples all rows, so it cannot take a sparse gradient: "
            "use 'kron' or 'diag' for this parameter"
        )
    return group


def unused_settings(options: Options) -> dict[str, str]:
    """Return an error message for each setting that was changed although the group does not read it."""
    name = options["preconditioner"]
    return {
        field: f"preconditioner={name!r} has no use for {field}={options[field]!r}: leave it out"
        for field, default in Settings._field_defaults.items()
        if options[field] not in (default, None)
        and (
            field not in GROUPS[name].settings_used
            or (field == "update" and update_of(options) != options[field])
        )
    }
