"""The metric on positive definite matrices that makes log an isometry. The frame of U is Dlog(X)[U]."""

import torch
from torch import Tensor

from riemtorch.linalg import sym
from riemtorch.linalg.definite import refined_cholesky
from riemtorch.linalg.differences import EXP, LOG
from riemtorch.linalg.spectral import Spectrum, gram_spectrum, spectrum
from riemtorch.linalg.transforms import with_value


def to_frames(x: Tensor, *tangents: Tensor) -> list[Tensor]:
    at = _spectrum(x)
    return [sym(at.derivative(LOG, u)) for u in tangents]


def from_frame(x: Tensor, z: Tensor) -> Tensor:
    return _lift(_spectrum(x), z)


egrad2frame = from_frame  # it is its own transpose


def egrad2rgrad(x: Tensor, u: Tensor) -> Tensor:
    at = _spectrum(x)
    return _lift(at, _lift(at, u))


def acc(x: Tensor, u: Tensor) -> Tensor:
    at = _spectrum(x)
    w = at.derivative(LOG, u)
    return at.mapped(LOG).derivative(EXP, w, 2 * w)


def expmap(x: Tensor, u: Tensor) -> Tensor:
    at = _spectrum(x)
    start, w = at.mapped(LOG), sym(at.derivative(LOG, u))
    end = spectrum(start.matrix + w)
    y, short = end.map(EXP), torch.linalg.matrix_norm(w.detach(), keepdim=True) < 1
    # A sum keeps the digits of a short step, which a round trip through the logarithm would lose.
    return sym(with_value(y, torch.where(short, x + start.change_to(end, EXP, w), y)))


def separation(x: Tensor, y: Tensor) -> Tensor:
    """Return a matrix whose norm is the distance."""
    return _log_frame(_spectrum(x), x, y)


def logmap(x: Tensor, y: Tensor) -> Tensor:
    at = _spectrum(x)
    return _lift(at, _log_frame(at, x, y))


def transp(x: Tensor, y: Tensor, v: Tensor) -> Tensor:
    return from_frame(y, *to_frames(x, v))


def _spectrum(x: Tensor) -> Spectrum:
    """Return the spectrum, found from the Cholesky factor so that rounding turns no small eigenvalue negative."""
    return gram_spectrum(refined_cholesky(x.detach()))._replace(matrix=sym(x))


def _lift(at: Spectrum, z: Tensor) -> Tensor:
    return sym(at.mapped(LOG).derivative(EXP, z))


def _log_frame(start: Spectrum, x: Tensor, y: Tensor) -> Tensor:
    """Return log Y - log X, which for near points is found from Y - X."""
    end = _spectrum(y)
    plain = end.map(LOG) - start.map(LOG)
    near = torch.linalg.matrix_norm(plain.detach(), keepdim=True) < 1
    return with_value(plain, torch.where(near, start.change_to(end, LOG, sym(y - x)), plain))
