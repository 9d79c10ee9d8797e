"""Look up or wrap a private name of torch, which a new release may have dropped."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any, NoReturn

import torch

MISSING_PATHS: list[str] = []
"""The names that were looked up in vain."""


class Missing:
    """Stands in for a private function, dictionary or constant that torch lacks, and raises when it is used."""

    def __init__(self, path: str, feature: str) -> None:
        self.message = (
            f"riemtorch needs {path} for {feature}, and torch {torch.__version__} does not have it: "
            "upgrade riemtorch, or install a release of torch that it supports"
        )

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(self.message)

    __len__ = __setitem__ = __call__


def find(path: str, feature: str, otherwise: Any = None) -> Any:
    """Return torch's own object at this dotted path, so that calls cost nothing extra and Dynamo knows it.

    If torch lacks it, return `otherwise`, a slower way to the same results, or else a `Missing`.
    """
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        MISSING_PATHS.append(path)
        return Missing(path, feature) if otherwise is None else otherwise


@functools.cache
def wrap_once(path: str, feature: str, wrap: Callable[[Any], Any]) -> None:
    """Replace the function of torch at this dotted path by `wrap(function)`. It raises if there is none."""
    if isinstance(function := find(path, feature), Missing):
        function()
    owner, _, name = path.rpartition(".")
    setattr(pkgutil.resolve_name(owner), name, functools.wraps(function)(wrap(function)))


# The key of our hooks. torch's are a counter's, which starts again in the process that unpickles a module.
HOOK_KEY: Any = "riemtorch"
