"""Decorators for the functions that kernels call, and raw pointers, which cost less for each row than arrays."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from riemtorch.kernels.cpu.pipeline import LinkOnly
from riemtorch.kernels.registry import helpers_of

Pointer: TypeAlias = Any

# Multiplications and additions may fuse. Nothing is reordered, and NaN and infinity keep their meaning.
COMPILER_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy"}
_CALLEE_OPTIONS = {**COMPILER_OPTIONS, "pipeline_class": LinkOnly, "no_cfunc_wrapper": True}
ALIGNMENT = 64  # bytes of a cache line


def piece(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function callable in kernels, and inline it. It stays a plain function, which numba's cache can name."""
    return register_jitable(forceinline=True, **_CALLEE_OPTIONS)(function)


@functools.cache
def formula(function: Callable[..., Any]) -> Callable[..., Any]:
    """Apply `piece` to a plain function that Triton compiles too, and to the functions that it calls."""
    for helper in helpers_of(function):
        formula(helper)
    return piece(function)


def routine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function callable in kernels, without forcing it inline: it is too long to copy into each caller."""
    return register_jitable(forceinline=False, **_CALLEE_OPTIONS)(function)


@intrinsic
def pointer(typing_context: Any, address: Any, kind: Any) -> Any:
    """Return a pointer to numbers of this kind at an integer address."""
    result = types.CPointer(kind.instance_type)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(address, kind), generate


@intrinsic
def shift(typing_context: Any, start: Any, count: Any) -> Any:
    """Return the pointer `count` entries further on."""
    return start(start, types.intp), lambda context, builder, signature, args: builder.gep(args[0], [args[1]])


@piece
def aligned(memory: Any, real: Any) -> Pointer:
    """Return a pointer to the array's first entry whose address is a multiple of `ALIGNMENT`."""
    return pointer((np.int64(memory.ctypes.data) + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT, real)


@intrinsic
def take_ticket(typing_context: Any, counter: Any) -> Any:
    """Increment a counter that threads share, and return what it held."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", arguments[0], ir.Constant(ir.IntType(64), 1), "monotonic")

    return types.int64(counter), generate


@intrinsic
def prefetch(typing_context: Any, start: Any) -> Any:
    """Start loading a cache line that will be needed soon."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        byte_pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [byte_pointer, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [byte_pointer], kind)
        builder.call(function, [builder.bitcast(arguments[0], byte_pointer), word(0), word(3), word(1)])
        return context.get_dummy_value()

    return types.void(start), generate
