"""The ways to run a step. `RuleOptimizer.backends` lists them in the order in which they are offered the work."""
