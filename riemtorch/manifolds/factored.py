"""The base class of the manifolds of low-rank matrices."""

from abc import abstractmethod

import torch
from torch import Tensor

from riemtorch.linalg import polar_factor
from riemtorch.linalg.gram import frobenius
from riemtorch.linalg.matrices import at_least_float32
from riemtorch.manifolds.base import Manifold
from riemtorch.manifolds.internals.arguments import Device, Size, is_whole_number
from riemtorch.tensors import ManifoldTensor

# A lost rank is a saddle of many costs. This far from it, their gradient is above a solver's tolerance.
_LANDING = 3.5e-4


class Factored(Manifold):
    """The base class of `FixedRank` and `PSDFixedRank`: matrices of one rank, stored as tall factors of full rank.

    Many choices of factors give the same matrix, so a loss must depend on them only through the result of
    `to_dense`, though it need not form that. Tangents are horizontal: orthogonal to the changes that leave the
    matrix as it is. Decoupled weight decay shrinks the matrix toward 0.

    Args:
        rank: The number of columns of each factor.
        **heights: The number of rows of each factor, in the order in which they are stacked. The names appear in
            errors.

    Examples:
        >>> manifold = rt.FixedRank(3, 3, rank=1)
        >>> torch.allclose(manifold.to_dense(manifold.from_dense(torch.ones(3, 3))), torch.ones(3, 3))
        True
    """

    ndim = 2
    _has_origin = False  # decay heads for the zero matrix, which is not a point

    def __init__(self, rank: int, **heights: int) -> None:
        super().__init__()
        for name, size in (heights | {"rank": rank}).items():
            if not is_whole_number(size) or size < 1:
                raise ValueError(f"{name} must be a positive integer; got {size!r}")
        self.rank, self._heights = int(rank), [int(height) for height in heights.values()]
        if rank > min(self._heights):
            raise ValueError(f"rank can be at most {min(self._heights)}, the shorter side; got {rank}")

    @abstractmethod
    def _factorize(self, matrix: Tensor) -> Tensor:
        """Return the stacked factors of the nearest matrix of at most this rank."""

    @property
    def point_shape(self) -> tuple[int, int]:
        """The shape of the stacked factors of one point."""
        return sum(self._heights), self.rank

    def to_dense(self, x: Tensor) -> Tensor:
        """Return the full matrix whose factors are x."""
        factors = self._factors(x)
        return factors[0] @ factors[-1].mT

    @torch.no_grad()
    def from_dense(self, matrix: Tensor) -> Tensor:
        """Return the factors of the point nearest to `matrix` in the Frobenius norm. It is not differentiable."""
        if problem := self._dtype_problem(matrix):
            raise TypeError(problem)
        if matrix.shape[-2:] != (shape := (self._heights[0], self._heights[-1])):
            raise ValueError(f"{self!r} holds matrices of shape {shape}; got {tuple(matrix.shape)}")
        if not matrix.is_meta and not matrix.isfinite().all():
            raise ValueError("the matrix holds NaN or infinity; fill in missing entries first")
        return self.refit(self._factorize(matrix))

    def _shape_problem(self, shape: torch.Size) -> str | None:
        if shape[-2:] != self.point_shape:
            return (
                f"a point is held as factors, of shape {self.point_shape}; from_dense makes one from a matrix"
            )
        return None

    def _takes_weight_as_stored(self, shape: torch.Size, axis: int, blocks: int) -> bool:
        """Return True if the shape can only be that of the factors. A dense weight is refused."""
        if axis != 0 or blocks != 1:
            raise ValueError(
                f"{self!r} holds factors, which have no axis of outputs: leave out axis and blocks"
            )
        if shape[-2:] != self.point_shape or self.point_shape == (self._heights[0], self._heights[-1]):
            raise ValueError(
                f"{self!r} holds factors, so it cannot constrain a weight of shape {tuple(shape)} in place: "
                "train ManifoldParameter(manifold.from_dense(weight), manifold), and use to_dense in forward"
            )
        return True

    def projx(self, x: Tensor) -> Tensor:
        """Return x with full rank: singular values of a factor that are about 0 become 3.5e-4 of its largest."""
        return self._lifted(x, _LANDING)

    def refit(self, x: Tensor) -> Tensor:
        return self._lifted(x, torch.finfo(x.dtype).eps ** 0.5)

    def _lifted(self, x: Tensor, share: float) -> Tensor:
        lifts = []
        for factor in self._factors(x.detach()):
            left, values, right = torch.linalg.svd(factor, full_matrices=False)
            largest = values[..., :1]
            least = largest.masked_fill(largest == 0, 1) * share
            lifts.append(left * (least * _is_lost(values))[..., None, :] @ right)
        return x + torch.cat(lifts, -2)

    def toward_origin(self, x: Tensor) -> Tensor:
        return -x / 2  # the matrix is quadratic in x

    def random(
        self,
        *size: Size,
        dtype: torch.dtype | None = None,
        device: Device = None,
        generator: torch.Generator | None = None,
    ) -> ManifoldTensor:
        """Return factors with uniformly random singular vectors, and singular values between 1/2 and 1."""
        noise = self._blank(size, dtype, device).normal_(generator=generator)
        factors = [polar_factor(part) + part / frobenius(part) for part in self._factors(noise)]
        return ManifoldTensor(torch.cat(factors, -2) / 2, self)

    def _point_defect(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return by how much the factors' rank falls short, and a magnitude of 0, so that no tolerance scales."""
        lost = [_is_lost(torch.linalg.svdvals(factor)) for factor in self._factors(at_least_float32(x))]
        count = torch.stack(lost).any(0).sum(-1).to(x.dtype)[..., None, None]
        return count, torch.zeros_like(count)

    def _point_problem(self, x: Tensor, atol: float | None, rtol: float | None) -> str | None:
        problem = super()._point_problem(x, atol, rtol)
        if problem and self.check_point(x) and x.isfinite().all():
            return f"the point is not on {self!r}: a factor lacks full rank; use projx, or a lower rank"
        return problem

    def _factors(self, x: Tensor) -> tuple[Tensor, ...]:
        self.assert_check_point(x)
        return x.split(self._heights, -2)

    def _fill_origin(self, zeros: Tensor, seed: int | None) -> None:
        for factor in self._factors(zeros):
            factor.diagonal(dim1=-2, dim2=-1).fill_(1)


def _is_lost(singular_values: Tensor) -> Tensor:
    return singular_values <= 8 * torch.finfo(singular_values.dtype).eps * singular_values[..., :1]
