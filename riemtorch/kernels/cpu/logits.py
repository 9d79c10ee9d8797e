"""The hyperbolic classifier at curvature -c: one kernel before and one after each pass's matrix products.

A point x has a conformal factor f (1 on Lorentz) and a height h, which is its time coordinate over f. A class with
the point p and the weight w has the normal n = w + shift·p, whose time coordinate is t, and the scale a = |w|/√c.

    logit = 2a·asinh(s),  with s = f·(⟨x, n⟩ - h·t)/a.

All but the products is computed in float64. `d_name` is the gradient of `name`.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from riemtorch.kernels.cpu.chunks import CHUNK_ENTRIES, decline, next_range, rows_per_chunk, run_in_chunks
from riemtorch.kernels.cpu.compiler import compile_kernel
from riemtorch.kernels.cpu.doubles import DOUBLES, asinh, dot, read, row, write
from riemtorch.kernels.cpu.lanes import total
from riemtorch.kernels.cpu.primitives import Pointer, piece, pointer, shift
from riemtorch.kernels.cpu.records import pack, reader

_PREPARE, _LOGITS, _PULL_BACK, _FINISH = range(4)


class Limits(NamedTuple):
    """Bounds on the inputs. The kernels decline a point or class that reaches one."""

    of_x: float
    """On c|x|²."""
    of_points: float
    """On c|p|²."""
    of_squares: float
    """On every squared norm."""


class LogitsJob(NamedTuple):
    ticket: int
    declined: int
    c: float
    on_ball: int
    rows: int
    classes: int
    width: int
    limits: Limits
    tiny: float
    narrow: int
    """Whether the logits are float32, which they may be while all else is float64."""
    stage: int = 0
    chunk: int = 0
    end: int = 0
    # Addresses.
    x: int = 0
    points: int = 0
    weight: int = 0
    normals: int = 0
    class_notes: int = 0
    """Four rows: a, 1/a, t and |p|²."""
    row_notes: int = 0
    """f, h and |x|² for each point."""
    sinhs: int = 0
    """At first the products."""
    logits: int = 0
    """Or in the backward pass their gradients."""
    d_products: int = 0
    class_sums: int = 0
    """For each chunk of rows, its shares of d_a and d_t."""
    d_squares: int = 0
    """Of c|x|²."""
    d_x: int = 0
    d_points: int = 0
    """At first d_n."""
    d_weight: int = 0
    d_c: int = 0
    """The share of each class, and then of each point."""


_read_job = reader(LogitsJob)
_NO_LIMITS = Limits(math.inf, math.inf, math.inf)


def forward(
    on_ball: bool, c: float, limits: Limits, dtype: torch.dtype, x: Tensor, points: Tensor, weight: Tensor
) -> tuple[Tensor, ...] | None:
    """Return logits of this dtype and then what `backward` needs, or None beyond the limits. All must be contiguous."""
    rows, classes, normals = x.shape[0], points.shape[0], torch.empty_like(points)
    class_notes, row_notes = (x.new_empty(shape, dtype=torch.float64) for shape in ((4, classes), (rows, 3)))
    job = _job(on_ball, c, limits, dtype, x, points, weight, normals, class_notes, row_notes)
    _run_stage(job, x.dtype, _PREPARE)
    if job.declined:
        return None
    sinhs = x @ normals.T if on_ball else x[:, 1:] @ normals[:, 1:].T
    logits = torch.empty_like(sinhs, dtype=dtype)
    job.sinhs, job.logits = sinhs.data_ptr(), logits.data_ptr()
    _run_stage(job, x.dtype, _LOGITS)
    return logits, sinhs, normals, class_notes, row_notes


def backward(
    on_ball: bool, c: float, tracks_x: bool, gradient: Tensor, *saved: Tensor
) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
    """Return the gradients of x, the points and the weight, and the terms that sum to the gradient of c.

    `saved` is x, the points, the weight and what `forward` returned after the logits.
    """
    x, points, weight, sinhs, normals, *notes = saved
    job = _job(on_ball, c, _NO_LIMITS, gradient.dtype, x, points, weight, normals, *notes)
    d_products, d_weight = torch.empty_like(sinhs), torch.empty_like(weight)
    chunks = -(-job.rows // rows_per_chunk(job.classes))
    class_sums = notes[0].new_zeros(chunks, 2, job.classes)
    d_squares, d_c = notes[0].new_empty(job.rows), notes[0].new_empty(job.classes + job.rows)
    job.sinhs, job.logits, job.d_products = sinhs.data_ptr(), gradient.data_ptr(), d_products.data_ptr()
    job.class_sums, job.d_squares, job.d_c = class_sums.data_ptr(), d_squares.data_ptr(), d_c.data_ptr()
    _run_stage(job, x.dtype, _PULL_BACK)
    d_points, d_x = d_products.T @ x, d_products @ normals if tracks_x else None
    job.d_points, job.d_weight = d_points.data_ptr(), d_weight.data_ptr()
    job.d_x = 0 if d_x is None else d_x.data_ptr()
    _run_stage(job, x.dtype, _FINISH)
    return d_x, d_points, d_weight, d_c


def _job(on_ball: bool, c: float, limits: Limits, dtype: torch.dtype, *tensors: Tensor) -> Any:
    rows, (classes, width) = tensors[0].shape[0], tensors[1].shape
    job = pack(
        LogitsJob(
            0,
            0,
            c,
            on_ball,
            rows,
            classes,
            width,
            pack(limits),
            torch.finfo(dtype).tiny,
            dtype is torch.float32,
        )
    )
    job.x, job.points, job.weight, job.normals, job.class_notes, job.row_notes = map(Tensor.data_ptr, tensors)
    return job


def _run_stage(job: Any, dtype: torch.dtype, stage: int) -> None:
    """Run one stage, which goes over the rows of logits, or over the classes and then the points."""
    if stage in (_LOGITS, _PULL_BACK):
        count, chunk = job.rows, rows_per_chunk(job.classes)
    else:
        count, chunk = job.classes + job.rows, max(CHUNK_ENTRIES // job.width, 1)
    job.stage, job.end, job.chunk = stage, count, chunk
    run_in_chunks(_kernel(dtype, stage >= _PULL_BACK), job, count, chunk)


@piece
def _vector(job: LogitsJob, address: int, index: int, real: Any) -> Pointer:
    """Return a pointer to a row's spatial coordinates."""
    return shift(pointer(address, real), index * job.width + 1 - job.on_ball)


