"""The Poincaré ball, in inner products. `RowFormulas` states what each function does."""

from math import atanh, sqrt

from riemtorch.kernels.registry import Constants, Numbers, RowFormulas


def gradient(
    xx: Numbers, along: Numbers, gg: Numbers, time: Numbers, space: Constants
) -> tuple[Numbers, ...]:
    room = 1 - space.curvature * xx
    scale = room * room * 0.25
    return scale * along, scale, scale * (gg + along * along * xx)


def pull(xx: Numbers, space: Constants) -> Numbers:
    length = max(sqrt(space.curvature * xx), 1e-30)  # so short that the ratio is at its limit
    return -(1 - length * length) * atanh(length) / length


def move(
    xx: Numbers, u: Numbers, m: Numbers, uu: Numbers, um: Numbers, space: Constants
) -> tuple[Numbers, ...]:
    unclamped = (1 + u) * (1 + u) * xx + uu
    shrink = min(space.radius / sqrt(unclamped), 1.0)
    e = shrink * u + (shrink - 1)  # y - x = e·x + shrink·u⊥
    # Parallel transport adds a multiple of x and one of y - x, and rescales.
    c = space.curvature
    cxx = c * xx
    xe, xm = e * cxx, m * cxx
    ee, em = e * xe + c * shrink * shrink * uu, e * xm + c * shrink * um
    a, b = 1 - cxx, 1 - c * shrink * shrink * unclamped
    weight, per_gap, rescale = a + b + ee, 1 / (a * b + ee), b / a
    of_x = per_gap * (weight * em + 2 * (em * xe - xm * ee))
    of_e = per_gap * (2 * (xm * xe - em * cxx) - weight * xm)
    return e, shrink, rescale, rescale * (m + of_x + of_e * e), rescale * of_e * shrink


FORMULAS = RowFormulas(gradient, pull, move)
