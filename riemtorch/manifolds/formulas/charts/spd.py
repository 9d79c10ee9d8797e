"""Charts of positive definite matrices, which factorise the centre once and take one eigendecomposition a point."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from riemtorch.kernels.eigen import batch_spectrum
from riemtorch.linalg import sym
from riemtorch.linalg.definite import cholesky, keep_definite, solve_lower
from riemtorch.linalg.differences import EXP, LOG, RSQRT, ScalarFunction
from riemtorch.linalg.inverses import inverse_from_cholesky
from riemtorch.linalg.matrices import identity_like
from riemtorch.linalg.precision import widest_float
from riemtorch.linalg.readable import can_branch_on
from riemtorch.linalg.spectral import Spectrum
from riemtorch.linalg.transforms import is_tracked, with_signature
from riemtorch.linalg.triangular import solve_triangular
from riemtorch.manifolds.formulas.charts.base import Chart


def _fourth_root_slope(a: Tensor, b: Tensor) -> Tensor:
    a, b = a.sqrt(), b.sqrt()
    return ((a + b) * (a.sqrt() + b.sqrt())).reciprocal()


_FOURTH_ROOT = ScalarFunction(lambda x: x**0.25, _fourth_root_slope)
_INVERSE_FOURTH_ROOT = ScalarFunction(
    lambda x: x**-0.25, lambda a, b: -_fourth_root_slope(a, b) * (a * b) ** -0.25
)


class AffineInvariantChart(Chart):
    """For a centre FF', the coordinates of X are log(F⁻¹XF⁻ᵀ). F is carried by parallel transport."""

    default_steps = 0

    def __init__(
        self, manifold: Any, centre: Any, factor: Tensor | None = None, inverse: Tensor | None = None
    ) -> None:
        """The centre may be None if F and its inverse are given. F is by default the Cholesky factor."""
        super().__init__(manifold, centre)
        self._factor, self._inverse = factor, inverse

    def centre(self) -> Tensor:
        return _rounded(self.factor @ self.factor.mT) if self._centre is None else self._centre

    @property
    def factor(self) -> Tensor:
        if self._factor is None:
            self._factor = cholesky(self._centre)
        return self._factor

    @property
    def inverse(self) -> Tensor:
        """F⁻¹. It assumes a triangular F unless it was given, so a chart that `carry` has made cannot use it."""
        if self._inverse is None:
            self._inverse = solve_lower(self.factor, identity_like(self.factor))
        return self._inverse

    @classmethod
    def at_mean(cls, manifold: Any, points: Tensor, shares: Tensor, steps: int) -> Self:
        """Run the Karcher flow, with shorter steps where the curvature needs them.

        It starts midway between the arithmetic and harmonic means, whose errors cancel to second order.
        """
        # With gradients off, each function of a matrix is spared the call of an autograd Function.
        with torch.set_grad_enabled(torch.is_grad_enabled() and (is_tracked(points) or is_tracked(shares))):
            lower = cholesky((shares * points).sum(0))
            ratio = _positive_spectrum(lower.mT @ (shares * _inverses(points)).sum(0) @ lower)
            inverse = solve_triangular(lower, ratio.map(_FOURTH_ROOT), upper=False, left=False)
            chart = cls(manifold, None, lower @ ratio.map(_INVERSE_FOURTH_ROOT), inverse)
            for _ in range(steps):
                chart = chart.moved(_damped_step(chart.log(points), shares))
        return chart

    def moved(self, u: Tensor) -> Self:
        return type(self)(self.manifold, self.exp(u))

    def relative(self, points: Tensor) -> Spectrum:
        """Return the spectrum of F⁻¹XF⁻ᵀ."""
        return _positive_spectrum(_sandwich(self.inverse, points))

    def log(self, points: Tensor) -> Tensor:
        return self.relative(points).map(LOG)

    def exp(self, u: Tensor) -> Tensor:
        return _rounded(_sandwich(self.factor, _exponential(u)))

    def square(self, u: Tensor) -> Tensor:
        return _square(u)

    def carry(self, u: Tensor, target: Tensor) -> tuple[Self, Tensor]:
        """Return the chart at the target B, whose factor is BF⁻ᵀ(F⁻¹BF⁻ᵀ)^-½, and u as it is.

        In float32 the factor would miss B by eps times the centre's condition number.
        """
        wide = widest_float(u.device)
        inverse = self.inverse.to(wide)
        half = target.to(wide) @ inverse.mT
        factor = half @ _positive_spectrum(inverse @ half).map(RSQRT)
        return type(self)(self.manifold, target, factor.to(u.dtype)), u

    def blend(self, point: Tensor, share: Tensor | float, u: Tensor) -> Tensor:
        """Blend to first order in u, which needs no chart at the point."""
        return self.exp((1 - share) * self.log(point) + share * u)


