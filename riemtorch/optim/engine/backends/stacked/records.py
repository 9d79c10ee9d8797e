"""What a bucket's computation takes and gives. Every tensor has a first axis that stacks the bucket's blocks."""

from typing import NamedTuple

from torch import Tensor

from riemtorch.optim.engine.backends.stacked.access import Change, Whole
from riemtorch.optim.engine.params.block import Block
from riemtorch.optim.engine.rule import Rule, State
from riemtorch.optim.engine.step.context import Probe


class BucketSpec(NamedTuple):
    """All that is the same at every step. `block` stands for each in the bucket."""

    rule: Rule
    block: Block
    access: Whole


class MemberInputs(NamedTuple):
    point: Tensor
    state: State
    """The slots that are stored with this member, and its master points if it has any."""
    gradient: Tensor | None = None
    """Without one the member stays put."""
    probe: Probe | None = None


class BucketInputs(NamedTuple):
    members: list[MemberInputs]
    observed: State


class MemberOutputs(NamedTuple):
    point: Change | None
    state: dict[str, Change]
    skipped: Tensor | None
    """Which blocks of the stack had points skipped, unless it is known that none had."""
