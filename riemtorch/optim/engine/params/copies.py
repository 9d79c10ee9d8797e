"""Notice a wrapper that keeps copies of points in an optimizer's state, as schedule-free averaging does."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from riemtorch.optim.engine.params.member import Member


def refuse_copies(member: Member, state: Mapping[str, Any]) -> None:
    """Raise if an entry of `state` is a copy of the parameter. The caller leaves out the optimizer's own entries."""
    param = member.param
    for name, value in state.items():
        alike = isinstance(value, Tensor) and (value.shape, value.dtype) == (param.shape, param.dtype)
        if alike and not (member.flat or param.is_meta):
            copy = member.placement.read(value)
            if copy.any() and copy.equal(member.placement.read(param).to(copy.device)):
                raise TypeError(
                    f"{member.label} cannot be kept on {member.manifold!r}: the optimizer's state {name!r} is "
                    "a copy of it, made outside a step, which would be mixed with it along a straight line. Take "
                    "an optimizer that does not average, and average with riemtorch.optim.get_ema_multi_avg_fn"
                )
