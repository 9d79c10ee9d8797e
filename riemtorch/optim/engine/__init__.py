"""The step loop that all optimizers share, and what a new rule or back end imports."""

from riemtorch.kernels.rule import RowRule
from riemtorch.optim.engine.backends.base import Backend, Update
from riemtorch.optim.engine.optimizer import RuleOptimizer
from riemtorch.optim.engine.options import (
    BOUND,
    DECAY_RATE,
    FLAG,
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    Check,
    number,
    one_of,
    pair_of,
    whole_number,
)
from riemtorch.optim.engine.rule import (
    Geometry,
    Inputs,
    Joint,
    Kind,
    Layout,
    Matrices,
    Options,
    Rule,
    Slot,
    State,
)
from riemtorch.optim.engine.step.clock import Clock
from riemtorch.optim.engine.step.randomness import Randomness
from riemtorch.optim.engine.step.task import Task, record_step
from riemtorch.optim.engine.step.worker import Call

__all__ = [
    "BOUND",
    "DECAY_RATE",
    "FLAG",
    "FRACTION",
    "NON_NEGATIVE",
    "POSITIVE",
    "Backend",
    "Call",
    "Check",
    "Clock",
    "Geometry",
    "Inputs",
    "Joint",
    "Kind",
    "Layout",
    "Matrices",
    "Options",
    "Randomness",
    "RowRule",
    "Rule",
    "RuleOptimizer",
    "Slot",
    "State",
    "Task",
    "Update",
    "number",
    "one_of",
    "pair_of",
    "record_step",
    "whole_number",
]
