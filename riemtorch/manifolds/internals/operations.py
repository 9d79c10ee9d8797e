"""Make every operation of every manifold compute in float32 at least, with autocast and TF32 off.

Half-precision arguments are widened, and the result is rounded once, to a point that is still valid. Under
autocast it stays in float32, as the results of torch's own norms and exponentials do.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from riemtorch.linalg.matrices import at_least_float32
from riemtorch.linalg.precision import autocasts, full_precision, may_lose_precision, with_own_code

_HALF = frozenset({torch.float16, torch.bfloat16, torch.complex32})
# For each signature, the operations that have it. An argument or a result is p if it is a point of the manifold.
_SIGNATURES = {
    "->p": "projx refit _starting_points expmap0 sproj from_poincare from_dense",
    "->": "inner0",
    "p->p": "retr expmap retr_transp expmap_transp geodesic_flow frame_step antipode weighted_midpoint",
    "p->": "proju egrad2rgrad inner component_inner norm transp_follow_retr transp_follow_expmap acc _velocity "
    "toward_origin to_frame from_frame _egrad2frame _project_frame lambda_x logmap0 logmap0back dist0 transp0 "
    "transp0back inv_sproj to_dense",
    "pp->p": "interpolate mobius_add mobius_sub mobius_coadd mobius_cosub",
    "pp->": "transp logmap dist dist2 cdist vector_dist gyration dist2plane",
    ".p->p": "geodesic_unit mobius_scalar_mul mobius_pointwise_mul mobius_matvec",
    ".pp->p": "geodesic",
}
_POINT_KEYWORDS = ("x", "y", "p", "xs")
Refusal = Callable[[], Exception] | None
_REFUSALS: dict[int, Refusal] = {}


def refuse_operations(refusal: Refusal) -> Refusal:
    """Make curved manifolds' operations in this thread raise that error, or with None run. Return the last setting."""
    previous = _REFUSALS.pop(threading.get_ident(), None)
    if refusal:
        _REFUSALS[threading.get_ident()] = refusal
    return previous


@contextmanager
def operations_allowed() -> Iterator[None]:
    """Suspend `refuse_operations` in this thread."""
    refusal = refuse_operations(None)
    try:
        yield
    finally:
        refuse_operations(refusal)


def guard_operations(manifold_class: type) -> None:
    """Wrap the operations that this very class defines."""
    # Autocast and TF32 touch only matrix products, and asking about them takes as long as a small operation.
    multiplies = not vars(manifold_class).get("_no_matrix_products")
    for signature, names in _SIGNATURES.items():
        takes, gives = signature.split("->")
        for name in names.split():
            if isinstance(method := vars(manifold_class).get(name), FunctionType):
                setattr(
                    manifold_class,
                    name,
                    _guarded(method, takes, gives, multiplies or name == "mobius_matvec"),
                )


def _guarded(method: Callable[..., Any], takes: str, gives: str, multiplies: bool) -> Callable[..., Any]:
    def operation(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _REFUSALS and not self._is_flat and (refusal := _REFUSALS.get(threading.get_ident())):
            raise refusal()
        if not (multiplies and may_lose_precision()):
            for value in (*args, *kwargs.values()) if kwargs else args:
                if isinstance(value, Tensor):
                    if value.dtype in _HALF:
                        break
                elif isinstance(value, np.ndarray) and not takes.startswith("."):
                    raise TypeError(
                        f"{method.__name__} takes tensors: convert NumPy arrays with torch.as_tensor"
                    )
            else:
                return method(self, *args, **kwargs)
        return _run_in_full_precision(method, takes, gives, self, args, kwargs)

    return functools.wraps(method)(with_own_code(operation, method.__name__))


def _run_in_full_precision(
    method: Callable[..., Any],
    takes: str,
    gives: str,
    manifold: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Call the method with autocast and TF32 off and half-precision arguments widened, and round its results back."""
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if not tensors:
        return method(manifold, *args, **kwargs)
    arrays = [tensor for tensor in tensors if tensor.ndim] or tensors  # as in torch, a scalar decides nothing
    device, keeps_width = arrays[0].device, autocasts(arrays[0].device.type)
    if any(tensor.dtype in _HALF for tensor in tensors) and not _has_own_half_precision(method, manifold):
        dim = kwargs.get("dim", -1)
        axis = dim - max(tensor.ndim for tensor in tensors) if dim >= 0 else dim
        args = tuple(_widened(manifold, value, takes[i : i + 1] == "p", axis) for i, value in enumerate(args))
        kwargs = {
            name: _widened(manifold, value, bool(takes) and name in _POINT_KEYWORDS, axis)
            for name, value in kwargs.items()
        }
    with full_precision(device):
        result = method(manifold, *args, **kwargs)
        dtypes = {
            _real(tensor.dtype) for tensor in arrays if tensor.is_floating_point() or tensor.is_complex()
        }
        if keeps_width or len(dtypes) != 1 or (dtype := dtypes.pop()) not in _HALF:
            return result
        first, *others = result if isinstance(result, tuple) else (result,)
        dim = kwargs.get("dim", -1)
        first = _narrowed(first, dtype, manifold if gives else None, dim)
        return (first, *(_narrowed(other, dtype, None, dim) for other in others)) if others else first


def _has_own_half_precision(method: Callable[..., Any], manifold: Any) -> bool:
    """Return whether this is a user's method of a manifold whose own tensors are in half precision.

    It may multiply its arguments by those tensors, so they must not be widened.
    """
    return not method.__module__.startswith("riemtorch.") and manifold.dtype in _HALF


def _real(dtype: torch.dtype) -> torch.dtype:
    return {torch.complex32: torch.float16, torch.complex64: torch.float32}.get(dtype, dtype)


def _widened(manifold: Any, value: Any, is_point: bool, axis: int) -> Any:
    """Return a half-precision argument in float32, and any other as it is."""
    if not isinstance(value, Tensor) or value.dtype not in _HALF:
        return value
    if not is_point or value.ndim < -axis:
        return at_least_float32(value)
    if axis == -1:
        return manifold._widen(value)
    return manifold._with_last(axis, value.ndim)._widen(value.movedim(axis, -1)).movedim(-1, axis)


def _narrowed(value: Any, dtype: torch.dtype, manifold: Any, dim: int) -> Any:
    """Round a result to the dtype. A point comes with its manifold, whose `cast` keeps it valid."""
    if not isinstance(value, Tensor):
        return value
    dtype = torch.complex32 if value.is_complex() else dtype
    if manifold is None or (dim != -1 and not -value.ndim <= dim < value.ndim):
        return value.to(dtype)
    return (
        manifold.cast(value, dtype)
        if dim == -1
        else manifold._with_last(dim, value.ndim).cast(value.movedim(dim, -1), dtype).movedim(-1, dim)
    )
