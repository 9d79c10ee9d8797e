"""The sphere, in inner products. `RowFormulas` states what each function does."""

from math import sqrt

from riemtorch.kernels.registry import Constants, Numbers, RowFormulas


def gradient(
    xx: Numbers, along: Numbers, gg: Numbers, time: Numbers, space: Constants
) -> tuple[Numbers, ...]:
    return 0.0, 1.0, gg


def pull(xx: Numbers, space: Constants) -> Numbers:
    return 0.0


def move(
    xx: Numbers, u: Numbers, m: Numbers, uu: Numbers, um: Numbers, space: Constants
) -> tuple[Numbers, ...]:
    shrink = space.norm / sqrt((1 + u) * (1 + u) * xx + uu)
    return shrink * (1 + u) - 1, shrink, 1.0, m, 0.0


def settle(yy: Numbers, ym: Numbers, space: Constants) -> tuple[Numbers, Numbers]:
    return space.norm / sqrt(yy), ym / yy


FORMULAS = RowFormulas(gradient, pull, move, settle)
