"""A kernel's self-test: compare it with the stacked path, on a few steps of a small parameter like the user's."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from riemtorch.kernels.triton import require_close
from riemtorch.optim.engine.backends.base import Backend
from riemtorch.optim.engine.backends.stacked.backend import StackedBackend
from riemtorch.optim.engine.distributed.sharding import StateSharding
from riemtorch.optim.engine.params.block import MASTER
from riemtorch.optim.engine.params.group import Group
from riemtorch.optim.engine.params.member import Member
from riemtorch.optim.engine.plan import Plan
from riemtorch.optim.engine.step.context import StepContext
from riemtorch.optim.engine.step.skips import Skips
from riemtorch.optim.engine.step.task import Task
from riemtorch.optim.engine.step.worker import Worker

_POINTS, _FLAT_ROW = 5, 3
_SPARSE_ROWS = [3, 0, 3, 1, 3]
_FAULTY_ROW = 1
# The user's own lr may be 0 during a warm-up, which would hide any error.
_STEPS: list[dict[str, Any]] = [
    {"lr": 0.05, "weight_decay": 0.1, "decoupled_weight_decay": False, "maximize": False},
    {"lr": 0.02, "weight_decay": 0.3, "decoupled_weight_decay": True, "maximize": True},
]


@torch.no_grad()
def compare_with_stacked(backend: Backend, group: Group, task: Task) -> None:
    """Raise unless both give the same points, state and skips. It leaves torch's generators alone."""
    member, generator = task.block.lead, torch.Generator("cpu").manual_seed(0)
    with member.precise():
        start, length = _points(member, generator)
    steps = [
        (own | {"lr": own["lr"] * length}, _gradient(member, start, task.sparse, generator)) for own in _STEPS
    ]
    found = _run_steps(backend, True, group, member, start, steps)
    for name, expected in _run_steps(StackedBackend(), False, group, member, start, steps).items():
        require_close(found[name], expected, name)


def _points(member: Member, generator: torch.Generator) -> tuple[Tensor, float]:
    """Return test points and a step length that suits them.

    The points are far from the manifold's boundary, where rounding alone would make the two paths differ.
    """
    manifold, shape = member.manifold, (_FLAT_ROW,) if member.flat else member.shape[member.batch_axes :]
    noise = torch.randn(_POINTS, *shape, generator=generator, dtype=member.dtype, device="cpu").to(
        member.device
    )
    points, length = manifold.projx(noise), 1.0
    if not (member.flat or manifold.compact):
        origin = manifold.origin(noise.shape, dtype=noise.dtype, device=noise.device).as_subclass(Tensor)
        heading, rgrad = manifold.proju(origin, noise), manifold.egrad2rgrad(origin, noise)
        heading = heading / manifold.norm(origin, heading, keepdim=True)
        for length in (0.5**halvings for halvings in range(40)):
            points = manifold.retr(origin, length * heading)
            if (manifold.egrad2rgrad(points, noise) - rgrad).norm() < 0.5 * rgrad.norm():
                break
    return points.contiguous(), length


def _gradient(member: Member, points: Tensor, sparse: bool, generator: torch.Generator) -> Tensor:
    values = torch.randn(points.shape, generator=generator, dtype=member.dtype, device="cpu")
    values /= math.sqrt(values[0].numel())
    # Of a weight that is several points, a kernel skips only the faulty ones.
    faulty = slice(None) if getattr(member.manifold, "stack", ()) else -1
    values[_SPARSE_ROWS.index(_FAULTY_ROW) if sparse else _FAULTY_ROW].view(-1)[faulty] = math.nan
    values = values.to(points.device, member.param.dtype.to_real())
    if not sparse:
        return values
    rows = torch.tensor([_SPARSE_ROWS], device=points.device)
    return torch.sparse_coo_tensor(rows, values, points.shape, check_invariants=False)


def _run_steps(
    backend: Backend,
    fused: bool,
    model: Group,
    member: Member,
    start: Tensor,
    steps: list[tuple[dict[str, Any], Tensor]],
) -> dict[str, Tensor]:
    """Take the steps with one back end, and return the resulting point, state and count of skips."""
    param = nn.Parameter(start.to(member.param.dtype.to_real(), copy=True))
    vars(param)["manifold"] = member.manifold  # a ManifoldParameter would install torch's global hooks
    group, table = (
        Group(model.rule, 0, "the self-test", StateSharding()),
        defaultdict[Tensor, dict[str, Any]](dict),
    )
    if member.has_master:
        table[param][MASTER] = start.clone()
    context = StepContext(Worker(), Skips(), lambda _: {})
    for options, gradient in steps:
        own = {"params": [param], "fused": fused, "stabilize": None, "nonfinite": "skip"}
        group.refresh(model.options | options | own, table)
        plan = Plan(group, [gradient], table, [backend, StackedBackend()], context)
        list(plan.run(plan.updates, context))
    state = {
        name: value for name, value in table[param].items() if name != "step" and isinstance(value, Tensor)
    }
    skips = torch.tensor(float(context.skips.count(param)), device="cpu")
    return state | {"the point": param, "the skips": skips}
