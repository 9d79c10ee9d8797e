"""The three equations of a `RowRule`, which the CPU kernels and the Triton kernels share."""

from math import sqrt

from riemtorch.kernels.registry import Numbers
from riemtorch.kernels.rule import Coefficients


def blend(gradient: Numbers, momentum: Numbers, step: Coefficients) -> tuple[Numbers, Numbers]:
    """Return the new momentum and the direction. Both are linear, so any one coordinate will do."""
    updated = step.keep * momentum + step.intake * gradient
    return updated, step.from_momentum * updated + step.from_gradient * gradient


def second_moment(square: Numbers, average: Numbers, step: Coefficients) -> Numbers:
    """Return the new running average of the squared gradient."""
    return step.square_keep * average + step.square_intake * square


def denominator(average: Numbers, step: Coefficients) -> Numbers:
    """Return what the direction is divided by."""
    return step.scale * sqrt(average) + step.floor
