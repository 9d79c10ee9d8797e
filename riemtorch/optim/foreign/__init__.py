"""Riemannian steps for optimizers that know no manifolds, such as torch's own.

For the length of its step, such an optimizer finds plain parameters that hold frame coordinates. What it
adds to them is then read as a tangent, and retracted.
"""

from riemtorch.optim.foreign.hook import watch_foreign_optimizers
from riemtorch.tensors.table import HOOK_INSTALLERS

HOOK_INSTALLERS.append(watch_foreign_optimizers)
