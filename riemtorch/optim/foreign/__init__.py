"""Riemannian steps for foreign optimizers: those that know nothing of manifolds, such as torch's own.

While such an optimizer's `step` runs, each constrained parameter is made a plain one, and it and its gradient
hold frame coordinates. Whatever the optimizer adds to it is then read as a tangent, and retracted from the old
point.

`hook.py` wraps the step, `step.py` runs the phases around it, `stack.py` converts the parameters, and `traits.py`
lists what is known of particular optimizers.
"""

from riemtorch.optim.foreign.hook import watch_foreign_optimizers
from riemtorch.tensors.tensor import HOOK_INSTALLERS

HOOK_INSTALLERS.append(watch_foreign_optimizers)
