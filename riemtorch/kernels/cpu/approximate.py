"""exp and log to a relative 1e-7, with no call and no branch, so that a loop over them is vectorised."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from riemtorch.kernels.cpu.doubles import BITS_OF_ROOT_HALF, LOG_2
from riemtorch.kernels.cpu.primitives import piece


@intrinsic
def _reinterpret(typing_context: Any, value: Any) -> Any:
    result = types.int64 if value == types.float64 else types.float64
    return result(value), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(result)
    )


@piece
def log(x: float) -> float:
    """Return the logarithm of a positive, normal number."""
    bits = _reinterpret(x)
    exponent = (bits - BITS_OF_ROOT_HALF) >> 52
    mantissa = _reinterpret(bits - (exponent << 52))
    z = (mantissa - 1) / (mantissa + 1)
    q = z * z
    return exponent * LOG_2 + 2 * z * (1 + q * (1 / 3 + q * (1 / 5 + q * (1 / 7))))


@piece
def exp(x: float) -> float:
    """Return exp of x clamped to ±300, so that a product of two results is still normal."""
    x = min(max(x, -300.0), 300.0)
    exponent = np.floor(x * (1 / LOG_2) + 0.5)
    r = x - exponent * LOG_2
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r / 5040))))))
    return series * _reinterpret((np.int64(exponent) + 1023) << 52)
