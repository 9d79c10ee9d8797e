"""Solvers for deterministic costs.

A `Method` takes one `Iterate` to the next, for an optimizer's `step` or for `minimize`. It evaluates the cost
through an `Objective`, and works with tangents as the flat vectors of a `Space`.
"""
