"""Keep parameters on a manifold whose own parameters are learned, whichever optimizer moves those.

The points need not be in that optimizer, or in any: they may be frozen, or rows that a sparse
gradient left out. So one hook runs after the step of every optimizer, from the first such point on.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakTensorKeyDictionary

from riemtorch.manifolds.internals.operations import operations_allowed
from riemtorch.tensors import manifold_of, shards
from riemtorch.torch_private import compiler_is_loaded, keeping_version

_FOLLOWERS = WeakTensorKeyDictionary()


def follow(param: Tensor) -> None:
    """Project this parameter after each step that moves its manifold's own parameters."""
    _install_hook()
    _FOLLOWERS[param] = None


def unfollow(param: Tensor) -> None:
    _FOLLOWERS.pop(param, None)


def followers_of(own: Tensor) -> list[Tensor]:
    """Return the points whose manifold has this parameter, such as its curvature."""
    if own.ndim and 1 not in own.shape:  # a batch of curvatures has size 1 along the coordinates
        return []
    return [
        param
        for param in list(_FOLLOWERS)
        if (manifold := manifold_of(param)) is not None and any(own is p for p in manifold.parameters())
    ]


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_post_hook(_after_step)


@torch.no_grad()
@operations_allowed()  # this step may be inside a wrapper's
def _project_followers(optimizer: torch.optim.Optimizer) -> None:
    stepped = {
        id(param) for group in optimizer.param_groups for param in group["params"] if param.requires_grad
    }
    for param in list(_FOLLOWERS):
        manifold = manifold_of(param)
        if manifold is not None and any(id(own) in stepped for own in manifold.parameters()):
            _refit(param, manifold)


def _refit(param: Tensor, manifold: Any) -> None:
    # FSDP frees its gathered copy between passes.
    if not param.is_meta and (shards.is_sharded(param) or param.untyped_storage().nbytes()):
        with keeping_version(param):  # it is part of the step, so no optimizer need check the points again
            shards.map_points_(param, manifold.refit)


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if _FOLLOWERS:
        project = _project_followers
        # In a compiled step this hook may run uncompiled while Dynamo still traces what it calls.
        (torch.compiler.disable(project) if compiler_is_loaded() else project)(optimizer)
