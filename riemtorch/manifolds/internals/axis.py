"""The `dim` and `keepdim` arguments, for methods written along the last axis."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

Result = TypeVar("Result")


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    """Add the leading axes that broadcasting would."""
    return tensor[(None,) * (rank - tensor.ndim)]


def keep_or_drop(value: Tensor, keepdim: bool) -> Tensor:
    """Finish a reduction over the last axis that was computed with the axis kept."""
    return value if keepdim else value.squeeze(-1)


def along_dim(method: Callable[..., Result]) -> Callable[..., Result]:
    """Add a keyword `dim`: the axis of the broadcast arguments that holds the coordinates."""

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, dim: int = -1, **options: Any) -> Any:
        if dim == -1:
            return method(self, *args, **options)
        ranks = [value.ndim for value in (*args, *options.values()) if isinstance(value, Tensor)]
        rank = max(*ranks, len(self.batch_shape))

        def to_last(value: Any) -> Any:
            # A tensor with no axes must stay so, or it would take part in choosing the dtype.
            is_array = isinstance(value, Tensor) and value.ndim > 0
            return with_rank(value, rank).movedim(dim, -1) if is_array else value

        def put_back(value: Tensor) -> Tensor:
            return value.movedim(-1, dim) if value.ndim == rank else value

        result = method(
            self._with_last(dim, rank),
            *map(to_last, args),
            **{name: to_last(value) for name, value in options.items()},
        )
        return tuple(map(put_back, result)) if isinstance(result, tuple) else put_back(result)  # type: ignore[arg-type]

    signature = inspect.signature(method)
    keyword = inspect.Parameter("dim", inspect.Parameter.KEYWORD_ONLY, default=-1, annotation=int)
    wrapper.__signature__ = signature.replace(parameters=[*signature.parameters.values(), keyword])  # type: ignore[attr-defined]
    return wrapper
