"""All use of torch's private parts. A new release of torch can break this file, and should break no other.

Each name is looked up once, by `_find`. If torch no longer has it, only its use raises an error.
"""

import functools
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


class _Missing:
    """Stands in for a private function, dictionary or constant that torch lacks, and raises when it is used."""

    def __init__(self, path: str, feature: str) -> None:
        self.message = (
            f"riemtorch needs {path} for {feature}, and torch {torch.__version__} does not have it: "
            "upgrade riemtorch, or install a release of torch that it supports"
        )

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(self.message)

    __len__ = __setitem__ = __call__


def _find(path: str, feature: str) -> Any:
    """Return torch's own object at this dotted path, so that calls cost nothing extra and Dynamo knows it."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return _Missing(path, feature)


@functools.cache
def _wrap_once(path: str, feature: str, wrap: Callable[[Any], Any]) -> None:
    """Replace the function of torch at this dotted path by `wrap(function)`. It raises if there is none."""
    if isinstance(function := _find(path, feature), _Missing):
        function()
    owner, _, name = path.rpartition(".")
    setattr(pkgutil.resolve_name(owner), name, functools.wraps(function)(wrap(function)))


# The key of our hooks. torch's are a counter's, which starts again in the process that unpickles a module.
_OURS: Any = "riemtorch"

EXTENSION_PATH = torch._C.__file__
version_of = operator.attrgetter("_version")
make_subclass = _find("torch.Tensor._make_subclass", "ManifoldTensor and ManifoldParameter")
assert_async = _find("torch._assert_async", "checks of matrices on a GPU or in a compiled graph")
keeping_version = _find("torch.autograd._unsafe_preserve_version_counter", "a learned curvature")

# Within this, reading a subclass's shape or address takes a third as long: torch looks for no override.
plain_attributes = _find("torch._C.DisableTorchFunctionSubclass", "optimizer steps")
foreach_add_ = _find("torch._foreach_add_", "optimizer steps")
foreach_copy_ = _find("torch._foreach_copy_", "optimizer steps without a kernel")
foreach_norm = _find("torch._foreach_norm", "optimizer steps without a kernel")
foreach_mul_ = _find("torch._foreach_mul_", "gradient clipping")
tree_leaves = _find("torch.utils._pytree.tree_leaves", "compile=True")
tree_map_only = _find("torch.utils._pytree.tree_map_only", "compile=True")
_profiler_enabled = _find("torch.autograd._profiler_enabled", "optimizer steps")
_global_optimizer_pre_hooks = _find("torch.optim.optimizer._global_optimizer_pre_hooks", "constraints")
_global_optimizer_post_hooks = _find("torch.optim.optimizer._global_optimizer_post_hooks", "optimizer steps")
_registration_hooks = _find("torch.nn.modules.module._global_parameter_registration_hooks", "constraints")

# Unlike the public forms, these need no coalescing.
sparse_indices = _find("torch.Tensor._indices", "sparse gradients")
sparse_values = _find("torch.Tensor._values", "sparse gradients")
sparse_count = _find("torch.Tensor._nnz", "sparse gradients")

is_view = _find("torch.Tensor._is_view", "KFAC")
backward_pass_id = _find("torch._C._current_graph_task_id", "KFAC")
backward_keeps_graph = _find("torch._C._autograd._get_current_graph_task_keep_graph", "KFAC")

forward_mode_enabled = _find("torch.autograd.forward_ad._set_fwd_grad_enabled", "forward-mode derivatives")
outside_transforms = _find(
    "torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack", "random numbers under torch.func"
)
transforms_are_active = _find("torch._C._are_functorch_transforms_active", "manifold operations")
any_autocast = _find("torch._C._is_any_autocast_enabled", "manifold operations")
_precision_of = _find("torch._C._get_fp32_precision_getter", "manifold operations")
_dispatch_mode_count = _find("torch._C._len_torch_dispatch_stack", "manifold operations")
_is_legacy_batched = _find("torch._C._functorch.is_legacy_batchedtensor", "manifold operations")
_included_keys = _find("torch._C._dispatch_tls_local_include_set", "distances by shooting")
_force_keys = _find("torch._C._ForceDispatchKeyGuard", "distances by shooting")

_PRECISE = ("none", "ieee")


def products_may_round() -> bool:
    """Whether float32 products may use TF32 or bfloat16 on any device. The public form takes ten times as long."""
    return (
        _precision_of("cuda", "matmul") not in _PRECISE or _precision_of("mkldnn", "matmul") not in _PRECISE
    )


def is_intercepted(tensor: Tensor) -> bool:
    """Whether a `torch.func` transform or a dispatch mode sees the operations on this tensor."""
    return bool(transforms_are_active() or _dispatch_mode_count() or _is_legacy_batched(tensor))


def ordinary_dispatch() -> AbstractContextManager[Any]:
    """Restore lazy conjugation and autograd, which an operator's body lacks in a compiled graph's first run."""
    keys = torch.DispatchKey
    only_autocast = torch.DispatchKeySet(keys.AutocastCPU).add(keys.AutocastCUDA)
    return _force_keys(_included_keys().add(keys.ADInplaceOrView), only_autocast)


def before_foreign_steps(hook: Callable[..., None]) -> None:
    """Set the one global hook that `step_is_watched` does not count, so that our own steps may skip it."""
    _global_optimizer_pre_hooks[_OURS] = hook


def wrap_inside_hooks(kind: type[Optimizer], wrap: Callable[[Any], Any]) -> None:
    """Wrap, once, the function that torch calls between the step hooks of this class and of its parents.

    Called from a hook, it already holds for the step that is under way.
    """
    hooked, found = Optimizer.profile_hook_step(wrap).__code__, False
    for step in (vars(parent).get("step") for parent in kind.__mro__):
        while step is not None:
            if getattr(step, "__code__", None) is hooked:
                cell, found = step.__closure__[hooked.co_freevars.index("func")], True
                if cell.cell_contents is step.__wrapped__:
                    cell.cell_contents = wrap(step.__wrapped__)
            step = getattr(step, "__wrapped__", None)
    if not found:
        raise TypeError(
            f"{kind.__name__}.step has been replaced, so riemtorch cannot keep its parameters on their "
            "manifolds: decorate the replacement with functools.wraps, or use an optimizer of riemtorch.optim"
        )


def break_graph(reason: str) -> None:
    """Under the compiler, end the graph here. With `fullgraph=True` that is an error, which gives the reason."""
    if torch.compiler.is_compiling():
        torch._dynamo.graph_break(msg=reason)


def compiler_is_loaded() -> bool:
    """Whether Dynamo has been imported, which takes seconds. Until then nothing can be compiled."""
    return torch.compiler.is_compiling() or "torch._dynamo" in sys.modules


def step_is_watched(optimizer: Optimizer) -> Any:
    """Whether a step hook is registered or the profiler is on, so that torch's wrapper of `step` must run."""
    return (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or len(_global_optimizer_pre_hooks) > (_OURS in _global_optimizer_pre_hooks)
        or _global_optimizer_post_hooks
        or _profiler_enabled()
    )


