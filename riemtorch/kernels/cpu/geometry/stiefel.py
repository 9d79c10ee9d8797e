"""Stiefel matrices, with the Cholesky-QR retraction and transport by projection."""

import math

from riemtorch.kernels.cpu.matrices import (
    add_to_diagonal,
    combine,
    factorise,
    gram_matrix,
    mix_with_transpose,
    multiply,
    multiply_by_upper,
    overlap,
    scale_columns,
    square_sum,
)
from riemtorch.kernels.cpu.primitives import Pointer, piece, routine, shift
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
    _orthonormalise(x, u, gram, inverse, n, p, eps)
    if carries:
        overlap(gram, x, momentum, n, p)
        mix_with_transpose(gram, p, -0.5, -0.5)
        multiply(momentum, x, gram, n, p, True)
    if space.norm != 1:
        combine(x, space.norm, x, 0.0, x, n * p)


@routine
def _orthonormalise(
    q: Pointer, a: Pointer, gram: Pointer, inverse: Pointer, n: int, p: int, eps: float
) -> None:
    """Q of A = QR, by the least work that E = A'A - I allows, as in `linalg.banded`. A may be overwritten."""
    gram_matrix(gram, a, n, p)
    total = widest = mixing = 0.0
    for i in range(p):
        row = shift(gram, i * p)
        beside = square_sum(row, i) + square_sum(shift(row, i + 1), p - i - 1)
        column = beside + (row[i] - 1.0) ** 2
        total, widest, mixing = total + column, max(widest, column), max(mixing, beside)
    if total <= 0.25 and mixing <= p * (eps / 4) ** 2:  # R is diagonal
        for i in range(p):
            inverse[i] = 1 / math.sqrt(1.0 * gram[i * p + i])
        scale_columns(q, a, inverse, n, p)
        return
    if total * widest <= eps * eps:  # R⁻¹ to first order in E
        for i in range(p):
            for j in range(p):
                inverse[i * p + j] = -gram[i * p + j] if j > i else 0
            inverse[i * p + i] = 1.5 - gram[i * p + i] / 2
    else:
        if not total <= 0.25:  # up to there one pass is as good as two
            add_to_diagonal(gram, p, 1.0, 8 * eps * square_sum(a, n * p))
            factorise(gram, inverse, p)
            multiply_by_upper(q, a, inverse, n, p)
            combine(a, 1.0, q, 0.0, q, n * p)
            gram_matrix(gram, a, n, p)
        factorise(gram, inverse, p)
    multiply_by_upper(q, a, inverse, n, p)
