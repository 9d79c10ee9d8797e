"""The layers of Huang and Van Gool, "A Riemannian Network for SPD Matrix Learning" (2017)."""

import functools
import math

import torch
from torch import Tensor, nn

from riemtorch.kernels.eigen import batch_spectrum
from riemtorch.linalg import sym
from riemtorch.linalg.definite import is_soundly_definite, keep_definite, margin
from riemtorch.linalg.differences import LOG, ScalarFunction
from riemtorch.linalg.matrices import identity_like, working_dtype
from riemtorch.linalg.precision import full_precision
from riemtorch.linalg.readable import can_branch_on
from riemtorch.linalg.spectral import Spectrum
from riemtorch.manifolds import Stiefel
from riemtorch.manifolds.internals.arguments import Device
from riemtorch.nn.layer import ManifoldLayer, as_count, as_positive, require_floats, result_dtype
from riemtorch.tensors import ManifoldParameter


class BiMap(ManifoldLayer):
    """A bilinear layer that maps positive definite matrices to smaller ones.

    Y = W'XW. `weight` is (in_features, out_features) with orthonormal columns, so Y is positive definite if X is, and
    no worse conditioned. It starts as a random point of `Stiefel(canonical=False)`. The input is read as (X + X')/2.

    Args:
        in_features: The side of an input matrix.
        out_features: The side of an output matrix, which is `in_features` at most.
        channels: The number of separate weights. The input's third axis from the end then has this size, or 1 to
            give each weight the same matrix.
        device: The device of the weight.
        dtype: The dtype of the weight.

    Shape:
        (…, in_features, in_features) maps to (…, out_features, out_features).

    Examples:
        >>> spd = rt.SymmetricPositiveDefinite()
        >>> y = rt.nn.BiMap(5, 3)(spd.random(8, 5, 5))
        >>> y.shape, spd.check_point_on_manifold(y)
        (torch.Size([8, 3, 3]), True)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        channels: int | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = as_count("in_features", in_features)
        self.out_features = as_count("out_features", out_features)
        self.channels = None if channels is None else as_count("channels", channels)
        if self.out_features > self.in_features:
            raise ValueError(
                f"out_features={out_features} is above in_features={in_features}, so the result would be singular"
            )
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"dtype must be a real floating-point type, such as float32; got {dtype}")
        self.manifold = Stiefel(canonical=False)
        shape = (*([] if self.channels is None else [self.channels]), self.in_features, self.out_features)
        self.weight = ManifoldParameter(torch.empty(shape, device=device, dtype=dtype), self.manifold)
        self.reset_parameters()

    def _initialise(self) -> None:
        weight = self.weight
        points = self.manifold.random(weight.shape, dtype=working_dtype(weight.dtype), device=weight.device)
        self._place(weight, points)

    def forward(self, x: Tensor) -> Tensor:
        _require_matrices(self, x)
        if x.shape[-1] != self.in_features or (
            self.channels is not None and (x.ndim < 3 or x.shape[-3] not in (1, self.channels))
        ):
            sizes = [*self.weight.shape[:-1], self.in_features]
            raise ValueError(f"BiMap takes shape (…, {', '.join(map(str, sizes))}); got {tuple(x.shape)}")
        dtype = torch.promote_types(x.dtype, self.weight.dtype)
        with full_precision(x.device):
            weight = self.weight.to(working_dtype(dtype))
            # With the weight on the right each time, a batch is one large product.
            y = sym((x.to(weight.dtype) @ weight).mT.contiguous() @ weight)
            return keep_definite(y, dtype)

    def extra_repr(self) -> str:
        channels = "" if self.channels is None else f", channels={self.channels}"
        return f"in_features={self.in_features}, out_features={self.out_features}{channels}"


class ReEig(nn.Module):
    """An activation that raises a symmetric matrix's small or negative eigenvalues to a threshold.

    Y = Q·max(Λ, threshold)·Q' for X = QΛQ'. Where the threshold is lost in the rounding of Y's entries, its diagonal
    is raised by a few eps.

    Args:
        threshold: The least eigenvalue of the output, a positive number.

    Shape:
        Symmetric matrices (…, n, n) map to positive definite ones of the same shape.

    Examples:
        >>> rt.nn.ReEig(0.5)(torch.diag(torch.tensor([2.0, -1.0]))).diagonal()
        tensor([2.0000, 0.5000])
    """

    def __init__(self, threshold: float = 1e-4) -> None:
        super().__init__()
        self.threshold = as_positive("threshold", threshold)

    def forward(self, x: Tensor) -> Tensor:
        _require_matrices(self, x)
        dtype, threshold = result_dtype(x), self.threshold
        with full_precision(x.device):
            x = x.to(working_dtype(x.dtype))
            if x.dtype == dtype and can_branch_on(x) and _is_above(x.detach(), threshold):
                return sym(x)
            at = batch_spectrum(x)
            y = sym(at.map(_rectifier(threshold)))
            # Rounding moves an eigenvalue by less than this share of the largest.
            safe = can_branch_on(y) and at.values.max().item() * 4 * margin(x.shape[-1], dtype) < threshold
            return y.to(dtype) if safe else keep_definite(y, dtype)

    def extra_repr(self) -> str:
        return f"threshold={self.threshold}"


class LogEig(nn.Module):
    """The matrix logarithm, which turns positive definite matrices into features for ordinary layers.

    Y = Q·log(Λ)·Q' for X = QΛQ'. An eigenvalue that rounding has made 0 or negative is read as eps times the largest.
    A matrix that is indefinite beyond rounding gives NaN, and on the CPU, unless compiled, raises a ValueError.

    Args:
        flatten: Whether to return Y's upper triangle by rows, times √2 off the diagonal. Euclidean distances between
            results are then the log-Euclidean ones between inputs, and a linear layer gets no entry twice.

    Shape:
        (…, n, n) maps to (…, n, n), or with `flatten` to (…, n(n + 1)/2).

    Examples:
        >>> x = torch.diag(torch.tensor([1.0, 2.0]).exp())
        >>> torch.allclose(rt.nn.LogEig(flatten=True)(x), torch.tensor([1.0, 0.0, 2.0]))
        True
    """

    def __init__(self, flatten: bool = False) -> None:
        super().__init__()
        self.flatten = flatten

    def forward(self, x: Tensor) -> Tensor:
        _require_matrices(self, x)
        size, dtype = x.shape[-1], result_dtype(x)
        with full_precision(x.device):
            matrix, values, vectors = batch_spectrum(x.to(working_dtype(x.dtype)))
            if not (can_branch_on(values) and values.min().item() > 0):
                values = _positive(values, margin(size, x.dtype))
            y = Spectrum(matrix, values, vectors).map(LOG)
            return (_upper_triangle(y) if self.flatten else sym(y)).to(dtype)

    def extra_repr(self) -> str:
        return f"flatten={self.flatten}"


def _require_matrices(layer: nn.Module, x: Tensor) -> None:
    require_floats(layer, "matrices", x)
    if x.ndim < 2 or x.shape[-2] != x.shape[-1] or not x.shape[-1]:
        raise ValueError(
            f"{type(layer).__name__} takes square matrices in the last two axes; got shape {tuple(x.shape)}"
        )


def _positive(values: Tensor, rounding: float) -> Tensor:
    """Raise the ascending eigenvalues that are 0 or negative only by rounding. Refuse indefinite matrices."""
    least, largest = values[..., :1], values[..., -1:]
    indefinite = least <= -rounding * largest
    if can_branch_on(values) and indefinite.any():
        raise ValueError(
            f"LogEig takes positive definite matrices; got an eigenvalue of {least[indefinite].min():.3g}. "
            "Put a ReEig before it"
        )
    floor = (torch.finfo(values.dtype).eps * largest).masked_fill(indefinite, math.nan)
    return torch.where(values > 0, values, floor)


def _is_above(x: Tensor, threshold: float) -> bool:
    """Return whether all eigenvalues exceed the threshold. One matrix is tried first, as a cheap way to say no."""
    shift = threshold * identity_like(x)
    first = x[(0,) * (x.ndim - 2)]
    return not torch.linalg.cholesky_ex(first - shift).info and bool(
        is_soundly_definite(sym(x) - shift).all()
    )


def _rectifier(threshold: float) -> ScalarFunction:
    parts = (_rectified, _rectified_slope, _rectified_taylor)
    return ScalarFunction(*(functools.partial(part, threshold) for part in parts))


def _rectified(threshold: float, x: Tensor) -> Tensor:
    return x.clamp_min(threshold)


def _rectified_slope(threshold: float, a: Tensor, b: Tensor) -> Tensor:
    """Return the divided difference of max(x, threshold): the share of [a, b] that lies above the threshold."""
    return torch.where(b > threshold, ((b - threshold) / (b - a)).clamp_max(1), 0)


def _rectified_taylor(threshold: float, order: int, x: Tensor) -> Tensor:
    return (x > threshold).to(x.dtype) * (order == 1)


def _upper_triangle(y: Tensor) -> Tensor:
    size = y.shape[-1]
    rows, columns = torch.triu_indices(size, size, device=y.device)
    weights = y.new_full(rows.shape, math.sqrt(2)).masked_fill_(rows == columns, 1)
    return y.flatten(-2).gather(-1, columns.add(rows, alpha=size).expand(*y.shape[:-2], -1)) * weights
