"""Points that keep their norm, in inner products. `RowFormulas` states what each function does."""

from math import sqrt

from riemtorch.kernels.geometry.sphere import pull
from riemtorch.kernels.registry import Constants, Numbers, RowFormulas

_TINY = 1e-300  # xx/(xx + _TINY) is 0 for a zero point, which must stay, and 1 for any other


def gradient(
    xx: Numbers, along: Numbers, gg: Numbers, time: Numbers, space: Constants
) -> tuple[Numbers, ...]:
    moves = xx / (xx + _TINY)
    return 0.0, moves, moves * gg


def move(
    xx: Numbers, u: Numbers, m: Numbers, uu: Numbers, um: Numbers, space: Constants
) -> tuple[Numbers, ...]:
    """The rounding error of xx enters only through the step's square, so the norm does not drift."""
    moves = xx / (xx + _TINY)
    growth = u * (2 + u) + moves * uu / (xx + _TINY)
    stretch = sqrt(1 + growth)
    return (u - growth / (1 + stretch)) / stretch, moves / stretch, moves, m, 0.0


def settle(yy: Numbers, ym: Numbers, space: Constants) -> tuple[Numbers, Numbers]:
    return 1 + 0 * yy, ym / (yy + _TINY)


FORMULAS = RowFormulas(gradient, pull, move, settle)
