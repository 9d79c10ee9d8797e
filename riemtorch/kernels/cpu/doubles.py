"""Registers of float64 over memory of either precision, and asinh of them."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from riemtorch.kernels.cpu.lanes import Lanes, convert, if_below, load, store, total
from riemtorch.kernels.cpu.primitives import Pointer, piece, pointer, routine, shift

DOUBLES = Lanes(types.float64).count
LOG_2 = math.log(2)
BITS_OF_ROOT_HALF = int(np.float64(math.sqrt(0.5)).view(np.int64))


@intrinsic
def _first_lanes(typing_context: Any, lanes: Any) -> Any:
    order = ir.VectorType(ir.IntType(32), DOUBLES)(list(range(DOUBLES)))
    return Lanes(lanes.real, DOUBLES)(lanes), lambda context, builder, _, args: builder.shuffle_vector(
        args[0], args[0], order
    )


@intrinsic
def _split(typing_context: Any, lanes: Any) -> Any:
    """Return m between √½ and √2, and the whole number e, such that a positive, normal number is m·2ᵉ."""
    result = types.UniTuple(lanes, 2)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        reals, words = arguments[0].type, ir.VectorType(ir.IntType(64), lanes.count)
        bits, places = builder.bitcast(arguments[0], words), words([52] * lanes.count)
        exponent = builder.ashr(builder.sub(bits, words([BITS_OF_ROOT_HALF] * lanes.count)), places)
        mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, places)), reals)
        narrow = builder.trunc(exponent, ir.VectorType(ir.IntType(32), lanes.count))  # AVX2 converts no int64
        return context.make_tuple(builder, result, [mantissa, builder.sitofp(narrow, reals)])

    return result(lanes), generate


@piece
def row(address: int, index: int, length: int, real: Any) -> Pointer:
    return shift(pointer(address, real), index * length)


@piece
def read(numbers: Pointer, start: int, stop: int) -> Any:
    """Return the next `DOUBLES` numbers of a row, with zeros from `stop` on."""
    return convert(_first_lanes(load(shift(numbers, start), min(stop - start, DOUBLES))), np.float64)


@piece
def write(numbers: Pointer, start: int, stop: int, lanes: Any, real: Any) -> None:
    store(shift(numbers, start), stop - start, convert(lanes, real))


@routine
def dot(a: Pointer, b: Pointer, size: int) -> float:
    terms = read(a, 0, size) * read(b, 0, size)
    for k in range(DOUBLES, size, DOUBLES):
        terms += read(a, k, size) * read(b, k, size)
    return total(terms)


@piece
def asinh(sinh: Any, cosh: Any) -> Any:
    """Return asinh to a few roundings, given also the result's cosh.

    It is e·log 2 + 2 atanh z. Near 0, z is tanh of half the result, which does not cancel.
    """
    size = max(sinh, 0.0 - sinh)
    power = size + cosh
    mantissa, exponent = _split(power)
    z = if_below(exponent, 0.5, size, mantissa - 1) / (if_below(exponent, 0.5, cosh, mantissa) + 1)
    q = z * z
    tail = 1 / 11 + q * (1 / 13 + q * (1 / 15 + q * (1 / 17 + q * (1 / 19))))
    result = exponent * LOG_2 + 2 * z * (1 + q * (1 / 3 + q * (1 / 5 + q * (1 / 7 + q * (1 / 9 + q * tail)))))
    return if_below(sinh, 0.0, 0.0 - result, result)
