"""The description of one kernel call, which all its threads read."""

from typing import NamedTuple

import numpy as np

from riemtorch.kernels.cpu.primitives import piece, pointer
from riemtorch.kernels.cpu.records import reader, word_of
from riemtorch.kernels.registry import Constants
from riemtorch.kernels.rule import Coefficients


class Job(NamedTuple):
    ticket: int = 0
    """The number of chunks taken so far. It comes first, so the job's address is also its own."""
    skipped: int = 0
    """Set by `report_skip`."""
    work: int = 0
    """The points to update, or on flat space the rows."""
    chunk: int = 0
    per_row: int = 1
    """The points in one row of a sparse gradient."""
    size: int = 0
    guarded: int = 0
    transposed: int = 0
    """Whether matrices are stored column by column."""
    # Addresses, 0 where unused. The last three are those of a sparse gradient: see `duplicates`.
    x: int = 0
    gradient: int = 0
    momentum: int = 0
    square: int = 0
    peak: int = 0
    indices: int = 0
    heads: int = 0
    following: int = 0
    space: Constants = Constants()
    """On flat space its `width` is that of the rows into which the tensor is cut."""
    step: Coefficients = Coefficients._make([0.0] * len(Coefficients._fields))


read_job = reader(Job)
_SKIPPED = word_of(Job, "skipped")


@piece
def report_skip(address: int) -> None:
    pointer(address, np.int64)[_SKIPPED] = 1
