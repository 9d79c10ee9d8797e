"""Run a function in float32 when it is given half precision."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor

from riemtorch.linalg.matrices import at_least_float32

Function = TypeVar("Function", bound=Callable[..., Tensor])


def widened(function: Function) -> Function:
    """Widen every tensor argument, and round the result to the dtype of the first."""

    def widen(argument: Any) -> Any:
        return at_least_float32(argument) if isinstance(argument, Tensor) else argument

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Tensor:
        tensors = [argument for argument in (*args, *kwargs.values()) if isinstance(argument, Tensor)]
        result = function(*map(widen, args), **{name: widen(value) for name, value in kwargs.items()})
        return result.to(tensors[0].dtype)

    return cast(Function, wrapper)
