"""Functions of a Hermitian matrix, with derivatives of every order that repeated eigenvalues do not harm.

No eigenvector is ever differentiated. For A = QΛQ* and directions Eⱼ written in the basis Q, let

    Tₖ(E₁, …, Eₖ)[i₀, iₖ] = Σ f[λ(i₀), …, λ(iₖ)] E₁[i₀, i₁] ⋯ Eₖ[iₖ₋₁, iₖ]

T₀ is f(A), and T₁ its derivative (Daleckii and Krein). The derivative of Tₖ in A is the sum of
Tₖ₊₁ over the places at which the new direction can stand. Order k takes nᵏ⁺¹ numbers a matrix.
"""

import cmath
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from riemtorch.linalg.differences import ScalarFunction, divided_differences
from riemtorch.linalg.readable import can_branch_on
from riemtorch.linalg.transforms import map_as_batch, may_be_differentiated, saved_primals, with_signature


class Spectrum(NamedTuple):
    """A Hermitian matrix and its eigenpairs. Values come from the eigenpairs, and gradients go to the matrix."""

    matrix: Tensor
    values: Tensor
    vectors: Tensor

    def map(self, function: ScalarFunction, images: Tensor | None = None) -> Tensor:
        """Return f(A). `images` replaces f at the eigenvalues, if the caller has more accurate values."""
        return _term(function, function.value(self.values) if images is None else images, *self)

    def derivative(self, function: ScalarFunction, *directions: Tensor) -> Tensor:
        """Return Tₖ for k directions. With one direction given k times, it is the k-th Taylor term of f."""
        return _term(function, None, *self, *directions)

    def mapped(self, function: ScalarFunction) -> "Spectrum":
        """Return the spectrum of f(A)."""
        return Spectrum(self.map(function), function.value(self.values), self.vectors)

    def change_to(self, other: "Spectrum", function: ScalarFunction, step: Tensor) -> Tensor:
        """Return f(B) - f(A) without cancellation, given step = B - A. It is not differentiable."""
        slopes = divided_differences(function, self.values, other.values)
        turned = self.vectors.mH @ step.detach() @ other.vectors
        return self.vectors @ (slopes.unflatten(-1, turned.shape[-2:]) * turned) @ other.vectors.mH


