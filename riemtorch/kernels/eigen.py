"""Choose the kernel, if any, for the eigenpairs of a batch of real symmetric matrices."""

import importlib

from torch import Tensor

from riemtorch.linalg.readable import holds_plain_numbers
from riemtorch.linalg.spectral import Spectrum, eigenpairs, spectrum

_FEWEST, _LARGEST = 8, 48  # beyond these, loading the kernel would not pay


def batch_spectrum(a: Tensor) -> Spectrum:
    """Return `linalg.spectral.spectrum(a)`, without LAPACK's overhead for each of many small matrices on a CPU."""
    return spectrum(a, _eigenpairs)


def _eigenpairs(a: Tensor) -> tuple[Tensor, Tensor]:
    if a.is_cpu and holds_plain_numbers(a):
        count, size = a.shape[:-2].numel(), a.shape[-1]
        if count >= _FEWEST and size <= _LARGEST:
            jacobi = importlib.import_module("riemtorch.kernels.cpu.jacobi")  # it imports numba
            if jacobi.outruns_lapack(count, size, a.itemsize):
                return jacobi.eigenpairs(a)
    return eigenpairs(a)
