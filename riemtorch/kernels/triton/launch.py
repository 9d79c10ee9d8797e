"""Describe a step to the Triton kernel, and launch it.

The kernel works on addresses: the caller vouches that all tensors are contiguous, on one device and of the
right dtypes and shapes, and keeps them alive.
"""

import functools
import importlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from riemtorch.devices import is_capturing, upload
from riemtorch.kernels.registry import KernelGeometry, MatrixFormulas
from riemtorch.kernels.rule import Coefficients
from riemtorch.kernels.target import Target
from riemtorch.kernels.triton import flat, rows
from riemtorch.kernels.triton.job import TableRow, Variant, update
from riemtorch.kernels.triton.language import DTYPES, WARP, launching, register_limit
from riemtorch.linalg.matrices import working_dtype

_LEAST_WARPS = 4
_ENTRIES_A_THREAD = 8
_CAPTURES_IN_A_ROW = 64
_PASSED = [name for name in Coefficients._fields if name in update.arg_names]
# A CUDA graph keeps reading the tables that it was captured with, and nothing tells when it is gone.
_CAPTURED: list[Any] = []


class Kernel(NamedTuple):
    """One kernel that Triton compiles."""

    body: Any
    variant: Variant
    warps: int


@functools.cache
def kernel_for(geometry: KernelGeometry, dtype: torch.dtype, sparse: bool) -> Kernel | None:
    """Return the kernel for this geometry, or None if there is none or a point is too large for the registers."""
    formulas, space, double = geometry.formulas, geometry.constants, dtype is torch.float64
    dtypes = DTYPES[dtype], DTYPES[working_dtype(dtype)]
    if formulas is None:
        # Each entry of a sparse gradient takes registers for its own addresses.
        points = _LEAST_WARPS * WARP * (2 if sparse else _ENTRIES_A_THREAD)
        return Kernel(flat.step_points, Variant(*dtypes, points, sparse=sparse), _LEAST_WARPS)
    if isinstance(formulas, MatrixFormulas):
        module: Any = formulas.triton and importlib.import_module(formulas.triton)
        if not module or not (tile := module.tile(space.width // space.columns, space.columns, double)):
            return None
        return Kernel(
            module.step_points, Variant(*dtypes, 1, tile[0], tile[1], transposed=geometry.transposed), tile[2]
        )
    if space.width - formulas.has_time > longest_row(dtype):
        return None
    points, height, lanes, warps = row_tile(space.width - formulas.has_time)
    return Kernel(
        rows.stepper(formulas),
        Variant(*dtypes, points, height, lanes, formulas.has_time, sparse=sparse),
        warps,
    )


def longest_row(dtype: torch.dtype) -> int:
    """Return the most entries that a program holds without spilling registers."""
    return 4096 if dtype is torch.float32 else 2048


def row_tile(width: int) -> tuple[int, int, int, int]:
    """Return the rows of a tile, the pieces and lanes of a row, and the warps."""
    padded = max(triton.next_power_of_2(width), _ENTRIES_A_THREAD)
    lanes = max(padded // _ENTRIES_A_THREAD, 2)
    threads = max(lanes, _LEAST_WARPS * WARP)
    return threads // lanes, padded // lanes, lanes, threads // WARP


class Launcher:
    """Steps many parameters of one kernel and geometry in one launch, or one parameter with sparse gradients.

    A table on the device lists the parameters' addresses, so nothing is stacked or copied.
    """

    def __init__(
        self, kernel: Kernel, targets: Sequence[Target], steps: Sequence[Any], skips: Sequence[Tensor]
    ) -> None:
        """`steps` are the step counts, of which tensors are read on the device. `skips` counts skipped steps."""
        first = targets[0]
        self._kernel, self._device, self._first = kernel, first.points.device, first
        self._width = first.geometry.constants.width or 1
        table, programs = [], [0]
        for target, step, counter in zip(targets, steps, skips, strict=True):
            count = target.points.numel() // self._width
            momentum, square, peak = (*map(Tensor.data_ptr, target.slots), 0, 0, 0)[:3]
            table.append(
                TableRow(
                    first_program=programs[-1],
                    points=count,
                    guarded=target.guarded,
                    x=target.points.data_ptr(),
                    master=_address(target.master),
                    momentum=momentum,
                    square=square,
                    peak=peak,
                    step=_address(step),
                    skips=counter.data_ptr(),
                )
            )
            programs.append(programs[-1] + triton.cdiv(count, kernel.variant.points))
        self._programs, self._offsets = programs[-1], [0] * len(targets)
        owners = torch.arange(len(targets), dtype=torch.int32, device="cpu").repeat_interleave(
            _integers(programs).diff()
        )
        self._arguments: dict[str, Any] = {
            **first.geometry.constants._replace(width=self._width)._asdict(),
            "table": upload(_integers(table), self._device),
            "owners": upload(owners, self._device),
            "parameters": len(targets),
            "gradient_offsets": upload(_integers(self._offsets), self._device),
            "slots": len(first.slots),
            "stored_radius": first.stored_radius,
            "variant": kernel.variant,
            "body": kernel.body,
            "num_warps": kernel.warps,
            "num_stages": 1,  # a loop must not load ahead of a barrier
            "maxnreg": register_limit(kernel.warps * WARP),
        }
        self._staging: list[Tensor] = []
        """Pinned memory for the gradients' offsets during captures, when none can be pinned."""
        self._stages = len(targets) > 1 and isinstance(steps[0], Tensor)

    def can_launch(self) -> bool:
        if self._stages and not self._staging and not is_capturing():
            pinned = self._device.type == "cuda"
            shape = _CAPTURES_IN_A_ROW, len(self._offsets)
            self._staging = list(torch.empty(shape, dtype=torch.int64, device="cpu", pin_memory=pinned))
        return bool(self._staging) or not self._stages

    def dense(self, gradients: Sequence[Tensor], step: "StepArguments") -> None:
        """Step all the parameters with these gradients."""
        base = gradients[0].data_ptr()
        offsets = [address - base for address in map(Tensor.data_ptr, gradients)]
        arguments = {"gradient_base": base, "entries": 0, "rows": 0, "order": 0, "per_row": 1}
        if offsets != self._offsets and is_capturing():
            # The copy is part of the graph, so it serves no eager step.
            staged = self._staging.pop()
            uploaded = staged.copy_(_integers(offsets)).to(self._device, non_blocking=True)
            arguments["gradient_offsets"] = uploaded  # type: ignore[assignment]
            _CAPTURED.append(staged)
        elif offsets != self._offsets:
            self._offsets, self._arguments["gradient_offsets"] = (
                offsets,
                upload(_integers(offsets), self._device),
            )
        self._launch(self._programs, arguments, step)

    def sparse(self, indices: Tensor, values: Tensor, step: "StepArguments") -> None:
        """Step the listed rows. Sorting groups duplicates, and unlike coalescing needs no count on the host."""
        listed, order = indices.sort(stable=True)
        per_row = self._first.points[0].numel() // self._width
        programs = triton.cdiv(len(indices) * per_row, self._kernel.variant.points)
        arguments = {
            "entries": len(indices),
            "rows": listed.data_ptr(),
            "order": order.data_ptr(),
            "per_row": per_row,
        }
        self._launch(programs, arguments | {"gradient_base": values.data_ptr()}, step)

    def _launch(self, programs: int, arguments: dict[str, Any], step: "StepArguments") -> None:
        arguments = self._arguments | arguments
        if is_capturing():
            _CAPTURED.append(dict(self._arguments))
        numbers = step.coefficients
        log_keep, log_square_keep = (
            math.log(rate) if rate and step.corrects_bias else -math.inf
            for rate in (numbers.keep, numbers.square_keep)
        )
        with launching(self._device):
            update[(programs,)](
                **arguments,
                **{name: float(getattr(numbers, name)) for name in _PASSED},
                step=step.number,
                lr_address=_address(step.lr),
                log_keep=log_keep,
                log_square_keep=log_square_keep,
            )


class StepArguments(NamedTuple):
    coefficients: Coefficients
    number: int
    """The step count. Where that is on the device, the last two fields are used instead."""
    lr: Tensor | None = None
    corrects_bias: bool = False
    """Whether the kernel is to apply Adam's bias corrections."""


def _address(tensor: Any) -> int:
    return tensor.data_ptr() if isinstance(tensor, Tensor) else 0


def _integers(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")
