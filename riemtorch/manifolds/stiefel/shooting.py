"""The logarithm on Stiefel manifolds that are not square, where it has no closed form."""

import math
from typing import Any

import torch
from torch import Tensor

from riemtorch.linalg.orthogonal import polar_factor
from riemtorch.linalg.precision import in_full_precision
from riemtorch.manifolds.checks import ROUNDING
from riemtorch.manifolds.formulas.orthonormal import (
    geodesic_bend,
    geodesic_chord,
    largest_defect,
    project_tangent,
)
from riemtorch.torch_private import ordinary_dispatch

# At x = y the first guess is right, but each order of its derivatives takes another step.
_FEWEST_STEPS, _MOST_STEPS = 3, 300


def stiefel_logmap(x: Tensor, y: Tensor, weight: float) -> Tensor:
    """Return the tangent whose geodesic ends at y, for β = `weight`. Raise if none is found."""
    return (_opaque_shoot if torch.compiler.is_compiling() or x.is_meta else _shoot)(x, y, weight)


@in_full_precision
def _shoot(start: Tensor, target: Tensor, weight: float) -> Tensor:
    """Follow the geodesic, carry its miss back to x, and correct the aim by that."""
    eps, chord = torch.finfo(start.dtype).eps, target - start
    middle = polar_factor((start + target).detach().nan_to_num())

    def improve(u: Tensor) -> tuple[Tensor, Tensor]:
        miss = chord - geodesic_chord(start, u, weight)
        # Through the midpoint, since one long projection loses too much.
        carried = project_tangent(middle, project_tangent(target, miss))
        if weight != 1:
            carried = carried - geodesic_bend(middle, chord.detach(), carried, weight)
        return project_tangent(start, u + carried), miss

    u, scale = project_tangent(start, chord), _size(chord)
    settled, last_change = torch.zeros_like(scale, dtype=torch.bool), torch.full_like(scale, math.inf)
    for steps in range(1, _MOST_STEPS + 1):
        last, (u, miss) = u, improve(u)
        change = _size(u - last)
        stalled = (change >= last_change) & (change <= eps**0.7 * scale)
        settled, last_change = settled | stalled | (change <= 2 * eps * scale) | change.isnan(), change
        if steps >= _FEWEST_STEPS and _all(settled):
            break
    # No geodesic makes up for how far rounding, at worst to half precision, has left the points off the manifold.
    rounding = (largest_defect(start) + largest_defect(target)).clamp_max(ROUNDING)
    if not (_all(settled) and _all(miss.abs() <= math.sqrt(8 * eps) + 2 * rounding)):
        raise ValueError(
            "logmap on a Stiefel manifold did not converge: it needs points of the manifold within about 2 "
            "of each other. For points further apart, use the chordal distance |x - y|"
        )
    return u


def _all(mask: Tensor) -> bool:
    """Return `mask.all()`, also over the axes that `vmap` hides, so that all its members take the same steps."""
    return bool(torch.func.debug_unwrap(mask).all())


def _size(a: Tensor) -> Tensor:
    return torch.linalg.matrix_norm(a.detach())


# A trace cannot hold a loop that stops when it has converged, so it gets one operator for all of it.
@torch.library.custom_op("riemtorch::stiefel_logmap", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _opaque_shoot(x: Tensor, y: Tensor, weight: float) -> Tensor:
    with ordinary_dispatch():
        return _shoot(x.detach(), y.detach(), weight).contiguous()


@torch.library.custom_op("riemtorch::stiefel_logmap_vjp", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _opaque_vjp(x: Tensor, y: Tensor, weight: float, gradient: Tensor) -> tuple[Tensor, Tensor]:
    with ordinary_dispatch(), torch.enable_grad():
        x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
        for_x, for_y = torch.autograd.grad(_shoot(x, y, weight), (x, y), gradient)
        return for_x.resolve_conj().contiguous(), for_y.resolve_conj().contiguous()


def _save_inputs(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.weight = inputs[2]


_opaque_shoot.register_fake(lambda x, y, _: x.new_empty(torch.broadcast_shapes(x.shape, y.shape)))
_opaque_vjp.register_fake(lambda x, y, *_: (x.new_empty(x.shape), y.new_empty(y.shape)))
_opaque_shoot.register_autograd(
    lambda ctx, gradient: (*_opaque_vjp(*ctx.saved_tensors, ctx.weight, gradient), None),
    setup_context=_save_inputs,
)
