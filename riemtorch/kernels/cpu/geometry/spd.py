"""Positive definite matrices under the affine-invariant metric, with its polynomial retraction.

With X = R'R, `to_gradient` leaves R and R⁻¹ at the start of the scratch memory for `move`.
"""

import math

from riemtorch.kernels.cpu.matrices import (
    add_to_diagonal,
    combine,
    factorise,
    mix_with_transpose,
    multiply,
    overlap,
    square_sum,
)
from riemtorch.kernels.cpu.primitives import Pointer, piece, shift
from riemtorch.kernels.registry import Constants


@piece
def _congruence(a: Pointer, factor: Pointer, spare: Pointer, p: int) -> None:
    """A ← F'·sym(A)·F."""
    multiply(spare, a, factor, p, p, False)
    overlap(a, factor, spare, p, p)
    mix_with_transpose(a, p, 0.5, 0.5)


@piece
def to_gradient(x: Pointer, work: Pointer, scratch: Pointer, space: Constants) -> float:
    p, size = space.columns, space.width
    root, inverse, lower, spare = (
        scratch,
        shift(scratch, size),
        shift(scratch, 2 * size),
        shift(scratch, 3 * size),
    )
    combine(root, 1.0, x, 0.0, x, size)
    factorise(root, inverse, p)
    combine(lower, 1.0, root, 0.0, root, size)
    mix_with_transpose(lower, p, 0.0, 1.0)
    _congruence(work, lower, spare, p)
    square = square_sum(work, size)
    _congruence(work, root, spare, p)
    return square


@piece
def move(
    x: Pointer, u: Pointer, momentum: Pointer, carries: bool, scratch: Pointer, space: Constants, eps: float
) -> None:
    p, size = space.columns, space.width
    root, inverse, square = scratch, shift(scratch, size), shift(scratch, 2 * size)
    change, spare = shift(scratch, 3 * size), shift(scratch, 4 * size)
    _congruence(u, inverse, spare, p)
    peak = max(math.sqrt(square_sum(u, size)), 1.0)  # dividing by it keeps the powers finite
    combine(u, 1 / peak, u, 0.0, u, size)
    multiply(square, u, u, p, p, False)
    scale = (peak**-4 + square_sum(square, size) / 16) ** -0.25
    combine(u, scale / 2, u, scale * scale / 8, square, size)
    multiply(change, u, root, p, p, False)
    combine(spare, 2.0, root, 1.0, change, size)
    overlap(square, change, spare, p, p)
    combine(x, 1.0, x, 1.0, square, size)
    mix_with_transpose(x, p, 0.5, 0.5)
    if carries:
        combine(change, 1.0, root, 1.0, change, size)
        multiply(square, inverse, change, p, p, False)
        _congruence(momentum, square, spare, p)
    margin = 2 * math.sqrt(p) * eps
    combine(root, 1.0, x, 0.0, x, size)
    add_to_diagonal(root, p, 1 - margin, 0.0)
    if not factorise(root, inverse, p):
        add_to_diagonal(x, p, 1 + 2 * margin, 0.0)
