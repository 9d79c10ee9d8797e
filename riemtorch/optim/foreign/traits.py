"""What is known of particular foreign optimizers: which work they do not need, and which must be refused."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, optim
from torch import distributed as dist

from riemtorch.tensors import manifold_of

Group = dict[str, Any]


class StepNeeds(NamedTuple):
    """How an optimizer's step uses a parameter, which decides what `PointStack` must prepare."""

    decay: bool
    """Whether it may shrink the parameter's value."""
    norm: bool
    """Whether it may scale the update by that value's size."""
    by_rows: bool = False
    """Whether it moves only the rows of the gradient, which is sparse."""
    linear: bool = False
    """Whether the update is a sum of gradients, which descends in any coordinates."""


def is_constrained(param: Tensor) -> bool:
    """Return whether the parameter is trained, and lies on a manifold that is not flat."""
    manifold = manifold_of(param)
    return manifold is not None and not manifold._is_flat and (param.requires_grad or param.grad is not None)


def holds_riemannian_optimizer(optimizer: optim.Optimizer) -> bool:
    """Return whether it has an inner optimizer that keeps constraints itself."""
    return any(getattr(inner, "keeps_constraints", False) for inner in _inner_optimizers(optimizer))


def wraps_riemannian_optimizer(optimizer: optim.Optimizer) -> bool:
    """Return whether it holds a Riemannian optimizer, and leaves all its constrained parameters to inner ones."""
    if not holds_riemannian_optimizer(optimizer):
        return False
    own, delegated = _params_of([optimizer]), _params_of(_inner_optimizers(optimizer))
    # A wrapper such as ZeroRedundancyOptimizer leaves the rest to the inner optimizers of other processes.
    may_be_sharded = dist.is_available() and dist.is_initialized() and delegated <= own
    return may_be_sharded or not any(map(is_constrained, own - delegated))


def _inner_optimizers(optimizer: optim.Optimizer) -> list[optim.Optimizer]:
    values = vars(optimizer).values()
    held = (item for value in values for item in (value if type(value) is list else [value]))
    return [item for item in held if isinstance(item, optim.Optimizer)]


def _params_of(optimizers: list[optim.Optimizer]) -> set[Tensor]:
    return {param for each in optimizers for group in each.param_groups for param in group["params"]}


class OptimizerTraits:
    """What may be assumed of an optimizer's step.

    torch's own steps are known. Any other may read and write anything, and call its closure at any time.
    """

    def __init__(self, optimizer: optim.Optimizer, step: Callable[..., Any]) -> None:
        self._optimizer, self.name = optimizer, type(optimizer).__name__
        self.is_torch = step.__module__.startswith("torch.optim.")

    def needs(self, group: Group, sparse: bool) -> StepNeeds:
        """Return how the step uses a parameter of this group, whose gradient may be sparse."""
        if not self.is_torch:
            return StepNeeds(decay=True, norm=True)
        return StepNeeds(
            decay=bool(group.get("weight_decay") or group.get("lambd")),
            norm=isinstance(self._optimizer, optim.Adafactor),
            by_rows=sparse and not group.get("momentum"),
            linear=isinstance(self._optimizer, optim.SGD | optim.ASGD),
        )

    def obstacle(self) -> str | None:
        """Return why its steps cannot be made Riemannian and what to use instead, or None if they can."""
        optimizer = self._optimizer
        if isinstance(optimizer, optim.LBFGS):
            return "it takes many steps in one call. Use riemtorch.optim.RiemannianLBFGS"
        if self.name.startswith("DAdapt") or self.name == "TRAC":
            return "it takes the sum of its steps for the distance travelled, and so diverges. Use Prodigy"
        if any(group.get("differentiable") for group in optimizer.param_groups):
            return "with differentiable=True autograd would miss the retraction. Call the manifold's retr yourself"
        if callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None)):
            return (
                "its train() and eval() mix points along straight lines, outside step(). Use torch.optim.AdamW, "
                "and average with riemtorch.optim.get_ema_multi_avg_fn"
            )
        return None
