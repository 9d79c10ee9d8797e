"""The same steps through a kernel and through torch operations."""

from functools import partial

import riemtorch as rt
from tests.support.catalogue import (
    state_tensors,
    step_with,
    twin,
)

RULES = {
    "sgd": partial(rt.optim.RiemannianSGD, lr=0.01, weight_decay=0.3, decoupled_weight_decay=True),
    "momentum": partial(rt.optim.RiemannianSGD, lr=0.01, momentum=0.9, nesterov=True, maximize=True),
    "adam": partial(rt.optim.RiemannianAdam, lr=0.1, weight_decay=0.1),
    "amsgrad": partial(
        rt.optim.RiemannianAdam,
        lr=0.1,
        betas=(0.5, 0.6),
        amsgrad=True,
        weight_decay=0.3,
        decoupled_weight_decay=True,
    ),
}


def both(make, param, gradients):
    """The point and state after these steps: by the kernel, then by torch."""
    results = []
    for fused in (True, False):
        copy = twin(param)
        optimizer = make([copy], fused=fused)
        for gradient in gradients:
            step_with(optimizer, [copy], [gradient])
        results.append({"point": copy.detach()} | state_tensors(optimizer, copy))
    return results
