"""X-shaped matrices."""

import math

import torch
from torch import Tensor

from riemtorch.optim.engine import Randomness, State
from riemtorch.optim.psgd.group import LieGroup, Step, register_group


@register_group("xmat")
class XShaped(LieGroup):
    """Qh = p·h + q·h̃, where ~ reverses a vector: each entry is coupled with its mirror image.

    With a = Qh, b = Q'⁻¹v, e = a² - b², f = a·ã - b·b̃ and s = rate/max(a² + b²):

        p ← p - s·(e·p + f·q̃)      q ← q - s·(e·q + f·p̃)

    Args:
        layout: The shape, dtype and sparsity of the arrays.
        settings: The user's options. It reads none.

    Examples:
        >>> p = rt.optim.psgd.Preconditioner(3, "xmat")
        >>> p.fit(torch.randn(3), torch.randn(3))
        >>> (p.matrix() != 0).int().tolist()
        [[1, 0, 1], [0, 1, 0], [1, 0, 1]]
    """

    flattens = True

    def initialize(self, like: Tensor, randomness: Randomness) -> State:
        ones = like.new_ones(len(like), math.prod(self.layout.shape))
        return {"p": ones, "q": torch.zeros_like(ones), "bound": torch.zeros_like(like)}

    def apply(self, state: State, g: Tensor) -> Tensor:
        p, q = state["p"], state["q"]
        once = p * g.reshape(p.shape) + q * g.reshape(p.shape).flip(1)
        return (p * once + (q * once).flip(1)).reshape(g.shape)

    def fit(self, state: State, v: Tensor, h: Tensor, step: Step) -> State:
        p, q = state["p"], state["q"]
        v, h, p_mirror, q_mirror = v.reshape(p.shape), h.reshape(p.shape), p.flip(1), q.flip(1)
        a = p * h + q * h.flip(1)
        b = (p_mirror * v - q_mirror * v.flip(1)) / (p * p_mirror - q * q_mirror)
        size, bound = step.size(state["bound"], (a * a + b * b).amax(1))
        same, across = size[:, None] * (a * a - b * b), size[:, None] * (a * a.flip(1) - b * b.flip(1))
        if p.shape[1] % 2:
            across[:, p.shape[1] // 2] = 0  # the middle entry is its own mirror image
        return {"p": p - same * p - across * q_mirror, "q": q - same * q - across * p_mirror, "bound": bound}
