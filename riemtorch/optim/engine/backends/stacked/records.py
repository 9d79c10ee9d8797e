"""The inputs and outputs of a bucket's computation. Every tensor has a first axis that stacks the bucket's blocks."""

from typing import NamedTuple

from torch import Tensor

from riemtorch.optim.engine.backends.stacked.access import MaskedValue, Stacker
from riemtorch.optim.engine.params.block import Block
from riemtorch.optim.engine.rule import Rule, State
from riemtorch.optim.engine.step.context import Probe


class BucketSpec(NamedTuple):
    """What stays the same at every step of a bucket. `block` is the first, and the others have the same form."""

    rule: Rule
    block: Block
    access: Stacker


class MemberInputs(NamedTuple):
    point: Tensor
    state: State
    """The slots that are stored with this member, and its float32 master copy if it has one."""
    gradient: Tensor | None = None
    """None if the member has no gradient, and so does not move."""
    probe: Probe | None = None


class BucketInputs(NamedTuple):
    members: list[MemberInputs]
    observed: State


class MemberOutputs(NamedTuple):
    point: MaskedValue | None
    state: dict[str, MaskedValue]
    skipped: Tensor | None
    """Which blocks of the stack had points skipped, unless it is known that none had."""
