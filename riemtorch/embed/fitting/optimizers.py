"""The optimizers that can train an embedding, each with settings that suit the loss."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from riemtorch import optim
from riemtorch.optim.engine import RuleOptimizer


class OptimizerChoice(NamedTuple):
    make: Callable[..., RuleOptimizer]
    lr: float
    clips: bool = True
    """Whether each row's gradient is clipped: a node near the root collects the gradients of a whole batch."""


OPTIMIZERS = {
    "adam": OptimizerChoice(partial(optim.SparseRiemannianAdam, betas=(0.5, 0.99)), 0.12, clips=False),
    "sgd": OptimizerChoice(optim.SparseRiemannianSGD, 0.1),
    "psgd": OptimizerChoice(partial(optim.PSGD, momentum=0.5), 0.03),
    "lamb": OptimizerChoice(partial(optim.LAMB, betas=(0.5, 0.99), weight_decay=0.0), 0.01),
    "muon": OptimizerChoice(
        partial(optim.Muon, momentum=0.5, weight_decay=0.0, adjust_lr_fn="match_rms_adamw"), 0.1
    ),
    "shampoo": OptimizerChoice(partial(optim.Shampoo, precondition_frequency=1, statistics_beta=1.0), 0.1),
    "soap": OptimizerChoice(partial(optim.SOAP, betas=(0.5, 0.99), weight_decay=0.0), 0.03),
}
