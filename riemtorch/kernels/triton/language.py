"""Functions that Triton lacks, and the translation of the formulas that the CPU kernels run too."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl

from riemtorch.kernels.registry import globals_used

Block: TypeAlias = tl.tensor

WARP = 32
DTYPES = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}


@triton.jit
def sqrt(x: Block) -> Block:
    """Return the square root. Triton's own is approximate in float32, and takes denormal numbers for zero."""
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def log1p(x: Block) -> Block:
    """Return log(1 + x). The quotient makes up for the rounding of 1 + x."""
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * (x / (rounded - 1)))


@triton.jit
def asinh(x: Block) -> Block:
    """Return asinh(x) for x ≥ 0."""
    return log1p(x + x * x / (1 + sqrt(1 + x * x)))


@triton.jit
def atanh(x: Block) -> Block:
    return 0.5 * log1p(2 * x / (1 - x))


@triton.jit
def double(value: Block) -> Block:
    """Return a kernel's float64 argument as a tensor. The interpreter hands it over as a Python float."""
    return tl.full((), value, tl.float64)


@triton.jit
def constant(like: Block, value: tl.constexpr) -> Block:
    """Return a constant of the dtype of `like`. A bare number would be rounded to float32."""
    return tl.full((), value, like.dtype)


@triton.jit
def minimum(a: Block, b: Block) -> Block:
    """Return the minimum. As for Python's floats, a NaN in the first argument is kept."""
    return tl.where(b < a, b, a)


@triton.jit
def maximum(a: Block, b: Block) -> Block:
    return tl.where(b > a, b, a)


@triton.jit
def rounded(x: Block, dtype: tl.constexpr) -> Block:
    """Return the nearest number of a half-precision dtype, still in float32."""
    if dtype == tl.bfloat16:
        # Written out, because Triton's interpreter truncates.
        bits = x.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
        nearest = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    else:
        nearest = x.to(dtype).to(tl.float32)
    return nearest


_EQUIVALENTS = {math.sqrt: sqrt, math.asinh: asinh, math.atanh: atanh}


@functools.cache
def translated(function: Any) -> Any:
    """Return a plain function of numbers as a Triton function, with those that it calls."""
    # Triton evaluates annotations, and takes no alias of Any for one.
    names = {name: Block for name, value in function.__globals__.items() if value is Any}
    names |= {"tl": tl, "min": minimum, "max": maximum}
    for name, value in globals_used(function).items():
        if isinstance(value, FunctionType):
            names[name] = translated(value)
        else:
            names[name] = _EQUIVALENTS.get(value, value) if callable(value) else tl.constexpr(value)
    return with_globals(function, names)


def with_globals(function: Any, names: dict[str, Any]) -> Any:
    """Compile a copy of a function in which these global names have other values."""
    scope = function.__globals__ | names
    copy = FunctionType(
        function.__code__, scope, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__annotations__ = function.__annotations__
    return triton.jit(copy)


def register_limit(threads: int) -> int:
    """Return all the registers that a thread can have. Left to itself, the assembler may spill to use fewer."""
    return min(65536 // threads, 255)


@contextmanager
def launching(device: torch.device) -> Iterator[None]:
    """Make the device current, since Triton launches there, and mute the interpreter's warnings of masked-out NaN."""
    with torch.cuda.device(device) if device.type == "cuda" else np.errstate(all="ignore"):
        yield
