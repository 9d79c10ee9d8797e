"""Point and tangent checks, shared by all manifolds."""

from abc import ABC
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from riemtorch.linalg.matrices import at_least_float32
from riemtorch.linalg.precision import in_full_precision
from riemtorch.manifolds.internals.subclasses import overrides

Verdict = bool | tuple[bool, str | None]
ROUNDING = 4 * torch.finfo(torch.bfloat16).eps
"""A relative defect beyond this is not due to rounding, even to half precision."""


class Checks(ABC):
    """The checks of points and tangents that every manifold has.

    Each `check_…` returns a bool, or with `explain=True` a bool and the reason for a failure. Each
    `assert_check_…` raises a `ValueError` with that reason.

    `atol` and `rtol` default to eps^(2/3) of the dtype: 2.4e-5 in float32, 3.7e-11 in float64.
    A subclass may replace geoopt's three `_check_…` methods, whose tolerances then default to 1e-5 at least.

    Examples:
        >>> rt.Sphere().check_point_on_manifold(torch.tensor([0.6, 0.8]))
        True
        >>> rt.Sphere().check_vector_on_tangent(torch.tensor([0.6, 0.8]), torch.tensor([1.0, 0.0]))
        False
    """

    # `Manifold` defines these.
    ndim: int
    allows_real: bool
    allows_complex: bool
    projx: Callable[..., Tensor]
    proju: Callable[..., Tensor]

    def check_point(self, x: Tensor, *, explain: bool = False) -> Verdict:
        """Return whether the shape and dtype of x can hold points."""
        return _verdict(self._form_problem(x), explain)

    def assert_check_point(self, x: Tensor) -> None:
        """Raise unless the shape and dtype of x can hold points. A wrong dtype is a `TypeError`."""
        _raise(self._dtype_problem(x), TypeError)
        _raise(self._form_problem(x))

    def check_vector(self, u: Tensor, *, explain: bool = False) -> Verdict:
        """Return whether the shape and dtype of u can hold tangent vectors."""
        return self.check_point(u, explain=explain)

    def assert_check_vector(self, u: Tensor) -> None:
        """Raise unless the shape and dtype of u can hold tangent vectors."""
        self.assert_check_point(u)

    def check_point_on_manifold(
        self, x: Tensor, *, explain: bool = False, atol: float | None = None, rtol: float | None = None
    ) -> Verdict:
        """Return whether every point of x is finite and on the manifold.

        Args:
            x: The points.
            explain: Whether to return the reason for a failure too.
            atol: The absolute tolerance.
            rtol: The tolerance relative to the size of the entries.
        """
        return _verdict(self._point_problem(x, atol, rtol), explain)

    def assert_check_point_on_manifold(
        self, x: Tensor, *, atol: float | None = None, rtol: float | None = None
    ) -> None:
        """Raise unless `check_point_on_manifold` passes."""
        _raise(self._point_problem(x, atol, rtol))

    def check_vector_on_tangent(
        self,
        x: Tensor,
        u: Tensor,
        *,
        ok_point: bool = False,
        explain: bool = False,
        atol: float | None = None,
        rtol: float | None = None,
    ) -> Verdict:
        """Return whether u is tangent at x.

        Args:
            x: The points.
            u: The vectors.
            ok_point: Whether to skip the check that x is on the manifold.
            explain: Whether to return the reason for a failure too.
            atol: The absolute tolerance.
            rtol: The tolerance relative to the size of the entries.
        """
        return _verdict(self._tangent_problem(x, u, ok_point, atol, rtol), explain)

    def assert_check_vector_on_tangent(
        self,
        x: Tensor,
        u: Tensor,
        *,
        ok_point: bool = False,
        atol: float | None = None,
        rtol: float | None = None,
    ) -> None:
        """Raise unless `check_vector_on_tangent` passes."""
        _raise(self._tangent_problem(x, u, ok_point, atol, rtol))

    def _shape_problem(self, shape: torch.Size) -> str | None:
        """Return why no points have this shape, or None."""
        if len(shape) < self.ndim:
            return f"a point has {self.ndim} axes; reshape the tensor or choose another manifold"
        if 0 in shape[len(shape) - self.ndim :]:
            return "a point needs at least one coordinate"
        return None

    def _point_defect(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return how far x is from the manifold, and the magnitude that `rtol` multiplies."""
        return self.projx(x) - x, self._largest_entry(x)

    def _tangent_defect(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """Return how far u is from the tangent space, and the magnitude that `rtol` multiplies."""
        return self.proju(x, u) - u, self._largest_entry(u)

    def _check_shape(self, shape: Sequence[int], name: str) -> Verdict:
        return _verdict(self._shape_problem(torch.Size(shape)), True)

    def _assert_check_shape(self, shape: Sequence[int], name: str) -> None:
        if problem := _problem(self._check_shape(shape, name)):
            raise ValueError(f"{self!r} cannot hold shape {tuple(shape)}: {problem}")

    def _check_point_on_manifold(self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5) -> Verdict:
        return _within(*self._point_defect(x), atol, rtol)

    def _check_vector_on_tangent(
        self, x: Tensor, u: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> Verdict:
        return _within(*self._tangent_defect(x, u), atol, rtol)

    def _tolerances(
        self, check: str, dtype: torch.dtype, atol: float | None, rtol: float | None
    ) -> dict[str, float]:
        default = torch.finfo(dtype).eps ** (2 / 3)
        if overrides(self, Checks, check):
            default = max(default, 1e-5)
        return {"atol": default if atol is None else atol, "rtol": default if rtol is None else rtol}

    def _largest_entry(self, a: Tensor) -> Tensor:
        return a.abs().amax(tuple(range(-self.ndim, 0)), keepdim=True) if self.ndim else a.abs()

    def _dtype_problem(self, x: Tensor) -> str | None:
        if (x.is_floating_point() and self.allows_real) or (x.is_complex() and self.allows_complex):
            return None
        wanted = "a real floating-point tensor, such as float32" if self.allows_real else "a complex tensor"
        return f"{self!r} cannot hold {x.dtype} values: use {wanted}"

    def _form_problem(self, x: Tensor) -> str | None:
        """Return why the shape or dtype of x cannot hold points, or None."""
        if problem := _problem(self._check_shape(x.shape, "x")):
            return f"{self!r} cannot hold shape {tuple(x.shape)}: {problem}"
        return self._dtype_problem(x)

    @torch.no_grad()
    @in_full_precision
    def _point_problem(self, x: Tensor, atol: float | None, rtol: float | None) -> str | None:
        if problem := self._form_problem(x):
            return problem
        if not x.isfinite().all():
            return f"the point is not on {self!r}: it holds NaN or infinity"
        tolerances = self._tolerances("_check_point_on_manifold", x.dtype, atol, rtol)
        problem = _problem(self._check_point_on_manifold(at_least_float32(x), **tolerances))
        return problem and f"the point is not on {self!r}: {problem}"

    @torch.no_grad()
    @in_full_precision
    def _tangent_problem(
        self, x: Tensor, u: Tensor, ok_point: bool, atol: float | None, rtol: float | None
    ) -> str | None:
        if problem := (None if ok_point else self._point_problem(x, atol, rtol)) or self._form_problem(u):
            return problem
        if u.shape[u.ndim - self.ndim :] != x.shape[x.ndim - self.ndim :]:
            return f"a vector of shape {tuple(u.shape)} is not tangent at a point of shape {tuple(x.shape)}"
        tolerances = self._tolerances("_check_vector_on_tangent", u.dtype, atol, rtol)
        problem = _problem(
            self._check_vector_on_tangent(at_least_float32(x), at_least_float32(u), **tolerances)
        )
        return problem and f"the vector is not tangent to {self!r}: {problem}"


def _within(defect: Tensor, magnitude: Tensor, atol: float, rtol: float) -> Verdict:
    if (defect.abs() <= atol + rtol * magnitude).all():
        return True, None
    return False, f"it is off by {defect.abs().max().item():.2g} (atol={atol:.2g}, rtol={rtol:.2g})"


def _problem(verdict: Verdict) -> str | None:
    passed, reason = verdict if isinstance(verdict, tuple) else (verdict, None)
    return None if passed else reason or "the manifold's own check fails"


def _verdict(problem: str | None, explain: bool) -> Verdict:
    return (problem is None, problem) if explain else problem is None


def _raise(problem: str | None, kind: type[Exception] = ValueError) -> None:
    if problem is not None:
        raise kind(problem)
