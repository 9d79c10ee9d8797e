"""The engine's record of one parameter."""

import math
import warnings
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from riemtorch.linalg.matrices import working_dtype
from riemtorch.linalg.precision import full_precision, without_autocast
from riemtorch.manifolds import Euclidean, Manifold
from riemtorch.manifolds.internals.following import followers_of
from riemtorch.manifolds.internals.tunable import batch_shape_of, refuse_batch
from riemtorch.manifolds.views import RealPairs, Reshaped
from riemtorch.optim.engine.distributed.placement import Placement
from riemtorch.optim.engine.params.signature import Signature
from riemtorch.tensors import manifold_of
from riemtorch.tensors.tensor import ORDINARY_TENSORS
from riemtorch.torch_private import sparse_values

_PLAIN = Euclidean()


def as_real(tensor: Tensor) -> Tensor:
    """View a complex tensor as pairs of real numbers, as `torch.optim` does. A real one is returned as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_stored(x: Tensor, like: Tensor) -> Tensor:
    """Undo `as_real`: view pairs of real numbers as complex ones, if `like` is complex."""
    return torch.view_as_complex(x.contiguous()) if like.is_complex() else x


def parameter_name(group: dict[str, Any], index: int, position: int) -> str:
    """Return the name that messages use for the parameter at `position` in group number `index`."""
    names = group.get("param_names", ())
    return (
        f"parameter {names[position]!r}"
        if position < len(names)
        else f"parameter {position} of group {index}"
    )


class Member:
    """A parameter with its manifold, shapes and working precision. The constructor raises if it cannot be stepped."""

    def __init__(self, param: Tensor, name: str, whole_tensors: bool) -> None:
        """`name` is for messages. `whole_tensors` says that the rule needs the full tensor, and cannot step a shard."""
        if nn.parameter.is_lazy(param):
            raise ValueError(f"{name} has no shape yet: run one forward pass before making the optimizer")
        self.param = param
        self.label = f"{name} (shape {tuple(param.shape)})"
        manifold = self._checked_manifold()
        self.flat = manifold._is_flat
        self.manifold: Manifold = (
            _PLAIN if self.flat else RealPairs(manifold) if param.is_complex() else manifold
        )
        self.learnable = manifold.learnable
        self.constrained = manifold is not _PLAIN or bool(followers_of(param))
        """Whether it has a manifold, or is a manifold's own parameter, such as a learned curvature."""
        self.placement = Placement(param, whole_tensors)
        self.values = self.placement.values
        self.batch_shape = batch_shape_of(manifold)
        """The shape of the manifold's batch of curvatures, which the parameter's last axes must stay aligned with."""
        if self.placement.on_shard or self.placement.gathered:
            refuse_batch(manifold, f"{self.label} is sharded, so it")
        self.shape = torch.Size((*self.values.shape, *[2] * param.is_complex()))
        self.dtype = working_dtype(param.dtype.to_real())
        self.device = param.device
        self.has_master = self.dtype != param.dtype.to_real()
        """Whether a float32 master copy is kept in the state, because half precision would round small steps away."""
        self.needs_point_check = not self.flat and not param.is_meta
        self._signature, self._stored_shape = Signature([param]), self.values.shape
        self.table_axes = None if self.flat and not manifold.ndim else param.ndim - manifold.ndim
        """The number of leading axes that index points, or None for a plain tensor."""
        self.batch_axes = len(self.shape) - self.manifold.ndim
        """The same, but each real entry of a plain tensor counts as a point."""
        self.free_axes = min(self.batch_axes, len(self.shape) - len(self.batch_shape))
        """The number of leading batch axes that no batch of curvatures covers.

        A sparse gradient may index only those.
        """
        self.view = manifold if isinstance(manifold, Reshaped) else None
        stack = () if self.view is None else self.view.stack
        self.frame_axes = None if self.table_axes is None else self.table_axes + len(stack)
        """Like `table_axes` for a frame array, in which a weight's blocks or columns are points too."""

    def describes(self, param: Tensor) -> bool:
        """Return whether this record is still valid for the parameter."""
        return self._signature.matches([param])

    @cached_property
    def point_shape(self) -> torch.Size:
        """The shape of a slot with one number a point."""
        x = self._first_point()
        return self._with_batch_axes(self.manifold.component_inner(x, torch.zeros_like(x)))

    @cached_property
    def frame_shape(self) -> torch.Size:
        x = self._first_point()
        return self._with_batch_axes(self.manifold.to_frame(x, torch.zeros_like(x)))

    @cached_property
    def matrix_shape(self) -> tuple[int, int] | None:
        """The outputs and real inputs of each matrix in its frame array, or None if it is a vector."""
        parts = 1 + self.param.is_complex()
        shape = self.frame_shape[:-1] if parts == 2 else self.frame_shape
        if min(self.param.ndim, len(shape)) < 2:
            return None
        if self.frame_axes and len(shape) - self.frame_axes >= 2:
            shape = shape[self.frame_axes :]
        outputs, *rest = shape[::-1] if self.view is not None and self.view.transposed else shape
        return outputs, math.prod(rest) * parts

    def point(self) -> Tensor:
        """Return the parameter's value in the working precision."""
        return as_real(self.placement.read().detach()).to(self.dtype)

    def project_tangents(self, tangents: list[Tensor | None]) -> None:
        """Project tangents at the point, in place. Unallocated and sharded ones are left to the next step."""
        for tangent in tangents:
            if type(tangent) is Tensor and not (self.flat or self.placement.gathered):
                with self.precise():
                    tangent.copy_(self.manifold.proju(self.point(), tangent))

    def precise(self) -> AbstractContextManager[Any]:
        """Return a context that turns off autocast, and on a manifold TF32, whose rounding would take points off it."""
        return (without_autocast if self.flat else full_precision)(self.device)

    def memory(self) -> tuple[int, int]:
        """Return the range of addresses that the parameter occupies, which is empty if that is not known."""
        param = self.values
        if type(param) not in ORDINARY_TENSORS or param.is_meta or not param.numel():
            return 0, 0
        reach = 1 + sum((size - 1) * stride for size, stride in zip(param.shape, param.stride(), strict=True))
        return param.data_ptr(), param.data_ptr() + reach * param.itemsize

    def check_gradient(self, gradient: Tensor, whole_rows: bool) -> None:
        if gradient.shape != self._stored_shape:
            raise ValueError(
                f"{self.label} has a gradient of shape {tuple(gradient.shape)}: call zero_grad()"
            )
        layout = gradient.layout
        if layout is torch.strided:
            return
        sparse_axes = gradient.sparse_dim() if layout is torch.sparse_coo else 0
        self.placement.require_local(self.label, "and takes no sparse gradient: use sparse=False")
        if sparse_axes == 0:
            raise ValueError(f"{self.label} has a sparse gradient that lists no rows: use to_sparse(1)")
        if sparse_axes > self.batch_axes:
            raise ValueError(
                f"{self.label} has a sparse gradient that cuts through its points: a point of "
                f"{self.manifold!r} fills the last {self.manifold.ndim} axes, which must be dense. "
                "Index whole points, as nn.Embedding does, or use a dense gradient"
            )
        if sparse_axes > self.free_axes:
            raise ValueError(
                f"{self.label} has a sparse gradient, but its batch of curvatures of shape {self.batch_shape} "
                "extends over its rows: use a dense gradient"
            )
        if whole_rows and sparse_axes > 1:
            raise ValueError(
                f"{self.label} has a gradient that is sparse in {sparse_axes} axes, but this "
                "optimizer needs whole rows: use a gradient that is sparse in the first axis only"
            )

    @torch.no_grad()
    def require_finite(self, gradient: Tensor | None) -> None:
        if gradient is not None and not gradient.is_meta:
            values = as_real(sparse_values(gradient) if gradient.is_sparse else gradient)
            if self.placement.read((values * 0).sum()).isnan():
                raise FloatingPointError(
                    f"{self.label} has NaN or infinity in its gradient; no step was taken"
                )

    def is_off_manifold(self) -> bool:
        """Return whether the parameter must be projected before it is stepped, and warn if so."""
        values = self.placement.read()
        with self.precise():
            on_manifold, reason = self.manifold.check_point_on_manifold(as_real(values), explain=True)  # type: ignore[misc]
        if on_manifold:
            return False
        if not values.isfinite().all():
            raise ValueError(f"{self.label} holds NaN or infinity: initialise it on {self.manifold!r}")
        warnings.warn(
            f"{self.label} is projected onto its manifold, because {reason}. "
            "Call proj_(), or project_(model), after initialising, loading or casting it",
            stacklevel=2,
        )
        return True

    def _checked_manifold(self) -> Manifold:
        param, manifold = self.param, manifold_of(self.param)
        if manifold is None and (foreign := getattr(param, "manifold", None)) is not None:
            raise TypeError(
                f"{self.label} has a manifold from another library ({type(foreign).__module__}), which "
                "would be ignored: make it a riemtorch.ManifoldParameter on a riemtorch manifold"
            )
        if param.layout != torch.strided:
            raise TypeError(
                f"{self.label} is a {param.layout} tensor: only gradients may be sparse; use to_dense()"
            )
        if param.is_conj() or param.is_neg():
            raise TypeError(
                f"{self.label} is a lazily conjugated or negated view, which cannot be stepped in place: "
                "make the parameter from data.resolve_conj().resolve_neg()"
            )
        manifold = _PLAIN if manifold is None else manifold
        try:
            manifold.assert_check_point(param)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self.label} cannot be optimized: {error}") from None
        return manifold

    def _first_point(self) -> Tensor:
        """Return a batch of one point, from which shapes are inferred.

        It is empty if the parameter is empty or gathered.

        With a batch of curvatures no point can stand alone, so it returns all of them.
        """
        if self.placement.gathered:
            return torch.empty(0, *self.shape[self.batch_axes :], dtype=self.dtype, device=self.device)
        x = as_real(self.values.detach())
        first = x[(slice(0, 1),) * self.batch_axes].reshape(-1, *x.shape[self.batch_axes :])
        first = x if self.batch_shape else first
        with torch.no_grad():
            return self.manifold.projx(first.to(self.dtype).nan_to_num(0, 0, 0))

    def _with_batch_axes(self, of_first_point: Tensor) -> torch.Size:
        """Return the shape that a result for `_first_point` would have for the whole parameter."""
        return (
            self.shape[: self.batch_axes] + of_first_point.shape[self.batch_axes if self.batch_shape else 1 :]
        )


@torch.no_grad()
def settle_on_manifolds(members: list[Member]) -> None:
    """Project the parameters that are off their manifold. All are checked before any is changed."""
    for member in [member for member in members if member.is_off_manifold()]:
        with member.precise():
            values = member.placement.read()
            as_real(values).copy_(member.manifold.projx(as_real(values)))
            member.placement.write(values)
    for member in members:
        member.needs_point_check = False