class LogEuclideanChart(Chart):
    """The coordinates of X are log X less the centre's logarithm, and the space is flat in them."""

    def __init__(self, manifold: Any, centre: Tensor | None, logarithm: Any = None) -> None:
        self.manifold = manifold
        self.logarithm: Tensor = _positive_spectrum(centre).map(LOG) if centre is not None else logarithm

    @classmethod
    def at_mean(cls, manifold: Any, points: Tensor, shares: Tensor, steps: int) -> Self:
        """The mean has a closed form, so no step is needed."""
        return cls(manifold, None, (shares * _positive_spectrum(points).map(LOG)).sum(0))

    def centre(self) -> Tensor:
        return _rounded(_exponential(self.logarithm))

    def log(self, points: Tensor) -> Tensor:
        return _positive_spectrum(points).map(LOG) - self.logarithm

    def exp(self, u: Tensor) -> Tensor:
        return _rounded(_exponential(self.logarithm + u))

    def square(self, u: Tensor) -> Tensor:
        return _square(u)

    def carry(self, u: Tensor, target: Tensor) -> tuple[Self, Tensor]:
        return type(self)(self.manifold, target), u


def _damped_step(logs: Tensor, shares: Tensor) -> Tensor:
    """Return the mean logarithm U over the Hessian along it. A step of the whole U diverges for spread points.

    A point with logarithm L stiffens U's entries by δ·coth δ ≈ √(1 + 2δ²/3), for the halved gaps δ between
    L's eigenvalues. Their mean square is read from LU - UL. Multiples of I meet no curvature.
    """
    pull = (shares * logs).sum(0)
    flat = pull.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None] * identity_like(pull)
    curved = pull - flat
    product = logs @ curved
    commutator = product - product.mT
    square = _square(curved) + torch.finfo(logs.dtype).eps ** 2
    stiffness = (1 + _square(commutator) / (6 * square)).sqrt()
    return flat + curved / (shares * stiffness).sum(0)


def _square(u: Tensor) -> Tensor:
    return (u * u).sum((-2, -1), keepdim=True)


def _positive_spectrum(a: Tensor) -> Spectrum:
    """Return the spectrum of a positive definite matrix, with a floor under eigenvalues lost to rounding."""
    matrix, values, vectors = batch_spectrum(a)
    return Spectrum(matrix, values.abs().maximum(torch.finfo(a.dtype).eps * values[..., -1:]), vectors)


def _inverses(a: Tensor) -> Tensor:
    """Return the inverses of a batch of points. On a CPU the LU of `definite_inverse` is slower from 20×20 up."""
    if not is_tracked(a):
        return _TracedInverse.forward(a)
    return (_TracedInverse if torch.compiler.is_compiling() else _EagerInverse).apply(a)


class _TracedInverse(torch.autograd.Function):
    """Invert by Cholesky factors. Their own derivative would take several times as long as `backward`'s products."""

    generate_vmap_rule = True

    @staticmethod
    @with_signature
    def forward(a: Tensor) -> Tensor:
        return inverse_from_cholesky(cholesky(a))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (inverse,) = ctx.saved_tensors
        return -inverse @ gradient @ inverse


class _EagerInverse(_TracedInverse):
    """The same with a forward derivative, which `torch.compile` cannot trace."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(output)
        ctx.save_for_forward(output)

    jvp = staticmethod(_TracedInverse.backward)


def _exponential(u: Tensor) -> Tensor:
    """Return exp(U): by a series and squarings, in half the time of `eigh`, if the host can read its norm."""
    if not (can_branch_on(u) and (norm := torch.linalg.matrix_norm(u.detach()).max().item()) < 16):
        return batch_spectrum(u).map(EXP)
    degree = 6 if u.dtype == torch.float32 else 12
    reach = (torch.finfo(u.dtype).eps / 4 * math.factorial(degree + 1)) ** (1 / (degree + 1))
    halvings = math.ceil(math.log2(max(norm / reach, 1)))
    scale, identity = 0.5**halvings, identity_like(u)
    stack = u.reshape(-1, *u.shape[-2:])  # `matmul` would add several views to the graph for each product
    terms = [scale**k / math.factorial(k) for k in range(degree + 1)]

    def pair(k: int) -> Tensor:
        return torch.add(terms[k] * identity, stack, alpha=terms[k + 1])

    square = stack.bmm(stack)
    power = pair(degree - 2).add(square, alpha=terms[degree])
    for k in range(degree - 4, -1, -2):
        power = pair(k).baddbmm(square, power)
    for _ in range(halvings):
        power = power.bmm(power)
    return power.view(u.shape)


def _sandwich(factor: Tensor, a: Tensor) -> Tensor:
    """Return FAF' for a symmetric A. With F on the right each time, a batch is one large product."""
    turned = factor.mT
    return (a @ turned).mT @ turned


def _rounded(a: Tensor) -> Tensor:
    return keep_definite(sym(a), a.dtype)
