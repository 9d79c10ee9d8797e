"""The equations of a `RowRule` as the CPU kernels call them, and the gradients that they can take."""

from riemtorch.kernels import equations
from riemtorch.kernels.cpu.primitives import Pointer, formula, piece
from riemtorch.kernels.rule import LONGEST_GRADIENT

blend, record, denominator = map(formula, (equations.blend, equations.record, equations.denominator))


@piece
def all_moderate(gradient: Pointer, count: int) -> bool:
    moderate = 0
    for j in range(count):
        moderate += abs(gradient[j]) < LONGEST_GRADIENT
    return moderate == count
