"""Rectangular matrices of one rank."""

import torch
from torch import Tensor

from riemtorch.linalg import sym
from riemtorch.linalg.gram import basis_and_root, frobenius, lyapunov_solver
from riemtorch.linalg.inverses import definite_inverse
from riemtorch.linalg.matrices import identity_like
from riemtorch.linalg.triangular import solve_triangular
from riemtorch.manifolds.factored import Factored

Pair = tuple[Tensor, ...]
"""One matrix for each of the two factors."""


class FixedRank(Factored):
    """The m×n matrices X = LR' of one rank, stored as L above R in an (m + n)×rank tensor.

    (LM, RM⁻ᵀ) is the same point for every invertible M. The metric, tr(R'R·dL'dL) + tr(L'L·dR'dR),
    does not depend on M, and makes gradient descent insensitive to the condition number of X.
    With dX = dL·R' + L·dR', the retraction projects X + dX onto the columns of L + dL (first order).
    It also changes M, to second order, toward L'L = R'R: noisy steps would drive their scales apart.
    `transp` projects dX onto the new tangent space. Geodesics have no closed form.
    Only `to_dense` and `from_dense` touch an m×n matrix; all else costs O((m + n)·rank²).

    Mishra, Adithya Apuroop and Sepulchre, arXiv:1211.1550.

    Args:
        m: The number of rows.
        n: The number of columns.
        rank: The rank, at most min(m, n).

    Examples:
        >>> manifold = rt.FixedRank(4, 3, rank=2)
        >>> x = manifold.from_dense(torch.randn(4, 3))
        >>> x.shape, manifold.to_dense(x).shape
        (torch.Size([7, 2]), torch.Size([4, 3]))
        >>> torch.linalg.matrix_rank(manifold.to_dense(x), rtol=1e-4)
        tensor(2)
    """

    settings = ("m", "n", "rank")

    def __init__(self, m: int, n: int, rank: int) -> None:
        super().__init__(rank, m=m, n=n)
        self.m, self.n = self._heights

    def pack_point(self, *tensors: Tensor) -> Tensor:
        """Stack the factors L and R, or the two parts of a tangent, into one tensor. Batch axes broadcast."""
        shapes = [(self.m, self.rank), (self.n, self.rank)]
        if [tensor.shape[-2:] for tensor in tensors] != shapes:
            given = [tuple(tensor.shape) for tensor in tensors]
            raise ValueError(f"a point of {self!r} is two factors, of shapes {shapes}; got {given}")
        batch = torch.broadcast_shapes(*(tensor.shape[:-2] for tensor in tensors))
        return torch.cat([tensor.expand(*batch, -1, -1) for tensor in tensors], -2)

    def unpack_tensor(self, tensor: Tensor) -> Pair:
        """Return the factors L and R, or the two parts of a tangent, as views."""
        return self._factors(tensor)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        bases, roots = self._decompose(x)
        return u - _unscale(_vertical(bases, self._scale(u, roots)), roots)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        bases, roots = self._decompose(x)
        return _unscale(_horizontal(bases, self._pull_back(u, roots)), roots)

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        _, roots = self._decompose(x)
        a = torch.cat(self._scale(u, roots), -2)
        b = a if v is None or v is u else torch.cat(self._scale(v, roots), -2)
        return (a * b).sum((-2, -1), keepdim=keepdim)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        # (L + dL, R + dR) would add dL·dR' to X, which has no bound as a singular value of X vanishes.
        (left, right), (d_left, d_right) = self._factors(x), self._factors(u)
        columns, root = basis_and_root(new_left := left + d_left)
        overlap = solve_triangular(root, left.mT @ columns, upper=False, left=False)
        # A step unbalances the factors by about the square of their relative change, so push back harder.
        relative = torch.cat(self._pull_back(u, self._decompose(x)[1][::-1]), -2)
        fraction = 1 - 1 / (1 + 4 * relative.square().sum((-2, -1), keepdim=True))
        return _rebalance(new_left, right + d_right @ overlap, fraction)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        (left, right), (d_left, d_right) = self._factors(x), self._factors(v)
        (columns, rows), roots = self._decompose(y)
        a = d_left @ (right.mT @ rows) + left @ (d_right.mT @ rows)
        b = d_right @ (left.mT @ columns) + right @ (d_left.mT @ columns)
        shared = columns.mT @ a / 2  # both factors can make this part of the change, so each makes half
        return _unscale((a - columns @ shared, b - rows @ shared.mT), roots)

    def interpolate(self, x: Tensor, y: Tensor, fraction: float) -> Tensor:
        """Return the point nearest to the linear interpolation of the two matrices, without forming them.

        Interpolating the factors would depend on which factors were chosen.
        """
        (left, right), (other_left, other_right) = self.unpack_tensor(x), self.unpack_tensor(y)
        columns, a = torch.linalg.qr(torch.cat([(1 - fraction) * left, fraction * other_left], -1))
        rows, b = torch.linalg.qr(torch.cat([right, other_right], -1))
        u, values, vh = torch.linalg.svd(a @ b.mT, full_matrices=False)
        factors = torch.cat([columns @ u, rows @ vh.mT], -2) * values[..., None, :].sqrt()
        return self.refit(factors[..., : self.rank])

    def acc(self, x: Tensor, u: Tensor) -> Tensor:
        factors, rates, (_, roots) = self._factors(x), self._factors(u), self._decompose(x)
        forces = [
            factor @ (other_rate.mT @ other_rate) - 2 * rate @ sym(other.mT @ other_rate)
            for factor, rate, other, other_rate in zip(
                factors, rates, factors[::-1], rates[::-1], strict=True
            )
        ]
        return _unscale(self._pull_back(torch.cat(forces, -2), roots), roots)

    def to_frame(self, x: Tensor, u: Tensor) -> Tensor:
        return torch.cat(self._scale(u, self._decompose(x)[1]), -2)

    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        bases, roots = self._decompose(x)
        return _unscale(_horizontal(bases, self._factors(z)), roots)

    def _egrad2frame(self, x: Tensor, u: Tensor) -> Tensor:
        bases, roots = self._decompose(x)
        return torch.cat(_horizontal(bases, self._pull_back(u, roots)), -2)

    def _project_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return torch.cat(_horizontal(self._decompose(x)[0], self._factors(z)), -2)

    def _decompose(self, x: Tensor) -> tuple[Pair, Pair]:
        """Return orthonormal bases of L and R, and the Cholesky factors of R'R and L'L, which weight them."""
        (columns, left_root), (rows, right_root) = map(basis_and_root, self._factors(x))
        return (columns, rows), (right_root, left_root)

    def _scale(self, u: Tensor, roots: Pair) -> Pair:
        return tuple(part @ root for part, root in zip(self._factors(u), roots, strict=True))

    def _pull_back(self, egrad: Tensor, roots: Pair) -> Pair:
        """Apply the transpose of `_unscale`."""
        return tuple(
            solve_triangular(root.mT, part, upper=True, left=False)
            for part, root in zip(self._factors(egrad), roots, strict=True)
        )

    def _factorize(self, matrix: Tensor) -> Tensor:
        left, values, right = torch.linalg.svd(matrix, full_matrices=False)
        return torch.cat([left, right.mT], -2)[..., : self.rank] * values[..., None, : self.rank].sqrt()


