"""All use of torch's private parts. A new release of torch can break this file, and should break no other."""

import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules.module import _global_parameter_registration_hooks
from torch.nn.utils._named_member_accessor import swap_tensor
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _pytree

# The key of our hooks. torch's are a counter's, which starts again in the process that unpickles a module.
_OURS: Any = "riemtorch"

EXTENSION_PATH = torch._C.__file__
make_subclass: Callable[..., Any] = Tensor._make_subclass
is_view = Tensor._is_view
assert_async = torch._assert_async
foreach_mul_ = torch._foreach_mul_
foreach_add_, foreach_copy_, foreach_norm = torch._foreach_add_, torch._foreach_copy_, torch._foreach_norm
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
# Unlike the public forms, these need no coalescing.
sparse_indices, sparse_values, sparse_count = Tensor._indices, Tensor._values, Tensor._nnz

backward_pass_id = torch._C._current_graph_task_id
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
forward_mode_enabled = forward_ad._set_fwd_grad_enabled
outside_transforms = torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack


transforms_are_active = torch._C._are_functorch_transforms_active


any_autocast = torch._C._is_any_autocast_enabled
keeping_version = torch.autograd._unsafe_preserve_version_counter
# Within this, reading a subclass's shape or address takes a third as long: torch looks for no override.
plain_attributes = torch._C.DisableTorchFunctionSubclass
version_of = operator.attrgetter("_version")
_precision_of, _PRECISE = torch._C._get_fp32_precision_getter, ("none", "ieee")


def products_may_round() -> bool:
    """Whether float32 products may use TF32 or bfloat16 on any device. The public form takes ten times as long."""
    return (
        _precision_of("cuda", "matmul") not in _PRECISE or _precision_of("mkldnn", "matmul") not in _PRECISE
    )


def is_intercepted(tensor: Tensor) -> bool:
    """Whether a transform or a dispatch mode sees the operations on it."""
    return bool(
        transforms_are_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._functorch.is_legacy_batchedtensor(tensor)
    )


def may_be_differentiated(tensor: Tensor) -> bool:
    """Whether a derivative may be taken through it, in either mode, now or in a compiled graph."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or transforms_are_active():
        return True
    return forward_ad.unpack_dual(tensor).tangent is not None


def ordinary_dispatch() -> AbstractContextManager[Any]:
    """Restore lazy conjugation and autograd, which an operator's body lacks in a compiled graph's first run."""
    keys = torch._C
    only_autocast = keys.DispatchKeySet(keys.DispatchKey.AutocastCPU).add(keys.DispatchKey.AutocastCUDA)
    included = keys._dispatch_tls_local_include_set().add(keys.DispatchKey.ADInplaceOrView)
    return keys._ForceDispatchKeyGuard(included, only_autocast)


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


def step_is_watched(optimizer: Optimizer) -> Any:
    """Whether a hook or the profiler waits for its step."""
    return (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or len(_global_optimizer_pre_hooks) > (_OURS in _global_optimizer_pre_hooks)
        or _global_optimizer_post_hooks
        or torch.autograd._profiler_enabled()
    )


def convolves_as_usual(layer: nn.Conv2d) -> bool:
    return type(layer)._conv_forward is nn.Conv2d._conv_forward


def running_ddp() -> nn.parallel.DistributedDataParallel | None:
    """The wrapper whose forward pass is under way."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


def running_state_dict_call() -> tuple[Any, bool]:
    """The `StateDictOptions` of a `get_state_dict` or its kin that is under way, or None; and whether it loads.

    torch shows an optimizer neither, so they are read from its frames.
    """
    options, loads = None, False
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        if frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict":
            kind = frame.f_globals["StateDictOptions"]
            options = options or next((x for x in frame.f_locals.values() if isinstance(x, kind)), None)
            loads |= frame.f_code.co_name in ("set_state_dict", "set_optimizer_state_dict")
    return options, loads


def offer_communication_hook(wrapper: nn.parallel.DistributedDataParallel, hook: Callable[..., Any]) -> None:
    """Register it unless the user has one. The public call keeps the process group where it stops a deep copy."""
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

    torch has no hook for a conversion or a functional call, so those two are known by their caller.
    Reading an entry is the dictionary's own, and under the compiler everything is.
    """

    def settle(self, name: str) -> None:
        """The entry may have been replaced, or swapped in place."""
        raise NotImplementedError

    def forget(self, name: str) -> None:
        """The entry has been deleted."""
        raise NotImplementedError

    def lend(self, name: str, tensor: Tensor | None) -> None:
        """A functional call is about to put its tensor here, or to put back what it found."""
        raise NotImplementedError

    def converting(self, name: str) -> AbstractContextManager[None]:
        """Surrounds the entry's conversion by `to`, `to_empty` and their kin."""
        raise NotImplementedError

    def before_load(self, *_: Any) -> None:
        """`load_state_dict` is about to copy into, assign or swap the entries."""
        raise NotImplementedError

    def after_load(self, *_: Any) -> None:
        raise NotImplementedError

    @staticmethod
    def watch_registrations(hook: Callable[[nn.Module, str, Any], None]) -> None:
        _global_parameter_registration_hooks[_OURS] = hook

    @classmethod
    def install(cls, module: nn.Module) -> Self | None:
        """The module's instance, made if need be. A scripted module, which has no dictionary, gets none."""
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
        elif sys._getframe(1).f_code is swap_tensor.__code__:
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
            caller = sys._getframe(1).f_code
            if caller is _CONVERSION:
                return self._converted_items()
            if caller is not _LOADING:
                self.settle_all()  # a module that shares a parameter may have swapped it
        return super().items()

    def _converted_items(self) -> Iterator[tuple[str, Any]]:
        for name in list(self):
            with self.converting(name):
                yield name, self[name]


_CONVERSION, _LOADING = nn.Module._apply.__code__, nn.Module._load_from_state_dict.__code__
