"""Diagonal matrices."""

import torch
from torch import Tensor

from riemtorch.linalg.modes import per_array
from riemtorch.optim.engine import Layout, Randomness, State
from riemtorch.optim.psgd.group import LieGroup, Settings, Step, register_group


@register_group("diag")
class Diagonal(LieGroup):
    """Q = diag(q), with one number an entry: q ← q·(1 - (a² - b²)·rate/max(a² + b²)).

    inverse_free has a = q²h and b = v; triangular has a = qh and b = v/q.

    Args:
        layout: The shape, dtype and sparsity of the arrays.
        settings: The user's options. It reads `update`.

    Examples:
        >>> p = rt.optim.psgd.Preconditioner(2, "diag")
        >>> for v in torch.randn(200, 2):
        ...     p.fit(v, torch.tensor([2.0, 4.0]) * v, lr=0.5)
        >>> [round(entry, 2) for entry in p.apply(torch.ones(2)).tolist()]
        [0.5, 0.25]
    """

    settings_used = ("update",)

    def __init__(self, layout: Layout, settings: Settings) -> None:
        super().__init__(layout, settings)
        self.row_state = ("q",) if layout.sparse else ()
        self.needs_probe = self.triangular = settings.update == "triangular"

    def initialize(self, like: Tensor, randomness: Randomness) -> State:
        return {"q": like.new_ones(len(like), *self.layout.shape), "bound": torch.zeros_like(like)}

    def apply(self, state: State, g: Tensor) -> Tensor:
        return state["q"].square() * g

    def fit(self, state: State, v: Tensor | None, h: Tensor, step: Step) -> State:
        q = state["q"]
        a, b = (
            (q * h, v / q)
            if self.triangular and v is not None
            else (self.apply(state, h), 1.0 if v is None else v)
        )
        of_a, of_b = a * a, b * b
        size, bound = step.size(state["bound"], (of_a + of_b).reshape(len(q), -1).amax(1))
        return {"q": q * (1 - per_array(size, q.ndim) * (of_a - of_b)), "bound": bound}
