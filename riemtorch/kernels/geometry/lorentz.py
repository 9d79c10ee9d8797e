"""The hyperboloid, in inner products. `RowFormulas` states what each function does."""

from math import asinh, sqrt

from riemtorch.kernels.registry import Constants, Numbers, RowFormulas

_DOUBLINGS = 7


def gradient(
    xx: Numbers, along: Numbers, gg: Numbers, time: Numbers, space: Constants
) -> tuple[Numbers, ...]:
    time_square = space.curvature + xx
    spatial = along + time / sqrt(time_square)
    raised = spatial * time_square * (1 / space.curvature)
    return raised, 1.0, gg + raised * spatial * xx


def pull(xx: Numbers, space: Constants) -> Numbers:
    length = max(sqrt(xx / space.curvature), 1e-30)  # so short that the ratio is at its limit
    return -sqrt(1 + length * length) * asinh(length) / length


def move(
    xx: Numbers, u: Numbers, m: Numbers, uu: Numbers, um: Numbers, space: Constants
) -> tuple[Numbers, ...]:
    radial, per_k = u * xx / (space.curvature + xx), 1 / space.curvature
    square, bend = uu * per_k + radial * u, um * per_k + radial * m
    sinh_ratio, cosh_ratio = _hyperbolic_ratios(square)
    m_of_x = m + bend * (sinh_ratio + cosh_ratio * u)
    return square * cosh_ratio + sinh_ratio * u, sinh_ratio, 1.0, m_of_x, bend * cosh_ratio


def settle(yy: Numbers, ym: Numbers, space: Constants) -> tuple[Numbers, Numbers]:
    time = sqrt(space.curvature + yy)
    return time, ym / time


def _hyperbolic_ratios(square: Numbers) -> tuple[Numbers, Numbers]:
    """Return sinh(t)/t and (cosh(t) - 1)/t² from t², by a series at t/128 and doubling, with no branch."""
    s = square * 0.25**_DOUBLINGS
    sinh_ratio = 1 + s * (1 / 6 + s * (1 / 120 + s * (1 / 5040 + s * (1 / 362880 + s * (1 / 39916800)))))
    cosh_ratio = 1 / 2 + s * (
        1 / 24 + s * (1 / 720 + s * (1 / 40320 + s * (1 / 3628800 + s * (1 / 479001600))))
    )
    for _ in range(_DOUBLINGS):
        sinh_ratio, cosh_ratio, s = sinh_ratio * (1 + s * cosh_ratio), 0.5 * sinh_ratio * sinh_ratio, 4 * s
    return sinh_ratio, cosh_ratio


FORMULAS = RowFormulas(gradient, pull, move, settle, has_time=True)
