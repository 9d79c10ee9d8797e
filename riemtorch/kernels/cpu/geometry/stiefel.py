"""Stiefel matrices, with the Cholesky-QR retraction and transport by projection."""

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
def to_gradient(x: Pointer, work: Pointer, scratch: Pointer, space: Constants) -> float:
    n, p, beta = space.width // space.columns, space.columns, space.rotation_weight
    turn = shift(scratch, p * p)
    square_norm = space.norm * space.norm
    overlap(scratch, x, work, n, p)
    combine(turn, 1 / square_norm, scratch, 0.0, scratch, p * p)
    mix_with_transpose(turn, p, 0.5 / beta, -0.5 / beta)
    combine(scratch, 1.0, turn, -1 / square_norm, scratch, p * p)
    multiply(work, x, scratch, n, p, True)
    return abs(square_sum(work, n * p) - (1 - beta) * square_norm * square_sum(turn, p * p))


@piece
def move(
    x: Pointer, u: Pointer, momentum: Pointer, carries: bool, scratch: Pointer, space: Constants, eps: float
) -> None:
    n, p = space.width // space.columns, space.columns
    gram, inverse = scratch, shift(scratch, p * p)
    shrink = 1 / space.norm  # up to the last line the columns have norm 1
    combine(u, shrink, x, min(0.5 / math.sqrt(eps * square_sum(u, n * p)), shrink), u, n * p)
    overlap(gram, u, u, n, p)
    add_to_diagonal(gram, p, 1.0, -1.0)
    near = square_sum(gram, p * p) <= 0.25  # then one pass is as good as two
    add_to_diagonal(gram, p, 1.0, 1.0)
    if not near:
        add_to_diagonal(gram, p, 1.0, 8 * eps * square_sum(u, n * p))
        factorise(gram, inverse, p)
        multiply(x, u, inverse, n, p, False)
        combine(u, 1.0, x, 0.0, x, n * p)
        overlap(gram, u, u, n, p)
    factorise(gram, inverse, p)
    multiply(x, u, inverse, n, p, False)
    if carries:
        overlap(gram, x, momentum, n, p)
        mix_with_transpose(gram, p, -0.5, -0.5)
        multiply(momentum, x, gram, n, p, True)
    if space.norm != 1:
        combine(x, space.norm, x, 0.0, x, n * p)