def eigenpairs(a: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues and eigenvectors of a detached Hermitian matrix.

    Here and below, a matrix that is not finite gives NaN.
    """
    finite, nan_marks = finite_part(a)
    values, vectors = torch.linalg.eigh(finite)
    return values if finite is a else values + nan_marks, vectors


def spectrum(a: Tensor, decompose: Callable[[Tensor], tuple[Tensor, Tensor]] = eigenpairs) -> Spectrum:
    """Return the spectrum of the Hermitian part of A."""
    half = a / 2
    a = half + half.mH
    return Spectrum(a, *decompose(a.detach()))


def singular_triplets(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the SVD. It is not differentiable."""
    finite, nan_marks = finite_part(a.detach())
    left, values, right = torch.linalg.svd(finite)
    return left, values + nan_marks, right


def gram_spectrum(factor: Tensor) -> Spectrum:
    """Return the spectrum of FF* from the SVD of F, which keeps twice the digits of the small eigenvalues."""
    left, values, _ = singular_triplets(factor)
    return Spectrum(factor @ factor.mH, values.square(), left)


def finite_part(a: Tensor) -> tuple[Tensor, Tensor | float]:
    """Replace each matrix that is not finite with zeros, since LAPACK would raise on it.

    The second result, to be added to the output, is NaN for those matrices and 0 for the others. It broadcasts as
    (…, 1).
    """
    if can_branch_on(a) and cmath.isfinite(a.sum().item()):
        return a, 0.0
    broken = ~a.isfinite().all(-1).all(-1, keepdim=True)
    nan_marks = torch.zeros_like(broken, dtype=a.real.dtype).masked_fill(broken, math.nan)
    return a.masked_fill(broken[..., None], 0), nan_marks


def _term(
    function: ScalarFunction,
    images: Any,
    matrix: Tensor,
    values: Tensor,
    vectors: Tensor,
    *directions: Tensor,
) -> Tensor:
    """Return Tₖ for k directions, or with none T₀, where `images` holds f at the eigenvalues."""
    arguments: tuple[Any, ...] = (function, images, matrix, values, vectors, *directions)
    if not may_be_differentiated(matrix) and not any(map(may_be_differentiated, directions)):
        return _evaluate(*arguments)  # the call of a Function costs as much as a small product
    if not torch.compiler.is_compiling():
        return _EagerTerm.apply(*arguments)
    if len(directions) > 2:  # only inside a backward pass, which the compiler does not differentiate
        return _evaluate(*arguments)
    return _TracedTerm.apply(*arguments, *[None] * (2 - len(directions)))


def _evaluate(
    function: ScalarFunction,
    images: Any,
    matrix: Tensor,
    values: Tensor,
    vectors: Tensor,
    *directions: Tensor,
) -> Tensor:
    if not directions:
        return vectors * images[..., None, :] @ vectors.mH
    first, *others = (vectors.mH @ direction @ vectors for direction in directions)
    if not others and function.slope is not None:  # a shortcut for the common case, a first derivative
        rows, columns = values[..., :, None], values[..., None, :]
        slopes = function.slope(torch.minimum(rows, columns), torch.maximum(rows, columns))
        return vectors @ (slopes * first) @ vectors.mH
    paths = first[..., None, :]  # the axes are i₀, the middle indices, and iₖ
    for direction in others:
        paths = (paths[..., None] * direction[..., None, None, :, :]).flatten(-3, -2)
    weights = divided_differences(function, *[values] * (len(directions) + 1))
    return vectors @ (weights.unflatten(-1, paths.shape[-3:]) * paths).sum(-2) @ vectors.mH


class _TracedTerm(torch.autograd.Function):
    """Computes Tₖ in a form that `torch.compile` accepts: with a fixed number of arguments, and no `jvp`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        function: ScalarFunction,
        images: Any,
        matrix: Tensor,
        values: Tensor,
        vectors: Tensor,
        first: Any,
        second: Any,
    ) -> Tensor:
        return _evaluate(
            function, images, matrix, values, vectors, *[a for a in (first, second) if a is not None]
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.function = inputs[0]
        ctx.save_for_backward(*[a for a in inputs[2:] if a is not None])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients, using that tr(G*Tₖ(E₁, …, Eₖ)) is invariant under cyclic shifts of (G*, E₁, …, Eₖ)."""
        matrix, values, vectors, *directions = ctx.saved_tensors
        at, needed, turned = (
            Spectrum(matrix, values, vectors),
            ctx.needs_input_grad,
            [a.mH for a in directions],
        )

        def adjoint(start: int, stop: int) -> Tensor:
            return at.derivative(ctx.function, *turned[:start][::-1], gradient, *turned[stop:][::-1])

        of_matrix = _total([adjoint(j, j) for j in range(len(directions) + 1)]) if needed[2] else None
        of_directions = [adjoint(j, j + 1) if wanted else None for j, wanted in enumerate(needed[5:])]
        return None, None, of_matrix, None, None, *of_directions


class _EagerTerm(_TracedTerm):
    generate_vmap_rule = False

    @staticmethod
    @with_signature
    def forward(*arguments: Any) -> Tensor:
        return _evaluate(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _TracedTerm.setup_context(ctx, inputs, output)
        ctx.save_for_forward(*inputs[2:])

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
        return map_as_batch(_term, info.batch_size, axes, arguments, vectors=(1, 3))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        with saved_primals(ctx) as (matrix, values, vectors, *directions):
            at = Spectrum(matrix, values, vectors)

            def term(start: int, stop: int, tangent: Tensor) -> Tensor:
                return at.derivative(ctx.function, *directions[:start], tangent, *directions[stop:])

            inserted = [term(j, j, tangents[2]) for j in range(len(directions) + 1)]
            return _total(inserted + [term(j, j + 1, tangent) for j, tangent in enumerate(tangents[5:])])


def _total(terms: list[Tensor]) -> Tensor:
    return functools.reduce(torch.add, terms)
