"""Functions of real symmetric or complex Hermitian matrices. Each is applied to (X + X*)/2.

Derivatives of any order stay accurate at close and repeated eigenvalues. A matrix outside the
function's domain gives NaN, and leaves the rest of its batch alone.
"""

import torch
from torch import Tensor

from riemtorch.linalg.differences import (
    EXP,
    LOG,
    RSQRT,
    SQRT,
    Elementwise,
    ScalarFunction,
    divided_differences,
)
from riemtorch.linalg.lu import lu_inverse
from riemtorch.linalg.matrices import at_least_float32, require_square
from riemtorch.linalg.spectral import Spectrum, spectrum
from riemtorch.torch_private import assert_async


def sym_funcm(x: Tensor, func: Elementwise) -> Tensor:
    """Apply a scalar function to the eigenvalues: return Q·func(Λ)·Q* for X = QΛQ*.

    Tensors that `func` captures, such as a learned exponent, get first and second derivatives too.

    Args:
        x: Matrices of shape (…, n, n), of which the Hermitian part is used.
        func: Maps eigenvalues of shape (…, n) to real numbers of the same shape. For the result to be
            differentiable, it must act on each entry separately.

    Examples:
        >>> x = torch.tensor([[2.0, 1.0], [1.0, 2.0]])
        >>> torch.allclose(rt.linalg.sym_funcm(x, torch.square), x @ x)
        True
    """
    at, function = _spectrum(x), ScalarFunction(func)
    images = func(at.values)
    if images.shape != at.values.shape or images.is_complex():
        raise ValueError(
            f"func must give one real number for each eigenvalue; it turned shape {tuple(at.values.shape)} "
            f"into {images.dtype} of shape {tuple(images.shape)}"
        )
    if at.matrix.requires_grad:
        alone = torch.cat([func(at.values[..., :1]), func(at.values[..., -1:])], -1)
        assert_async(
            torch.isclose(alone, images[..., [0, -1]], rtol=1e-3, atol=1e-6, equal_nan=True).all(),
            "sym_funcm cannot differentiate a func that mixes eigenvalues: use torch.linalg.eigh for it",
        )
    result = at.map(function, images.detach().to(at.values.dtype))
    return (result + _captured_derivatives(at, function, images) if images.requires_grad else result).to(
        x.dtype
    )


def sym_expm(x: Tensor) -> Tensor:
    """Return the exponential of a symmetric or Hermitian matrix.

    Args:
        x: Matrices of shape (…, n, n), of which the Hermitian part is used.

    Examples:
        >>> x = torch.tensor([[2.0, 1.0], [1.0, 2.0]])
        >>> torch.allclose(rt.linalg.sym_expm(x), torch.matrix_exp(x))
        True
    """
    return _spectrum(x).map(EXP).to(x.dtype)


def sym_logm(x: Tensor) -> Tensor:
    """Return the logarithm of a positive definite matrix.

    Args:
        x: Matrices of shape (…, n, n), of which the Hermitian part is used.

    Examples:
        >>> x = torch.eye(2, requires_grad=True)  # `eigh` has no gradient at repeated eigenvalues
        >>> rt.linalg.sym_logm(x).sum().backward()
        >>> x.grad.tolist()
        [[1.0, 1.0], [1.0, 1.0]]
    """
    return _spectrum(x).map(LOG).to(x.dtype)


def sym_sqrtm(x: Tensor) -> Tensor:
    """Return the square root of a positive semidefinite matrix. It has no derivative at a singular one.

    Args:
        x: Matrices of shape (…, n, n), of which the Hermitian part is used.

    Examples:
        >>> rt.linalg.sym_sqrtm(torch.tensor([[5.0, 4.0], [4.0, 5.0]])).round(decimals=4).tolist()
        [[2.0, 1.0], [1.0, 2.0]]
    """
    matrix, values, vectors = _spectrum(x)
    rounding = x.shape[-1] * torch.finfo(x.dtype).eps * values[..., -1:]
    values = values.masked_fill((values < 0) & (values >= -rounding), 0)
    return Spectrum(matrix, values, vectors).map(SQRT).to(x.dtype)


def sym_invm(x: Tensor) -> Tensor:
    """Return the inverse of a symmetric or Hermitian matrix, by an LU factorisation.

    Args:
        x: Matrices of shape (…, n, n), of which the Hermitian part is used.

    Examples:
        >>> rt.linalg.sym_invm(torch.tensor([[2.0, 1.0], [1.0, 1.0]])).round(decimals=4).tolist()
        [[1.0, -1.0], [-1.0, 2.0]]
    """
    require_square(x)
    wide = at_least_float32(x)
    return lu_inverse(wide / 2 + wide.mH / 2).to(x.dtype)


def sym_inv_sqrtm1(x: Tensor) -> Tensor:
    """Return the inverse square root of a positive definite matrix.

    Args:
        x: Matrices of shape (…, n, n), of which the Hermitian part is used.

    Examples:
        >>> covariance = torch.tensor([[5.0, 4.0], [4.0, 5.0]])
        >>> whitening = rt.linalg.sym_inv_sqrtm1(covariance)
        >>> torch.allclose(whitening @ covariance @ whitening, torch.eye(2), atol=1e-5)
        True
    """
    return _spectrum(x).map(RSQRT).to(x.dtype)


def sym_inv_sqrtm2(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the inverse square root and the square root of a positive definite matrix, in that order.

    Both come from one eigendecomposition.

    Args:
        x: Matrices of shape (…, n, n), of which the Hermitian part is used.

    Examples:
        >>> inverse_root, root = rt.linalg.sym_inv_sqrtm2(4 * torch.eye(2))
        >>> inverse_root.diag(), root.diag()
        (tensor([0.5000, 0.5000]), tensor([2., 2.]))
    """
    at = _spectrum(x)
    return at.map(RSQRT).to(x.dtype), at.map(SQRT).to(x.dtype)


def _spectrum(x: Tensor) -> Spectrum:
    require_square(x)
    return spectrum(at_least_float32(x))


def _captured_derivatives(at: Spectrum, function: ScalarFunction, images: Tensor) -> Tensor:
    """Return zeros that carry the derivatives of f(A) in the tensors that f captures, to first order in A."""
    inside = torch.diag_embed(images - images.detach()).to(at.matrix.dtype)
    if at.matrix.requires_grad:
        slopes = divided_differences(function, at.values, at.values).unflatten(-1, inside.shape[-2:])
        step = at.vectors.mH @ (at.matrix - at.matrix.detach()) @ at.vectors
        inside = inside + (slopes - slopes.detach()) * step
    return at.vectors @ inside @ at.vectors.mH
