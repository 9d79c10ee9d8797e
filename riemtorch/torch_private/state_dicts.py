"""Observe the calls that `torch.distributed.checkpoint` makes to an optimizer's state dict."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

from torch import nn

from riemtorch.torch_private.lookup import wrap_once

_CHECKPOINTING = "torch.distributed.checkpoint.state_dict"
_state_dict_options: ContextVar[Any] = ContextVar("state_dict_options", default=None)
_state_dict_is_loading = ContextVar("state_dict_is_loading", default=False)


def _noting_options(function: Callable[..., Any]) -> Callable[..., Any]:
    def get(model: nn.Module, optimizers: Any, info: Any, *args: Any, **kwargs: Any) -> Any:
        with _holding(_state_dict_options, info):
            return function(model, optimizers, info, *args, **kwargs)

    return get


def _noting_load(function: Callable[..., Any]) -> Callable[..., Any]:
    return _holding(_state_dict_is_loading, True)(function)


@contextmanager
def _holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def watch_state_dict_calls(required: bool = False) -> None:
    """Wrap the two functions through which `get_state_dict`, `set_state_dict` and their kin reach an optimizer.

    torch tells an optimizer neither their options nor their direction. This must precede such a call.
    If torch lacks the functions, that is an error only where they are `required`.
    """
    feature = "checkpoints of sharded optimizer state"
    with nullcontext() if required else suppress(RuntimeError):
        wrap_once(f"{_CHECKPOINTING}._get_optim_state_dict", feature, _noting_options)
        wrap_once(f"{_CHECKPOINTING}._load_optim_state_dict", feature, _noting_load)


def running_state_dict_options() -> Any:
    """Return the `StateDictOptions` of the watched call that is under way, or None."""
    watch_state_dict_calls(required=True)
    return _state_dict_options.get()


def is_setting_state_dict() -> bool:
    """Whether a watched `set_state_dict` or `set_optimizer_state_dict` is under way."""
    return _state_dict_is_loading.get()
