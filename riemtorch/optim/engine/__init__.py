"""The one step loop, and the interface that update rules implement."""

from riemtorch.optim.engine.optimizer import RuleOptimizer
from riemtorch.optim.engine.rule import Inputs, Joint, Kind, Layout, Options, Rule, Slot, State

__all__ = ["Inputs", "Joint", "Kind", "Layout", "Options", "Rule", "RuleOptimizer", "Slot", "State"]
