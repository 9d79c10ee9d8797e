"""The equations of a `RowRule` as the CPU kernels call them, and the gradients that they can take."""

from riemtorch.kernels import equations
from riemtorch.kernels.cpu.primitives import Pointer, formula, piece
from riemtorch.kernels.rule import LONGEST_GRADIENT

blend, second_moment, denominator = map(
    formula, (equations.blend, equations.second_moment, equations.denominator)
)


@piece
def all_moderate(gradient: Pointer, count: int) -> bool:
    """Return whether all entries are finite and below `LONGEST_GRADIENT`."""
    moderate = 0
    for j in range(count):
        moderate += abs(gradient[j]) < LONGEST_GRADIENT
    return moderate == count
