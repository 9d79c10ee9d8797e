"""What a Möbius linear layer on the ball of curvature -c does after its matrix product, and the gradient of that.

From |x|², the image Wx and the bias b, with the names of `nn/fused/mobius.py`:

    total = b + factor·image,  y = ((1 + share)·total - share·b) / (1 - c|b|² + share).

It is computed in float64. `d_name` is the gradient of `name`.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from riemtorch.kernels.cpu.chunks import decline, next_range, rows_per_chunk, run_in_chunks
from riemtorch.kernels.cpu.compiler import compile_kernel
from riemtorch.kernels.cpu.doubles import DOUBLES, dot, read, row, write
from riemtorch.kernels.cpu.lanes import total
from riemtorch.kernels.cpu.primitives import piece, pointer
from riemtorch.kernels.cpu.records import pack, reader

_SERIES_BELOW = 1e-4


class MobiusJob(NamedTuple):
    ticket: int
    declined: int
    c: float
    margin: float
    rows: int
    width: int
    chunk: int
    # Addresses.
    square: int
    image: int
    bias: int
    notes: int
    """|image|² and |total|² for each row."""
    y: int
    """Or in the backward pass its gradient."""
    d_square: int = 0
    d_image: int = 0
    sums: int = 0
    """For each chunk, its shares of d_b and then of d_c."""


_read_job = reader(MobiusJob)


def forward(
    c: float, margin: float, square: Tensor, image: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor] | None:
    """Return y and the notes, or None if a point comes within a few margins of the rim. All must be contiguous."""
    y, notes = torch.empty_like(image), image.new_empty(square.numel(), 2, dtype=torch.float64)
    return None if _run(False, c, margin, square, image, bias, notes, y) else (y, notes)


def backward(
    c: float, gradient: Tensor, square: Tensor, image: Tensor, bias: Tensor, notes: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of square, image, bias and c."""
    d_square, d_image, width = torch.empty_like(square), torch.empty_like(image), bias.numel()
    sums = notes.new_zeros(-(-square.numel() // rows_per_chunk(width)), width + 1)
    _run(True, c, 0.0, square, image, bias, notes, gradient, d_square, d_image, sums)
    sums = sums.sum(0)
    return d_square, d_image, sums[:-1].to(bias.dtype), sums[-1]


def _run(backwards: bool, c: float, margin: float, *tensors: Tensor) -> bool:
    rows, width = tensors[0].numel(), tensors[2].numel()
    job = pack(MobiusJob(0, 0, c, margin, rows, width, rows_per_chunk(width), *map(Tensor.data_ptr, tensors)))
    return run_in_chunks(_kernel(tensors[0].dtype, backwards), job, rows, job.chunk)


@piece
def _atanh_ratio(z: float) -> tuple[float, float]:
    """Return atanh(√z)/√z and its derivative."""
    if z < _SERIES_BELOW:
        return 1 + z * (1 / 3 + z * (1 / 5 + z / 7)), 1 / 3 + z * (2 / 5 + z * (3 / 7 + z * (4 / 9)))
    ratio = math.atanh(math.sqrt(z)) / math.sqrt(z)
    return ratio, (1 / (1 - z) - ratio) / (2 * z)


@piece
def _tanh_ratio(z: float) -> tuple[float, float]:
    """Return tanh(√z)/√z and its derivative."""
    if z < _SERIES_BELOW:
        slope = -1 / 3 + z * (4 / 15 + z * (-17 / 105 + z * (248 / 2835)))
        return 1 + z * (-1 / 3 + z * (2 / 15 - z * (17 / 315))), slope
    ratio = math.tanh(math.sqrt(z)) / math.sqrt(z)
    return ratio, (1 - z * ratio * ratio - ratio) / (2 * z)


@piece
def _forward_row(job: MobiusJob, i: int, bias_square: float, real: Any) -> bool:
    c, end, notes = job.c, job.width, row(job.notes, i, 2, np.float64)
    image, bias, y = row(job.image, i, end, real), pointer(job.bias, real), row(job.y, i, end, real)
    notes[0] = dot(image, image, end)
    stretch = _atanh_ratio(c * pointer(job.square, real)[i])[0]
    factor = stretch * _tanh_ratio(c * notes[0] * stretch * stretch)[0]
    squares = read(bias, 0, 0)
    for k in range(0, end, DOUBLES):
        summed = read(bias, k, end) + factor * read(image, k, end)
        squares += summed * summed
    notes[1] = total(squares)
    room, bias_room = 1 - factor * factor * c * notes[0], 1 - c * bias_square
    share = c * notes[1] / room
    of_total, of_bias = (1 + share) / (bias_room + share), share / (bias_room + share)
    for k in range(0, end, DOUBLES):
        own = read(bias, k, end)
        write(y, k, end, of_total * (own + factor * read(image, k, end)) - of_bias * own, real)
    return room > 2 * job.margin and bias_room / (bias_room + share) > 8 * job.margin


@piece
def _backward_row(job: MobiusJob, i: int, bias_square: float, real: Any) -> None:
    c, end, notes, square = job.c, job.width, row(job.notes, i, 2, np.float64), pointer(job.square, real)[i]
    image, bias, d_y = row(job.image, i, end, real), pointer(job.bias, real), row(job.y, i, end, real)
    d_image, sums = row(job.d_image, i, end, real), row(job.sums, i // job.chunk, end + 1, np.float64)
    image_square = c * notes[0]
    stretch, stretch_slope = _atanh_ratio(c * square)
    ratio, ratio_slope = _tanh_ratio(image_square * stretch * stretch)
    factor = stretch * ratio
    room, bias_room = 1 - factor * factor * image_square, 1 - c * bias_square
    share = c * notes[1] / room
    inverse = 1 / (bias_room + share)
    of_total, of_bias = (1 + share) * inverse, share * inverse

    on_total = on_bias = on_image = overlap = read(bias, 0, 0)
    for k in range(0, end, DOUBLES):
        gradient, own_bias, own_image = read(d_y, k, end), read(bias, k, end), read(image, k, end)
        summed = own_bias + factor * own_image
        on_total, on_bias = on_total + gradient * summed, on_bias + gradient * own_bias
        on_image, overlap = on_image + gradient * own_image, overlap + summed * own_image
    d_bias_room = total(of_bias * on_bias - of_total * on_total) * inverse
    d_total_square = -total(c * bias_square * on_total + bias_room * on_bias) * inverse * inverse / room
    d_room, along_total = -d_total_square * share, 2 * c * d_total_square
    d_factor = total(of_total * on_image + along_total * overlap) - 2 * factor * image_square * d_room
    d_image_square = d_factor * stretch**3 * ratio_slope - factor * factor * d_room
    d_square = d_factor * room * stretch_slope
    along_image, along_bias = 2 * c * d_image_square, -2 * c * d_bias_room
    for k in range(0, end, DOUBLES):
        gradient, own_bias, own_image = read(d_y, k, end), read(bias, k, end), read(image, k, end)
        d_total = of_total * gradient + along_total * (own_bias + factor * own_image)
        write(d_image, k, end, factor * d_total + along_image * own_image, real)
        d_bias = d_total - of_bias * gradient + along_bias * own_bias
        write(sums, k, end, read(sums, k, end) + d_bias, np.float64)
    pointer(job.d_square, real)[i] = c * d_square
    sums[end] += (
        d_square * square + d_image_square * notes[0] + d_total_square * notes[1] - d_bias_room * bias_square
    )


@functools.cache
def _kernel(dtype: torch.dtype, backwards: bool) -> Any:
    real = np.float32 if dtype is torch.float32 else np.float64

    def run(address: int) -> None:
        job = _read_job(address, np.float64)
        bias_square = dot(pointer(job.bias, real), pointer(job.bias, real), job.width)
        start, stop = next_range(address, job.rows, job.chunk)
        while start < stop:
            for i in range(start, stop):
                if backwards:
                    _backward_row(job, i, bias_square, real)
                elif not _forward_row(job, i, bias_square, real):
                    decline(address)
            start, stop = next_range(address, job.rows, job.chunk)

    return compile_kernel(run, f"mobius{'_gradient' * backwards}_{real.__name__}")