@piece
def _lift(job: LogitsJob, square: float) -> tuple[float, float]:
    """Return the conformal factor f and the height h of a point with this squared norm."""
    if job.on_ball:
        return 2 / (1 - job.c * square), (1 + job.c * square) / 2
    return 1.0, math.sqrt(1 + job.c * square)


@piece
def _prepare_class(job: LogitsJob, j: int, real: Any) -> bool:
    size, classes, notes = job.width - 1 + job.on_ball, job.classes, pointer(job.class_notes, np.float64)
    p, w = _vector(job, job.points, j, real), row(job.weight, j, size, real)
    pp, ww = dot(p, p, size), dot(w, w, size)
    factor, height = _lift(job, pp)
    time = factor * dot(p, w, size)
    multiple, normal = job.c * time / (1 if job.on_ball else 1 + height), _vector(job, job.normals, j, real)
    row(job.normals, j, job.width, real)[0] = 0
    for k in range(0, size, DOUBLES):
        write(normal, k, size, read(w, k, size) + multiple * read(p, k, size), real)
    scale = math.sqrt((1.0 if ww < job.tiny else ww) / job.c)  # a zero normal has a gradient
    notes[j], notes[classes + j], notes[2 * classes + j], notes[3 * classes + j] = scale, 1 / scale, time, pp
    return job.c * pp < job.limits.of_points and pp + ww < job.limits.of_squares


@piece
def _prepare_point(job: LogitsJob, i: int, real: Any) -> bool:
    x, notes = _vector(job, job.x, i, real), row(job.row_notes, i, 3, np.float64)
    notes[2] = xx = dot(x, x, job.width - 1 + job.on_ball)
    notes[0], notes[1] = _lift(job, xx)
    return job.c * xx < job.limits.of_x and xx < job.limits.of_squares


@piece
def _logits(job: LogitsJob, i: int, real: Any) -> None:
    end, notes, scales = (
        job.classes,
        row(job.row_notes, i, 3, np.float64),
        pointer(job.class_notes, np.float64),
    )
    sinhs = row(job.sinhs, i, end, real)
    factor, height, inverses, times = notes[0], notes[1], shift(scales, end), shift(scales, 2 * end)
    for j in range(0, end, DOUBLES):
        sinh = (read(sinhs, j, end) - height * read(times, j, end)) * (factor * read(inverses, j, end))
        write(sinhs, j, end, sinh, real)
        logits = 2 * read(scales, j, end) * asinh(sinh, math.sqrt(1 + sinh * sinh))
        if job.narrow:
            write(row(job.logits, i, end, np.float32), j, end, logits, np.float32)
        else:
            write(row(job.logits, i, end, np.float64), j, end, logits, np.float64)


