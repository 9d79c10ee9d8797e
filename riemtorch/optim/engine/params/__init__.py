"""The engine's records of the parameters.

A `Member` wraps one parameter. A `Block` is what a rule updates as one array: usually one member, or several if
the rule joins them. A `Group` holds the blocks of one entry of `param_groups`.
"""
