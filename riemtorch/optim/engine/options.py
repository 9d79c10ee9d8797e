"""Checks of hyperparameters."""

import difflib
import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from riemtorch.manifolds.internals.arguments import is_whole_number


class Check(NamedTuple):
    """The values that an option may take, for `Rule.checks`.

    Args:
        accepts: Returns whether a value is valid.
        expected: Describes the valid values, to follow "must be" in an error message.

    Examples:
        >>> even = rt.optim.engine.Check(lambda value: value in (0, 2, 4), "0, 2 or 4")
        >>> even.accepts(3), even.or_none().accepts(None), even.or_none().expected
        (False, True, 'None or 0, 2 or 4')
    """

    accepts: Callable[[Any], bool]
    expected: str

    def or_none(self) -> "Check":
        """Return a check that also accepts None."""
        return Check(lambda value: value is None or self.accepts(value), f"None or {self.expected}")


def number(accepts: Callable[[float], bool], expected: str) -> Check:
    """Return a check for a real number, which may be a tensor with one entry but not a bool.

    Args:
        accepts: Returns whether a float is in range.
        expected: Describes the range, to follow "must be" in an error message.

    Examples:
        >>> above_one = rt.optim.engine.number(lambda value: value > 1, "a number above 1")
        >>> above_one.accepts(torch.tensor(2.0)), above_one.accepts("2")
        (True, False)
    """

    def check(value: Any) -> bool:
        if type(value) is float:
            return accepts(value)
        if isinstance(value, Tensor):
            return value.numel() == 1 and not value.is_complex() and (value.is_meta or accepts(value.item()))
        return isinstance(value, Real) and not isinstance(value, bool) and accepts(float(value))

    return Check(check, expected)


def whole_number(least: int) -> Check:
    """Return a check for an integer.

    Args:
        least: The smallest valid value.

    Examples:
        >>> [rt.optim.engine.whole_number(1).accepts(value) for value in (0, 1, 1.5)]
        [False, True, False]
    """
    return Check(
        lambda value: is_whole_number(value) and int(value) >= least,
        f"a whole number, {least} or more",
    )


def pair_of(item: Check) -> Check:
    """Return a check for a tuple or list of two values.

    Args:
        item: The check that each of the two must pass.

    Examples:
        >>> betas = rt.optim.engine.pair_of(rt.optim.engine.DECAY_RATE)
        >>> betas.accepts((0.9, 0.999)), betas.accepts((0.9, 1.0))
        (True, False)
    """
    return Check(
        lambda value: isinstance(value, tuple | list) and len(value) == 2 and all(map(item.accepts, value)),
        f"a pair, each {item.expected}",
    )


def one_of(*choices: str) -> Check:
    """Return a check for one of several strings.

    Args:
        *choices: The valid strings.

    Examples:
        >>> rt.optim.engine.one_of("mean", "sum").accepts("max")
        False
    """
    return Check(lambda value: isinstance(value, str) and value in choices, " or ".join(map(repr, choices)))


POSITIVE = number(lambda value: 0 < value < math.inf, "a finite number above 0")
"""Accepts a finite number above 0."""
BOUND = number(lambda value: value > 0, "a number above 0, or inf for no bound")
"""Accepts a number above 0, or inf."""
NON_NEGATIVE = number(lambda value: 0 <= value < math.inf, "a finite number, 0 or more")
"""Accepts a finite number, 0 or more."""
DECAY_RATE = number(lambda value: 0 <= value < 1, "a number in [0, 1)")
"""Accepts a number in [0, 1)."""
FRACTION = number(lambda value: 0 <= value <= 1, "a number in [0, 1]")
"""Accepts a number in [0, 1]."""
FLAG = Check(lambda value: isinstance(value, int | np.bool_) and value in (0, 1), "True or False")
"""Accepts True or False."""

ENGINE_CHECKS = {
    "lr": NON_NEGATIVE,
    "weight_decay": NON_NEGATIVE,
    "decoupled_weight_decay": FLAG,
    "maximize": FLAG,
    "stabilize": whole_number(1).or_none(),
    "fused": FLAG.or_none(),
    "compile": FLAG,
    "capturable": FLAG,
    "nonfinite": one_of("skip", "raise").or_none(),
}

# torch lets a group carry labels of the user's own, so only what is surely meant as an option is refused.
_OPTIONS_ELSEWHERE = frozenset(
    {"momentum", "dampening", "nesterov", "betas", "beta1", "beta2", "eps", "amsgrad", "learning_rate"}
    | {"foreach", "differentiable", "preconditioner", "fit", "graft", "damping", "distributed"}
    | {"maximise", "learningrate", "epsilon", "wd", "decoupled"}
)


def check_values(options: Mapping[str, Any], checks: Mapping[str, Check], where: str) -> None:
    for name, check in checks.items():
        if name not in options:
            raise ValueError(f"{where}: the option {name} is missing; set it to {check.expected}")
        if not check.accepts(options[name]):
            raise ValueError(f"{where}: {name} must be {check.expected}; got {options[name]!r}")


def check_names(names: Iterable[Any], known: Iterable[str], where: str) -> None:
    """Raise for a key of a parameter group that is a misspelt option, or an option of another optimizer."""
    known = sorted(known)
    for name in names:
        if not isinstance(name, str) or name in known:
            continue
        close = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.88)
        if close or name in _OPTIONS_ELSEWHERE:
            remedy = (
                f"did you mean {close[0]}?" if close else f"remove it. The options are {', '.join(known)}"
            )
            raise ValueError(f"{where}: there is no option {name}; {remedy}")


def plain(value: Any) -> Any:
    """Return an option's value as Python data: tensors and NumPy scalars become numbers."""
    if isinstance(value, Tensor | np.generic):
        return value.item()
    return tuple(map(plain, value)) if isinstance(value, tuple | list) else value


def given_options(arguments: Mapping[str, Any], *others: str) -> dict[str, Any]:
    """Return a constructor's options from its `locals()`: all but `params` and the names in `others`."""
    return {
        name: value
        for name, value in arguments.items()
        if name not in ("self", "__class__", "params", *others)
    }