@piece
def _pull_back(job: LogitsJob, i: int, real: Any) -> None:
    end, notes, scales = (
        job.classes,
        row(job.row_notes, i, 3, np.float64),
        pointer(job.class_notes, np.float64),
    )
    sinhs = row(job.sinhs, i, end, real)
    d_products, d_scales = (
        row(job.d_products, i, end, real),
        row(job.class_sums, i // job.chunk, 2 * end, np.float64),
    )
    factor, height, times, d_times = notes[0], notes[1], shift(scales, 2 * end), shift(d_scales, end)
    moments = pulls = read(scales, 0, 0)
    for j in range(0, end, DOUBLES):
        if job.narrow:
            gradient = 2 * read(row(job.logits, i, end, np.float32), j, end)
        else:
            gradient = 2 * read(row(job.logits, i, end, np.float64), j, end)
        sinh = read(sinhs, j, end)
        cosh = math.sqrt(1 + sinh * sinh)
        slope = gradient / cosh
        d_product, moment = slope * factor, slope * sinh
        write(d_products, j, end, d_product, real)
        write(d_scales, j, end, read(d_scales, j, end) + (gradient * asinh(sinh, cosh) - moment), np.float64)
        write(d_times, j, end, read(d_times, j, end) - d_product * height, np.float64)
        moments += moment * read(scales, j, end)
        pulls += d_product * read(times, j, end)
    d_square = total(moments * factor - pulls) / 2 if job.on_ball else -total(pulls) / (2 * height)
    pointer(job.d_squares, np.float64)[i] = d_square
    pointer(job.d_c, np.float64)[end + i] = d_square * notes[2]


@piece
def _finish_class(job: LogitsJob, j: int, real: Any) -> None:
    c, size, classes = job.c, job.width - 1 + job.on_ball, job.classes
    notes, sums = pointer(job.class_notes, np.float64), pointer(job.class_sums, np.float64)
    scale, time, pp = notes[j], notes[2 * classes + j], notes[3 * classes + j]
    p, w = _vector(job, job.points, j, real), row(job.weight, j, size, real)
    d_p, d_w = _vector(job, job.d_points, j, real), row(job.d_weight, j, size, real)
    d_scale = d_time = 0.0
    for chunk in range(-(-job.rows // rows_per_chunk(classes))):
        d_scale, d_time = (
            d_scale + sums[2 * chunk * classes + j],
            d_time + sums[(2 * chunk + 1) * classes + j],
        )
    factor, height = _lift(job, pp)
    share, d_multiple = 1 / (1 if job.on_ball else 1 + height), dot(d_p, p, size)
    multiple, d_offset = c * share * time, factor * (d_time + c * share * d_multiple)
    d_square = d_offset * time / 2 if job.on_ball else -d_multiple * multiple * share / (2 * height)
    along_p, along_w = 2 * c * d_square, d_scale / (c * scale)
    for k in range(0, size, DOUBLES):
        d_normal, own_p, own_w = read(d_p, k, size), read(p, k, size), read(w, k, size)
        write(d_p, k, size, multiple * d_normal + d_offset * own_w + along_p * own_p, real)
        write(d_w, k, size, d_normal + d_offset * own_p + along_w * own_w, real)
    if not job.on_ball:
        d_p[-1] = 0
    pointer(job.d_c, np.float64)[j] = d_multiple * share * time + d_square * pp - d_scale * scale / (2 * c)


@piece
def _finish_point(job: LogitsJob, i: int, real: Any) -> None:
    size, along_x = job.width - 1 + job.on_ball, 2 * job.c * pointer(job.d_squares, np.float64)[i]
    x, d_x = _vector(job, job.x, i, real), _vector(job, job.d_x, i, real)
    for k in range(0, size, DOUBLES):
        write(d_x, k, size, read(d_x, k, size) + along_x * read(x, k, size), real)


@functools.cache
def _kernel(dtype: torch.dtype, backwards: bool) -> Any:
    real = np.float32 if dtype is torch.float32 else np.float64

    def run_forward(address: int) -> None:
        job = _read_job(address, np.float64)
        start, stop = next_range(address, job.end, job.chunk)
        while start < stop:
            for i in range(start, stop):
                if job.stage == _LOGITS:
                    _logits(job, i, real)
                elif not (
                    _prepare_class(job, i, real)
                    if i < job.classes
                    else _prepare_point(job, i - job.classes, real)
                ):
                    decline(address)
            start, stop = next_range(address, job.end, job.chunk)

    def run_backward(address: int) -> None:
        job = _read_job(address, np.float64)
        start, stop = next_range(address, job.end, job.chunk)
        while start < stop:
            for i in range(start, stop):
                if job.stage == _PULL_BACK:
                    _pull_back(job, i, real)
                elif i < job.classes:
                    _finish_class(job, i, real)
                elif job.d_x:
                    _finish_point(job, i - job.classes, real)
            start, stop = next_range(address, job.end, job.chunk)

    run, name = (run_backward, "logits_gradient") if backwards else (run_forward, "logits")
    return compile_kernel(run, f"{name}_{real.__name__}")
