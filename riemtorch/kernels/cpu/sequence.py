"""Run many jobs in one call. A thread that finds no chunk left in one job goes on to the next."""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from riemtorch.kernels.cpu.compiler import compile_kernel
from riemtorch.kernels.cpu.primitives import pointer


@intrinsic
def _call(typing_context: Any, function: Any, argument: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)])
        builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), [arguments[1]])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), generate


@functools.cache
def kernel() -> Any:
    """Return a C function of a list of addresses: a kernel's, its job's, the next kernel's and so on, and then 0."""

    def run(address: int) -> None:
        calls, i = pointer(address, np.int64), 0
        while calls[i]:
            _call(calls[i], calls[i + 1])
            i += 2

    return compile_kernel(run, "sequence")
