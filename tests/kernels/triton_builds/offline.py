"""Compile Triton's launches for a GPU that is not there."""

import re
import subprocess
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"


@contextmanager
def compiling_for(capability):
    """Each launch goes through Triton's own specialisation and cache, and its kernel is listed instead of run."""
    kernels, run = [], JITFunction.run
    gpu = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
    )

    def compile_only(self, *args, warmup, **kwargs):
        kernels.append(run(self, *args, warmup=True, **kwargs))

    with mock.patch.object(JITFunction, "run", compile_only), mock.patch.object(driver, "_active", gpu):
        yield kernels


def resources(kernel):
    """REG, STACK and LOCAL, as cuobjdump reports them. Spilled registers go to the stack."""
    cubin = next(path for name, path in kernel.metadata_group.items() if name.endswith(".cubin"))
    report = subprocess.run(
        [CUOBJDUMP, "-res-usage", cubin], capture_output=True, text=True, check=True
    ).stdout
    return {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", report)}
