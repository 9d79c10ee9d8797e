"""Report how far parameters are from their manifolds, and how often their steps were skipped."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from riemtorch.optim.engine import RuleOptimizer
from riemtorch.optim.foreign.step import skipped_steps
from riemtorch.tensors import manifold_of
from riemtorch.tensors.shards import whole


class Diagnosis(NamedTuple):
    """What `diagnose` finds for one parameter."""

    name: str
    manifold: Any
    """None for a plain parameter."""
    constraint_error: float
    """The largest defect of a point, relative to its magnitude if that exceeds 1; inf if an entry is not finite."""
    skipped_steps: int


def diagnose(
    model: nn.Module | None = None, optimizer: torch.optim.Optimizer | None = None
) -> list[Diagnosis]:
    """Report for each parameter its manifold, its distance from it, and its number of skipped steps.

    It waits for the device. If parameters are sharded, all processes must call it together.

    Args:
        model: A module, whose parameters are reported under their names. It may be left out.
        optimizer: An optimizer, whose parameters are reported with their skipped steps. It may be left out.

    Returns:
        A named tuple for each parameter, of `name`, `manifold` (None for a plain one), `constraint_error` and
            `skipped_steps`.

    Examples:
        >>> model = torch.nn.Linear(3, 2, bias=False)
        >>> model.weight = rt.ManifoldParameter(rt.Sphere().random(2, 3))
        >>> (report,) = rt.diagnose(model)
        >>> report.name, report.constraint_error < 1e-5, report.skipped_steps
        ('weight', True, 0)
    """
    if isinstance(model, torch.optim.Optimizer) and optimizer is None:
        model, optimizer = None, model
    if not isinstance(model, nn.Module | None) or not (model is not None or optimizer):
        raise TypeError(f"diagnose takes a module, an optimizer or both; got a {type(model).__name__}")
    names: dict[Tensor, str] = (
        {} if model is None else {param: name for name, param in model.named_parameters()}
    )
    for index, group in enumerate(optimizer.param_groups if optimizer else ()):
        for position, param in enumerate(group["params"]):
            given = group.get("param_names")
            names.setdefault(param, given[position] if given else f"parameter {position} of group {index}")
    return [
        Diagnosis(name, manifold_of(param), _error(param), _skipped_steps(optimizer, param))
        for param, name in names.items()
    ]


def _skipped_steps(optimizer: Any, param: Tensor) -> int:
    if isinstance(optimizer, RuleOptimizer):
        return optimizer.skipped_steps(param)
    if not isinstance(optimizer, torch.optim.Optimizer):
        return 0
    # Trainers wrap the optimizer.
    return skipped_steps(optimizer, param) + _skipped_steps(getattr(optimizer, "optimizer", None), param)


@torch.no_grad()
def _error(param: Tensor) -> float:
    if param.is_meta:
        return math.nan
    manifold, x = manifold_of(param), whole(param).detach()
    if not x.isfinite().all():
        return math.inf
    if manifold is None or manifold._is_flat or not x.numel():
        return 0.0
    defect, magnitude = manifold._point_defect(x.cpu().to(torch.promote_types(x.dtype, torch.float64)))
    return (defect.abs() / torch.as_tensor(magnitude, device="cpu").clamp_min(1)).max().item()