def _rebalance(left: Tensor, right: Tensor, fraction: Tensor) -> Tensor:
    """Stack factors of LR' that have taken this fraction of a Newton step toward L'L = R'R."""
    p, q = left.mT @ left, right.mT @ right
    # Its eigenvalues lie within ±1/2, so I + stretch is well conditioned.
    stretch = fraction * sym(lyapunov_solver(p + q, frobenius(left) ** 2 + frobenius(right) ** 2)(q - p))
    shrink = definite_inverse(identity_like(p) + stretch) @ stretch
    return torch.cat([left + left @ stretch, right - right @ shrink.mT], -2)


def _unscale(frame: Pair, roots: Pair) -> Tensor:
    parts = [
        solve_triangular(root, part, upper=False, left=False) for part, root in zip(frame, roots, strict=True)
    ]
    return torch.cat(parts, -2)


def _vertical(bases: Pair, frame: Pair) -> Pair:
    """Return the part of a frame array that leaves LR' as it is. In these coordinates it needs no Sylvester solve."""
    columns, rows = bases
    imbalance = (columns.mT @ frame[0] - frame[1].mT @ rows) / 2
    return columns @ imbalance, -rows @ imbalance.mT


def _horizontal(bases: Pair, frame: Pair) -> Pair:
    return tuple(part - vertical for part, vertical in zip(frame, _vertical(bases, frame), strict=True))
