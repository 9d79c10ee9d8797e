"""Matrices with unit columns."""

from torch import Tensor

from riemtorch.linalg.masks import nan_where
from riemtorch.linalg.vectors import real_dot, safe_sqrt
from riemtorch.manifolds.base import Manifold
from riemtorch.manifolds.checks import ROUNDING
from riemtorch.manifolds.internals.subclasses import shortcut_for
from riemtorch.manifolds.sphere import Sphere


class Oblique(Manifold):
    """The real or complex n×p matrices with unit columns, with the Euclidean metric Re tr(U*V).

    It is a product of p spheres, and its transport is that of `Sphere`. Adam keeps a second moment for each column.
    For unit rows, use `Sphere`.

    Args:
        retraction: "normalize" (second order) or "exp", as on `Sphere`.

    Examples:
        >>> rt.Oblique().projx(torch.tensor([[3.0, 0.0], [4.0, 2.0]]))
        tensor([[0.6000, 0.0000],
                [0.8000, 1.0000]])
    """

    _no_matrix_products = True
    ndim = 2
    compact = allows_complex = True
    settings = ("retraction",)

    def __init__(self, *, retraction: str = "normalize") -> None:
        super().__init__()
        self.column = Sphere(retraction=retraction)
        self.retraction, self.reversible = retraction, self.column.reversible

    @property
    def retraction_order(self) -> float:
        return self.column.retraction_order

    def __repr__(self) -> str:
        return f"{self.name}({self.extra_repr()})"

    def projx(self, x: Tensor) -> Tensor:
        return self.column.projx(x.mT).mT

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self.column.proju(x.mT, u.mT).mT

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(x, u)

    def from_frame(self, x: Tensor, z: Tensor) -> Tensor:
        return self.proju(x, z)

    def component_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        return self.column.inner(x.mT, u.mT, (u if v is None else v).mT, keepdim=True).mT

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        return self.component_inner(x, u, v).sum((-2, -1), keepdim=keepdim)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.column.retr(x.mT, u.mT).mT

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self.column.transp(x.mT, y.mT, v.mT).mT

    @shortcut_for("retr", "transp")
    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        y, carried = self.column.retr_transp(x.mT, u.mT, v.mT)
        return y.mT, carried.mT

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self.column.expmap(x.mT, u.mT).mT

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return self.column.logmap(_checked(x).mT, _checked(y).mT).mT

    @shortcut_for("logmap", "inner", "component_inner", "norm")
    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return safe_sqrt(Oblique.dist2(self, x, y, keepdim=keepdim))

    @shortcut_for("logmap", "inner", "component_inner")
    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self.column.dist2(_checked(x).mT, _checked(y).mT, keepdim=True).sum((-2, -1), keepdim=keepdim)

    def acc(self, x: Tensor, u: Tensor) -> Tensor:
        return self.column.acc(x.mT, u.mT).mT


def _checked(x: Tensor) -> Tensor:
    """Return x with NaN in each column whose length differs from 1 by more than rounding explains."""
    squares = real_dot(x.detach().mT, x.detach().mT).mT
    return nan_where((squares - 1).abs() > ROUNDING, x)