def convolves_as_usual(layer: nn.Conv2d) -> bool:
    """Whether the layer's class keeps torch's own convolution."""
    return type(layer)._conv_forward is nn.Conv2d._conv_forward


def running_ddp() -> nn.parallel.DistributedDataParallel | None:
    """Return the DDP wrapper whose forward pass is under way, or None."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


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
        _wrap_once(f"{_CHECKPOINTING}._get_optim_state_dict", feature, _noting_options)
        _wrap_once(f"{_CHECKPOINTING}._load_optim_state_dict", feature, _noting_load)


def running_state_dict_options() -> Any:
    """Return the `StateDictOptions` of the watched call that is under way, or None."""
    watch_state_dict_calls(required=True)
    return _state_dict_options.get()


def is_setting_state_dict() -> bool:
    """Whether a watched `set_state_dict` or `set_optimizer_state_dict` is under way."""
    return _state_dict_is_loading.get()


def offer_communication_hook(wrapper: nn.parallel.DistributedDataParallel, hook: Callable[..., Any]) -> None:
    """Register a DDP communication hook, unless the user has one.

    The public call would store the process group on the wrapper, which then could not be deep-copied.
    """
    if not wrapper._comm_hooks:
        torch.distributed._register_comm_hook(wrapper.reducer, wrapper.process_group, hook)


def own_parameters(module: nn.Module) -> Any:
    return module._parameters


def own_modules(module: nn.Module) -> Any:
    return module._modules


# Where `torch.compile`, activation checkpointing and the first FSDP hold the module that they wrap.
WRAPPED_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


class WatchedParameters(dict[str, Any]):
    """Stands in for a module's dictionary of parameters, and tells a subclass what torch does to it.

    torch has no hook for a conversion or a functional call. So the first instance wraps the three functions
    in `_ACTIVITIES`, which then set `activity` while they run, and change nothing for other modules.
    Under Dynamo this is a plain dictionary.
    """

    activity: str | None = None

    def __init__(self, parameters: Any = ()) -> None:
        super().__init__(parameters)
        for path, wrap in _ACTIVITIES.items():
            _wrap_once(path, "modules with constrained parameters", wrap)

    def settle(self, name: str) -> None:
        """Called when the entry may have been replaced, or swapped in place."""
        raise NotImplementedError

    def forget(self, name: str) -> None:
        """Called when the entry has been deleted."""
        raise NotImplementedError

    def lend(self, name: str, tensor: Tensor | None) -> None:
        """Called before a functional call puts its tensor here, or puts back what it found."""
        raise NotImplementedError

    def converting(self, name: str) -> AbstractContextManager[None]:
        """Return a context that surrounds the entry's conversion by `to`, `to_empty` and their kin."""
        raise NotImplementedError

    def before_load(self, *_: Any) -> None:
        """Called before `load_state_dict` copies into, assigns or swaps the entries."""
        raise NotImplementedError

    def after_load(self, *_: Any) -> None:
        """Called when `load_state_dict` has loaded the module and its children."""
        raise NotImplementedError

    @staticmethod
    def watch_registrations(hook: Callable[[nn.Module, str, Any], None]) -> None:
        """Set our one global hook, which torch calls before any module registers a parameter."""
        _registration_hooks[_OURS] = hook

    @classmethod
    def install(cls, module: nn.Module) -> Self | None:
        """Return the module's instance, made if need be. A scripted module, which has no dictionary, gets none."""
        present = module._parameters
        if isinstance(present, cls):
            return present
        if not isinstance(present, dict):
            return None
        table = vars(module)["_parameters"] = cls(present)
        module._load_state_dict_pre_hooks[_OURS] = table.before_load
        module._load_state_dict_post_hooks[_OURS] = table.after_load
        table.settle_all()
        return table

    def settle_all(self) -> None:
        for name in self:
            self.settle(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            super().__setitem__(name, value)
        elif self.activity == "functional call":
            self.lend(name, value)
            super().__setitem__(name, value)
        else:
            self.settle(name)
            super().__setitem__(name, value)
            self.settle(name)

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        self.forget(name)

    def items(self) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            if self.activity == "conversion":
                return self._converted_items()
            if self.activity != "loading":
                self.settle_all()  # a module that shares a parameter may have swapped it
        return super().items()

    def _converted_items(self) -> Iterator[tuple[str, Any]]:
        for name in list(self):
            with self.converting(name):
                yield name, self[name]


def _marking(activity: str) -> Callable[[Any], Any]:
    """Return a decorator for a function of a module, which sets `activity` on the module's table while it runs."""

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        def marked(module: Any, *args: Any, **kwargs: Any) -> Any:
            table = None if torch.compiler.is_dynamo_compiling() else getattr(module, "_parameters", None)
            if not isinstance(table, WatchedParameters):
                return function(module, *args, **kwargs)
            outer, table.activity = table.activity, activity
            try:
                return function(module, *args, **kwargs)
            finally:
                table.activity = outer

        return marked

    return wrap


_ACTIVITIES = {
    "torch.nn.Module._apply": _marking("conversion"),
    "torch.nn.Module._load_from_state_dict": _marking("loading"),
    "torch.nn.utils._named_member_accessor.swap_tensor": _marking("functional call"),
}
