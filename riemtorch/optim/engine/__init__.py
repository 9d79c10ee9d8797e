"""The one step loop, and the interface that update rules implement."""

from riemtorch.optim.engine.clock import Clock
from riemtorch.optim.engine.optimizer import RuleOptimizer
from riemtorch.optim.engine.randomness import Randomness
from riemtorch.optim.engine.rule import Geometry, Inputs, Joint, Kind, Layout, Options, Rule, Slot, State
from riemtorch.optim.engine.worker import Call

__all__ = [
    "Call",
    "Clock",
    "Geometry",
    "Inputs",
    "Joint",
    "Kind",
    "Layout",
    "Options",
    "Randomness",
    "Rule",
    "RuleOptimizer",
    "Slot",
    "State",
]
