"""Steepest descent under the spectral norm: among all matrices, and among those that a manifold allows."""

import math

import torch
from torch import Tensor

from riemtorch.optim.engine import Layout, Matrices, Options

_ITERATIONS = 20
_FIRST_STEP, _LAST_STEP = 6.0, 1.6
"""ADMM's inverse penalty. Long steps find the weak directions, and short ones settle on the constraint."""
_RELAXATION = 1.9
_LATEST_SHARE = 0.25
"""The weight of the latest iterate in their moving average. The iterates themselves circle the solution."""
_CLIP_STEPS, _CLIP_FLOOR, _CLIP_SLOPE = 3, 0.23, 1.55


def newton_schulz(matrices: Tensor, options: Options) -> Tensor:
    """Run Muon's iteration, which takes all but the least singular values to about 1."""
    a, b, c = options["ns_coefficients"]
    tall = matrices.shape[1] > matrices.shape[2]
    x = _for_products(matrices, options)
    x = x.mT if tall else x
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp_min(options["eps"])
    for _ in range(options["ns_steps"]):
        gram = x @ x.mH
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).to(matrices.dtype)


def steepest_change(slopes: Tensor, space: Matrices, layout: Layout, options: Options) -> Tensor:
    """Return for each matrix G the allowed change U of spectral norm 1 that maximises <G, U>.

    Over-relaxed ADMM alternates between the allowed changes and the norm's unit ball,
    from Muon's direction. The number of iterations is fixed, so the host reads nothing.
    """

    def as_numbers(matrices: Tensor) -> Tensor:
        return torch.complex(matrices[..., ::2], matrices[..., 1::2]) if layout.complex else matrices

    def as_reals(matrices: Tensor) -> Tensor:
        return torch.stack([matrices.real, matrices.imag], -1).flatten(-2) if layout.complex else matrices

    slopes = slopes / torch.linalg.matrix_norm(slopes, keepdim=True).clamp_min(options["eps"])
    bounded, multiplier = as_reals(newton_schulz(as_numbers(slopes), options)), slopes
    average = bounded
    for iteration in range(_ITERATIONS):
        step = _FIRST_STEP * (_LAST_STEP / _FIRST_STEP) ** (iteration / (_ITERATIONS - 1))
        allowed = space.nearest_change(bounded.add(slopes - multiplier, alpha=step))
        wanted = bounded.lerp(allowed, _RELAXATION).add(multiplier, alpha=step)
        bounded = as_reals(_clip(as_numbers(wanted), options))
        multiplier = (wanted - bounded) / step
        average = average.lerp(bounded, _LATEST_SHARE)
    change = space.nearest_change(average)
    if layout.complex:  # as long as Muon's direction, which counts each part of an input as a column
        outputs, inputs = change.shape[1:]
        change = change * math.sqrt(min(outputs, inputs) / min(outputs, inputs // 2))
    return change


def _for_products(matrices: Tensor, options: Options) -> Tensor:
    return matrices.bfloat16() if options["ns_bfloat16"] and not matrices.is_complex() else matrices


def _cubics(floor: float, steps: int) -> list[tuple[float, float]]:
    """Return the coefficients of successive maps x ↦ ax + bx³ that take [floor, 1] nearest to 1 and never past it."""
    coefficients = []
    for _ in range(steps):
        stretch = math.sqrt(3 / (1 + floor + floor**2))
        a, b = 1.5 * stretch, -0.5 * stretch**3
        coefficients.append((a, b))
        floor = a * floor + b * floor**3
    return coefficients


_CUBICS = _cubics(_CLIP_FLOOR, _CLIP_STEPS)
_CLIP_RANGE = math.prod(a for a, _ in _CUBICS) / _CLIP_SLOPE


def _clip(matrices: Tensor, options: Options) -> Tensor:
    """Take singular values above 1 to 1, by a polynomial.

    It also raises the lesser ones a little, which keeps the weak directions that Muon is there to amplify.
    """
    tall = matrices.shape[1] > matrices.shape[2]
    x = _for_products(matrices, options)
    x = x.mT if tall else x
    gram = x @ x.mH
    # The 8-norm of the singular values bounds the largest, so none leaves the polynomial's range.
    square = torch.linalg.matrix_norm(gram @ gram, keepdim=True).sqrt().clamp_min(_CLIP_RANGE**2)
    x, gram = x / square.sqrt(), gram / square
    for index, (a, b) in enumerate(_CUBICS):
        x = torch.baddbmm(x, x @ x.mH if index else gram, x, beta=a, alpha=b)
    return (x.mT if tall else x).to(matrices.dtype)
