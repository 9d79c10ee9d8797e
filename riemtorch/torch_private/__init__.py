"""All use of torch's private parts. A new release of torch can break this package, and should break no other.

Each name is looked up once, by `find`. If torch no longer has it, a slower substitute takes its place. Where there
is none, only its use raises an error.
"""

import operator
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import riemtorch.torch_private.substitutes as substitutes
from riemtorch.torch_private.lookup import HOOK_KEY, Missing, find

EXTENSION_PATH = torch._C.__file__
version_of = operator.attrgetter("_version")
make_subclass = find("torch.Tensor._make_subclass", "ManifoldTensor and ManifoldParameter")
assert_async = find("torch._assert_async", "checks of matrices on a GPU or in a compiled graph")
keeping_version = find("torch.autograd._unsafe_preserve_version_counter", "a learned curvature")

# Within this, reading a subclass's shape or address takes a third as long: torch looks for no override.
plain_attributes = find("torch._C.DisableTorchFunctionSubclass", "speed", nullcontext)
foreach_add_ = find("torch._foreach_add_", "speed", substitutes.foreach_add_)
foreach_copy_ = find("torch._foreach_copy_", "speed", substitutes.foreach_copy_)
foreach_norm = find("torch._foreach_norm", "speed", substitutes.foreach_norm)
foreach_mul_ = find("torch._foreach_mul_", "speed", substitutes.foreach_mul_)
tree_leaves = find("torch.utils._pytree.tree_leaves", "compile=True")
tree_map_only = find("torch.utils._pytree.tree_map_only", "compile=True")
_profiler_enabled = find("torch.autograd._profiler_enabled", "speed")
_global_optimizer_pre_hooks = find("torch.optim.optimizer._global_optimizer_pre_hooks", "constraints")
_global_optimizer_post_hooks = find("torch.optim.optimizer._global_optimizer_post_hooks", "speed")
# Without one of these, torch's wrapper runs around every step, as it does for torch's own optimizers.
_MAY_MISS_WATCHERS = any(
    isinstance(found, Missing)
    for found in (_profiler_enabled, _global_optimizer_pre_hooks, _global_optimizer_post_hooks)
)

# Unlike the public forms, these need no coalescing.
sparse_indices = find("torch.Tensor._indices", "sparse gradients")
sparse_values = find("torch.Tensor._values", "sparse gradients")
sparse_count = find("torch.Tensor._nnz", "sparse gradients")

is_view = find("torch.Tensor._is_view", "KFAC")
backward_pass_id = find("torch._C._current_graph_task_id", "KFAC")
backward_keeps_graph = find("torch._C._autograd._get_current_graph_task_keep_graph", "KFAC")

forward_mode_enabled = find("torch.autograd.forward_ad._set_fwd_grad_enabled", "forward-mode derivatives")
outside_transforms = find(
    "torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack", "random numbers under torch.func"
)
transforms_are_active = find("torch._C._are_functorch_transforms_active", "manifold operations")
# True only costs time: callers then ask about their own device.
any_autocast = find("torch._C._is_any_autocast_enabled", "speed", lambda: True)
_precision_of = find("torch._C._get_fp32_precision_getter", "speed", substitutes.precision_of)
_dispatch_mode_count = find("torch._C._len_torch_dispatch_stack", "manifold operations")
_is_legacy_batched = find(
    "torch._C._functorch.is_legacy_batchedtensor", "speed", substitutes.is_legacy_batched
)
_included_keys = find("torch._C._dispatch_tls_local_include_set", "distances by shooting")
_force_keys = find("torch._C._ForceDispatchKeyGuard", "distances by shooting")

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
    _global_optimizer_pre_hooks[HOOK_KEY] = hook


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
        _MAY_MISS_WATCHERS
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or len(_global_optimizer_pre_hooks) > (HOOK_KEY in _global_optimizer_pre_hooks)
        or _global_optimizer_post_hooks
        or _profiler_enabled()
    )


def convolves_as_usual(layer: nn.Conv2d) -> bool:
    """Whether the layer's class keeps torch's own convolution."""
    return type(layer)._conv_forward is nn.Conv2d._conv_forward


def running_ddp() -> nn.parallel.DistributedDataParallel | None:
    """Return the DDP wrapper whose forward pass is under way, or None."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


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
