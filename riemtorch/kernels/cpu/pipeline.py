"""A numba pipeline for functions that only kernels call.

By default numba optimises each function together with all that it calls, and makes machine code of it. A kernel
does both again once it has linked them, so the innermost loops would be compiled once for each level of calls.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class LinkOnly(Compiler):
    """Compile as far as LLVM's IR, and leave the rest to the kernel that links it."""

    def __init__(self, typing_context: Any, context: Any, library: Any, *rest: Any) -> None:
        super().__init__(typing_context, context, _Unoptimised(context.codegen(), "piece"), *rest)


class _Unoptimised(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()  # what callers link
        _set_linkage(self._shared_module, "linkonce_odr")
        _set_linkage(self._final_module, "available_externally")  # LLVM makes no machine code of these


def _set_linkage(module: Any, linkage: str) -> None:
    for function in module.functions:
        if not function.is_declaration:
            function.linkage = linkage
