"""Matrix products in a kernel, by the BLAS that torch has loaded. In a parallel region that uses one thread."""

import ctypes
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from riemtorch.kernels.cpu.primitives import Pointer, piece, routine, shift
from riemtorch.torch_private import EXTENSION_PATH


def gemm_address(double: bool) -> int | None:
    """Return None if this build of torch does not export it."""
    function = getattr(ctypes.CDLL(EXTENSION_PATH), "dgemm_" if double else "sgemm_", None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


@intrinsic
def _call(typing_context: Any, function: Any, arguments: Any) -> Any:
    """Call it as Fortran does: pointers to everything, and then the lengths of its two strings."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        values = [builder.extract_value(given[1], i) for i in range(len(arguments))] + [ir.IntType(64)(1)] * 2
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(given[0], kind.as_pointer()), values)
        return context.get_dummy_value()

    return types.void(types.int64, arguments), generate


@routine
def gemm(
    blas: Any, c: Pointer, beta: float, alpha: float, a: Any, b: Any, rows: int, depth: int, columns: int
) -> None:
    """C ← βC + αAB, for row-major matrices. Each of `a` and `b` is a pointer, and whether to transpose it.

    `blas` is the address of the function, with room for 8 int32 and 2 reals.
    """
    function, integers, reals = blas
    # Fortran's matrices are column-major, so it is asked for C' = B'A'.
    integers[0], integers[1], integers[2], integers[3] = _flag(b[1]), _flag(a[1]), columns, rows
    integers[4], integers[5], integers[6] = depth, depth if b[1] else columns, rows if a[1] else depth
    reals[0], reals[1] = alpha, beta
    n, at = shift(integers, 2), integers
    _call(
        function,
        (
            at,
            shift(at, 1),
            n,
            shift(at, 3),
            shift(at, 4),
            reals,
            b[0],
            shift(at, 5),
            a[0],
            shift(at, 6),
            shift(reals, 1),
            c,
            n,
        ),
    )


@piece
def _flag(transposed: bool) -> int:
    """The letter T or N in every byte, so that it comes first in either byte order."""
    return 0x54545454 if transposed else 0x4E4E4E4E
